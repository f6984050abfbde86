//! A run as front ends see it. These types are also the shape of `--json`.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use strum::{Display, EnumString};

use crate::{
    approvers::ApprovalProgress,
    failure::Failure,
    id::{ApprovalId, RunId, SessionId},
    operation::Operation,
    question::Question,
    review::Review,
    workspace::Artifact,
};

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Run {
    pub id: RunId,
    pub session: SessionId,
    pub org: String,
    /// The slug of the agent or the workflow.
    pub agent: String,
    pub kind: RunKind,
    pub parent: Option<RunId>,
    /// `provider/name`, once setup has chosen it.
    pub model: Option<String>,
    pub state: RunState,
    /// A workflow's value, or an agent's answer, which is there already while its files are reviewed.
    pub output: Option<Value>,
    pub artifacts: Vec<Artifact>,
    pub reason: Option<Failure>,
    pub usage: Usage,
    /// It is none until a model has answered, and for a workflow or a harness.
    pub last_request: Option<RequestParts>,
    /// The latest warning that the provider's cache has stopped hitting.
    pub cache_warning: Option<String>,
    /// For a run that is queued, what the run ahead of it waits for.
    pub waiting: Waiting,
    /// Set while Temporal cannot get a task of this run's workflow to succeed.
    pub stuck: Option<String>,
    pub created_at: Timestamp,
    pub ended_at: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, EnumString)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum RunKind {
    Agent,
    Workflow,
}

impl Run {
    /// As `abide show --json` prints it.
    pub fn with_tree(&self, tree: &RunTreeNode) -> serde_json::Value {
        let mut shown = serde_json::json!(self);
        shown["usage"]["cached_tokens"] = self.usage.cached_tokens.into();
        shown["usage"]["uncached_tokens"] = self.usage.uncached_tokens().into();
        shown["tree"] = serde_json::json!(tree.branches);
        shown
    }
}

/// What links a run's spans to those of its ancestors.
#[derive(Clone, Debug)]
pub struct TraceAncestry {
    /// The `traceparent` of the span that started the root run.
    pub traceparent: String,
    /// The run and the number of its incarnation. `parent` has the same form.
    pub own: (RunId, u32),
    pub parent: Option<(RunId, u32)>,
}

/// A task or a child run, in the tree of a run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunTreeNode {
    pub name: String,
    pub kind: String,
    pub state: String,
    pub run: Option<RunId>,
    pub branches: Vec<RunTreeNode>,
    /// How many more branches are left out.
    pub more: u32,
}

impl Run {
    /// Text as it is, and any other value as JSON.
    pub fn output_text(&self) -> Option<String> {
        self.output.as_ref().map(|output| output.as_str().map_or_else(|| format!("{output:#}"), Into::into))
    }

    /// Whether nothing more will happen without a person.
    pub fn is_ended_or_blocked(&self) -> bool {
        self.state.is_final() || self.state == RunState::Paused || !self.waiting.is_empty()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, EnumString, strum::VariantNames)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum RunState {
    Pending,
    Running,
    Waiting,
    Paused,
    Completed,
    Failed,
    Cancelled,
    Terminated,
}

impl RunState {
    pub fn is_final(self) -> bool {
        !matches!(self, Self::Pending | Self::Running | Self::Waiting | Self::Paused)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// This includes cached tokens.
    pub input_tokens: u64,
    pub output_tokens: u64,
    /// Millionths of a US dollar; none where the model's price is not known.
    pub cost_micros: Option<u64>,
    /// The input tokens that were read from the provider's cache.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub cached_tokens: u64,
    /// The uncached input tokens that were written to it.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub cache_write_tokens: u64,
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

impl Usage {
    pub fn uncached_tokens(&self) -> u64 {
        self.input_tokens.saturating_sub(self.cached_tokens)
    }
}

/// The tokens of each part of a request to a model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RequestParts {
    pub instructions: u64,
    pub definitions: u64,
    pub conversation: u64,
    pub results: u64,
}

impl RequestParts {
    pub fn named(self) -> [(&'static str, u64); 4] {
        let Self { instructions, definitions, conversation, results } = self;
        [
            ("instructions", instructions),
            ("definitions", definitions),
            ("conversation", conversation),
            ("results", results),
        ]
    }
}

impl std::ops::Add for Usage {
    type Output = Self;

    fn add(self, more: Self) -> Self {
        Self {
            input_tokens: self.input_tokens + more.input_tokens,
            output_tokens: self.output_tokens + more.output_tokens,
            cost_micros: self.cost_micros.zip(more.cost_micros).map(|(cost, more)| cost + more),
            cached_tokens: self.cached_tokens + more.cached_tokens,
            cache_write_tokens: self.cache_write_tokens + more.cache_write_tokens,
        }
    }
}

/// What a person has to settle before the run can go on.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Waiting {
    pub approvals: Vec<Approval>,
    pub reviews: Vec<Review>,
    pub questions: Vec<Question>,
    pub operations: Vec<Operation>,
    /// Tells an end user that staff have to settle something, which may be in none of the lists.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub for_staff: bool,
}

impl Waiting {
    pub fn len(&self) -> usize {
        self.approvals.len() + self.reviews.len() + self.questions.len() + self.operations.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0 && !self.for_staff
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Approval {
    pub id: ApprovalId,
    pub run: RunId,
    pub agent: String,
    /// The path from the root run to this one, such as `release/review/critic`.
    pub path: String,
    pub server: String,
    pub tool: String,
    pub arguments: Value,
    pub source: PolicySource,
    pub message: String,
    pub asked_at: Timestamp,
    /// Who has approved and who is missing, if a rule says who may.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub progress: Option<ApprovalProgress>,
    /// Tells an end user that staff have to settle this. They then get no details.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub for_staff: bool,
}

impl Approval {
    /// Returns the progress if a rule is not met yet.
    pub fn pending_progress(&self) -> Option<&ApprovalProgress> {
        self.progress.as_ref().filter(|progress| progress.is_pending())
    }

    pub fn awaits_end_user(&self) -> bool {
        self.progress.as_ref().is_some_and(ApprovalProgress::awaits_end_user)
    }
}

/// The layer of the approval policy that had the last word on a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, EnumString, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum PolicySource {
    Unclassified,
    Classifier,
    Annotation,
    /// A toolset asks, except for what its source knows only to read.
    Toolset,
    Builtin,
    /// Its author has written the call out.
    Workflow,
    Pinned,
    Override,
    #[serde(rename = "lease")]
    #[strum(serialize = "lease")]
    BlanketApproval,
    /// A command asks for the network or a path.
    Access,
    Drift,
    ApproveAll,
    /// A pin says who may approve. No other layer clears such a call.
    Approvers,
    UnknownOutcome,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, EnumString, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Decision {
    Approved,
    Rejected,
    Skipped,
    /// Nobody decided: the run ended, or what the approval was bound to changed.
    Withdrawn,
}

/// How a call ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, EnumString, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum CallOutcome {
    Ok,
    /// The tool answered with an error, or a repeatable call got no answer.
    Error,
    /// It never reached the tool.
    NotRun,
    Rejected,
    Skipped,
    /// A write was sent, and no answer came.
    Unknown,
}

/// The current status of a schedule.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ScheduleStatus {
    pub name: String,
    /// The agent or the workflow that it runs.
    pub target: String,
    pub when: String,
    pub paused: bool,
    pub next_at: Option<Timestamp>,
    pub last_run: Option<RunId>,
    /// Why it could not start its last run.
    #[serde(rename = "trouble")]
    pub last_error: Option<String>,
}
