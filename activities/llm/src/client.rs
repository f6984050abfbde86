//! Sends a request to a model, and reads its streamed reply.

use std::time::Duration;

use abide_egress::{Guard, HttpClient};
use abide_proto::{
    failure::{Code, root_cause},
    message::{Part, calls_of},
};
use futures::{Stream, StreamExt};
use serde_json::{Value, json};

use crate::{
    Decoder, Endpoint, Error, Format, Model, Reply, Request, TokenCounts, anthropic, chat, estimated_tokens, responses,
    server_sent_events::event_data,
};

/// How long the end of a body is waited for, once the reply is whole.
const BODY_DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Client {
    for_workers_addresses: HttpClient,
    for_callers_addresses: HttpClient,
}

impl Client {
    /// An attempt fails when the model has sent no byte for as long as `stall`.
    pub fn new(stall: Duration) -> Self {
        // Redirects stay off, since one would take the key to an address that nobody chose.
        let configure = move |builder: reqwest::ClientBuilder| {
            let builder = builder.user_agent(concat!("abide/", env!("CARGO_PKG_VERSION")));
            builder.connect_timeout(Duration::from_secs(10)).read_timeout(stall)
        };
        Self {
            for_workers_addresses: HttpClient::new(Guard::unrestricted(), configure),
            for_callers_addresses: HttpClient::new(Guard::for_tenants(), configure),
        }
    }

    /// `spent` is set to what the request has cost, also where it fails halfway.
    pub async fn complete(
        &self,
        model: &Model,
        endpoint: &Endpoint,
        request: &Request<'_>,
        spent: &mut TokenCounts,
        on_text: impl FnMut(&str) + Send,
    ) -> Result<Reply, Error> {
        let span = crate::telemetry::RequestSpan::begin(model, request);
        let outcome = self.exchange(model, endpoint, request, spent, on_text).await;
        span.end(model, *spent, &outcome);
        outcome
    }

    async fn exchange(
        &self,
        model: &Model,
        endpoint: &Endpoint,
        request: &Request<'_>,
        spent: &mut TokenCounts,
        mut on_text: impl FnMut(&str) + Send,
    ) -> Result<Reply, Error> {
        let http = if endpoint.is_chosen_by_caller { &self.for_callers_addresses } else { &self.for_workers_addresses };
        let mut post = http.post(endpoint.url.clone()).header("content-type", "application/json");
        let body = match endpoint.format {
            Format::Anthropic => serde_json::to_vec(&anthropic::body(model, request)),
            Format::Chat => serde_json::to_vec(&chat::body(model, request)),
            Format::Responses => serde_json::to_vec(&responses::body(model, request)),
        }
        .expect("a request has only strings as keys");
        if endpoint.format == Format::Anthropic {
            post = post.header("anthropic-version", "2023-06-01");
        }
        post = match &endpoint.key {
            Some(key) if endpoint.format == Format::Anthropic && !endpoint.is_proxy => post.header("x-api-key", key),
            Some(key) => post.bearer_auth(key),
            None => post,
        };
        if endpoint.is_proxy {
            if let Some(run) = request.run {
                post = post.header("x-abide-run-id", run.to_string());
            }
            post = post.header("x-abide-provider", &model.provider);
        }
        let response = http.send(post.body(body)).await.map_err(|error| {
            let origin = endpoint.url.origin().ascii_serialization();
            let setting = model.address_setting();
            if error.is_permanent() {
                return Code::LlmBadRequest.because(format!("{setting} cannot be used: {}", root_cause(&error))).into();
            }
            Error::transient(format!("cannot reach {origin} ({}); check the server and {setting}", root_cause(&error)))
        })?;

        let status = response.status();
        let headers = response.headers().clone();
        if !status.is_success() {
            let text = response.text().await.unwrap_or_default();
            let body = serde_json::from_str(&text).unwrap_or(Value::String(text));
            return Err(Error::from_response(model, status.as_u16(), &headers, &body));
        }
        if let Some(kind) = headers.get("content-type").and_then(|kind| kind.to_str().ok())
            && ["text/html", "application/json"].iter().any(|other| kind.starts_with(other))
        {
            let variable = model.address_setting();
            return Err(Code::LlmBadRequest
                .because(format!("the server answered with {kind}, not a stream; check {variable}"))
                .into());
        }
        let mut streamed = 0;
        let count_and_pass = |text: &str| {
            streamed += text.len() as u64;
            on_text(text);
        };
        let mut bytes = response.bytes_stream().fuse();
        let mut outcome = decode(model, endpoint.format, &mut bytes, spent, count_and_pass).await;
        // A body can end a moment after `[DONE]`, and HTTP/1.1 closes a connection whose body was not read to its end.
        if outcome.is_ok() {
            tokio::spawn(tokio::time::timeout(BODY_DRAIN_TIMEOUT, bytes.count()));
        }
        // Some servers count nothing, and most count only at the end. Budgets still need a figure, so it is estimated.
        if *spent == TokenCounts::default() && (outcome.is_ok() || streamed > 0) {
            let output =
                outcome.as_ref().map_or(streamed / crate::BYTES_PER_TOKEN, |reply| estimated_tokens(&reply.parts));
            *spent = TokenCounts { input: request.estimated_tokens(), output, ..TokenCounts::default() };
        }
        if let Ok(reply) = &mut outcome {
            reply.tokens = *spent;
            make_call_ids_unique(reply, request);
        }
        outcome
    }
}

