//! A run's event log, which is what every front end reads.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    approvers::{ApprovalChange, ApprovalProgress},
    channel::SendOutcome,
    failure::Failure,
    harness::HarnessPermission,
    id::{ApprovalId, ChangeSetId, OperationId, QuestionId, RunId, WaitId},
    question::Action,
    review::FileDecision,
    run::{CallOutcome, Decision, PolicySource, RunState, Usage},
    workspace::Artifact,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    /// Events are numbered from 1, without gaps.
    pub seq: u64,
    pub at: Timestamp,
    #[serde(flatten)]
    pub kind: EventKind,
    /// The text of a message or a result.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub text: Option<String>,
    /// The arguments of a call, of an approval, or of a decision that edited them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub arguments: Option<Value>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum EventKind {
    UserMessage,
    /// A part of setup has finished.
    Phase {
        phase: String,
        duration_ms: u64,
    },
    Started {
        model: String,
        tools: u32,
    },
    Warning {
        message: String,
    },
    /// The progress of long work, such as a call whose server reports it.
    Progress {
        message: String,
    },
    /// A model call failed, and will be made again.
    Retry {
        step: u32,
        attempt: u32,
        wait_ms: u64,
        message: String,
    },
    /// abide itself has told the model something.
    Notice,
    AssistantMessage {
        step: u32,
        calls: u32,
        usage: Usage,
    },
    /// A harness has said something between calls of its own tools.
    Remark,
    /// A harness reports that one of its own tools has ended. The outcome is unknown if the harness ended first.
    HarnessCall {
        kind: HarnessPermission,
        title: String,
        outcome: CallOutcome,
    },
    /// `source` is absent for a call that was refused before the gate.
    Call {
        call: CallName,
        source: Option<PolicySource>,
    },
    ApprovalRequested {
        call: CallName,
        approval: ApprovalId,
        source: PolicySource,
        message: String,
    },
    ApprovalDecided {
        call: CallName,
        approval: ApprovalId,
        decision: Decision,
        by: String,
        comment: Option<String>,
    },
    /// An approval or a task's question has a rule for its approvers, and this is how far it has got.
    ApprovalUpdated {
        wait: WaitId,
        change: ApprovalChange,
        by: Option<String>,
        comment: Option<String>,
        progress: ApprovalProgress,
    },
    QuestionAsked {
        server: String,
        question: QuestionId,
        message: String,
    },
    /// The content of the answer goes only to the server.
    QuestionAnswered {
        server: String,
        question: QuestionId,
        action: Action,
        by: String,
    },
    /// The ledger holds a write, which is about to be sent.
    Captured {
        call: CallName,
        operation: OperationId,
    },
    Result {
        call: CallName,
        outcome: CallOutcome,
    },
    /// Somebody has found out whether a write of unknown outcome happened.
    OperationResolved {
        call: CallName,
        operation: OperationId,
        happened: bool,
        by: String,
    },
    /// The run waits for a person to find out whether a write happened.
    OperationAwaited {
        call: CallName,
        operation: OperationId,
        cause: String,
    },
    /// A server has answered a write after its outcome was declared unknown.
    LateReply {
        call: CallName,
        operation: OperationId,
    },
    /// If there is no status, the command was lost with its worker.
    CommandEnded {
        command: String,
        status: Option<i32>,
    },
    Published {
        artifact: Artifact,
    },
    ChangesCaptured {
        change_set: ChangeSetId,
        files: u32,
    },
    ReviewDecided {
        decision: FileDecision,
        files: u32,
        /// Only the first 20 are listed.
        paths: Vec<String>,
        by: String,
    },
    /// Rejected files have been changed meanwhile, so nothing was restored.
    ReviewConflict {
        /// Only the first 20 are listed.
        paths: Vec<String>,
    },
    Reconciled {
        approved: u32,
        restored: u32,
    },
    Pushed {
        url: String,
        branch: String,
        commit: String,
        /// The files that are secret, or hold a secret. The first 20.
        left_out: Vec<String>,
    },
    TaskStarted {
        task: TaskName,
    },
    TaskSkipped {
        task: TaskName,
    },
    TaskCompleted {
        task: TaskName,
        duration_ms: u64,
        /// Only a call to a model, an agent or a workflow has a usage.
        usage: Option<Usage>,
    },
    TaskFailed {
        task: TaskName,
        duration_ms: u64,
        error: Value,
    },
    TaskRetrying {
        task: TaskName,
        wait_ms: u64,
    },
    ChildStarted {
        run: RunId,
        name: String,
    },
    ChildEnded {
        run: RunId,
        name: String,
        state: RunState,
    },
    /// An event has been sent to the run.
    Signalled {
        event_type: String,
        by: String,
    },
    /// The outcome of an answer to a channel's sender, or of a queued message. It may come after the run's end.
    Delivery {
        channel: String,
        recipient: String,
        outcome: SendOutcome,
        reason: Option<String>,
    },
    /// A person's message enters the conversation before the next model call.
    Steered {
        by: String,
    },
    /// The model has been given a message of a peer.
    PeerMessage {
        from: String,
        id: String,
        hops: u32,
    },
    /// The model now gets the text in place of this many of the session's first messages.
    Compacted {
        messages: u32,
        usage: Usage,
    },
    /// The model no longer gets this many old results, which had about this many tokens.
    ResultsCleared {
        results: u32,
        tokens: u64,
    },
    Paused {
        by: String,
    },
    Resumed {
        by: String,
    },
    Recovered {
        by: String,
    },
    Forked {
        run: RunId,
        step: u32,
    },
    CancelRequested {
        by: String,
    },
    Ended {
        state: RunState,
        reason: Option<Failure>,
    },
}

