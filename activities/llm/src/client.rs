//! One streamed request.

use std::{collections::BTreeSet, time::Duration};

use abide_proto::{
    failure::{Code, root_cause},
    message::{Part, calls_of},
};
use eventsource_stream::{EventStreamError, Eventsource};
use futures::{Stream, StreamExt};
use serde_json::Value;

use crate::{Decoder, Endpoint, Error, Model, Reply, Request, anthropic, chat, model::Provider};

/// An attempt fails when the model has sent no byte for this long.
const STALL: Duration = Duration::from_secs(120);

pub struct Client(reqwest::Client);

impl Client {
    pub fn new() -> Result<Self, reqwest::Error> {
        // A redirect would take the key to an address that nobody chose.
        let builder = reqwest::Client::builder().redirect(reqwest::redirect::Policy::none());
        let builder = builder.user_agent(concat!("abide/", env!("CARGO_PKG_VERSION")));
        builder.connect_timeout(Duration::from_secs(10)).read_timeout(STALL).build().map(Self)
    }

    pub async fn complete(
        &self,
        model: &Model,
        endpoint: &Endpoint,
        request: &Request<'_>,
        on_text: impl FnMut(&str) + Send,
    ) -> Result<Reply, Error> {
        let post = self.0.post(endpoint.url.clone()).header("content-type", "application/json");
        let post = match (model.provider, &endpoint.key) {
            (Provider::Anthropic, Some(key)) => post.header("x-api-key", key).header("anthropic-version", "2023-06-01"),
            (_, Some(key)) => post.bearer_auth(key),
            (_, None) => post,
        };
        let body = if model.provider == Provider::Anthropic {
            anthropic::body(model, request)
        } else {
            chat::body(model, request)
        };
        let response = post.body(body.to_string()).send().await.map_err(|error| {
            let (origin, variable) = (endpoint.url.origin().ascii_serialization(), model.provider.address().0);
            Error::transient(format!("cannot reach {origin} ({}); check the server and {variable}", root_cause(&error)))
        })?;

        let (status, headers) = (response.status(), response.headers().clone());
        if !status.is_success() {
            let text = response.text().await.unwrap_or_default();
            let body = serde_json::from_str(&text).unwrap_or(Value::String(text));
            return Err(Error::of_response(model, status.as_u16(), &headers, &body));
        }
        if let Some(kind) = headers.get("content-type").and_then(|kind| kind.to_str().ok())
            && ["text/html", "application/json"].iter().any(|other| kind.starts_with(other))
        {
            let variable = model.provider.address().0;
            return Err(Code::LlmBadRequest
                .because(format!("the server answered with {kind}, not a stream; check {variable}"))
                .into());
        }
        let mut reply = decode(model, response.bytes_stream(), on_text).await?;
        make_call_ids_unique(&mut reply, request);
        Ok(reply)
    }
}

pub(crate) async fn decode<B: AsRef<[u8]>, E: std::error::Error>(
    model: &Model,
    bytes: impl Stream<Item = Result<B, E>>,
    mut on_text: impl FnMut(&str),
) -> Result<Reply, Error> {
    let mut decoder: Box<dyn Decoder> = match model.provider {
        Provider::Anthropic => Box::new(anthropic::Stream::default()),
        _ => Box::new(chat::Stream::default()),
    };
    let mut events = std::pin::pin!(bytes.eventsource());
    while let Some(event) = events.next().await {
        let data = event.map_err(|error| match error {
            EventStreamError::Transport(error) => {
                Error::transient(format!("the model's stream broke: {}", root_cause(&error)))
            }
            _ => Error::transient("the model's stream is not made of server-sent events"),
        });
        let data: Value = match data?.data.trim() {
            "" => continue,
            "[DONE]" => break,
            json => serde_json::from_str(json)
                .map_err(|_| Error::transient("the model's stream holds an event that is not JSON"))?,
        };
        if !data["error"].is_null() {
            return Err(Error::in_stream(model, &data));
        }
        decoder.take(&data, &mut on_text)?;
    }
    decoder.finish().ok_or_else(|| Error::transient("the model's stream ended before its reply did"))
}

/// Some servers give no ids, or the same ones in every reply. Others refuse a conversation that holds such calls.
fn make_call_ids_unique(reply: &mut Reply, request: &Request<'_>) {
    let earlier = request.messages.iter().flat_map(|message| calls_of(&message.parts));
    let mut taken: BTreeSet<String> = earlier.map(|call| call.id.clone()).collect();
    for (index, part) in reply.parts.iter_mut().enumerate() {
        if let Part::Call(call) = part
            && (call.id.is_empty() || !taken.insert(call.id.clone()))
        {
            call.id = format!("abide_{}_{index}", request.messages.len());
        }
    }
}
