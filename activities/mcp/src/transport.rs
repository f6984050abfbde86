//! Opens a connection, with every way in which a library would resend switched off.

use std::{sync::Arc, time::Duration};

use abide_executor::{Executor, Launch, Leash};
use abide_proto::{failure::chain, variables::Values};
use reqwest::{
    StatusCode, Url,
    header::{HeaderName, HeaderValue},
    redirect::Policy,
};
use rmcp::{
    RoleClient, ServiceExt,
    model::{ClientCapabilities, ClientConfig, Implementation, ProtocolVersion},
    service::{ClientInitializeError, RunningService},
    transport::{
        StreamableHttpClientTransport, async_rw::AsyncRwTransport, common::client_side_sse::ExponentialBackoff,
        streamable_http_client::StreamableHttpClientTransportConfig,
    },
};

use crate::{delivery, output::Output};

/// Twice the largest result that is kept, so that a somewhat larger one can be read and cut.
const MAX_MESSAGE_BYTES: usize = 2 * delivery::MAX_RESULT_BYTES;

pub(crate) type Service = RunningService<RoleClient, ClientConfig>;

pub(crate) async fn stdio(
    launch: &Launch,
    executor: &dyn Executor,
    output: &Output,
) -> Result<(Service, Leash), String> {
    let process = executor.spawn(launch.clone()).await.map_err(|error| error.to_string())?;
    let stdout = output.capture(process.stdout, process.stderr);
    let transport = AsyncRwTransport::new_client(stdout, process.stdin).with_max_line_length(MAX_MESSAGE_BYTES);
    match client().serve(transport).await {
        Ok(service) => Ok((service, process.leash)),
        Err(ClientInitializeError::ConnectionClosed(_) | ClientInitializeError::TransportError { .. }) => {
            Err(format!("`{}` exited before it answered", launch.program))
        }
        Err(error) => Err(chain(&error)),
    }
}

pub(crate) async fn http(url: &str, headers: &Values, query: &Values) -> Result<Service, String> {
    let mut url = Url::parse(url).map_err(|error| format!("`{url}` is not a URL: {error}"))?;
    if !query.is_empty() {
        url.query_pairs_mut().extend_pairs(query);
    }
    let mut config = StreamableHttpClientTransportConfig::with_uri(url.as_str());
    for (name, value) in headers {
        let illegal =
            || format!("the header `{name}` holds a character that HTTP does not allow, such as a line break");
        let mut value = HeaderValue::from_str(value.trim()).map_err(|_| illegal())?;
        value.set_sensitive(true);
        config.custom_headers.insert(HeaderName::from_bytes(name.as_bytes()).map_err(|_| illegal())?, value);
    }
    // By default rmcp opens a new session on a 404, and sends the call again.
    config.reinit_on_expired_session = false;
    // These retries are GETs that pick up a broken answer. Without a limit, a call would outwait a dead server.
    let mut resumption = ExponentialBackoff::default();
    resumption.max_times = Some(2);
    config.retry_config = Arc::new(resumption);
    config.max_concurrent_requests = 32;
    (config.max_sse_event_size, config.max_json_response_size) = (MAX_MESSAGE_BYTES, MAX_MESSAGE_BYTES);

    let http = reqwest::Client::builder()
        .retry(reqwest::retry::never())
        .redirect(Policy::custom(|attempt| {
            // These two say that the request was not acted on. Within the origin, the headers go nowhere new.
            let unacted = matches!(attempt.status(), StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT);
            let first_hop = matches!(attempt.previous(), [first] if first.origin() == attempt.url().origin());
            if unacted && first_hop { attempt.follow() } else { attempt.stop() }
        }))
        .connect_timeout(Duration::from_secs(10))
        // Servers drop idle connections after 5 s or so. A write that met the drop would count as unknown.
        .pool_idle_timeout(Duration::from_secs(1))
        .build()
        .map_err(|error| chain(&error))?;
    client().serve(StreamableHttpClientTransport::with_client(http, config)).await.map_err(|error| match &error {
        ClientInitializeError::TransportError { error, .. } => delivery::describe(error),
        other => chain(other),
    })
}

fn client() -> ClientConfig {
    // rmcp would offer the stateless revision, which has no `initialize`. A server that echoes the offer loses its sessions.
    ClientConfig::new(ClientCapabilities::default(), Implementation::new("abide", env!("CARGO_PKG_VERSION")))
        .with_protocol_version(ProtocolVersion::V_2025_11_25)
}
