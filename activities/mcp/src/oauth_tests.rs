//! Logins and refreshes against the stand-in for each provider. Every server is on loopback, and started by its test.

#[allow(dead_code, reason = "the end-to-end tests use the rest")]
#[path = "../../../tests/support/issuer.rs"]
mod issuer;

use std::{collections::HashMap, sync::Arc};

use abide_dispatch::{
    ConnectError,
    mcp_store::{LoginKey, LoginStore, ServerKey, StoredLogin},
};
use abide_egress::ReferralClient;
use abide_proto::{id::Digest, store_error::StoreResult};
use async_trait::async_trait;
use axum::{
    Json, Router,
    extract::State,
    http::StatusCode,
    routing::{get, post},
};
use issuer::{Issuer, IssuerKind};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::{
    Login,
    keyring::{Keyring, Refusal},
    oauth_http::REQUEST_LIMIT,
};

const REDIRECT: &str = "http://127.0.0.1:21433/callback";

/// The stand-in can hold its answers at a gate, which no test here does.
#[derive(Clone, Default)]
pub struct Gate {}

impl Gate {
    async fn pass(&self) {}
}

async fn serve(router: Router) -> String {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, router).into_future());
    url
}

/// This holds the login of one server, for one caller at a time.
#[derive(Default)]
struct MemoryStore {
    login: Mutex<Option<Value>>,
    issuers: Mutex<HashMap<String, String>>,
}

#[async_trait]
impl LoginStore for MemoryStore {
    fn keyed_digest(&self, value: &Value) -> Digest {
        Digest::of_json(value)
    }

    async fn login(&self, _: &LoginKey) -> StoreResult<StoredLogin<Value>> {
        Ok(StoredLogin { login: self.login.lock().clone(), version: 0, challenge: None })
    }

    async fn save_login(&self, _: &LoginKey, login: &Value, _: &str) -> StoreResult<()> {
        *self.login.lock() = Some(login.clone());
        Ok(())
    }

    async fn note_challenge(&self, _: &LoginKey, _: &str) -> StoreResult<()> {
        Ok(())
    }

    async fn claim_refresh(&self, _: &LoginKey, _: i64) -> StoreResult<bool> {
        Ok(true)
    }

    async fn end_refresh(&self, server: &LoginKey, _: i64, login: Option<&Value>) -> StoreResult<()> {
        match login {
            Some(login) => self.save_login(server, login, "").await,
            None => Ok(()),
        }
    }

    async fn oauth_issuer(&self, client: &Digest) -> StoreResult<Option<String>> {
        Ok(self.issuers.lock().get(client.as_str()).cloned())
    }

    async fn bind_oauth_issuer(&self, client: &Digest, issuer: &str) -> StoreResult<String> {
        Ok(self.issuers.lock().entry(client.to_string()).or_insert(issuer.into()).clone())
    }

    async fn replace_oauth_issuer(&self, client: &Digest, issuer: &str) -> StoreResult<()> {
        self.issuers.lock().insert(client.to_string(), issuer.into());
        Ok(())
    }
}

/// This is what an MCP server publishes about its authorization server, if anything.
type ResourceMetadata = Arc<Mutex<Option<Value>>>;

/// An MCP server, its authorization server, and abide's keyring for it.
struct Fixture {
    issuer: Issuer,
    keyring: Keyring,
    resource_metadata: ResourceMetadata,
}

impl Fixture {
    async fn start(kind: IssuerKind, auth: Value) -> Self {
        Self::start_at("127.0.0.1", kind, auth).await
    }

    async fn start_at(hostname: &str, kind: IssuerKind, auth: Value) -> Self {
        let resource_metadata = ResourceMetadata::default();
        let publish = async |State(metadata): State<ResourceMetadata>| {
            metadata.lock().clone().map(Json).ok_or(StatusCode::NOT_FOUND)
        };
        let router = Router::new()
            .route("/mcp", post(async || StatusCode::UNAUTHORIZED))
            .route("/.well-known/oauth-protected-resource/mcp", get(publish));
        let url = serve(router.with_state(resource_metadata.clone())).await.replace("127.0.0.1", hostname) + "/mcp";
        let issuer = Issuer::start_as(kind, &url).await;
        *resource_metadata.lock() = Some(issuer.resource_metadata());

        let key = ServerKey { org: "default".into(), slug: "shop".into() };
        let auth = serde_json::from_value(auth).unwrap();
        let keyring = Keyring::new(Arc::new(MemoryStore::default()), &key, &url, Some(&auth), &Default::default());
        Self { issuer, keyring, resource_metadata }
    }

