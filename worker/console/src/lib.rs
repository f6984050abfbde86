//! The web console. It is only a client of the API, which it calls with each user's own token.
//!
//! Pages are rendered here, by templates that escape all that is put into them. `assets/console.js` fetches a page again
//! to keep it current, appends what a run's stream sends, and submits the forms.

mod components;
mod cost;
mod document;
mod error;
mod filters;
mod forget;
mod graph;
mod inbox;
mod layout;
mod markdown;
mod plugins;
mod request_checks;
mod review;
mod run;
mod runs;
mod servers;
mod sign_in;
mod sign_in_form;
mod stream;
mod timeline;
mod user;

use axum::{
    Router,
    extract::DefaultBodyLimit,
    http::header::CONTENT_TYPE,
    middleware,
    routing::{get, post},
    serve::ListenerExt,
};
use error::{ConsoleError, Result};
use tokio::net::TcpListener;
use tonic::{Status, service::Routes};

/// Edited arguments may have 4 MiB, and a form writes a byte as up to three.
const MAX_FORM_BYTES: usize = 13 << 20;

#[derive(Clone)]
struct Console {
    /// Its origin, such as `http://127.0.0.1:7465`.
    address: String,
    api: Routes,
}

pub async fn serve(listener: TcpListener, address: String, api: Routes) -> std::io::Result<()> {
    let console = Console { address, api };
    let asset = |kind: &'static str, text: &'static str| get(([(CONTENT_TYPE, kind)], text));
    let routes = Router::new()
        .route("/", get(inbox::page))
        .route("/approvals/{id}", post(inbox::approval::decide))
        .route("/questions/{id}", post(inbox::question::answer))
        .route("/operations", get(inbox::operation::page))
        .route("/operations/{id}", post(inbox::operation::resolve))
        .route("/runs", get(runs::page))
        .route("/runs/{id}", get(run::page).post(run::control))
        .route("/runs/{id}/artifact", get(run::artifact))
        .route("/runs/{id}/events/{seq}", get(timeline::event_page))
        .route("/runs/{id}/stream", get(stream::follow))
        .route("/runs/{id}/review", get(review::page).post(review::decide))
        .route("/cost", get(cost::page))
        .route("/forget", get(forget::page).post(forget::erase))
        .route("/servers", get(servers::page))
        .route("/plugins", get(plugins::page))
        .route("/sign-in", get(sign_in::by_link).post(sign_in::by_token))
        .route("/sign-out", post(sign_in::sign_out))
        .route("/assets/console.css", asset("text/css; charset=utf-8", STYLES))
        .route("/assets/console.js", asset("text/javascript; charset=utf-8", include_str!("../assets/console.js")))
        .route("/assets/icon.svg", asset("image/svg+xml", include_str!("../assets/icon.svg")))
        .fallback(async || ConsoleError::from(Status::not_found("there is no such page")))
        .layer(middleware::map_response(error::replace_rejection))
        .layer(DefaultBodyLimit::max(MAX_FORM_BYTES))
        .layer(middleware::from_fn_with_state(console.clone(), request_checks::guard))
        .with_state(console);
    // Streamed text comes in small pieces.
    axum::serve(listener.tap_io(|connection| _ = connection.set_nodelay(true)), routes).await
}

const STYLES: &str = concat!(
    include_str!("../assets/base.css"),
    include_str!("../assets/parts.css"),
    include_str!("../assets/run.css"),
    include_str!("../assets/figures.css"),
);
