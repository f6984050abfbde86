//! Whose request it is. A page is read with the cookie, and an action is taken with the key, which only our own script has.

use abide_proto::{
    access::Permission,
    api::{Bearer, GetSignInRequest, GetSignInResponse, MAX_MESSAGE_BYTES, abide_service_client::AbideServiceClient},
};
use axum::{
    extract::FromRequestParts,
    http::{header::COOKIE, request::Parts},
};
use tonic::{
    Status,
    service::{Routes, interceptor::InterceptedService},
};

use crate::{Console, Problem, Result};

pub type Api = AbideServiceClient<InterceptedService<Routes, Bearer>>;

pub struct Visitor {
    pub api: Api,
    pub sign_in: GetSignInResponse,
    /// When a page is fetched again: the `data-keep` of its costly part, which then need not be sent.
    kept: Option<String>,
}

pub struct Actor(pub Api);

impl Console {
    pub fn api_for(&self, token: &str) -> Result<Api, Status> {
        let bearer = Bearer::new(token).ok_or(Status::unauthenticated("that is no token"))?;
        Ok(AbideServiceClient::with_interceptor(self.api.clone(), bearer).max_decoding_message_size(MAX_MESSAGE_BYTES))
    }

    /// The consoles of two homes share a host, and so its cookies.
    pub fn cookie_name(&self) -> String {
        let port = self.address.rsplit(':').next().and_then(|port| port.parse::<u16>().ok());
        port.map_or("abide".into(), |port| format!("abide-{port}"))
    }
}

impl Visitor {
    pub fn may(&self, permission: Permission) -> bool {
        self.sign_in.permissions.contains(&permission.to_string())
    }

    pub fn keeps(&self, version: &str) -> bool {
        self.kept.as_deref() == Some(version)
    }
}

impl FromRequestParts<Console> for Visitor {
    type Rejection = Problem;

    async fn from_request_parts(request: &mut Parts, console: &Console) -> Result<Self> {
        // Other programs on this host may have set cookies that are not ASCII.
        let cookies = request.headers.get_all(COOKIE).iter().map(|line| String::from_utf8_lossy(line.as_bytes()));
        let (cookies, start) = (cookies.collect::<Vec<_>>().join(";"), console.cookie_name() + "=");
        let cookie = cookies.split(';').find_map(|cookie| cookie.trim().strip_prefix(&start));
        let mut api = console.api_for(cookie.unwrap_or_default())?;
        let sign_in = api.get_sign_in(GetSignInRequest::default()).await?.into_inner();
        Ok(Self { api, sign_in, kept: header(request, "abide-kept").map(Into::into) })
    }
}

impl FromRequestParts<Console> for Actor {
    type Rejection = Problem;

    async fn from_request_parts(request: &mut Parts, console: &Console) -> Result<Self> {
        let mut api = console.api_for(header(request, "abide-key").unwrap_or_default())?;
        // So that no stranger's form is read.
        api.get_sign_in(GetSignInRequest::default()).await?;
        Ok(Self(api))
    }
}

fn header<'a>(request: &'a Parts, name: &str) -> Option<&'a str> {
    request.headers.get(name)?.to_str().ok()
}
