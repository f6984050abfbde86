//! Streaming model clients. They never retry: that is Temporal's job, and one layer of it is enough.

mod anthropic;
mod chat;
mod client;
mod error;
mod image;
mod model;
mod registry;
mod schema;
mod scripted;
#[cfg(test)]
mod tests;

use abide_proto::message::{Message, Part};
pub use client::Client;
pub use error::Error;
pub use model::{Endpoint, Model};
pub use registry::Registry;
pub use scripted::play;
use serde_json::Value;

#[derive(Default)]
pub struct Request<'a> {
    pub system: &'a str,
    pub tools: Vec<Tool<'a>>,
    pub messages: Vec<&'a Message>,
    /// For the reply to follow, by the provider's own means.
    pub reply_schema: Option<&'a Value>,
    /// Left out where the model takes none.
    pub temperature: Option<u8>,
    /// By default, the model's own limit.
    pub max_output: Option<u32>,
}

pub struct Tool<'a> {
    pub name: &'a str,
    pub description: &'a str,
    pub schema: &'a Value,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reply {
    pub parts: Vec<Part>,
    pub stop: Stop,
    pub tokens: Tokens,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stop {
    #[default]
    Finished,
    /// It ran into a limit on tokens.
    CutOff,
    Refused,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tokens {
    /// Without those read from or written to the cache.
    pub input: u64,
    pub output: u64,
    pub cache_read: u64,
    pub cache_write: u64,
}

/// Builds a reply from the events of one wire format.
trait Decoder: Send {
    /// Takes one event's data, and passes new text on.
    fn take(&mut self, data: &Value, on_text: &mut dyn FnMut(&str)) -> Result<(), Error>;

    /// None if the stream ended before the reply did.
    fn finish(self: Box<Self>) -> Option<Reply>;
}

/// Providers refuse a whole conversation over one name or id outside `[a-zA-Z0-9_-]{1,64}`, even one that a model wrote.
fn legal(name: &str) -> String {
    let legal = name.chars().map(|c| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' });
    if name.is_empty() { "_".into() } else { legal.take(64).collect() }
}

const NO_OUTPUT: &str = "(no output)";
