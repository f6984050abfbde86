//! The types of Temporal's histories that the rules use too. Their serde names must never change.
//!
//! `abide-contract` has the other such types, and re-exports these. They are here so that the rules build without Temporal.

use serde::{Deserialize, Serialize};

use crate::{
    control_flow::NodeRange,
    failure::Code,
    id::{RunId, WaitId},
};

/// How many replies in a row may hold nothing but unusable calls before the run fails.
pub const MAX_FAULTY_REPLIES: u32 = 3;

/// What follows a model's reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NextStep {
    /// The reply's calls run, if it has any, and the model is called again.
    #[serde(rename = "go_on")]
    Continue,
    /// The reply is the run's answer.
    Answer,
    /// A guard has stopped the run.
    Stop(Code),
}

/// How a run ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RunEnding {
    Completed,
    Failed(Code),
    Cancelled,
    Terminated,
}

/// What a child tells its parent whenever that changes. It covers the child's own descendants.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ChildStatus {
    pub child: RunId,
    /// This number rises with each status that the child sends.
    pub seq: u32,
    pub approvals: Vec<WaitId>,
    pub reviews: Vec<WaitId>,
    pub ended: bool,
}

/// A time, in milliseconds since the Unix epoch.
pub type UnixMillis = i64;

/// The tasks inside a task, and how to run them. A *lane* is a sequence of tasks that run one after another, such as
/// one iteration of a loop or one branch of a fork.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lanes {
    pub round: u32,
    pub list: NodeRange,
    pub spread: LaneMode,
    pub not_before: Option<UnixMillis>,
    pub deadline: Option<UnixMillis>,
}

/// How many lanes a list of tasks runs in, and whether they run in parallel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LaneMode {
    /// One lane goes through the list.
    Once,
    /// The lanes go through the list one after another, and each takes the previous one's output.
    Chain { count: u32 },
    /// Up to `width` lanes run at a time. If `tolerant` is set, the others continue when one fails.
    Parallel { count: u32, width: u32, tolerant: bool },
    /// Each task of the list is a lane. If `compete` is set, the first to finish wins.
    Branches { compete: bool },
}

/// What the model is to be told about `max_tool_rounds` at this step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RemainingRounds {
    Enough,
    /// The model is warned.
    Few {
        left: u32,
    },
    /// The model may still answer, but no call of its reply runs.
    Spent,
}
