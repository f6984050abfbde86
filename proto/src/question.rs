//! Questions to a person, other than approvals.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    approvers::ApprovalProgress,
    id::{QuestionId, RunId},
};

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
    /// Who has approved and who is missing, if a rule says who may.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub progress: Option<ApprovalProgress>,
    /// Tells an end user that staff have to settle this. They then get no details.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub for_staff: bool,
}

impl Question {
    /// Returns the progress if a rule is not met yet.
    pub fn pending_progress(&self) -> Option<&ApprovalProgress> {
        self.progress.as_ref().filter(|progress| progress.is_pending())
    }

    pub fn awaits_end_user(&self) -> bool {
        self.progress.as_ref().is_some_and(ApprovalProgress::awaits_end_user)
    }

    /// What a task's question has in place of a server's slug. No slug has a space, so the two cannot collide.
    pub fn asker_for(task: &str) -> String {
        format!("task {task}")
    }

    /// Returns who is asked, if the question is for a login of their own.
    pub fn login_user(&self) -> Option<&str> {
        match &self.request {
            Request::Login { user, .. } => user.as_deref(),
            _ => None,
        }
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
    /// A login answers it.
    Login {
        message: String,
        /// The one who is asked for a login of their own. A shared login has nobody.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        user: Option<String>,
        /// The page on which that user logs in. It is not stored, since the worker's address may change.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        url: Option<String>,
    },
}

impl Request {
    pub fn message(&self) -> &str {
        let (Self::Form { message, .. } | Self::Url { message, .. } | Self::Login { message, .. }) = self;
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