impl EventKind {
    /// Whether to show this to somebody who follows the run. It is false for tasks that only group others, for the
    /// start of an instant task, and for an error that is only passed up.
    pub fn is_worth_showing(&self) -> bool {
        let takes_time =
            |task: &TaskName| ["call ", "run ", "listen", "wait"].iter().any(|kind| task.kind.starts_with(kind));
        match self {
            Self::TaskStarted { task } => takes_time(task),
            Self::TaskCompleted { task, .. } => !matches!(task.kind.as_str(), "workflow" | "do" | "try"),
            Self::TaskFailed { task, error, .. } => error["instance"] == task.reference,
            _ => true,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TaskName {
    pub name: String,
    /// A JSON pointer into the workflow.
    pub reference: String,
    pub kind: String,
    /// Attempts are numbered from 1. Each retry of a `try` around the task counts.
    pub attempt: u32,
}

/// Which call an event speaks of.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CallName {
    pub step: u32,
    pub index: u32,
    /// Empty for a built-in tool, and for one that does not exist.
    pub server: String,
    pub tool: String,
}

/// A filter for the event log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum View {
    /// The user's messages, those of peers, and the model's finished ones.
    Conversation,
    /// The final answer, and how the run ended.
    Results,
    /// Calls, approvals and what the calls returned.
    Tools,
    Debug,
}

impl View {
    pub fn shows(self, event: &Event) -> bool {
        use EventKind::*;
        match (self, &event.kind) {
            (Self::Debug, _) | (Self::Conversation, UserMessage | Steered { .. } | PeerMessage { .. } | Remark) => true,
            (Self::Conversation, AssistantMessage { .. }) => event.text.as_ref().is_some_and(|text| !text.is_empty()),
            (Self::Conversation, TaskCompleted { .. } | TaskFailed { .. } | Delivery { .. }) => true,
            (
                Self::Results,
                AssistantMessage { calls: 0, .. } | Published { .. } | Reconciled { .. } | Pushed { .. } | Ended { .. },
            ) => true,
            (
                Self::Tools,
                Call { .. }
                | ApprovalRequested { .. }
                | ApprovalDecided { .. }
                | ApprovalUpdated { .. }
                | QuestionAsked { .. }
                | QuestionAnswered { .. }
                | Captured { .. }
                | OperationResolved { .. }
                | OperationAwaited { .. }
                | LateReply { .. }
                | HarnessCall { .. }
                | CommandEnded { .. }
                | Published { .. }
                | Delivery { .. }
                | Result { .. },
            ) => true,
            _ => false,
        }
    }
}

/// A piece of a model's text, while it is streamed. It is never stored.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Delta {
    Text {
        step: u32,
        text: String,
        /// How many bytes of this reply came before the piece. After a crash, the step's text begins at 0 again.
        #[serde(default)]
        offset: u32,
    },
    /// The stream broke, so the text of this step so far has to be discarded.
    Reset { step: u32 },
}