/// Reads a stream of server-sent events, however it is split.
pub async fn decode<B: AsRef<[u8]>, E: std::error::Error + Send + Sync + 'static>(
    model: &Model,
    format: Format,
    bytes: impl Stream<Item = Result<B, E>>,
    spent: &mut TokenCounts,
    mut on_text: impl FnMut(&str),
) -> Result<Reply, Error> {
    let mut decoder: Box<dyn Decoder> = match format {
        Format::Anthropic => Box::new(anthropic::StreamDecoder::default()),
        Format::Chat => Box::new(chat::StreamDecoder::default()),
        Format::Responses => Box::new(responses::StreamDecoder::default()),
    };
    let mut events = std::pin::pin!(event_data(bytes));
    while let Some(data) = events.next().await {
        let data: Value = match data?.trim() {
            "" => continue,
            "[DONE]" => break,
            json => serde_json::from_str(json)
                .map_err(|_| Error::transient("the model's stream holds an event that is not JSON"))?,
        };
        let error = [&data["error"], &data["response"]["error"]].into_iter().find(|error| !error.is_null());
        if let Some(error) = error.or((data["type"] == "error").then_some(&data)) {
            return Err(Error::from_stream_event(model, &json!({"error": error})));
        }
        decoder.accept(&data, &mut on_text)?;
        *spent = decoder.tokens();
    }
    decoder.finish().ok_or_else(|| Error::transient("the model's stream ended before its reply did"))
}

/// Some servers give no ids, or the same ones in every reply. Others refuse a conversation that holds such calls.
fn make_call_ids_unique(reply: &mut Reply, request: &Request<'_>) {
    let earlier = request.messages.iter().flat_map(|message| calls_of(&message.parts));
    let mut taken: Vec<&str> = earlier.map(|call| call.id.as_str()).collect();
    for (index, part) in reply.parts.iter_mut().enumerate() {
        let Part::Call(call) = part else { continue };
        if call.id.is_empty() || taken.contains(&call.id.as_str()) {
            call.id = (request.messages.len()..)
                .map(|n| format!("abide_{n}_{index}"))
                .find(|id| !taken.contains(&id.as_str()))
                .unwrap_or_default();
        }
        taken.push(&call.id);
    }
}

#[cfg(test)]
mod tests {
    use abide_proto::message::Message;
    use tokio::{
        io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
        net::TcpListener,
        sync::Notify,
    };

    use super::*;
    use crate::{CachedMessage, Registry};

    #[test]
    fn a_call_keeps_its_id_only_if_no_other_has_it() {
        let calls = |ids: &[&str]| -> Vec<_> {
            let call = |id| json!({"call": {"id": id, "name": "", "arguments": ""}});
            ids.iter().map(|id| serde_json::from_value(call(id)).unwrap()).collect()
        };
        let earlier = CachedMessage::from(Message { parts: calls(&["old", "abide_1_0"]), ..Message::user("") });
        let mut reply = Reply { parts: calls(&["", "abide_2_0", "old", "new", "new"]), ..Reply::default() };
        make_call_ids_unique(&mut reply, &Request { messages: vec![&earlier], ..Request::default() });
        assert_eq!(reply.parts, calls(&["abide_2_0", "abide_1_1", "abide_1_2", "new", "abide_1_4"]));
    }

    /// The server takes one connection, and ends each body only once the client has its reply.
    #[tokio::test]
    async fn a_connection_is_used_again_though_its_body_ends_after_the_reply() {
        let (listener, replied) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Notify::new());
        let host = [("OLLAMA_HOST".to_owned(), listener.local_addr().unwrap().to_string())].into_iter().collect();
        let model = Registry::default().model("ollama/qwen3").unwrap();
        let (client, endpoint) = (Client::new(Duration::from_secs(60)), model.endpoint(&host, &host).unwrap());
        let ask =
            async || client.complete(&model, &endpoint, &Request::default(), &mut TokenCounts::default(), |_| {}).await;

        let server = async {
            let mut socket = BufReader::new(listener.accept().await.unwrap().0);
            drop(listener);
            socket.read_until(b']', &mut Vec::new()).await.unwrap();
            let events = format!("data: {}\n\ndata: [DONE]\n\n", json!({"choices": [{"finish_reason": "stop"}]}));
            let head =
                format!("HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n{:x}\r\n{events}\r\n", events.len());
            socket.write_all(head.as_bytes()).await.unwrap();
            replied.notified().await;
            socket.write_all(b"0\r\n\r\n").await.unwrap();
            let mut next = Vec::new();
            socket.read_until(b']', &mut next).await.unwrap();
            String::from_utf8(next).unwrap()
        };
        let asker = async {
            ask().await.unwrap();
            tokio::task::yield_now().await;
            replied.notify_one();
            // Until the end has been read, it tries a second connection, which is refused.
            loop {
                ask().await.unwrap_err();
            }
        };
        tokio::select! {
            biased;
            next = server => assert!(next.contains("POST /v1/chat/completions"), "the connection was closed"),
            never = asker => never,
        }
    }
}
