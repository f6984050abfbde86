//! Whom the console lets in. Its pages are tested in a browser, in interop.

use std::{fs, os::unix::fs::PermissionsExt};

use abide_tests::{Stack, eventually};
use reqwest::{Client, Method, RequestBuilder, StatusCode};
use serde_json::json;

use crate::{
    coder::{Coder, has, in_turn, write},
    flows::text,
    shop::{Shop, calls, charge},
};

struct Visit {
    address: String,
    key: String,
}

impl Visit {
    async fn as_owner(stack: &Stack) -> Self {
        let link = stack.json(0, &["console"]).await;
        Self::by(Client::new().get(text(&link["url"]))).await.expect("the link signs in")
    }

    async fn with_token(&self, token: &str) -> Option<Self> {
        Self::by(self.request(Method::POST, "/sign-in").body(format!("token={token}"))).await
    }

    async fn by(request: RequestBuilder) -> Option<Self> {
        let response = request.send().await.unwrap();
        let address = response.url().origin().ascii_serialization();
        assert!(!response.headers().contains_key("set-cookie"), "every port of this host would be sent it");
        let key = response.text().await.unwrap().split("data-key=\"").nth(1)?.split('"').next()?.into();
        Some(Self { address, key })
    }

    /// From the console's own page, with no credential.
    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let request = Client::new().request(method, format!("{}{path}", self.address));
        request.header("origin", &self.address).header("content-type", "application/x-www-form-urlencoded")
    }

    async fn get(&self, path: &str) -> (u16, String) {
        answer(self.request(Method::GET, path).header("abide-key", &self.key)).await
    }

    async fn post(&self, path: &str, form: &str) -> (u16, String) {
        answer(self.request(Method::POST, path).header("abide-key", &self.key).body(form.to_owned())).await
    }
}

async fn answer(request: RequestBuilder) -> (u16, String) {
    let response = request.send().await.unwrap();
    has(response.headers()["content-security-policy"].to_str().unwrap(), &["default-src 'none'; script-src 'self';"]);
    (response.status().as_u16(), response.text().await.unwrap())
}

