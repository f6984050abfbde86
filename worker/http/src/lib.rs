//! The API over HTTP. It has no handlers of its own: each request becomes a call of the gRPC service, within the process.
//!
//! `routes` reads the `route` options of the .proto files, `request` turns an HTTP request into the RPC's message, and
//! `transcode` makes the call and writes its answer. `openapi` describes the same routes. Other crates add routes that
//! share the listener, the limits and the errors, by taking an [`ApiClient`].

mod body;
mod browser_binding;
mod client;
mod connections;
mod error;
mod events;
mod gateway;
mod limits;
mod openapi;
mod origins;
mod request;
mod routes;
mod transcode;

use axum::{
    Router,
    extract::Request,
    http::{StatusCode, header::CONTENT_TYPE},
    middleware,
    routing::get,
};
pub use browser_binding::BrowserBinding;
pub use client::{Api, ApiClient, Credentials, RunUpdates};
pub use connections::{CurrentTlsAcceptor, Listener};
pub use error::ApiError;
pub use events::event_stream;
pub use gateway::Gateway;
pub use limits::{StreamPermit, TokenLimits};
pub use origins::{AllowedHosts, OriginPolicy};
use tonic::Status;

/// Serves the API and the extra routes until the future is dropped.
pub async fn serve(listener: Listener, gateway: Gateway, origins: OriginPolicy, extra_routes: Router<Gateway>) {
    let build_router = move || {
        api_routes()
            .merge(extra_routes)
            .fallback(no_such_path)
            .method_not_allowed_fallback(no_such_method)
            .layer(middleware::from_fn_with_state(std::sync::Arc::new(origins), origins::guard))
            .with_state(gateway)
    };
    listener.serve(build_router).await;
}

fn api_routes() -> Router<Gateway> {
    let description = async || ([(CONTENT_TYPE, "application/json")], openapi::document_text());
    let mut router = Router::new().route("/v1/openapi.json", get(description));
    for route in routes::all() {
        router = router.route(&route.path, transcode::handler(route));
    }
    router
}

async fn no_such_path() -> ApiError {
    Status::not_found("there is no such path; /v1/openapi.json lists them").into()
}

async fn no_such_method(request: Request) -> ApiError {
    let message = format!("this path does not take {}", request.method());
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "METHOD_NOT_ALLOWED", message)
}

#[cfg(test)]
mod tests {
    /// The router panics on a path that overlaps another.
    #[test]
    fn no_two_routes_overlap() {
        assert!(super::api_routes().has_routes());
    }
}
