//! The API over HTTP.

use abide_tests::{Authority, Gate, Model, Play, eventually};
use reqwest::{Certificate, Method, Version};
use serde_json::{Value, json};

use crate::{
    http_api::{HttpApi, answer},
    shop::{Shop, calls, charge},
};

/// A double would round this.
const LARGE_ID: u64 = 9_007_199_254_740_993;

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

/// Reads a session's messages, one page for each.
async fn conversation(api: &HttpApi, session: &str) -> Vec<String> {
    let mut lines = Vec::new();
    let mut cursor = String::new();
    loop {
        let page = api.get(&format!("/v1/sessions/{session}/messages?limit=1{cursor}"), 200).await;
        let messages = page["messages"].as_array().unwrap();
        lines.extend(messages.iter().map(|message| format!("{}: {}", text(&message["role"]), text(&message["text"]))));
        match page["next_cursor"].as_str() {
            Some(next) => cursor = format!("&cursor={next}"),
            None => return lines,
        }
    }
}

#[tokio::test]
async fn a_run_is_started_followed_across_a_restart_approved_and_continued() {
    let rest_of_answer = Gate::default();
    let gate = rest_of_answer.clone();
    let model = Model::start(move |asked| match (asked.user.len(), asked.results.len()) {
        (1, 0) if asked.user[0] == "Charge it." => calls([charge(LARGE_ID)]),
        (1, 1) => Play::Pause("It is ", gate.clone(), "charged."),
        _ => Play::say("Hello."),
    });
    let shop = Shop::with(model.await).await;
    // Only a worker from `abide up` has providers' keys of its own.
    shop.abide(&["down"]).await.exits(0);
    let api = HttpApi::of(&shop).await;
    let start = |message: &str| {
        let request = api.request(Method::POST, "/v1/runs").header("Idempotency-Key", "order-7");
        request.json(&json!({"name": "clerk", "message": message}))
    };
    let run = answer(start("Charge it."), 200).await;
    let id = text(&run["id"]);
    assert_eq!(answer(start("Charge it."), 200).await["id"], id);
    answer(start("Charge another."), 409).await;

    let mut before = api.follow(id, None).await;
    let approval = before.until("/run/waiting/approvals/0").await;
    assert_eq!(approval["arguments"]["n"], LARGE_ID);
    shop.abide(&["down"]).await.exits(0);
    assert_eq!(HttpApi::of(&shop).await.address, api.address);
    let mut after = api.follow(id, before.ids.last().copied()).await;

    let decision = |verb: &str| format!("/v1/approvals/{}/{verb}", text(&approval["id"]));
    let reader = api.with_token(&shop.token("default", "bob", "read").await);
    assert_eq!(reader.post(&decision("approve"), json!({}), 403).await["code"], "PERMISSION_DENIED");
    assert_eq!(answer(api.request(Method::POST, &decision("approve")), 200).await["id"], approval["id"]);
    api.post(&decision("reject"), json!({"comment": "No."}), 409).await;
    assert!("It is ".starts_with(text(&after.until("/delta/text").await)));
    rest_of_answer.open();
    assert_eq!(after.last().await["run"]["state"], "completed");
    let all_ids: Vec<_> = (1..=shop.events(id).await.len() as u64).collect();
    assert_eq!([before.ids, after.ids].concat(), all_ids);
    assert_eq!(api.get(&format!("/v1/runs/{id}"), 200).await["output"], "It is charged.");
    assert_eq!(shop.tools.charges(), [LARGE_ID]);

    let session = text(&run["session"]);
    let second = api.post(&format!("/v1/sessions/{session}/messages"), json!({"message": "Thanks."}), 200).await;
    api.follow(text(&second["id"]), None).await.last().await;
    let said = ["user: Charge it.", "assistant: It is charged.", "user: Thanks.", "assistant: Hello."];
    assert_eq!(conversation(&api, session).await, said);
    assert_eq!(api.get(&format!("/v1/sessions/{session}"), 200).await["latest_run"]["id"], second["id"]);
    let fork = api.post("/v1/runs", json!({"name": "clerk", "fork": {"run": second["id"]}}), 200).await;
    api.follow(text(&fork["id"]), None).await.last().await;
    assert_eq!(conversation(&api, text(&fork["session"])).await, said);
    let newest = api.get("/v1/sessions?limit=1&agent=clerk", 200).await;
    let older = api.get(&format!("/v1/sessions?agent=clerk&cursor={}", text(&newest["next_cursor"])), 200).await;
    assert_eq!([&newest["sessions"][0]["id"], &older["sessions"][0]["id"]], [&fork["session"], &run["session"]]);
    assert!(older["next_cursor"].is_null() && older["sessions"][1].is_null());

    let minted = api.post("/v1/end-user-tokens", json!({"end_user": "ann", "agents": ["clerk"]}), 200).await;
    let ann = api.with_token(text(&minted["secret"]));
    let own = ann.post("/v1/runs", json!({"name": "clerk", "message": "Hi."}), 200).await;
    let own_messages = format!("/v1/sessions/{}/messages", text(&own["session"]));
    let next = ann.post(&own_messages, json!({"message": "Hi again."}), 200).await;
    ann.follow(text(&next["id"]), None).await.last().await;
    assert_eq!(conversation(&ann, text(&own["session"])).await.len(), 4);
    let listed = ann.get("/v1/sessions", 200).await;
    assert!(listed["sessions"][0]["id"] == own["session"] && listed["sessions"][1].is_null(), "{listed}");
    assert!(listed["sessions"][0]["latest_run"]["model"].is_null());
    ann.get(&format!("/v1/sessions/{session}"), 404).await;
    ann.get(&format!("/v1/sessions/{session}/messages"), 404).await;
    ann.post(&format!("/v1/sessions/{session}/messages"), json!({"message": "Hi."}), 404).await;

    api.with_token("abide_unknown").get("/v1/runs", 401).await;
    answer(api.client.get(format!("{}/v1/runs", api.address)), 401).await;
    api.get("/v1/nothing", 404).await;
    api.get("/v1/apply", 405).await;
    answer(api.request(Method::GET, "/v1/runs").header("Host", "shop.example"), 421).await;
    answer(preflight(&api), 403).await;
}

