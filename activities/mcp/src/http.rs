//! The streamable HTTP transport. No library may resend a request here, and a session's headers can change.

use std::{
    collections::HashMap,
    sync::{Arc, LazyLock},
    time::Duration,
};

use abide_egress::{Guard, HttpClient, IdleConnections};
use abide_proto::failure::chain;
use futures::{StreamExt, stream::BoxStream};
use parking_lot::Mutex;
use reqwest::{
    StatusCode, Url,
    header::{HeaderMap, HeaderName, HeaderValue},
    redirect::Policy,
};
use rmcp::{
    model::ClientJsonRpcMessage,
    transport::{
        StreamableHttpClientTransport,
        common::client_side_sse::ExponentialBackoff,
        streamable_http_client::{
            SseError, StreamableHttpClient, StreamableHttpClientTransportConfig, StreamableHttpError,
            StreamableHttpPostResponse, StreamableHttpResponseLimits,
        },
    },
};
use sse_stream::Sse;

use crate::{keyring::Refusal, rate_limit::RateLimiter, server::HttpEndpoint, size_limits::MAX_MESSAGE_BYTES};

pub(crate) type HttpError = StreamableHttpError<reqwest::Error>;
type Headers = HashMap<HeaderName, HeaderValue>;
type Events = BoxStream<'static, Result<Sse, SseError>>;

/// All sessions share this client, since making one reads the system's certificates. It holds no cookie and no credential.
static CLIENT: LazyLock<HttpClient> = LazyLock::new(|| {
    // Servers drop idle connections after 5 s or so.
    let idle_connections = IdleConnections::KeepFor(Duration::from_secs(1));
    HttpClient::never_resending(Guard::for_tenants(), idle_connections, configure_client)
});

fn configure_client(builder: reqwest::ClientBuilder) -> reqwest::ClientBuilder {
    builder
        // On HTTP/2 all runs would share one connection, and so its limit on streams, and its reset.
        .http1_only()
        .redirect(Policy::custom(|attempt| {
            // These two say that the request was not acted on. Within the origin, the headers go nowhere new.
            let was_not_processed =
                matches!(attempt.status(), StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT);
            let first_hop = matches!(attempt.previous(), [first] if first.origin() == attempt.url().origin());
            if was_not_processed && first_hop { attempt.follow() } else { attempt.stop() }
        }))
        .connect_timeout(Duration::from_secs(10))
}

#[derive(Clone)]
pub(crate) struct HttpConnection {
    client: reqwest::Client,
    url: Url,
    rate_limiter: RateLimiter,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    headers: Headers,
    token: Option<String>,
    refusal: Option<Refusal>,
}

impl HttpConnection {
    pub async fn new(endpoint: &HttpEndpoint, rate_limiter: RateLimiter) -> Result<Self, String> {
        let mut url = Url::parse(&endpoint.url).map_err(|error| format!("`{}` is not a URL: {error}", endpoint.url))?;
        if !endpoint.query.is_empty() {
            url.query_pairs_mut().extend_pairs(&endpoint.query);
        }
        let client = CLIENT.client_for_origin(&url).await.map_err(|error| chain(&error))?;
        Ok(Self { client, url, rate_limiter, state: Arc::default() })
    }

    pub fn authorize(&self, endpoint: &HttpEndpoint, token: Option<String>) -> Result<(), String> {
        let mut headers = Headers::new();
        for (name, value) in endpoint.headers(token.as_deref()) {
            let illegal =
                || format!("the header `{name}` holds a character that HTTP does not allow, such as a line break");
            let mut value = HeaderValue::from_str(value.trim()).map_err(|_| illegal())?;
            value.set_sensitive(true);
            headers.insert(HeaderName::from_bytes(name.as_bytes()).map_err(|_| illegal())?, value);
        }
        let mut state = self.state.lock();
        state.headers = headers;
        state.token = token;
        Ok(())
    }

    /// Returns the server's last refusal of the credentials, and forgets it.
    pub fn take_refusal(&self) -> Option<Refusal> {
        self.state.lock().refusal.take()
    }

