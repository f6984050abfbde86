//! Serves the AI SDK's UI message stream and AG-UI. Both are only clients of the API, with the caller's own token.
//!
//! A chat is a session, and each of the user's messages starts a run. `reply` folds a run's events into what a
//! conversation shows. Each protocol compares that with what its client has, and sends the difference. So a first
//! request, a reload and a reconnection after a crash all take the same path.

mod ag_ui;
mod ai_sdk;
mod chat;
#[cfg(test)]
mod fixtures;
mod ids;
mod reply;
mod request;

use abide_http::Gateway;
use axum::{
    Router,
    routing::{get, post},
};

pub fn routes() -> Router<Gateway> {
    Router::new()
        .route("/v1/chat/{agent}", post(ai_sdk::send))
        .route("/v1/chat/{agent}/{chat}/stream", get(ai_sdk::resume))
        .route("/v1/chat/{agent}/{chat}/messages", get(ai_sdk::messages))
        .route("/v1/ag-ui/{agent}", post(ag_ui::run))
}
