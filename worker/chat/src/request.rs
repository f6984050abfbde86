//! The little that is taken from a client's request: its new message, and its responses to what a run waits for.

use abide_proto::run::Decision;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tonic::Status;

pub fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, Status> {
    serde_json::from_slice(body).map_err(|error| Status::invalid_argument(format!("the body is not valid: {error}")))
}

#[derive(Debug, PartialEq)]
pub struct UserMessage {
    pub id: String,
    pub text: String,
}

impl UserMessage {
    /// Both protocols write a part of text as `{"type": "text", "text": ...}`.
    pub fn of_parts(id: &str, parts: &[Value]) -> Result<Self, Status> {
        let mut texts = Vec::new();
        for part in parts {
            match part["text"].as_str() {
                Some(text) if part["type"] == "text" => texts.push(text),
                _ => {
                    let fault = format!("a message can hold only text, and this has a part of type {}", part["type"]);
                    return Err(Status::invalid_argument(fault));
                }
            }
        }
        Ok(Self { id: id.into(), text: texts.join("\n\n") })
    }
}

/// What the caller says to one approval or question.
#[derive(Debug, PartialEq)]
pub enum Response {
    Decision { decision: Decision, comment: Option<String>, arguments: Option<Value> },
    Accept { content: Option<Value> },
    Decline,
}
