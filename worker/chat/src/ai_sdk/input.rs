//! Reads what `useChat` posts. Of its messages, only the one that the request is about is looked at.

use abide_proto::{id::RunId, run::Decision};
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
    /// The chat's id.
    pub id: String,
    messages: Vec<Message>,
    /// The assistant message to continue. By default the request is about the last message.
    message_id: Option<String>,
    trigger: Option<String>,
    /// This is abide's own field, since the protocol has no questions.
    #[serde(default)]
    answers: Vec<Answer>,
}

#[derive(Deserialize)]
struct Message {
    id: String,
    role: String,
    parts: Vec<Value>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Answer {
    question: String,
    content: Option<Value>,
    #[serde(default)]
    decline: bool,
}

#[derive(Debug, PartialEq)]
pub enum Intent {
    Send(UserMessage),
    Regenerate(UserMessage),
    /// `parts` only say what the client shows already. Nothing of them is stored, or reaches the model.
    Continue {
        run: RunId,
        parts: Vec<Value>,
        responses: Vec<(String, Response)>,
    },
}

impl Input {
    pub fn intent(mut self) -> Result<Intent, Status> {
        let named = self.messages.iter().rposition(|message| Some(&message.id) == self.message_id.as_ref());
        let message = named.map(|place| self.messages.swap_remove(place)).or_else(|| self.messages.pop());
        let message = message.ok_or_else(|| Status::invalid_argument("`messages` is empty"))?;
        if message.role == "user" {
            if !self.answers.is_empty() {
                return Err(Status::invalid_argument("send `answers` without a new message"));
            }
            let message = UserMessage::of_parts(&message.id, &message.parts)?;
            let regenerates = self.trigger.as_deref() == Some("regenerate-message");
            return Ok(if regenerates { Intent::Regenerate(message) } else { Intent::Send(message) });
        }
        let Some(run) = ids::run_of(&message.id) else {
            return Err(Status::invalid_argument("the last message must be the user's, or a reply of this agent"));
        };
        let mut responses: Vec<_> = message.parts.iter().filter_map(decision_in).collect();
        for Answer { question, content, decline } in self.answers {
            responses.push((question, if decline { Response::Decline } else { Response::Accept { content } }));
        }
        Ok(Intent::Continue { run, parts: message.parts, responses })
    }
}

/// The part's `input` is never taken, so a client approves only the arguments that are stored.
fn decision_in(part: &Value) -> Option<(String, Response)> {
    if part["state"] != "approval-responded" {
        return None;
    }
    let approval = &part["approval"];
    let decision = if approval["approved"].as_bool()? { Decision::Approved } else { Decision::Rejected };
    let comment = approval["reason"].as_str().filter(|reason| !reason.is_empty()).map(String::from);
    let id = ids::last_uuid(approval["id"].as_str()?);
    Some((id.into(), Response::Decision { decision, comment, arguments: None }))
}
