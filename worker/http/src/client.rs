//! Calls the API with the token of one HTTP request, within that token's limits.

use std::time::{Duration, Instant};

use abide_api::{
    Bearer, GetStatusRequest, MAX_MESSAGE_BYTES, WatchRunRequest, WatchRunResponse,
    abide_service_client::AbideServiceClient,
};
use axum::{
    body::{Body, BodyDataStream, Bytes, HttpBody},
    extract::FromRequestParts,
    http::{HeaderMap, StatusCode, header::AUTHORIZATION, request::Parts},
};
use futures::{Stream, StreamExt, stream::BoxStream};
use tokio::time::timeout;
use tonic::{
    Code, Request, Status,
    metadata::AsciiMetadataValue,
    service::{Interceptor, Routes, interceptor::InterceptedService},
};

use crate::{
    error::ApiError,
    gateway::Gateway,
    limits::{StreamPermit, TokenKey},
};

/// No more of a body is read before its token is known to be in force.
const UNAUTHENTICATED_BODY_BYTES: usize = 64 << 10;
const LONGEST_PAUSE_IN_BODY: Duration = Duration::from_secs(30);
const DISCARD_REFUSED_BODY_FOR: Duration = Duration::from_secs(5);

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
        let announced_bytes = body.size_hint().lower();
        let mut pieces = body.into_data_stream();
        let read = self.read_pieces(announced_bytes, &mut pieces).await;
        if read.is_err() {
            // Closing the connection at once would reset it, and a client that is still sending would not see the error.
            tokio::spawn(timeout(
                DISCARD_REFUSED_BODY_FOR,
                async move { while let Some(Ok(_)) = pieces.next().await {} },
            ));
        }
        read
    }

    async fn read_pieces(&self, announced_bytes: u64, pieces: &mut BodyDataStream) -> Result<Bytes, ApiError> {
        let limit = self.gateway.limiter.limits.max_body_bytes;
        let too_large = || {
            let message = format!("a request's body may have {} MiB, which is `http.max_body_mb`", limit >> 20);
            ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "BODY_TOO_LARGE", message)
        };
        let stalled =
            |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "REQUEST_TIMEOUT", "the body has stopped arriving");
        if announced_bytes > limit as u64 {
            return Err(too_large());
        }
        let mut permit = self.gateway.limiter.begin_body(self.token);
        let mut body = Vec::new();
        while let Some(piece) = timeout(LONGEST_PAUSE_IN_BODY, pieces.next()).await.map_err(stalled)? {
            let piece = piece.map_err(|error| ApiError::invalid(format!("the body cannot be read: {error}")))?;
            let length = body.len() + piece.len();
            if length > limit {
                return Err(too_large());
            }
            if body.len() <= UNAUTHENTICATED_BODY_BYTES && length > UNAUTHENTICATED_BODY_BYTES {
                self.authenticate().await?;
            }
            permit.grow(piece.len())?;
            body.extend_from_slice(&piece);
        }
        Ok(body.into())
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