#[tokio::test]
async fn a_stream_resumes_on_another_worker_and_a_queued_run_shows_each_wait_ahead_of_it() {
    let model = Model::start(|asked| match (asked.user.len(), asked.results.len()) {
        (1, done @ (0 | 1)) => calls([charge(done as u64 + 1)]),
        _ => Play::say("Done."),
    });
    let shop = Shop::with(model.await).await;
    shop.reconfigure_worker("http.listen = '127.0.0.1:0'").await;
    let first = HttpApi::of(&shop).await;
    let (_worker, socket) = shop.another_worker("second.sock").await;
    let at_second = [("ABIDE_ADDRESS", socket.as_str()), ("ABIDE_TOKEN", first.token.as_str())];
    let status = shop.abide_with(&at_second, &["status", "--json"]).await.exits(0).json();
    let second = HttpApi { address: text(&status["http"]).into(), ..first.clone() };
    assert_ne!(first.address, second.address);

    let run = first.post("/v1/runs", json!({"name": "clerk", "message": "Charge twice."}), 200).await;
    let mut before = first.follow(text(&run["id"]), None).await;
    let approval = before.until("/run/waiting/approvals/0/id").await;
    let mut after = second.follow(text(&run["id"]), before.ids.last().copied()).await;
    let messages = format!("/v1/sessions/{}/messages", text(&run["session"]));
    let queued = second.post(&messages, json!({"message": "Thanks."}), 200).await;
    let mut behind = second.follow(text(&queued["id"]), None).await;
    assert_eq!(behind.until("/run/waiting/approvals/0/id").await, approval);

    first.post(&format!("/v1/approvals/{}/approve", text(&approval)), json!({}), 200).await;
    let next_approval = behind.until("/run/waiting/approvals/0/id").await;
    first.post(&format!("/v1/approvals/{}/approve", text(&next_approval)), json!({}), 200).await;
    assert_eq!(after.last().await["run"]["state"], "completed");
    let all_ids: Vec<_> = (1..=shop.events(text(&run["id"])).await.len() as u64).collect();
    assert_eq!([before.ids, after.ids].concat(), all_ids);
    assert_eq!(behind.last().await["run"]["state"], "completed");
    assert_eq!(shop.tools.charges(), [1, 2]);
}

