//! Reads a `RunAgentInput`. Its tools, context and state are ignored, since the agent's document says what it has.

use abide_proto::run::{Decision, Waiting};
use serde::Deserialize;
use serde_json::Value;
use tonic::Status;

use crate::{
    ids,
    request::{Response, UserMessage},
};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Input {
    pub thread_id: String,
    pub run_id: String,
    /// Except for a new message at their end, these only say what the client shows already.
    pub messages: Vec<Value>,
    #[serde(default)]
    resume: Vec<ResumeEntry>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ResumeEntry {
    interrupt_id: String,
    status: ResumeStatus,
    payload: Option<Value>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum ResumeStatus {
    Resolved,
    Cancelled,
}

/// An unknown field is refused, so that a misspelt edit cannot approve the model's arguments.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct ApprovalPayload {
    approved: bool,
    edited_args: Option<Value>,
    reason: Option<String>,
}

impl Input {
    /// Returns the last message, if it is the user's and does not come from the store.
    pub fn new_message(&self) -> Result<Option<UserMessage>, Status> {
        let Some(message) = self.messages.last().filter(|message| message["role"] == "user") else { return Ok(None) };
        let id = message["id"].as_str().ok_or_else(|| Status::invalid_argument("the new message has no `id`"))?;
        if ids::run_of(id).is_some() {
            return Ok(None);
        }
        match &message["content"] {
            Value::String(text) => Ok(Some(UserMessage { id: id.into(), text: text.clone() })),
            Value::Array(parts) => UserMessage::of_parts(id, parts).map(Some),
            _ => Err(Status::invalid_argument("the new message's `content` must be text, or a list of parts")),
        }
    }

    pub fn responses(&self, waiting: &Waiting) -> Result<Vec<(String, Response)>, Status> {
        let mut responses = Vec::new();
        for ResumeEntry { interrupt_id, status, payload } in &self.resume {
            let is_approval = waiting.approvals.iter().any(|approval| approval.id.to_string() == *interrupt_id);
            let response = match status {
                ResumeStatus::Resolved if is_approval => decision_in(payload.clone().unwrap_or_default())?,
                ResumeStatus::Cancelled if is_approval => {
                    Response::Decision { decision: Decision::Skipped, comment: None, arguments: None }
                }
                ResumeStatus::Resolved => Response::Accept { content: payload.clone() },
                ResumeStatus::Cancelled => Response::Decline,
            };
            responses.push((interrupt_id.clone(), response));
        }
        Ok(responses)
    }
}

fn decision_in(payload: Value) -> Result<Response, Status> {
    let payload: ApprovalPayload = serde_json::from_str(&payload.to_string()).map_err(|error| {
        Status::invalid_argument(format!("an approval's payload must be like {{\"approved\": true}}: {error}"))
    })?;
    let decision = if payload.approved { Decision::Approved } else { Decision::Rejected };
    Ok(Response::Decision { decision, comment: payload.reason, arguments: payload.edited_args })
}
