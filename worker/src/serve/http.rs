//! Serves the API over HTTP, together with the routes that share its listener.

use abide_http::Gateway;
use abide_service::{Api, AuthorizingService};
use anyhow::Result;
use axum::Router;

use super::login_pages;
use crate::local::config::BoundHttp;

pub async fn serve(bound: Option<BoundHttp>, api: Api, owners_token: String) -> Result<()> {
    let Some(bound) = bound else { return std::future::pending().await };
    tracing::info!(address = bound.url, "the API listens for HTTP");
    let extra_routes = extra_routes(&bound, &api);
    let owners_token = if bound.takes_owners_token { Some(owners_token) } else { None };
    let gateway = Gateway::new(AuthorizingService::new(api, owners_token), bound.limits);
    abide_http::serve(bound.listener, gateway, bound.origins, extra_routes).await;
    Ok(())
}

/// Returns the routes that are no RPC's.
fn extra_routes(bound: &BoundHttp, api: &Api) -> Router<Gateway> {
    Router::new().merge(abide_chat::routes()).merge(login_pages::routes(
        api.clone(),
        &bound.url,
        &bound.origins.cors_origins,
    ))
}
