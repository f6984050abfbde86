//! Streaming model clients. They never retry a failed request, since Temporal does that.

mod anthropic;
mod cached_message;
mod chat;
mod client;
mod endpoint;
mod error;
mod image;
mod model;
mod model_info;
mod provider;
mod registry;
mod responses;
mod schema;
mod scripted;
mod server_sent_events;
mod telemetry;
#[cfg(test)]
mod tests;

use abide_proto::{id::RunId, message::Part};
pub use cached_message::CachedMessage;
pub use client::{Client, decode};
pub use endpoint::Endpoint;
pub use error::Error;
pub use model::Model;
pub use provider::{Format, Provider, Proxy};
pub use registry::Registry;
pub use scripted::scripted_reply;
use serde_json::Value;

/// A request to a model, in no provider's format.
#[derive(Default)]
pub struct Request<'a> {
    pub system: &'a str,
    pub tools: Vec<Tool<'a>>,
    pub messages: Vec<&'a CachedMessage>,
    /// The provider is asked to enforce this schema on the reply.
    pub reply_schema: Option<&'a Value>,
    /// This is left out of the request if the model accepts no temperature.
    pub temperature: Option<serde_json::Number>,
    /// The default is the model's own limit.
    pub max_output: Option<u32>,
    /// Only a proxy is told the run's id.
    pub run: Option<RunId>,
    /// Requests that begin with the same messages share a key, so that the provider can cache that prefix.
    pub cache_key: Option<String>,
}

impl Request<'_> {
    pub fn estimated_tokens(&self) -> u64 {
        let tools: usize = self
            .tools
            .iter()
            .map(|tool| tool.name.len() + tool.description.len() + tool.schema.to_string().len())
            .sum();
        (self.system.len() + tools) as u64 / BYTES_PER_TOKEN
            + self.messages.iter().map(|message| estimated_tokens(&message.parts)).sum::<u64>()
    }
}

pub const BYTES_PER_TOKEN: u64 = 4;

/// Estimates the tokens of a message that no provider has counted.
pub fn estimated_tokens(parts: &[Part]) -> u64 {
    let bytes = |part: &Part| match part {
        Part::Text(text) => text.len(),
        Part::Call(call) => call.name.len() + call.arguments.len(),
        Part::Image { .. } => 6000,
        Part::Opaque(_) => 0,
    };
    parts.iter().map(bytes).sum::<usize>() as u64 / BYTES_PER_TOKEN + 4
}

/// A tool as it is offered to the model.
pub struct Tool<'a> {
    pub name: &'a str,
    pub description: &'a str,
    pub schema: &'a Value,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reply {
    pub parts: Vec<Part>,
    pub stop: StopReason,
    pub tokens: TokenCounts,
}

/// Why the model stopped generating.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum StopReason {
    #[default]
    Finished,
    /// The reply reached a limit on tokens.
    CutOff,
    Refused,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TokenCounts {
    /// This excludes the tokens that were read from or written to the cache.
    pub input: u64,
    pub output: u64,
    pub cache_read: u64,
    pub cache_write: u64,
}

/// Builds a reply from the events of one wire format.
trait Decoder: Send {
    /// Takes one event's data, and passes new text on.
    fn accept(&mut self, data: &Value, on_text: &mut dyn FnMut(&str)) -> Result<(), Error>;

    /// Returns what the provider has counted so far.
    fn tokens(&self) -> TokenCounts;

    /// Returns `None` if the stream ended before the reply did.
    fn finish(self: Box<Self>) -> Option<Reply>;
}

/// Providers refuse a whole conversation over one name or id outside `[a-zA-Z0-9_-]{1,64}`, even one that a model wrote.
fn sanitize_name(name: &str) -> String {
    let characters = name.chars().map(|c| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' });
    if name.is_empty() { "_".into() } else { characters.take(64).collect() }
}

const NO_OUTPUT: &str = "(no output)";
