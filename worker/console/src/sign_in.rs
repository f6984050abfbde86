//! Handles signing in with a link or a token, and signing out.

use abide_api::{CreateSignInRequest, EndSignInRequest, RedeemSignInRequest};
use abide_proto::id::RunId;
use axum::{
    Form,
    extract::{Query, State},
    http::StatusCode,
    response::{IntoResponse, Response},
};
use maud::html;
use serde::Deserialize;
use tonic::{Code, Status};

use crate::{Console, Result, document, user::FormClient};

pub fn sign_in_link(address: &str, code: &str, run: Option<RunId>) -> String {
    format!("{address}/sign-in?code={code}{}", run.map(|run| format!("&run={run}")).unwrap_or_default())
}

#[derive(Deserialize)]
pub struct Link {
    code: Option<String>,
    run: Option<RunId>,
}

pub async fn by_link(State(console): State<Console>, Query(link): Query<Link>) -> Result<Response> {
    let Some(code) = link.code else { return Ok(form(None)) };
    let next = link.run.map_or("/".into(), |run| format!("/runs/{run}"));
    or_ask_again(redeem(&console, &code, &next).await, "This link has been used, or is over 10 minutes old.")
}

#[derive(Deserialize)]
pub struct TokenForm {
    token: String,
}

pub async fn by_token(State(console): State<Console>, Form(submitted): Form<TokenForm>) -> Result<Response> {
    let signed_in = async {
        let link =
            console.api_for(&submitted.token)?.create_sign_in(CreateSignInRequest::default()).await?.into_inner();
        redeem(&console, link.url.rsplit('=').next().unwrap_or_default(), "/").await
    };
    or_ask_again(signed_in.await, "That token is not in force, or lacks the permission to read.")
}

pub async fn sign_out(FormClient(mut api): FormClient) -> Result<&'static str> {
    api.end_sign_in(EndSignInRequest::default()).await?;
    Ok("Signed out.")
}

pub fn form(problem: Option<&str>) -> Response {
    let body = html! {
        @if let Some(problem) = problem { p.notice.bad #problem role="alert" { (problem) } }
        p { "Run " code { "abide console" } " in a terminal, and open its link. Or paste a token of yours." }
        form.stack #sign-in method="post" action="/sign-in" data-plain {
            label.field { span { "Token" } input type="password" name="token" required autocomplete="current-password"; }
            button.primary { "Sign in" }
        }
    };
    (StatusCode::UNAUTHORIZED, document::standalone_page("Sign in", body)).into_response()
}

async fn redeem(console: &Console, code: &str, next: &str) -> Result<Response, Status> {
    let secrets = console.api_for(code)?.redeem_sign_in(RedeemSignInRequest::default()).await?.into_inner();
    let body = html! {
        a.button #welcome href=(next) data-key=(secrets.key) { "Go on" }
        noscript { p { "The console needs JavaScript." } }
    };
    Ok(document::standalone_page("Signed in", body).into_response())
}

fn or_ask_again(outcome: Result<Response, Status>, problem: &str) -> Result<Response> {
    match outcome {
        Err(status) if matches!(status.code(), Code::Unauthenticated | Code::PermissionDenied) => {
            Ok(form(Some(problem)))
        }
        outcome => Ok(outcome?),
    }
}
