//! The page that asks a user to sign in.

use axum::{
    http::StatusCode,
    response::{IntoResponse, Response},
};
use maud::html;

use crate::document;

pub fn sign_in_form(problem: Option<&str>) -> Response {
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