    pub fn was_refused(&self) -> bool {
        self.state.lock().refusal.is_some()
    }

    pub fn transport(&self) -> StreamableHttpClientTransport<Self> {
        let mut config = StreamableHttpClientTransportConfig::with_uri(self.url.as_str());
        // By default rmcp opens a new session on a 404, and sends the call again.
        config.reinit_on_expired_session = false;
        // These retries are GETs that pick up a broken answer. Without a limit, a call would wait for a dead server for ever.
        let mut resumption = ExponentialBackoff::default();
        resumption.max_times = Some(2);
        config.retry_config = Arc::new(resumption);
        config.max_concurrent_requests = 32;
        StreamableHttpClientTransport::with_client(self.clone(), config)
    }

    /// Whether the server answers as the HTTP+SSE transport of 2024 does, with the address to post to.
    pub async fn speaks_retired_transport(&self) -> bool {
        let headers = HeaderMap::from_iter(self.with_session_headers(Headers::new()));
        let get = self.client.get(self.url.clone()).headers(headers).header("accept", "text/event-stream");
        let greeting = async { get.timeout(Duration::from_secs(3)).send().await.ok()?.chunk().await.ok()? };
        greeting.await.is_some_and(|bytes| String::from_utf8_lossy(&bytes).replace(' ', "").contains("event:endpoint"))
    }

    fn with_session_headers(&self, mut headers: Headers) -> Headers {
        headers.extend(self.state.lock().headers.clone());
        headers
    }

    fn rate_limited(&self, events: Events) -> Events {
        let rate_limiter = self.rate_limiter.clone();
        events.take_while(move |_| std::future::ready(rate_limiter.try_acquire())).boxed()
    }
}

impl StreamableHttpClient for HttpConnection {
    type Error = reqwest::Error;

    async fn post_message(
        &self,
        uri: Arc<str>,
        message: ClientJsonRpcMessage,
        session: Option<Arc<str>>,
        _: Option<String>,
        mut headers: Headers,
    ) -> Result<StreamableHttpPostResponse, HttpError> {
        let token = {
            let state = self.state.lock();
            headers.extend(state.headers.clone());
            state.token.clone()
        };
        let mut limits = StreamableHttpResponseLimits::default();
        limits.max_sse_event_size = MAX_MESSAGE_BYTES;
        limits.max_json_response_size = MAX_MESSAGE_BYTES;
        match self.client.post_message_with_response_limits(uri, message, session, None, headers, limits).await {
            Ok(StreamableHttpPostResponse::Sse(events, session)) => {
                Ok(StreamableHttpPostResponse::Sse(self.rate_limited(events), session))
            }
            Err(error) if refuses_credentials(&error) => {
                let wants_scope = matches!(error, HttpError::InsufficientScope(_));
                self.state.lock().refusal =
                    Some(Refusal { token, challenge: error.auth_challenge().map(Into::into), wants_scope });
                Err(error)
            }
            other => other,
        }
    }

    async fn get_stream(
        &self,
        uri: Arc<str>,
        session: Option<Arc<str>>,
        last_event: Option<String>,
        _: Option<String>,
        headers: Headers,
    ) -> Result<Events, HttpError> {
        let headers = self.with_session_headers(headers);
        let events =
            self.client.get_stream_with_max_sse_event_size(uri, session, last_event, None, headers, MAX_MESSAGE_BYTES);
        Ok(self.rate_limited(events.await?))
    }

    async fn delete_session(
        &self,
        uri: Arc<str>,
        session: Arc<str>,
        _: Option<String>,
        headers: Headers,
    ) -> Result<(), HttpError> {
        self.client.delete_session(uri, session, None, self.with_session_headers(headers)).await
    }
}

pub(crate) fn refuses_credentials(error: &HttpError) -> bool {
    match error {
        HttpError::AuthRequired(_) => true,
        HttpError::InsufficientScope(refusal) => refusal.www_authenticate_header.contains("insufficient_scope"),
        HttpError::UnexpectedServerResponse(text) => text.starts_with("HTTP 401"),
        _ => false,
    }
}
