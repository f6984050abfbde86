//! The listener for webhooks. [`trigger_webhooks`] has the triggers' route, and this module has the channels'.
//!
//! A channel's address is `/channels/ORG/NAME`, and its provider's signature is the only way in.

use std::{collections::BTreeSet, net::SocketAddr};

use abide_channel::{ApprovalClick, ChannelClient, WebhookEvent, WebhookRejection};
use abide_runs::MAX_WEBHOOK_BYTES;
use abide_service::{Api, AuthorizingService};
use abide_store::{Channel, Store};
use anyhow::{Context, Result};
use axum::{
    Router,
    body::Bytes,
    extract::{DefaultBodyLimit, Path, RawQuery, State},
    http::{HeaderMap, StatusCode},
    response::{IntoResponse, Response},
    routing::get,
};
use jiff::Timestamp;
use tokio::net::TcpListener;
use tonic::Code;

use super::trigger_webhooks;

pub struct Listener {
    listener: TcpListener,
    pub url: String,
}

/// Both providers try again after any answer but a success.
enum WebhookError {
    NoSuchChannel,
    Rejected(WebhookRejection),
    TryLater(String),
}

impl Listener {
    pub async fn bind(address: Option<SocketAddr>) -> Result<Option<Self>> {
        let Some(address) = address else { return Ok(None) };
        let listener = TcpListener::bind(address)
            .await
            .with_context(|| format!("cannot listen on {address}, which is `webhooks_listen`"))?;
        Ok(Some(Self { url: format!("http://{}", listener.local_addr()?), listener }))
    }

    pub async fn serve(self, api: Api) -> Result<()> {
        let routes = Router::new().route("/channels/{org}/{name}", get(subscribe).post(receive));
        let routes = routes.with_state(api.clone()).merge(trigger_webhooks::routes(api.runs, api.activities));
        Ok(axum::serve(self.listener, routes.layer(DefaultBodyLimit::max(MAX_WEBHOOK_BYTES))).await?)
    }
}

async fn subscribe(
    State(api): State<Api>,
    Path((org, name)): Path<(String, String)>,
    RawQuery(query): RawQuery,
) -> Response {
    let echo = async {
        Ok(client_of(&api.store, &find_channel(&api.store, &org, &name).await?)
            .await?
            .subscribe(&query.unwrap_or_default())?)
    };
    respond(&name, echo.await)
}

async fn receive(
    State(api): State<Api>,
    Path((org, name)): Path<(String, String)>,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    respond(&name, accept(&api, &org, &name, &headers, &body).await)
}

/// Returns what to echo, once the runs are in the store.
async fn accept(api: &Api, org: &str, name: &str, headers: &HeaderMap, body: &[u8]) -> Result<String, WebhookError> {
    let Api { store, runs, .. } = api;
    let now = Timestamp::now();
    let channel = find_channel(store, org, name).await?;
    let incoming = client_of(store, &channel).await?.receive(headers, body, now)?;
    let number = |channel: &Channel| channel.spec.whatsapp.as_ref().map(|whatsapp| whatsapp.phone_number_id.clone());
    let is_whatsapp = channel.spec.whatsapp.is_some();
    let mut numbers = BTreeSet::new();
    if channel.spec.enabled {
        numbers.extend(number(&channel));
    }
    let mut batches = vec![(channel, incoming)];
    // Whatever has to wait holds up no other message.
    let mut answer = Ok(String::new());
    // A WhatsApp app has one address for all its numbers. Each of their channels checks the signature for itself.
    if is_whatsapp {
        for other in store.channels(org).await?.into_iter().filter(|other| other.spec.enabled) {
            if let Some(number) = number(&other).filter(|number| !numbers.contains(number))
                && let Ok(client) = client_of(store, &other).await.map_err(|refusal| answer = Err(refusal))
                && let Ok(incoming) = client.receive(headers, body, now)
            {
                numbers.insert(number);
                batches.push((other, incoming));
            }
        }
    }
    for (channel, incoming) in batches {
        for one in incoming {
            let taken = match one {
                WebhookEvent::Challenge(echo) => return Ok(echo),
                // Even while the channel is off, since the notice does not come again.
                WebhookEvent::AddressChange(change) => {
                    store.follow_address_change(org, &change).await.map_err(|error| error.to_string())
                }
                _ if !channel.spec.enabled => Ok(()),
                WebhookEvent::Message(message) => {
                    runs.start_for_message(&channel, message).await.map_err(|error| error.to_string())
                }
                WebhookEvent::ApprovalClick(click) => Box::pin(take_click(api, &channel, click)).await,
                WebhookEvent::Delivered { run, provider_id } => {
                    ignore_missing_run(store.note_delivered(&channel, run, &provider_id).await)
                }
                WebhookEvent::Undelivered(report) => {
                    let run = report.run;
                    let why = &report.reason;
                    tracing::warn!(%run, channel = channel.slug, why, "WhatsApp has not delivered a message");
                    ignore_missing_run(store.note_undelivered(&channel, &report).await)
                }
            };
            if let Err(why) = taken {
                answer = Err(WebhookError::TryLater(why));
            }
        }
    }
    answer
}

