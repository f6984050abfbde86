//! Calls the API with the token of one HTTP request, within that token's limits.

use std::time::Instant;

use abide_api::{
    Bearer, GetStatusRequest, MAX_MESSAGE_BYTES, WatchRunRequest, WatchRunResponse,
    abide_service_client::AbideServiceClient,
};
use axum::{
    body::{Body, Bytes},
    extract::FromRequestParts,
    http::{HeaderMap, header::AUTHORIZATION, request::Parts},
};
use futures::{Stream, StreamExt, stream::BoxStream};
use tonic::{
    Code, Request, Status,
    metadata::AsciiMetadataValue,
    service::{Interceptor, Routes, interceptor::InterceptedService},
};

use crate::{
    body::{BodyReader, LONGEST_PAUSE},
    error::ApiError,
    gateway::Gateway,
    limits::{StreamPermit, TokenKey},
};

pub type Api = AbideServiceClient<InterceptedService<Routes, Credentials>>;
pub type RunUpdates = BoxStream<'static, Result<WatchRunResponse, Status>>;

/// Adds the request's token and trace context to each call.
#[derive(Clone)]
pub struct Credentials {
    bearer: Bearer,
    traceparent: Option<AsciiMetadataValue>,
}

impl Interceptor for Credentials {
    fn call(&mut self, request: Request<()>) -> Result<Request<()>, Status> {
        let mut request = self.bearer.call(request)?;
        if let Some(traceparent) = &self.traceparent {
            request.metadata_mut().insert("traceparent", traceparent.clone());
        }
        Ok(request)
    }
}

/// As an extractor, it requires a token and counts the request. The service checks the token at each call.
#[derive(Clone)]
pub struct ApiClient {
    gateway: Gateway,
    credentials: Credentials,
    token: TokenKey,
}

impl FromRequestParts<Gateway> for ApiClient {
    type Rejection = ApiError;

    async fn from_request_parts(request: &mut Parts, gateway: &Gateway) -> Result<Self, ApiError> {
        let missing = || Status::unauthenticated("send a token in the header `Authorization: Bearer TOKEN`");
        let mut client = Self::with_token(gateway, bearer_token(&request.headers).ok_or_else(missing)?)?;
        let traceparent = request.headers.get("traceparent");
        client.credentials.traceparent = traceparent.and_then(|value| value.to_str().ok()?.parse().ok());
        Ok(client)
    }
}

fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    if scheme.eq_ignore_ascii_case("bearer") { Some(token) } else { None }
}

impl ApiClient {
    /// This is for a token that is not in the request's headers. It counts as a request.
    pub fn with_token(gateway: &Gateway, secret: &str) -> Result<Self, ApiError> {
        let bearer = Bearer::new(secret).ok_or_else(|| Status::unauthenticated("that is no token"))?;
        let token = gateway.limiter.key_of(secret.trim());
        gateway.limiter.count_request(token, Instant::now())?;
        Ok(Self { gateway: gateway.clone(), credentials: Credentials { bearer, traceparent: None }, token })
    }

    pub fn api(&self) -> Api {
        AbideServiceClient::new(self.transport()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub(crate) fn transport(&self) -> InterceptedService<Routes, Credentials> {
        InterceptedService::new(self.gateway.service.clone(), self.credentials.clone())
    }

    pub fn reserve_stream(&self) -> Result<StreamPermit, ApiError> {
        self.gateway.limiter.reserve_stream(self.token)
    }

    /// Calls `WatchRun`, and counts the stream among the token's until it is dropped.
    pub async fn watch_run(&self, request: WatchRunRequest) -> Result<RunUpdates, ApiError> {
        self.watch_run_with(self.reserve_stream()?, request).await
    }

    pub async fn watch_run_with(&self, permit: StreamPermit, request: WatchRunRequest) -> Result<RunUpdates, ApiError> {
        let request = self.credentials.clone().call(Request::new(()))?.map(|()| request);
        let updates = (self.gateway.watch_run)(request).await?;
        Ok(holding(permit, updates).boxed())
    }

    pub async fn read_body(&self, body: Body) -> Result<Bytes, ApiError> {
        let reader = BodyReader { limiter: &self.gateway.limiter, token: self.token, longest_pause: LONGEST_PAUSE };
        reader.read(body.into_data_stream(), self.authenticate()).await
    }

    /// Any call shows whether the token is in force, also one that the token is not allowed to make.
    async fn authenticate(&self) -> Result<(), Status> {
        match self.api().get_status(GetStatusRequest::default()).await {
            Err(status) if status.code() != Code::PermissionDenied => Err(status),
            _ => Ok(()),
        }
    }
}

/// Keeps the permit for as long as the stream exists.
pub(crate) fn holding<S: Stream>(permit: StreamPermit, stream: S) -> impl Stream<Item = S::Item> {
    stream.inspect(move |_| {
        let _held = &permit;
    })
}
