//! Authenticates requests. The console's script sends the sign-in's key in a header, for pages and actions alike.
//!
//! The console sets no cookie, because a browser would send it to every other port of the same host.

use abide_api::{
    Bearer, GetSignInRequest, GetSignInResponse, MAX_MESSAGE_BYTES, abide_service_client::AbideServiceClient,
};
use abide_proto::access::Permission;
use axum::{
    extract::FromRequestParts,
    http::{StatusCode, request::Parts},
    response::{IntoResponse, Response},
};
use tonic::{
    Status,
    service::{Routes, interceptor::InterceptedService},
};

use crate::{Console, ConsoleError, Result, document};

const KEY_HEADER: &str = "abide-key";

pub type Api = AbideServiceClient<InterceptedService<Routes, Bearer>>;

/// The signed-in user who requests a page. A request without a key gets the page that loads the script.
pub struct User {
    pub api: Api,
    pub sign_in: GetSignInResponse,
    /// When a page is refreshed, this is the `data-keep` version of its expensive part, which the browser has already.
    cached_version: Option<String>,
}

/// An API client for the signed-in user who submits a form. A request without a valid key is refused.
pub struct FormClient(pub Api);

impl Console {
    pub fn api_for(&self, token: &str) -> Result<Api, Status> {
        let bearer = Bearer::new(token).ok_or(Status::unauthenticated("that is no token"))?;
        Ok(AbideServiceClient::with_interceptor(self.api.clone(), bearer).max_decoding_message_size(MAX_MESSAGE_BYTES))
    }

    async fn sign_in_of(&self, key: &str) -> Result<(Api, GetSignInResponse)> {
        let mut api = self.api_for(key)?;
        let sign_in = api.get_sign_in(GetSignInRequest::default()).await?.into_inner();
        Ok((api, sign_in))
    }
}

impl User {
    pub fn may(&self, permission: Permission) -> bool {
        self.sign_in.permissions.contains(&permission.to_string())
    }

    /// Whether the browser has this version of the page's expensive part, so that it need not be sent again.
    pub fn has_cached(&self, version: &str) -> bool {
        self.cached_version.as_deref() == Some(version)
    }
}

impl FromRequestParts<Console> for User {
    type Rejection = Response;

    async fn from_request_parts(request: &mut Parts, console: &Console) -> Result<Self, Response> {
        let Some(key) = header(request, KEY_HEADER) else {
            return Err((StatusCode::UNAUTHORIZED, document::loader()).into_response());
        };
        let (api, sign_in) = console.sign_in_of(key).await.map_err(IntoResponse::into_response)?;
        Ok(Self { api, sign_in, cached_version: header(request, "abide-kept").map(Into::into) })
    }
}

impl FromRequestParts<Console> for FormClient {
    type Rejection = ConsoleError;

    async fn from_request_parts(request: &mut Parts, console: &Console) -> Result<Self> {
        // The key is checked first, so that no stranger's form is read.
        let (api, _) = console.sign_in_of(header(request, KEY_HEADER).unwrap_or_default()).await?;
        Ok(Self(api))
    }
}

fn header<'a>(request: &'a Parts, name: &str) -> Option<&'a str> {
    request.headers.get(name)?.to_str().ok()
}