/// An error means that the worker has failed. A person whose click is refused is told why.
async fn take_click(api: &Api, channel: &Channel, click: ApprovalClick) -> Result<(), String> {
    let Err(refusal) = AuthorizingService::new(api.clone(), None).decide_by_click(channel, &click).await else {
        return Ok(());
    };
    if matches!(refusal.code(), Code::Unavailable | Code::Internal) {
        return Err(refusal.message().into());
    }
    let credentials = api.store.credentials(channel).await.map_err(|error| error.to_string())?;
    let client = ChannelClient::new(channel.spec.clone(), credentials);
    // Slack wants its own response within 3 seconds.
    tokio::spawn(async move {
        if let Err(error) =
            client.answer_click(&click, &format!("Your click had no effect: {}", refusal.message())).await
        {
            tracing::warn!(?error, "a Slack user was not told why their click was refused");
        }
    });
    Ok(())
}

/// A report can outlive the run that it is about.
fn ignore_missing_run(noted: abide_store::Result<()>) -> Result<(), String> {
    match noted {
        Ok(()) | Err(abide_store::Error::NotFound(_)) => Ok(()),
        Err(error) => Err(error.to_string()),
    }
}

async fn find_channel(store: &Store, org: &str, name: &str) -> Result<Channel, WebhookError> {
    store.channel(org, name).await?.filter(|channel| channel.slug == name).ok_or(WebhookError::NoSuchChannel)
}

async fn client_of(store: &Store, channel: &Channel) -> Result<ChannelClient, WebhookError> {
    Ok(ChannelClient::new(channel.spec.clone(), store.credentials(channel).await?))
}

fn respond(channel: &str, answer: Result<String, WebhookError>) -> Response {
    let (status, why) = match answer {
        Ok(echo) => return ([("x-content-type-options", "nosniff")], echo).into_response(),
        Err(WebhookError::NoSuchChannel) => return StatusCode::NOT_FOUND.into_response(),
        Err(WebhookError::Rejected(WebhookRejection::Unsigned(why))) => (StatusCode::UNAUTHORIZED, why),
        Err(WebhookError::Rejected(WebhookRejection::Malformed)) => (StatusCode::BAD_REQUEST, "it is not JSON".into()),
        Err(WebhookError::TryLater(why)) => (StatusCode::SERVICE_UNAVAILABLE, why),
    };
    tracing::warn!(channel, why, "a webhook was refused");
    status.into_response()
}

impl From<WebhookRejection> for WebhookError {
    fn from(rejection: WebhookRejection) -> Self {
        Self::Rejected(rejection)
    }
}

impl From<abide_store::Error> for WebhookError {
    fn from(error: abide_store::Error) -> Self {
        Self::TryLater(error.to_string())
    }
}
