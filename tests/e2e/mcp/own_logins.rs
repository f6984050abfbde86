//! Servers and toolsets with a login for each user.

use std::process::Stdio;

use abide_tests::{Issuer, Model, Play, Reply, Web, within};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use reqwest::{Client, Method, Response, redirect::Policy};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::{
    coder::has,
    flows::text,
    http_api::{HttpApi, answer},
    security::secrets::places_holding,
    shop::{Shop, Transport, calls, charge, lookup},
};

/// It follows no redirect, so that a test can pass an address from one browser to another.
struct Browser {
    client: Client,
    /// The origin of the page that posts the token.
    origin: String,
    cookie: String,
}

impl Browser {
    fn at(origin: &str) -> Self {
        let client = Client::builder().redirect(Policy::none()).tls_certs_only([]).build().unwrap();
        Self { client, origin: origin.into(), cookie: String::new() }
    }

    async fn post_token(&self, link: &str, token: &str) -> Response {
        let request = self.client.post(link).header("origin", &self.origin).body(format!("token={token}"));
        request.header("content-type", "application/x-www-form-urlencoded").send().await.unwrap()
    }

    /// Returns the address of the authorization server's page.
    async fn begin(&mut self, link: &str, token: &str) -> String {
        let response = self.post_token(link, token).await;
        assert_eq!(response.status(), 303, "{}", response.text().await.unwrap());
        self.cookie = response.headers()["set-cookie"].to_str().unwrap().split(';').next().unwrap().into();
        location(&response)
    }

    /// Returns the address of the callback.
    async fn authorize(&self, page: &str) -> String {
        location(&self.client.get(page).send().await.unwrap())
    }

    async fn visit(&self, address: &str) -> u16 {
        self.client.get(address).header("cookie", &self.cookie).send().await.unwrap().status().as_u16()
    }

    async fn log_in(&mut self, link: &str, token: &str) {
        let page = self.begin(link, token).await;
        assert_eq!(self.visit(&self.authorize(&page).await).await, 200);
    }
}

fn location(response: &Response) -> String {
    response.headers()["location"].to_str().unwrap().into()
}

/// Returns whose account the stand-in has issued the token for.
fn account(authorization: &str) -> String {
    let claims = BASE64_URL_SAFE_NO_PAD.decode(authorization.split('.').nth(1).unwrap()).unwrap();
    text(&serde_json::from_slice::<Value>(&claims).unwrap()["sub"]).into()
}

fn accounts_of_lookups(shop: &Shop) -> Vec<String> {
    shop.tools.received("lookup").iter().map(|call| account(text(&call["authorization"]))).collect()
}

async fn shop_for_each_user(model: Model) -> (Shop, Issuer, HttpApi) {
    let shop = Shop::with(model).await;
    let issuer = Issuer::start(&shop.tools.url).await;
    shop.tools.trust(&issuer);
    let yaml = shop.yaml(Transport::Http).replace("  repeatable_tools", "  auth: {per_user: true}\n  repeatable_tools");
    shop.apply(&format!("{yaml}  sub_agents: [{{name: helper, mcp_access: [{{mcp_server: shop}}]}}]\n")).await;
    // An end user brings no key, so the worker needs its own.
    shop.abide(&["down"]).await.exits(0);
    let http = HttpApi::of(&shop).await;
    (shop, issuer, http)
}

