//! The activities, as workflows see them.
//!
//! Everything here is written into Temporal histories. So it holds ids, names, codes and counts, and no content but `abide.Run`'s.

#[cfg(test)]
mod stored_json_tests;

use abide_proto::{
    control_flow::{Flow, List},
    failure::Code,
    id::{CallId, ConnectId, DeliveryId, HostId, PushId, RunId, StepId, TaskId, WaitId},
    run::RunState,
};
use serde::{Deserialize, Serialize};
use temporalio_common_wasm::ActivityDefinition;
use uuid::Uuid;

/// The queue that all workers share.
pub const TASK_QUEUE: &str = "abide";

/// The queue that only this host serves.
pub fn host_queue(host: HostId) -> String {
    format!("abide-host-{host}")
}

/// The search attributes of a run's workflow, where the namespace has all three as keywords.
pub const AGENT_ATTRIBUTE: &str = "AbideAgent";
pub const ORG_ATTRIBUTE: &str = "AbideOrg";
pub const STATE_ATTRIBUTE: &str = "AbideState";

/// How many replies in a row may hold nothing but unusable calls before the run fails.
pub const MAX_FAULTY_REPLIES: u32 = 3;

pub trait Activity: ActivityDefinition + Copy {
    /// Whether it uses what lives on the run's host, such as an MCP session.
    const NEEDS_HOST: bool;
}

