//! A stand-in OAuth server, as strict as the strictest real ones: it demands PKCE, and each refresh token works once.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex, MutexGuard},
};

use abide_proto::id::Digest;
use axum::{
    Form, Json, Router,
    extract::{Query, State},
    http::StatusCode,
    response::{IntoResponse, Redirect, Response},
    routing::{get, post},
};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use serde_json::json;

use crate::{Gate, serve};

type Fields = BTreeMap<String, String>;

#[derive(Clone, Default)]
pub struct Issuer(Arc<Mutex<Books>>);

#[derive(Default)]
struct Books {
    url: String,
    resource: String,
    person: &'static str,
    /// Each code, with its PKCE challenge.
    codes: Fields,
    access_tokens: BTreeSet<String>,
    refresh_tokens: BTreeSet<String>,
    /// The grant of every request for a token, successful or not.
    grants: Vec<String>,
    refusals: usize,
    hold: Option<Gate>,
}

impl Issuer {
    pub async fn start(resource: &str) -> Self {
        let issuer = Self::default();
        let resource_metadata = async |State(issuer): State<Self>| {
            let books = issuer.books();
            Json(json!({"resource": books.resource, "authorization_servers": [books.url]}))
        };
        let metadata = async |State(issuer): State<Self>| {
            let url = issuer.books().url.clone();
            Json(json!({
                "issuer": url, "authorization_endpoint": format!("{url}/authorize"), "token_endpoint": format!("{url}/token"),
                "registration_endpoint": format!("{url}/register"), "code_challenge_methods_supported": ["S256"],
            }))
        };
        let router = Router::new()
            .route("/resource", get(resource_metadata))
            .route("/.well-known/oauth-authorization-server", get(metadata))
            .route("/register", post(async || Json(json!({"client_id": "abide", "redirect_uris": []}))))
            .route("/authorize", get(authorize))
            .route("/token", post(token));
        let url = serve(router.with_state(issuer.clone())).await;
        *issuer.books() = Books { url, resource: resource.into(), person: "ada", ..Books::default() };
        issuer
    }

    pub fn url(&self) -> String {
        self.books().url.clone()
    }

    /// Who sits at the browser from now on.
    pub fn sign_in(&self, person: &'static str) {
        self.books().person = person;
    }

    pub fn expire_access_tokens(&self) {
        self.books().access_tokens.clear();
    }

    pub fn revoke_all(&self) {
        self.expire_access_tokens();
        self.books().refresh_tokens.clear();
    }

    /// From now on, a new token waits at the gate.
    pub fn hold(&self) -> Gate {
        self.books().hold.insert(Gate::default()).clone()
    }

    pub fn grants(&self) -> Vec<String> {
        self.books().grants.clone()
    }

    /// How many requests the tool server has turned away.
    pub fn refusals(&self) -> usize {
        self.books().refusals
    }

    /// What the tool server answers to this `Authorization`, unless it is good.
    pub(crate) fn refusal(&self, authorization: &str) -> Option<Response> {
        let mut books = self.books();
        if books.access_tokens.contains(authorization.trim_start_matches("Bearer ")) {
            return None;
        }
        books.refusals += 1;
        let challenge = format!("Bearer resource_metadata=\"{}/resource\"", books.url);
        Some((StatusCode::UNAUTHORIZED, [("www-authenticate", challenge)]).into_response())
    }

    fn books(&self) -> MutexGuard<'_, Books> {
        self.0.lock().unwrap()
    }
}

async fn authorize(State(issuer): State<Issuer>, Query(query): Query<Fields>) -> Redirect {
    let code = format!("code-{}", query["state"]);
    issuer.books().codes.insert(code.clone(), query["code_challenge"].clone());
    Redirect::to(&format!("{}?code={code}&state={}", query["redirect_uri"], query["state"]))
}

async fn token(State(issuer): State<Issuer>, Form(form): Form<Fields>) -> Response {
    let (tokens, hold) = {
        let mut books = issuer.books();
        books.grants.push(form["grant_type"].clone());
        let proves = |challenge| {
            Digest::from_hash(&BASE64_URL_SAFE_NO_PAD.decode(challenge).unwrap())
                == Digest::of_bytes(form["code_verifier"].as_bytes())
        };
        let granted = match form["grant_type"].as_str() {
            "authorization_code" => books.codes.remove(&form["code"]).is_some_and(proves),
            "refresh_token" => books.refresh_tokens.remove(&form["refresh_token"]),
            _ => form["client_secret"] == "s3cr3t-of-the-client",
        };
        if !granted || form["resource"] != books.resource {
            return (StatusCode::BAD_REQUEST, Json(json!({"error": "invalid_grant"}))).into_response();
        }
        let (number, claims) =
            (books.grants.len(), BASE64_URL_SAFE_NO_PAD.encode(json!({"sub": books.person}).to_string()));
        let (access, refresh) = (format!("s3cr3t.{claims}.{number}"), format!("s3cr3t-refresh-{number}"));
        books.access_tokens.insert(access.clone());
        books.refresh_tokens.insert(refresh.clone());
        (
            json!({"token_type": "Bearer", "access_token": access, "refresh_token": refresh, "expires_in": 3600}),
            books.hold.clone(),
        )
    };
    if let Some(gate) = hold {
        gate.pass().await;
    }
    Json(tokens).into_response()
}