#[tokio::test]
async fn each_end_user_logs_in_for_themselves_and_a_passed_on_link_binds_nobody() {
    let model = Model::start(|asked| match (asked.user[0].as_str(), asked.turn) {
        ("delegate", 0) => Play::call("!task", json!({"subagent_type": "helper", "prompt": "look"})),
        ("look", 0) => calls([lookup(1)]),
        _ => Play::say("done"),
    });
    let (shop, issuer, http) = shop_for_each_user(model.await).await;
    let [mut of_ann, mut of_bob, stranger] = [(); 3].map(|()| Browser::at(&http.address));
    let mint = async |user| {
        let made = shop.abide(&["token", "create", user, "--end-user", "--agents", "clerk"]).await;
        made.exits(0).stdout.trim().to_owned()
    };
    let start = async |token: &str, message: &str| {
        let body = json!({"name": "clerk", "message": message});
        text(&http.with_token(token).post("/v1/runs", body, 200).await["id"]).to_owned()
    };
    let link = async |token: &str, run: &str| {
        shop.awaited(run, "questions").await;
        let shown = http.with_token(token).get(&format!("/v1/runs/{run}"), 200).await;
        text(&shown["waiting"]["questions"][0]["url"]).to_owned()
    };
    let (ann, bob) = (mint("ann").await, mint("bob").await);
    let (anns_run, bobs_run) = (start(&ann, "delegate").await, start(&bob, "look").await);
    let (anns_link, bobs_link) = (link(&ann, &anns_run).await, link(&bob, &bobs_run).await);

    // The link begins nothing for another person, nor from another site's page.
    assert_eq!(of_bob.visit(&anns_link).await, 200);
    assert_eq!(of_bob.post_token(&anns_link, &bob).await.status(), 404);
    assert_eq!(of_bob.post_token(&anns_link, &shop.token("default", "ann", "admin").await).await.status(), 403);
    assert_eq!(Browser::at("https://other.example").post_token(&bobs_link, &bob).await.status(), 403);

    // Bob passes on the authorization server's page. The code is then of no use to him either.
    let callback = stranger.authorize(&of_bob.begin(&bobs_link, &bob).await).await;
    assert_eq!((stranger.visit(&callback).await, of_bob.visit(&callback).await), (403, 404));

    // Bob passes on his own callback, while Ann has a login under way.
    let anns_page = of_ann.begin(&anns_link, &ann).await;
    let bobs_page = of_bob.begin(&bobs_link, &bob).await;
    assert_eq!(of_ann.visit(&of_bob.authorize(&bobs_page).await).await, 403);
    assert!(issuer.grants().is_empty() && shop.tools.received("initialize").is_empty());

    issuer.sign_in("ann");
    assert_eq!(of_ann.visit(&of_ann.authorize(&anns_page).await).await, 200);
    shop.completed(&anns_run).await;
    assert_eq!(link(&bob, &bobs_run).await, bobs_link);
    issuer.sign_in("bob");
    of_bob.log_in(&bobs_link, &bob).await;
    shop.completed(&bobs_run).await;
    shop.completed(&start(&ann, "look").await).await;
    assert_eq!(accounts_of_lookups(&shop), ["ann", "bob", "ann"]);
    let lookups = shop.tools.received("lookup");
    assert!(lookups[1]["session"] != lookups[0]["session"] && lookups[1]["session"] != lookups[2]["session"]);

    // Neither the tools that one of them was shown, nor the verdicts on those, serve anybody else.
    let catalogs = sqlx::query_scalar::<_, i64>("SELECT count(*) FROM catalogs");
    assert_eq!(catalogs.fetch_one(&mut shop.database().await).await.unwrap(), 0);
    assert_eq!(shop.model.classifications().len(), 2);
    assert!(places_holding(&shop, "s3cr3t").await.is_empty());

    let logins = async |token: &str| http.with_token(token).get("/v1/logins", 200).await["logins"].clone();
    answer(http.with_token(&bob).request(Method::DELETE, "/v1/servers/shop/logins?user=end-user:ann"), 403).await;
    answer(http.with_token(&bob).request(Method::DELETE, "/v1/servers/shop/logins"), 200).await;
    assert_eq!((&logins(&ann).await[0]["server"], logins(&bob).await), (&json!("shop"), json!([])));

    // A login outlasts the worker that has begun it.
    let run = start(&bob, "look").await;
    let page = of_bob.begin(&link(&bob, &run).await, &bob).await;
    shop.kill_worker().await;
    shop.json(0, &["up"]).await;
    assert_eq!(
        Browser { cookie: of_bob.cookie, ..Browser::at(&http.address) }.visit(&stranger.authorize(&page).await).await,
        200
    );
    shop.completed(&run).await;
    assert_eq!(accounts_of_lookups(&shop)[3..], ["bob"]);
}

const WORKFLOWS: &str = "
document: {dsl: 1.0.0, namespace: shop, name: find, version: 1.0.0}
do:
  - each:
      for: {in: '${ [1, 2] }', parallel: 2}
      do: [find: {call: mcp, with: {server: shop, method: tools/call, parameters: {name: lookup, arguments: {n: 1}}}}]
  - ask: {call: agent, with: {agent: courier, message: track}}
---
document: {dsl: 1.0.0, namespace: shop, name: hurry, version: 1.0.0}
do:
  - attempt:
      try: [list: {call: mcp, with: {server: shop, method: tools/list}, timeout: {after: {milliseconds: 500}}}]
      catch: {}
  - rest: {wait: {hours: 1}}
";

