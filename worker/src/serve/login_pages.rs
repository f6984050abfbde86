//! The pages on which a user gives a waiting run their own login to a server.
//!
//! 1. A page of a listed origin posts the user's token to the question's link. Without such a page, the link shows a form.
//! 2. The API begins the login if the token is that of the user who was asked. The browser gets the login's secret as a
//!    cookie, and goes to the authorization server.
//! 3. The callback finishes the login if it comes with that cookie.

use std::sync::Arc;

use abide_api::BeginRequestedLoginRequest;
use abide_http::{ApiClient, ApiError, BrowserBinding, Gateway};
use abide_service::{Api, BrowserCallback};
use abide_store::PENDING_LOGIN_LIFETIME;
use axum::{
    Extension, Form, Router,
    extract::{DefaultBodyLimit, FromRequestParts, Path, RawQuery, State, rejection::FormRejection},
    http::{
        HeaderMap, StatusCode,
        header::{AUTHORIZATION, CONTENT_SECURITY_POLICY, REFERRER_POLICY, SET_COOKIE},
        request::Parts,
    },
    response::{IntoResponse, Redirect, Response},
    routing::get,
};
use maud::{DOCTYPE, Markup, html};
use serde::Deserialize;
use tonic::Status;

const MAX_FORM_BYTES: usize = 16 << 10;

/// `address` is the one at which browsers reach the worker.
pub fn routes(api: Api, address: &str, cors_origins: &[String]) -> Router<Gateway> {
    Router::new()
        .route("/login/{question}", get(async || token_form()).post(begin))
        .route("/login/callback/{org}/{server}", get(finish))
        .layer(DefaultBodyLimit::max(MAX_FORM_BYTES))
        .layer(Extension(Arc::new(BrowserBinding::new(address, cors_origins))))
        .layer(Extension(Arc::new(api)))
}

#[derive(Deserialize)]
struct TokenForm {
    token: String,
}

async fn begin(
    State(gateway): State<Gateway>,
    Extension(binding): Extension<Arc<BrowserBinding>>,
    Path(question): Path<String>,
    mut request: Parts,
    form: Result<Form<TokenForm>, FormRejection>,
) -> Result<Response, ErrorPage> {
    if !binding.allows(&request.headers) {
        return Err(Status::permission_denied("the page that sent you here is not named in `http.cors_origins`").into());
    }
    let token = form.ok().and_then(|form| format!("Bearer {}", form.token.trim()).parse().ok());
    request.headers.insert(AUTHORIZATION, token.ok_or(Status::unauthenticated("the form has no `token`"))?);
    let client = ApiClient::from_request_parts(&mut request, &gateway).await.map_err(ErrorPage)?;
    let request = BeginRequestedLoginRequest { question, ..Default::default() };
    let begun = client.api().begin_requested_login(request).await?.into_inner();
    let cookie = binding.cookie(&begun.org, &begun.server, &begun.secret, PENDING_LOGIN_LIFETIME);
    Ok(([(SET_COOKIE, cookie)], Redirect::to(&begun.authorization_url)).into_response())
}

async fn finish(
    Extension(api): Extension<Arc<Api>>,
    Extension(binding): Extension<Arc<BrowserBinding>>,
    Path((org, server)): Path<(String, String)>,
    RawQuery(query): RawQuery,
    headers: HeaderMap,
) -> Result<Response, ErrorPage> {
    let secret = binding.secret_in(&headers, &org, &server);
    let callback = BrowserCallback { org, server: server.clone(), query: query.unwrap_or_default(), secret };
    api.finish_login_in_browser(callback).await?;
    Ok(page("You are logged in", html! { p { "Your account at " (server) " is connected. You can close this page." } }))
}

fn token_form() -> Response {
    let body = html! {
        p { "This link works only for the person who was asked. If you were asked in an app, log in from there." }
        form method="post" autocomplete="off" {
            p { label { "Or enter your own abide token " input type="password" name="token" required; } }
            p { "Never enter a token that belongs to somebody else: they could then use your account." }
            button { "Log in" }
        }
    };
    page("Log in", body)
}

struct ErrorPage(ApiError);

impl From<Status> for ErrorPage {
    fn from(status: Status) -> Self {
        Self(status.into())
    }
}

impl IntoResponse for ErrorPage {
    fn into_response(self) -> Response {
        let ApiError { status, message, .. } = self.0;
        let message = match status {
            StatusCode::UNAUTHORIZED => "the token is missing, or no longer in force",
            _ if status.is_server_error() => {
                tracing::warn!(message, "a login in a browser has failed");
                "something has gone wrong; try again"
            }
            _ => &message,
        };
        (status, page("You are not logged in", html! { p { "Sorry, " (message) "." } })).into_response()
    }
}

fn page(title: &str, body: Markup) -> Response {
    let headers = [
        (CONTENT_SECURITY_POLICY, "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'"),
        // With `no-referrer`, a browser would withhold the origin of our own form.
        (REFERRER_POLICY, "same-origin"),
    ];
    let document = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta name="color-scheme" content="light dark";
                title { (title) }
            }
            body style="font: 1rem/1.5 system-ui; max-width: 34rem; margin: 4rem auto; padding: 0 1rem" { h1 { (title) } (body) }
        }
    };
    (headers, document).into_response()
}