#[tokio::test]
async fn nothing_works_without_a_sign_in_from_elsewhere_or_under_another_name() {
    let shop = Shop::playing([calls([charge(1)])]).await;
    let run = shop.run(&[]).await;
    let (approval, visit) = (shop.approvals(&run).await.remove(0), Visit::as_owner(&shop).await);
    let pages = "/ /runs /runs/RUN /runs/RUN/review /runs/RUN/events/1 /runs/RUN/stream?after=0 /runs/RUN/artifact?name=a \
                 /operations /cost /servers /plugins";
    let actions = "/approvals/APPROVAL /questions/1 /operations/1 /runs/RUN /runs/RUN/review /sign-out";
    let routes = [(Method::GET, pages), (Method::POST, actions)];
    let key = ("abide-key", &*visit.key);
    let cookie = format!("abide-{}={}", visit.address.rsplit(':').next().unwrap(), visit.key);
    let owners_token = std::fs::read_to_string(shop.home().join("keys/api.token")).unwrap();

    for (method, path) in routes.iter().flat_map(|(method, paths)| paths.split(' ').map(move |path| (method, path))) {
        let path = path.replace("RUN", &run).replace("APPROVAL", &approval);
        let status = async |headers: &[(&'static str, &str)]| {
            let headers = headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
            let request = visit.request(method.clone(), &path).body("decision=approved&command=cancel&happened=true");
            answer(request.headers(headers.collect())).await.0
        };
        assert_eq!(status(&[]).await, 401, "{path}");
        assert_eq!(status(&[("abide-key", owners_token.trim())]).await, 401, "{path}");
        assert_eq!(status(&[key, ("host", "elsewhere.example")]).await, 421, "{path}");
        assert_eq!(status(&[key, ("origin", "http://127.0.0.1:1")]).await, 403, "{path}");
        assert_eq!(status(&[key, ("sec-fetch-site", "same-site")]).await, 403, "{path}");
        assert_eq!(status(&[("cookie", &cookie)]).await, 401, "{path}");
    }
    assert!(visit.with_token(&visit.key).await.is_none());
    assert_eq!(shop.approvals(&run).await, [&*approval]);

    has(&visit.get("/").await.1, &["Charge 1"]);
    assert_eq!(visit.post(&format!("/approvals/{approval}"), "decision=approved").await.0, 200);
    shop.completed(&run).await;
    assert_eq!(shop.logged(&run, "approval_decided", "by").await, ["ada"]);
    for page in ["/runs", &format!("/runs/{run}"), "/cost"] {
        has(&visit.get(page).await.1, &["clerk"]);
    }
    has(&visit.get(&format!("/runs/{run}")).await.1, &["0 cached, 300 uncached", "Last request", " definitions"]);
    has(&visit.get("/cost?by=customer&since=&until=").await.1, &["(none)", "unknown", "models.toml"]);
    has(&visit.get("/runs?agent=clerk&metadata=&reason=&since=2020-01-01&until=").await.1, &[&run]);
    has(&visit.get("/runs?metadata=customer%3D7").await.1, &["No such runs"]);
    has(&visit.get("/servers").await.1, &["charge", "needs approval"]);
    has(&visit.get("/runs?state=asleep").await.1, &["<h1>Not found</h1>"]);
}

#[tokio::test]
async fn a_link_signs_in_once_and_a_sign_in_outlives_the_worker_until_it_is_ended() {
    let shop = Shop::playing([]).await;
    let browser = shop.script("browser", "echo \"$@\" > arguments.tmp && mv arguments.tmp arguments");
    let link = shop.abide_with(&[("BROWSER", browser.to_str().unwrap())], &["console"]).await.exits(0).stdout;

    // The browser's only argument is a private file, which holds the link.
    let arguments = shop.folder().join("arguments");
    eventually("the browser", async || arguments.exists()).await;
    let redirect_file = fs::read_to_string(&arguments).unwrap().trim().to_owned();
    assert_eq!(fs::metadata(&redirect_file).unwrap().permissions().mode() & 0o777, 0o600);
    has(&fs::read_to_string(&redirect_file).unwrap(), &[&format!("0;url={}", link.trim())]);

    let visit = Visit::by(Client::new().get(link.trim())).await.unwrap();
    let again = reqwest::get(link.trim()).await.unwrap();
    assert_eq!(again.status(), StatusCode::UNAUTHORIZED);
    has(&again.text().await.unwrap(), &["This link has been used"]);

    let late = shop.json(0, &["console"]).await;
    sqlx::query("UPDATE sign_ins SET expires_at = 0 WHERE NOT redeemed")
        .execute(&mut shop.database().await)
        .await
        .unwrap();
    assert!(Visit::by(Client::new().get(text(&late["url"]))).await.is_none());

    shop.kill_worker().await;
    assert_eq!(shop.json(0, &["up"]).await["console_address"], json!(visit.address));
    assert_eq!(visit.get("/").await.0, 200);
    assert_eq!(visit.post("/sign-out", "").await.0, 200);
    assert_eq!(visit.get("/").await.0, 401);

    shop.reconfigure_worker("[console]\nlisten = '0.0.0.0:0'").await;
    has(&shop.abide(&["up"]).await.exits(1).stderr, &["sign-ins would travel in the clear"]);
    shop.reconfigure_worker("mode = 'cloud'").await;
    has(&shop.abide(&["console"]).await.exits(1).stderr, &["serves no console"]);
}

#[tokio::test]
async fn an_artifact_is_saved_and_never_shown() {
    let publish = ("!publish_artifact", json!({"path": "a page.html"}));
    let coder = Coder::playing(in_turn([write("a page.html", "<script>1</script>"), publish])).await;
    let run = coder.run(&["--approve-all"]).await;
    coder.completed(&run).await;
    let (visit, link) = (Visit::as_owner(&coder).await, format!("/runs/{run}/artifact?name=a%20page%2Ehtml"));
    has(&visit.get(&format!("/runs/{run}")).await.1, &[&link]);

    let response = visit.request(Method::GET, &link).header("abide-key", &visit.key).send().await.unwrap();
    assert_eq!(response.headers()["content-type"], "application/octet-stream");
    assert_eq!(response.headers()["content-disposition"], "attachment; filename*=UTF-8''a%20page%2Ehtml");
    assert_eq!(response.text().await.unwrap(), "<script>1</script>");
}

#[tokio::test]
async fn a_tokens_permissions_and_organisation_hold() {
    let shop = Shop::playing([calls([charge(1)])]).await;
    let run = shop.run(&[]).await;
    let (page, decide) = (format!("/runs/{run}"), format!("/approvals/{}", shop.approvals(&run).await[0]));
    let owner = Visit::as_owner(&shop).await;
    let with = async |org, permissions| owner.with_token(&shop.token(org, "bo", permissions).await).await;
    assert!(with("default", "apply").await.is_none());

    let reader = with("default", "read").await.unwrap();
    let shown = reader.get(&page).await.1;
    assert!(shown.contains("Charge 1") && !shown.contains("name=\"decision\"") && !shown.contains("name=\"command\""));
    assert_eq!(reader.post(&decide, "decision=approved").await.0, 403);
    assert_eq!(reader.post(&page, "command=cancel").await.0, 403);

    let stranger = with("rival", "admin").await.unwrap();
    for path in ["/", "/runs", "/cost", "/servers"] {
        has(&stranger.get(path).await.1, &["class=\"empty\""]);
    }
    for path in ["", "/review", "/events/1"] {
        assert_eq!(stranger.get(&format!("{page}{path}")).await.0, 404);
    }
    assert_eq!(stranger.get(&format!("{page}/stream?after=0")).await.1, "");
    assert_eq!(stranger.post(&decide, "decision=approved").await.0, 404);
    assert_eq!(stranger.post(&page, "command=cancel").await.0, 404);

    let token = shop.json(0, &["token", "create", "cy", "--permissions", "approve"]).await;
    let approver = owner.with_token(text(&token["secret"])).await.unwrap();
    let stream = approver.request(Method::GET, &format!("{page}/stream?after=0")).header("abide-key", &approver.key);
    let stream = stream.send().await.unwrap();
    assert_eq!(approver.post(&page, "command=cancel").await.0, 403);
    assert_eq!(approver.post(&decide, "decision=rejected").await.0, 200);
    shop.completed(&run).await;
    assert_eq!(shop.logged(&run, "approval_decided", "by").await, ["cy"]);

    shop.abide(&["token", "revoke", text(&token["id"])]).await.exits(0);
    assert_eq!(approver.get("/").await.0, 401);
    abide_tests::within("the end of the stream", stream.text()).await.unwrap();
}

#[tokio::test]
async fn rejecting_all_from_a_page_that_is_out_of_date_says_what_stands() {
    let coder = Coder::playing(in_turn([write("a.txt", "1"), write("b.txt", "2"), write("c.txt", "3")])).await;
    let run = coder.run_in_repo().await;
    coder.changes(&run).await;
    let owner = Visit::as_owner(&coder).await;
    let page = format!("/runs/{run}/review");
    let reject_all = async || {
        let shown = owner.get(&page).await.1;
        let field =
            |name: &str| shown.split(&format!("name=\"{name}\" value=\"")).nth(1).unwrap().split('"').next().unwrap();
        format!("decision=rejected&set={}&decided={}", field("set"), field("decided"))
    };
    let out_of_date = reject_all().await;
    coder.abide(&["review", &run, "--approve", "a.txt"]).await.exits(0);
    let (status, refusal) = owner.post(&page, &out_of_date).await;
    assert_ne!(status, 200);
    has(&refusal, &["a.txt", "was already approved by ada", "nothing was decided"]);

    // The files of a run that is cancelled meanwhile can still be decided here.
    coder.abide(&["cancel", &run]).await.exits(0);
    assert_eq!(owner.post(&page, &reject_all().await).await.0, 200);
    assert_eq!(coder.shell("cd repo; cat *").await, "1two\n");
}

#[tokio::test]
async fn a_sign_in_has_its_tokens_limits_and_is_offered_only_the_controls_that_it_may_use() {
    let shop = Shop::playing([calls([charge(1)])]).await;
    let run = shop.run(&[]).await;
    shop.approvals(&run).await;
    let owner = Visit::as_owner(&shop).await;
    let page = format!("/runs/{run}");
    for (grant, status, has_controls) in [
        ("ada --permissions run", 200, true),
        ("bob --permissions run", 200, false),
        ("bob --permissions run,control-others", 200, true),
        ("bob --permissions run,control-others --agents other", 404, false),
    ] {
        let create: Vec<_> = ["token", "create"].into_iter().chain(grant.split(' ')).collect();
        let visit = owner.with_token(text(&shop.json(0, &create).await["secret"])).await.expect(grant);
        let (actual, body) = visit.get(&page).await;
        assert_eq!(actual, status, "{grant}");
        assert_eq!(body.contains("id=\"controls\""), has_controls, "{grant}");
        assert_eq!(visit.get("/runs").await.1.contains(&run), status == 200, "{grant}");
    }
}