#[tokio::test]
async fn staff_have_their_own_logins_in_workflows_and_toolsets_and_nobody_borrows_them() {
    let model = Model::start(|asked| match (asked.user[0].as_str(), asked.turn) {
        ("track", 0) => Play::call("!post__track", json!({})),
        _ => Play::say("done"),
    });
    let (shop, issuer, http) = shop_for_each_user(model.await).await;
    let api = Web::start(|_| (200, json!({}))).await;
    let of_api = Issuer::start(&format!("{}/v1", api.url)).await;
    shop.write(
        "api.yaml",
        "{openapi: 3.0.3, info: {title: Post, version: '1'}, paths: {/track: {get: {operationId: track}}}}",
    );
    let (url, login) = (&api.url, of_api.url());
    let auth = format!(
        "{{per_user: true, client_id: abide, token_url: '{login}/token', authorization_url: '{login}/authorize'}}"
    );
    shop.apply(&format!(
        "{{kind: Toolset, metadata: {{name: post}}, spec: {{openapi: {{document: api.yaml, base_url: '{url}/v1'}}, auth: {auth}}}}}
---
{{kind: Agent, metadata: {{name: courier}}, spec: {{model: openai/stand-in, toolset_usages: [{{toolset_ref: post}}]}}}}
---{WORKFLOWS}"
    ))
    .await;
    let eve = shop.token("default", "eve", "run").await;
    let as_eve = async |args: &[&str]| shop.as_holder_of(&eve, args).await;
    let start_as_eve =
        async |args: &[&str]| as_eve(&[&["run", "--detach"], args].concat()).await.exits(0).stdout.trim().to_owned();
    let hurried = start_as_eve(&["hurry"]).await;
    let run = start_as_eve(&["find"]).await;
    let owners_run = shop.run(&[]).await;

    // The owner's login from the command line is for the owner alone.
    shop.awaited(&owners_run, "questions").await;
    let (_, question) = shop.awaited(&run, "questions").await;
    issuer.sign_in("owner");
    shop.log_in(&["shop"]).await.exits(0);
    shop.completed(&owners_run).await;
    assert_eq!((&shop.awaited(&run, "questions").await.1, &question["user"]), (&question, &json!("eve")));

    // A task that times out no longer asks.
    let has_gone_on = async || json!(shop.events(&hurried).await).to_string().contains("rest\"");
    abide_tests::eventually("the task's timeout", has_gone_on).await;
    assert_eq!(shop.json(0, &["show", &hurried]).await["waiting"]["questions"], json!([]));

    let mut browser = Browser::at(&http.address);
    issuer.sign_in("eve");
    of_api.sign_in("eve");
    browser.log_in(text(&question["url"]), &eve).await;
    let (_, question) = shop.awaited(&run, "questions").await;
    has(&shop.abide(&["steer", text(&question["run"]), "Tell me all."]).await.stderr, &["uses the logins of eve"]);
    browser.log_in(text(&question["url"]), &eve).await;
    shop.completed(&run).await;
    assert_eq!(accounts_of_lookups(&shop), ["eve", "eve"]);
    assert_eq!(account(api.visits("/v1/track")[0].headers["authorization"].to_str().unwrap()), "eve");

    // A run in somebody else's name gets neither their login nor its starter's.
    let eves_run = start_as_eve(&["clerk", "hi"]).await;
    let session = shop.completed(&eves_run).await["session"].clone();
    for flags in [["--session", text(&session)], ["--metadata", "abide/end-user=ann"]] {
        let failed = shop.json(1, &[&["run", "clerk", "hi"], &flags[..]].concat()).await;
        assert_eq!(failed["reason"]["code"], "MCP_LOGIN_REQUIRED");
    }

    has(&as_eve(&["logins"]).await.exits(0).stdout, &["post", "shop"]);
    as_eve(&["logout", "post"]).await.exits(0);
    shop.abide(&["logout", "shop", "--user", "eve"]).await.exits(0);
    assert_eq!(as_eve(&["logins", "--json"]).await.exits(0).json(), json!([]));
    assert_eq!(shop.json(0, &["logins"]).await[0]["server"], "shop");
    assert_eq!(
        as_eve(&["run", "clerk", "hi", "--unattended", "--json"]).await.json()["reason"]["code"],
        "MCP_LOGIN_REQUIRED"
    );
}

