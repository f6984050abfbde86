//! The error page for a failed page or action. The script takes the message for a failed action out of the same page.

use abide_api::UnknownApiValue;
use abide_proto::wording::text;
use axum::{
    http::{StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
};
use maud::html;
use tonic::{Code, Status};

use crate::{components, document, sign_in_form::sign_in_form};

pub type Result<T, E = ConsoleError> = std::result::Result<T, E>;

pub struct ConsoleError(Status);

impl From<Status> for ConsoleError {
    fn from(status: Status) -> Self {
        Self(status)
    }
}

impl From<UnknownApiValue> for ConsoleError {
    fn from(error: UnknownApiValue) -> Self {
        Self(Status::internal(error.to_string()))
    }
}

/// Replaces axum's plain-text rejection of a path or query with the console's own error page.
pub async fn replace_rejection(response: Response) -> Response {
    let is_plain = response.headers().get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/plain"));
    if response.status() == StatusCode::BAD_REQUEST && is_plain {
        return ConsoleError(Status::not_found("there is no such page; part of its address is wrong or cut off"))
            .into_response();
    }
    response
}

impl IntoResponse for ConsoleError {
    fn into_response(self) -> Response {
        let (status, title) = match self.0.code() {
            Code::Unauthenticated => return sign_in_form(None),
            Code::NotFound => (StatusCode::NOT_FOUND, "Not found"),
            Code::PermissionDenied => (StatusCode::FORBIDDEN, "Not allowed"),
            Code::InvalidArgument => (StatusCode::BAD_REQUEST, "That cannot be done"),
            Code::FailedPrecondition => (StatusCode::CONFLICT, "That cannot be done"),
            Code::Unavailable | Code::Aborted => (StatusCode::SERVICE_UNAVAILABLE, "Try again in a moment"),
            _ => (StatusCode::INTERNAL_SERVER_ERROR, "Something went wrong"),
        };
        let body = html! {
            p #problem { (components::sentence(&text(self.0.message()))) }
            a.button href="/" { "Go to the inbox" }
        };
        (status, document::standalone_page(title, body)).into_response()
    }
}
