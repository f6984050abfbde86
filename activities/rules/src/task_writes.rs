//! Which earlier calls count as writes when a workflow retries a task, or sends the same request from another task.

use abide_dsl::unconfirmed_write::WriteStatus;
use abide_proto::{attached::AttachedTool, run::CallOutcome};

use crate::{
    ledger::State,
    tasks::{TaskState, identical_write_status},
    tool_kind::ToolKind,
};

/// A request that a workflow's task sends itself. It is stored as a call that has this tool name and no server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum WorkflowRequest {
    Http,
    Grpc,
    Channel,
}

impl WorkflowRequest {
    pub fn tool_name(self) -> &'static str {
        self.into()
    }
}

/// Whether a call writes to another system. Commands and edits do not count, since a retry runs them again.
pub fn is_external_write(server: &str, tool: &str, is_repeatable: bool) -> bool {
    if is_repeatable {
        return false;
    }
    match ToolKind::of(server, tool) {
        ToolKind::Mcp => true,
        ToolKind::Attached(tool) => tool == AttachedTool::SendChannelMessage,
        ToolKind::Unknown => tool.parse::<WorkflowRequest>().is_ok(),
        ToolKind::Builtin(_) | ToolKind::Peer(_) | ToolKind::HarnessPermission(_) | ToolKind::Own(_) => false,
    }
}

/// Whether a visit to a node was an earlier attempt, and not an earlier pass of a loop.
///
/// `failed_try` is the node of a `try` that failed during the visit. `reentered` are those that the task is inside again.
pub fn is_earlier_attempt(failed_try: Option<i64>, reentered: &[i64]) -> bool {
    failed_try.is_some_and(|node| reentered.contains(&node))
}

/// An earlier write that has the same request as the one which a task is about to send.
#[derive(Clone, Copy)]
pub struct IdenticalWrite {
    pub task_state: TaskState,
    pub is_run_stopping: bool,
    pub ledger_state: State,
    /// What somebody has found out about an unknown outcome.
    pub happened: Option<bool>,
    pub outcome: Option<CallOutcome>,
}

impl IdenticalWrite {
    /// Returns why the request must not be sent again, or `None` if it may.
    ///
    /// A write whose task still waits for the answer does not count, since a workflow may send a request twice on purpose.
    pub fn reason_not_to_repeat(self) -> Option<WriteStatus> {
        let is_abandoned = match self.task_state {
            TaskState::Cancelled => true,
            TaskState::Open => self.is_run_stopping,
            TaskState::Completed | TaskState::Skipped | TaskState::Failed => false,
        };
        if !is_abandoned && self.ledger_state != State::Unknown {
            return None;
        }
        identical_write_status(self.ledger_state, self.happened, self.outcome)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_call_that_changes_another_system_is_an_external_write() {
        for (server, tool) in
            [("shop", "refund"), ("", "http"), ("", "grpc"), ("", "channel"), ("", "send_channel_message")]
        {
            assert!(is_external_write(server, tool, false), "{tool}");
            assert!(!is_external_write(server, tool, true), "{tool}");
        }
        for tool in ["execute", "edit", "insert_record", "result_read", "refund"] {
            assert!(!is_external_write("", tool, false), "{tool}");
        }
    }

    #[test]
    fn a_visit_is_an_earlier_attempt_only_if_its_failed_try_is_entered_again() {
        assert!(is_earlier_attempt(Some(3), &[1, 3]));
        assert!(!is_earlier_attempt(Some(2), &[1, 3]));
        assert!(!is_earlier_attempt(None, &[1, 3]));
    }

    #[test]
    fn an_identical_write_counts_once_it_is_abandoned_or_unknown() {
        for (task_state, is_run_stopping, ledger_state, happened, expected) in [
            (TaskState::Open, false, State::Sending, None, None),
            (TaskState::Open, true, State::Sending, None, Some(WriteStatus::InFlight)),
            (TaskState::Cancelled, false, State::Sending, None, Some(WriteStatus::InFlight)),
            (TaskState::Cancelled, false, State::NotSent, None, None),
            (TaskState::Failed, true, State::Sending, None, None),
            (TaskState::Failed, false, State::Unknown, None, Some(WriteStatus::Unknown)),
            (TaskState::Failed, false, State::Unknown, Some(true), None),
        ] {
            let write = IdenticalWrite { task_state, is_run_stopping, ledger_state, happened, outcome: None };
            assert_eq!(write.reason_not_to_repeat(), expected, "{task_state} {ledger_state}");
        }
    }
}