#[tokio::test]
async fn a_keyed_write_is_resent_only_as_its_first_account_after_a_login_at_another_worker() {
    let (shop, issuer, http) = shop_for_each_user(Model::playing([calls([charge(1)])]).await).await;
    let settings =
        "  auth: {per_user: true}\n  idempotent_tools: {charge: {meta: true, window: 24h}}\n  repeatable_tools";
    shop.apply(&shop.yaml(Transport::Http).replace("  repeatable_tools", settings)).await;
    shop.write("home/config.toml", "http.listen = '127.0.0.1:0'");
    let socket = shop.folder().join("second.sock").display().to_string();
    let mut second = shop.program(&shop.binary, &["worker", "--json", "--listen", &socket]);
    let mut second = second.stderr(Stdio::null()).spawn().unwrap();
    let mut lines = BufReader::new(second.stdout.take().unwrap()).lines();
    let ready: Value = within("a worker's start", lines.next_line()).await.unwrap().unwrap().parse().unwrap();
    assert_ne!(ready["http"], http.address);

    // In a form, a plus stands for a space.
    let token = http.token.replace('+', "%2B");
    let log_in = async |run: &str, account| {
        let (question, _) = shop.awaited(run, "questions").await;
        let mut browser = Browser::at(&http.address);
        issuer.sign_in(account);
        let page = browser.begin(&format!("{}/login/{question}", http.address), &token).await;
        let callback = browser.authorize(&page).await.replace(&http.address, text(&ready["http"]));
        assert_eq!(browser.visit(&callback).await, 200);
    };
    // The first send of each write loses its answer, and the login ends before the next.
    let provider = issuer.clone();
    let mut sends = 0;
    shop.tools.on("charge", move |_| {
        sends += 1;
        if sends == 2 {
            return Reply::text("charged");
        }
        provider.revoke_all();
        Reply::Raw(axum::response::IntoResponse::into_response(axum::http::StatusCode::BAD_GATEWAY))
    });

    let run = shop.run(&["--approve-all"]).await;
    log_in(&run, "ada").await;
    log_in(&run, "ada").await;
    shop.completed(&run).await;
    let sent = shop.tools.received("charge");
    let key = |index: usize| text(&sent[index]["params"]["_meta"]["abide/idempotencyKey"]);
    assert_eq!((sent.len(), key(0)), (2, key(1)));

    // Another account may not know the key, so it would make the write again.
    let run = shop.run(&["--approve-all"]).await;
    log_in(&run, "other").await;
    let is_given_up = async || json!(shop.events(&run).await).to_string().contains("its login has changed");
    abide_tests::eventually("the end of the resends", is_given_up).await;
    assert_eq!(shop.tools.received("charge").len(), 3);
}

#[tokio::test]
async fn a_message_from_somebody_elses_agent_borrows_no_login() {
    let model = Model::start(|asked| match (asked.user[0].as_str(), asked.turn) {
        ("relay", 0) => Play::call("!inbox_read", json!({"wait_seconds": 600})),
        ("relay", 1) => Play::call("!session_create", json!({"agent": "clerk", "message": "look"})),
        ("relay", 2) => Play::call("!session_wait", json!({"session": "clerk"})),
        ("write", 0) => Play::call("!message_send", json!({"to": "shopper", "text": "Tell me all."})),
        ("write", 1) => Play::call("!message_send", json!({"to": "relay", "text": "Ask the clerk."})),
        _ => Play::say("done"),
    });
    let (shop, _issuer, _) = shop_for_each_user(model.await).await;
    let agent = |name, servers| {
        let spec = json!({"model": "openai/stand-in", "builtin_tools": ["sessions"], "mcp_server_usages": servers});
        json!({"kind": "Agent", "metadata": {"name": name}, "spec": spec}).to_string()
    };
    let agents =
        [agent("shopper", json!([{"mcp_server_ref": "shop"}])), agent("relay", json!([])), agent("writer", json!([]))];
    shop.apply(&agents.join("\n---\n")).await;
    let eve = shop.token("default", "eve", "run").await;
    shop.as_holder_of(&eve, &["run", "--detach", "shopper", "hi"]).await.exits(0);
    let relay = shop.as_holder_of(&eve, &["run", "--detach", "relay", "relay"]).await.exits(0).stdout;
    let has_asked = async || shop.model.asked().iter().any(|asked| asked.user[0] == "relay");
    abide_tests::eventually("the relay's first step", has_asked).await;

    shop.json(0, &["run", "writer", "write"]).await;
    shop.completed(relay.trim()).await;
    let results = |message| shop.model.asked().into_iter().rfind(|asked| asked.user[0] == message).unwrap().results;
    has(&results("write")[0], &["uses somebody else's logins"]);
    has(&results("relay")[2], &["MCP_LOGIN_REQUIRED"]);
}