fn preflight(api: &HttpApi) -> reqwest::RequestBuilder {
    api.client
        .request(Method::OPTIONS, format!("{}/v1/runs", api.address))
        .header("Origin", "https://shop.example")
        .header("Access-Control-Request-Method", "POST")
        .header("Access-Control-Request-Headers", "authorization,idempotency-key")
}

#[tokio::test]
async fn a_worker_in_cloud_mode_serves_listed_origins_over_tls_within_each_tokens_limits() {
    let shop = Shop::playing([calls([charge(1)]), Play::say("Charged.")]).await;
    let run = shop.run(&[]).await;
    let approval = shop.approvals(&run).await.remove(0);
    let authority = std::fs::read(Authority::generate().install(&shop)).unwrap();
    shop.reconfigure_worker(
        "mode = 'cloud'
         egress.allow = ['127.0.0.1']
         api = {tls_cert = 'cert.pem', tls_key = 'key.pem'}
         [http]
         listen = '127.0.0.1:0'
         cors_origins = ['https://Shop.example/']
         max_body_mb = 1
         max_streams = 1
         requests_per_second = 20",
    )
    .await;
    let client = reqwest::Client::builder().tls_certs_only([Certificate::from_pem(&authority).unwrap()]);
    let owner = HttpApi { client: client.build().unwrap(), ..HttpApi::of(&shop).await };
    assert!(owner.address.starts_with("https://"));
    owner.get("/v1/runs", 401).await;
    let ada = owner.with_token(&shop.token("default", "ada", "run,approve").await);
    let bob = owner.with_token(&shop.token("default", "bob", "read").await);

    let allowed = preflight(&ada).send().await.unwrap();
    assert_eq!(allowed.version(), Version::HTTP_2);
    assert_eq!(allowed.headers()["access-control-allow-headers"], "authorization,idempotency-key");
    for (origin, is_listed) in [("https://shop.example", true), ("https://other.example", false)] {
        let response = ada.request(Method::GET, "/v1/runs/00000000").header("Origin", origin).send().await.unwrap();
        assert_eq!(response.headers().contains_key("access-control-allow-origin"), is_listed);
    }

    let long_start = |bytes| json!({"name": "nobody", "message": "a".repeat(bytes)});
    assert_eq!(ada.post("/v1/runs", long_start(1 << 20), 413).await["code"], "BODY_TOO_LARGE");
    ada.post("/v1/runs", long_start(100 << 10), 404).await;
    owner.post("/v1/runs", long_start(100 << 10), 401).await;

    let events = format!("/v1/runs/{run}/events");
    let unread = bob.follow(&run, None).await;
    assert_eq!(bob.get(&events, 429).await["code"], "TOO_MANY_STREAMS");
    let mut followed = ada.follow(&run, None).await;
    ada.post(&format!("/v1/approvals/{approval}/skip"), json!({}), 200).await;
    assert_eq!(followed.last().await["run"]["state"], "completed");
    drop(unread);
    let status_of = async |path: &str| bob.request(Method::GET, path).send().await.unwrap().status();
    eventually("room for a stream", async || status_of(&events).await == 200).await;

    let statuses = futures::future::join_all((0..100).map(|_| status_of("/v1/status"))).await;
    assert!(statuses.iter().any(|status| *status == 429) && statuses.iter().any(|status| *status == 200));
    ada.get("/v1/status", 200).await;
}