    async fn log_in(&self) -> Result<(), String> {
        self.log_in_through(REDIRECT).await
    }

    /// The browser goes to the stand-in, and never to the redirect.
    async fn log_in_through(&self, redirect: &str) -> Result<(), String> {
        let login = Login::begin_for(&self.keyring, redirect, "ada").await?.unwrap();
        let browser = reqwest::Client::builder().redirect(reqwest::redirect::Policy::none()).tls_certs_only([]);
        let page = browser.build().unwrap().get(&login.authorization_url).send().await.unwrap();
        match page.headers().get("location") {
            Some(callback) => {
                // Another worker gets the login from the store.
                let login: Login = serde_json::from_str(&json!(login).to_string()).unwrap();
                login.finish(self.keyring.store.clone(), callback.to_str().unwrap(), "ada").await
            }
            None => Err(page.text().await.unwrap()),
        }
    }

    /// The MCP server refuses the current token, and has to accept the next.
    async fn refresh(&self) -> Result<(), ConnectError> {
        let token = self.keyring.token(None).await?.map(|token| token.secret);
        self.issuer.expire_access_tokens();
        let next = self.keyring.token(Some(Refusal { token, challenge: None, wants_scope: false })).await?;
        assert!(self.issuer.refusal(&next.unwrap().secret).is_none());
        Ok(())
    }

    fn last_login(&self, parameter: &str) -> String {
        self.issuer.logins().pop().unwrap().remove(parameter).unwrap_or_default()
    }
}

#[tokio::test]
async fn every_provider_renews_a_login_until_it_refuses_and_then_a_login_is_asked_for() {
    use IssuerKind::*;
    for kind in [Standard, Atlassian, GitHub, Entra, Google, Slack] {
        let fixture = Fixture::start(kind, json!({"client_id": "abide"})).await;
        // Google treats a person's second login differently.
        fixture.log_in().await.unwrap();
        fixture.log_in().await.unwrap();
        for _ in 0..2 {
            assert!(fixture.refresh().await.is_ok(), "{kind:?}");
        }

        fixture.issuer.revoke_all();
        for _ in 0..2 {
            assert!(matches!(fixture.refresh().await, Err(ConnectError::Login(_))), "{kind:?}");
        }
        assert_eq!(fixture.issuer.grants()[2..], ["refresh_token"; 3], "{kind:?}");
    }
}

