//! The HTTP requests of OAuth: discovery, registration and tokens. A server chooses where they go, so they are guarded.

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use abide_egress::{Guard, HttpClient};
use rmcp::transport::{
    AuthError, AuthorizationManager,
    auth::{OAuthHttpClient, OAuthHttpClientError, OAuthHttpClientFuture, OAuthHttpRedirectPolicy, OAuthHttpRequest},
};

const MAX_RESPONSE_BYTES: usize = 1 << 20;

pub(crate) static OAUTH_CLIENT: LazyLock<HttpClient> =
    LazyLock::new(|| HttpClient::new(Guard::for_tenants(), |builder| builder.timeout(Duration::from_secs(30))));

/// Where the guard does not apply, rmcp's own client keeps a public server from naming an address on the user's network.
pub(crate) async fn authorization_manager(server_url: &str) -> Result<AuthorizationManager, AuthError> {
    if Guard::for_tenants().is_restricted() {
        AuthorizationManager::new_with_oauth_http_client(server_url, Arc::new(GuardedOAuthClient)).await
    } else {
        AuthorizationManager::new(server_url).await
    }
}

struct GuardedOAuthClient;

impl OAuthHttpClient for GuardedOAuthClient {
    fn execute(&self, request: OAuthHttpRequest) -> OAuthHttpClientFuture<'_> {
        Box::pin(execute(request))
    }
}

async fn execute(request: OAuthHttpRequest) -> Result<http::Response<Vec<u8>>, OAuthHttpClientError> {
    let may_follow = request.redirect_policy == OAuthHttpRedirectPolicy::Follow;
    let request = reqwest::Request::try_from(request.request)?;
    let mut response = if may_follow && request.method().is_safe() {
        OAUTH_CLIENT.execute_following_redirects(request).await?
    } else {
        OAUTH_CLIENT.execute(request).await?
    };

    let mut buffered = http::Response::new(Vec::new());
    *buffered.status_mut() = response.status();
    *buffered.headers_mut() = response.headers().clone();
    while let Some(chunk) = response.chunk().await? {
        buffered.body_mut().extend(chunk);
        if buffered.body().len() > MAX_RESPONSE_BYTES {
            return Err("the authorization server's answer is over 1 MiB".into());
        }
    }
    Ok(buffered)
}
