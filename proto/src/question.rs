//! Questions to a person, other than approvals.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::id::{QuestionId, RunId};

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Question {
    pub id: QuestionId,
    pub run: RunId,
    pub agent: String,
    /// The path from the root run to this one, such as `release/review/critic`.
    pub path: String,
    pub server: String,
    #[serde(flatten)]
    pub request: Request,
    pub asked_at: Timestamp,
}

impl Question {
    /// What a task's question has in place of a server's slug. No slug has a space, so the two cannot collide.
    pub fn asker_for(task: &str) -> String {
        format!("task {task}")
    }

    /// Whether it comes from `call: human`, and so has an `outcome`.
    pub fn is_from_task(&self) -> bool {
        self.server.starts_with(&Self::asker_for(""))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Request {
    /// A server wants values that fit this JSON Schema.
    Form { message: String, schema: Value },
    /// A server wants the person to visit a page.
    Url { message: String, url: String },
    /// `abide login` answers it.
    Login { message: String },
}

impl Request {
    pub fn message(&self) -> &str {
        let (Self::Form { message, .. } | Self::Url { message, .. } | Self::Login { message }) = self;
        message
    }
}

/// An answer, in the form of MCP's elicitation result.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Answer {
    pub action: Action,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub content: Option<Value>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Action {
    Accept,
    Decline,
    /// Nobody answered.
    Cancel,
}

impl From<Action> for Answer {
    fn from(action: Action) -> Self {
        Self { action, content: None }
    }
}