#[tokio::test]
async fn a_login_outlasts_failures_of_the_token_endpoint_and_of_discovery() {
    let fixture = Fixture::start(IssuerKind::Slack, json!({"client_id": "abide"})).await;
    fixture.log_in().await.unwrap();
    let failures = [
        (StatusCode::OK, r#"{"ok": false, "error": "ratelimited"}"#, "ratelimited"),
        (StatusCode::BAD_GATEWAY, "<html></html>", "HTTP 502"),
    ];
    for (status, body, cause) in failures {
        fixture.issuer.fail_once(status, body);
        assert!(matches!(fixture.refresh().await, Err(ConnectError::Down(why)) if why.contains(cause)), "{cause}");
    }
    let published = fixture.resource_metadata.lock().take();
    assert!(matches!(fixture.refresh().await, Err(ConnectError::Down(_))));

    *fixture.resource_metadata.lock() = published;
    assert!(fixture.refresh().await.is_ok());
}

#[tokio::test]
async fn a_login_from_before_requested_scopes_were_saved_is_renewed() {
    let fixture = Fixture::start(IssuerKind::Entra, json!({"client_id": "abide"})).await;
    fixture.log_in().await.unwrap();
    let Keyring { store, key, .. } = &fixture.keyring;
    let mut login = store.login(key).await.unwrap().login.unwrap();
    login.as_object_mut().unwrap().remove("requested_scopes").unwrap();
    store.save_login(key, &login, "ada").await.unwrap();
    assert!(fixture.refresh().await.is_ok());
}

#[tokio::test]
async fn scope_hints_keep_offline_access_where_it_is_offered() {
    let hinted = async |kind, hints: &[&str]| {
        let fixture = Fixture::start(kind, json!({"client_id": "abide", "scope_hints": hints})).await;
        fixture.log_in().await.unwrap();
        fixture.log_in().await.unwrap();
        assert!(fixture.refresh().await.is_ok());
        (fixture.last_login("scope"), fixture.issuer.token_requests().pop().unwrap().remove("scope"))
    };
    let both = "api://shop/.default offline_access";
    assert_eq!(hinted(IssuerKind::Entra, &["api://shop/.default"]).await, (both.into(), Some(both.into())));
    assert_eq!(hinted(IssuerKind::Standard, &["orders"]).await, ("orders".into(), None));
    assert_eq!(hinted(IssuerKind::Google, &["orders", "offline_access"]).await, ("orders".into(), None));
}

#[tokio::test]
async fn scope_hints_keep_offline_access_that_only_the_mcp_server_lists() {
    let fixture = Fixture::start(IssuerKind::Atlassian, json!({"client_id": "abide", "scope_hints": ["read"]})).await;
    fixture.resource_metadata.lock().as_mut().unwrap()["scopes_supported"] = json!(["read", "write", "offline_access"]);
    fixture.log_in().await.unwrap();
    assert_eq!(fixture.last_login("scope"), "offline_access read");
}

#[tokio::test]
async fn entra_gives_client_credentials_a_token_for_the_default_scope() {
    let auth = json!({"grant": "client_credentials", "client_id": "abide", "client_secret": "s3cr3t-of-the-client"});
    let fixture = Fixture::start(IssuerKind::Entra, auth).await;
    assert!(fixture.refresh().await.is_ok());
    assert_eq!(fixture.issuer.token_requests()[0]["scope"], format!("{}/.default", fixture.keyring.url));
}

#[tokio::test]
async fn the_issuer_of_entra_may_be_named_as_common_by_its_placeholder_or_by_a_tenant() {
    let mut fixture = Fixture::start(IssuerKind::Entra, json!({"client_id": "abide", "client_secret": "s"})).await;
    let url = fixture.issuer.url();
    let placeholder = format!("{url}/{{tenantid}}/v2.0");
    let tenant = fixture.issuer.tenant_url();
    for (chosen, saved) in
        [(&format!("{url}/common/v2.0"), &placeholder), (&placeholder, &placeholder), (&tenant, &tenant)]
    {
        fixture.keyring.auth.issuer = Some(chosen.clone());
        fixture.log_in().await.unwrap();
        assert!(fixture.refresh().await.is_ok(), "{chosen}");
        assert_eq!(fixture.keyring.stored().await.unwrap().login.unwrap().credentials.issuer.as_ref(), Some(saved));
    }
    fixture.keyring.auth.issuer = Some(format!("{url}/another"));
    assert!(fixture.log_in().await.unwrap_err().contains("`auth.issuer` is"));
}

#[tokio::test]
async fn metadata_that_claims_another_issuer_gets_nothing_of_that_issuer() {
    let mut fixture = Fixture::start(IssuerKind::Standard, json!({"client_id": "abide", "client_secret": "s"})).await;
    let real = Issuer::start(&fixture.keyring.url).await;
    fixture.issuer.change_metadata("issuer", real.url().into());
    assert!(fixture.log_in().await.unwrap_err().contains("set `auth.issuer`"));

    fixture.keyring.auth.issuer = Some(real.url());
    fixture.log_in().await.unwrap();
    assert_eq!(real.grants(), ["authorization_code"]);
    assert!(fixture.issuer.grants().is_empty());

    // The owner trusts the server that is named. It still does not get the other's refresh token.
    fixture.keyring.auth.issuer = Some(fixture.issuer.url());
    assert!(matches!(fixture.refresh().await, Err(ConnectError::Login(_))));
    fixture.log_in().await.unwrap();
    assert_eq!(fixture.issuer.grants(), ["authorization_code"]);
}

#[tokio::test]
async fn a_redirect_is_sent_as_it_is_given() {
    let slack = Fixture::start(IssuerKind::Slack, json!({"client_id": "abide"})).await;
    slack.issuer.register_redirect("http://localhost:3118");
    assert!(slack.log_in().await.unwrap_err().contains("did not match"));
    slack.log_in_through("http://localhost:3118").await.unwrap();

    let registering = Fixture::start(IssuerKind::Standard, json!({})).await;
    registering.log_in_through("https://login.example/back").await.unwrap();
}

#[tokio::test]
async fn the_shipped_metadata_document_is_the_client_where_it_is_taken() {
    let document: Value = include_str!("../../../deploy/oauth-client.json").parse().unwrap();
    let url = document["client_id"].as_str().unwrap();
    let mut fixture = Fixture::start(IssuerKind::Standard, json!({"client_metadata_url": url})).await;
    for redirect in document["redirect_uris"].as_array().unwrap() {
        fixture.issuer.register_redirect(redirect.as_str().unwrap());
    }
    fixture.log_in().await.unwrap();
    assert_eq!(fixture.last_login("client_id"), "abide");

    fixture.issuer.change_metadata("client_id_metadata_document_supported", true.into());
    fixture.log_in_through("http://127.0.0.1:50000/callback").await.unwrap();
    assert!(fixture.refresh().await.is_ok());
    assert_eq!(fixture.issuer.token_requests().pop().unwrap()["client_id"], url);

    for url in ["http://a.example/c", "https://a.example", "https://a.example/b/../c", "https://me@a.example/c"] {
        fixture.keyring.auth.client_metadata_url = Some(url.into());
        assert!(fixture.log_in().await.unwrap_err().contains("must be an https URL"), "{url}");
    }
}

/// rmcp refuses the stand-in's address for a server with this name, as it refuses a private one.
#[tokio::test]
async fn a_server_with_an_inner_name_finds_an_authorization_server_at_an_inner_address() {
    let fixture = Fixture::start_at("tools.corp.test", IssuerKind::Standard, json!({})).await;
    let url = fixture.keyring.url.parse().unwrap();
    let client = ReferralClient::for_server_at(&url, vec![[127, 0, 0, 1].into()], REQUEST_LIMIT);
    let mut discovery = fixture.keyring.discover_with(client, None).await.unwrap();
    assert_eq!(discovery.metadata.issuer, Some(fixture.issuer.url()));
    discovery.manager.register_client("abide", REDIRECT, &[]).await.unwrap();
}

#[tokio::test]
async fn a_login_is_finished_only_at_the_authorization_server_that_it_began_with() {
    for change in ["server", "issuer", "token endpoint"] {
        let fixture = Fixture::start(IssuerKind::Standard, json!({"client_id": "abide"})).await;
        let login = Login::begin_for(&fixture.keyring, REDIRECT, "ada").await.unwrap().unwrap();
        let callback = format!("{REDIRECT}?code=any&state={}", login.state());
        let other = Issuer::start(&fixture.keyring.url).await;
        if change == "token endpoint" {
            fixture.issuer.change_metadata("token_endpoint", json!(format!("{}/token", other.url())));
        } else {
            *fixture.resource_metadata.lock() = Some(other.resource_metadata());
        }
        if change == "issuer" {
            // The code would go to the right place, but a later refresh would go wherever the other issuer says.
            other.change_metadata("token_endpoint", json!(format!("{}/token", fixture.issuer.url())));
        }
        let refusal = login.finish(fixture.keyring.store.clone(), &callback, "ada").await.unwrap_err();
        assert!(refusal.contains("another authorization server"), "{change}: {refusal}");
        assert!(other.grants().is_empty() && fixture.issuer.grants().is_empty(), "{change}");
    }
}