macro_rules! activities {
    ($($(#[$doc:meta])* $marker:ident = $name:literal, hosted: $hosted:literal, $input:ty => $output:ty;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy)]
        pub struct $marker;

        impl Activity for $marker {
            const NEEDS_HOST: bool = $hosted;
        }

        impl ActivityDefinition for $marker {
            type Input = $input;
            type Output = $output;

            fn name(&self) -> &str {
                $name
            }
        }
    )*};
}

activities! {
    /// Checks the variables, connects to the servers, and stores the run's plan.
    SetUp = "abide.SetUp", hosted: true, RunId => Outcome<Readiness<Limits>>;
    /// Makes one model call, and stores its reply with the calls that it asks for.
    CallModel = "abide.CallModel", hosted: false, ModelStep => Outcome<Readiness<Turn>>;
    /// Takes one call through the gate and the ledger.
    CallTool = "abide.CallTool", hosted: true, CallId => Outcome<CallProgress>;
    /// Captures the run's change set, and once that is decided, brings the workspace into line with it.
    Review = "abide.Review", hosted: true, RunId => Outcome<Readiness<()>>;
    /// Gives every open call a result, and closes the run's record.
    Finish = "abide.Finish", hosted: false, (RunIncarnation, Ending) => Outcome<RunState>;

    /// Takes one task of a declarative workflow as far as it can go by itself.
    RunTask = "abide.RunTask", hosted: true, TaskStep => Outcome<TaskProgress>;
    /// Stores which approvals, questions and unknown outcomes a child waits for, with its parent's status.
    PropagateApprovals = "abide.PropagateApprovals", hosted: false, (RunId, ChildWaits) => Outcome<()>;
    /// Likewise its change sets.
    PropagateReviews = "abide.PropagateReviews", hosted: false, (RunId, ChildWaits) => Outcome<()>;
    /// Starts a schedule's run, unless its last one is in the way.
    StartScheduled = "abide.StartScheduled", hosted: false, Uuid => Outcome<()>;
    /// Sends a message through its channel, once, when the provider takes it.
    SendDelivery = "abide.SendDelivery", hosted: false, DeliveryId => Outcome<()>;

    /// For `abide.Run`, whose input and result are its caller's own, and so the one kind of content here. It also takes
    /// the id of the workflow's first execution. The error is a refusal.
    StartCalled = "abide.StartCalled", hosted: false, (serde_json::Value, String) => Outcome<Result<RunId, String>>;
    CancelCalled = "abide.CancelCalled", hosted: false, RunId => Outcome<()>;
    /// None until the run has ended.
    ReportCalled = "abide.ReportCalled", hosted: false, RunId => Outcome<Option<serde_json::Value>>;

    /// Reads a package, and judges its slugs. False if that settles the push: it is refused, a dry run, or changes nothing.
    PlanPush = "abide.PlanPush", hosted: false, PushId => Outcome<bool>;
    /// Waits for the plugin's turn, keeps the files and the version, and marks the plugin as installing.
    StagePush = "abide.StagePush", hosted: false, PushId => Outcome<()>;
    /// Writes and drops the members in one transaction, which also makes the plugin ready.
    InstallPush = "abide.InstallPush", hosted: false, PushId => Outcome<()>;
    /// Marks a plugin that is still installing as failed, and deletes the upload.
    ClosePush = "abide.ClosePush", hosted: false, PushId => Outcome<()>;

    /// Lists a server's tools, and gives the number of batches that need a verdict.
    Discover = "abide.Discover", hosted: true, ConnectId => Outcome<u32>;
    /// Asks the classifier about one batch, and stores its verdicts.
    Classify = "abide.Classify", hosted: false, (ConnectId, u32) => Outcome<()>;
    /// Stores the catalog and the report, or the failure.
    Conclude = "abide.Conclude", hosted: false, (ConnectId, Option<Code>) => Outcome<()>;
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome<T> {
    Done(T),
    /// The run's sessions live on this other host, whose lease holds. Nothing was done.
    Elsewhere(HostId),
    /// The run cannot go on. The message is in the store.
    Failed(Code),
    /// The store says that the run was told to stop.
    Stopped,
    /// A local activity has not got to the end in its time. A regular one is to take over.
    Unfinished,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Readiness<T> {
    Ready(T),
    /// The run is paused, a login has expired, or files wait for review. The activity runs again once that is over.
    Waiting(WaitId),
}

/// A run from its start, or from one recovery, to its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunIncarnation {
    pub run: RunId,
    /// How many recoveries came before it.
    pub number: u32,
    /// The ordinal of the last model call before it.
    pub after_step: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    /// 0 for none.
    pub max_tool_rounds: u32,
    /// Whether the run may change files, which are then reviewed after its answer.
    #[serde(default)]
    pub edits: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ModelStep {
    pub id: StepId,
    pub rounds: Rounds,
}

/// What the model is to be told about `max_tool_rounds` at this step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Rounds {
    Enough,
    Few {
        left: u32,
    },
    /// It may still answer, but no call of its reply runs.
    Spent,
}

/// A model's reply.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Turn {
    pub calls: Vec<TurnCall>,
    /// Every call was cut off, malformed or to no known tool.
    pub faulty: bool,
    pub sequel: NextStep,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NextStep {
    /// Its calls run, if it has any, and the model is called again.
    GoOn,
    /// It is the run's answer.
    Answer,
    /// A guard has stopped the run.
    Stop(Code),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TurnCall {
    /// Empty for a name that the model made up, which is content.
    pub tool: String,
    pub repeatable: bool,
    /// None if it is free to go.
    pub progress: Option<CallProgress>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CallProgress {
    /// It waits for a person.
    Gated(WaitId),
    /// It has its result.
    Settled,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    Completed,
    Failed(Code),
    Cancelled,
    Terminated,
}

/// What a child tells its parent whenever that changes. It covers the child's own descendants.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ChildStatus {
    pub child: RunId,
    /// It rises with each of the child's reports.
    pub seq: u32,
    pub approvals: Vec<WaitId>,
    pub reviews: Vec<WaitId>,
    pub ended: bool,
}

/// One half of a child's status, which replaces what its parent has stored of that.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ChildWaits {
    pub child: RunId,
    pub seq: u32,
    pub waits: Vec<WaitId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TaskStep {
    pub run: RunId,
    pub task: TaskId,
    pub node: u32,
    /// None for the workflow itself.
    pub place: Option<Place>,
    /// How many times it has had lanes run.
    pub round: u32,
    /// What came of the last of those.
    pub report: Option<Report>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    pub parent: TaskId,
    pub round: u32,
    pub lane: u32,
    pub ordinal: u32,
    /// The task whose output is its input. Without one, that comes from the parent.
    pub after: Option<TaskId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Report {
    /// With the task that ran last, or won, and the directive that left the lanes.
    Finished {
        last: Option<TaskId>,
        flow: Flow,
    },
    Faulted(TaskId),
    TimedOut,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TaskProgress {
    Done(Flow),
    /// The error is in the store.
    Faulted,
    /// Its error is a person's refusal, which also ends a race that other branches could still win.
    Refused,
    /// The `while` of its loop is false, so it has not begun.
    Break,
    /// It is to be asked again when that is over, or at that time, whichever comes first.
    Waiting {
        wait: Option<WaitId>,
        until: Option<Millis>,
    },
    Run(Lanes),
}

/// Since the Unix epoch.
pub type Millis = i64;

/// The tasks inside a task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lanes {
    pub round: u32,
    pub list: List,
    pub spread: Spread,
    pub not_before: Option<Millis>,
    pub deadline: Option<Millis>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Spread {
    /// One lane goes through the list.
    Once,
    /// One lane after another does, and each takes the last one's output.
    Chain { count: u32 },
    /// Up to `width` lanes do at a time. A tolerant one outlives a lane's fault.
    Parallel { count: u32, width: u32, tolerant: bool },
    /// Each task of the list is a lane.
    Branches { compete: bool },
}
