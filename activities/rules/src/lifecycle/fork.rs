//! Where a fork cuts the transcript of the run that it is forked from.
//!
//! A position is a message's place in its session's transcript, counted from 1. Step 0 is the time before the first reply.

use abide_proto::{
    id::{OperationId, RunId},
    run::CallOutcome,
    tool::ToolResult,
};

const OPEN_IN_SOURCE: &str = "This call belongs to the conversation that this one was forked from, and had no result yet. It may or \
                              may not be run there. Do not repeat it without checking.";

/// The place in the source run at which it is forked.
#[derive(Clone, Copy, Debug)]
pub enum ForkPoint {
    BeforeFirstReply {
        /// The position of the source run's own message.
        message_position: i64,
        /// If the source run is itself a fork without a message, this counts the messages that it inherited.
        inherited_messages: Option<i64>,
    },
    AtReply {
        position: i64,
        has_tool_calls: bool,
    },
}

/// Returns the position of the source run's message, which enters the transcript when setup ends.
pub fn require_set_up(source: RunId, message_position: Option<i64>) -> Result<i64, String> {
    message_position.ok_or_else(|| format!("run {source} has not got through its setup, so there is nothing to fork"))
}

/// Returns the last step that the fork keeps. By default that is the source run's latest.
pub fn step_to_keep(source: RunId, requested: Option<u32>, latest: i64) -> Result<i64, String> {
    let step = requested.map_or(latest, i64::from);
    if step > latest {
        return Err(format!("run {source} has only the steps 0 to {latest}"));
    }
    Ok(step)
}

/// Returns the position of the last message that the fork copies. The results of that step's calls are added after it.
pub fn last_copied_position(point: ForkPoint, fork_has_message: bool) -> i64 {
    match point {
        ForkPoint::BeforeFirstReply { message_position, inherited_messages } => {
            inherited_messages.unwrap_or(message_position)
        }
        // The transcript would end on an answer, and the model would have nothing to reply to.
        ForkPoint::AtReply { position, has_tool_calls: false } if !fork_has_message => position - 1,
        ForkPoint::AtReply { position, .. } => position,
    }
}

/// Returns what the fork's model is told of a call that has no result. The source run may yet send that call.
///
/// `unknown_because` is set if the call was sent and got no answer.
pub fn result_of_open_call(operation: OperationId, unknown_because: Option<&str>) -> ToolResult {
    match unknown_because {
        Some(cause) => ToolResult::unknown(operation, cause),
        None => ToolResult::text(CallOutcome::Unknown, OPEN_IN_SOURCE),
    }
}

#[cfg(test)]
mod tests {
    use abide_proto::message::text_of;
    use uuid::Uuid;

    use super::*;

    #[test]
    fn a_fork_keeps_the_latest_step_unless_an_earlier_one_is_named() {
        let source = Uuid::nil().into();
        assert_eq!(step_to_keep(source, None, 3), Ok(3));
        assert_eq!(step_to_keep(source, Some(0), 3), Ok(0));
        assert_eq!(step_to_keep(source, Some(3), 3), Ok(3));
        assert!(step_to_keep(source, Some(4), 3).unwrap_err().ends_with("only the steps 0 to 3"));
    }

    #[test]
    fn a_run_in_setup_cannot_be_forked() {
        assert_eq!(require_set_up(Uuid::nil().into(), Some(5)), Ok(5));
        assert!(require_set_up(Uuid::nil().into(), None).is_err());
    }

    #[test]
    fn an_answer_is_left_out_only_if_the_fork_has_no_message() {
        let answer = ForkPoint::AtReply { position: 6, has_tool_calls: false };
        assert_eq!(last_copied_position(answer, true), 6);
        assert_eq!(last_copied_position(answer, false), 5);
        assert_eq!(last_copied_position(ForkPoint::AtReply { position: 6, has_tool_calls: true }, false), 6);
    }

    #[test]
    fn step_zero_keeps_all_that_the_source_began_with() {
        let point = |inherited_messages| ForkPoint::BeforeFirstReply { message_position: 3, inherited_messages };
        assert_eq!(last_copied_position(point(None), false), 3);
        assert_eq!(last_copied_position(point(Some(7)), false), 7);
    }

    #[test]
    fn the_outcome_of_an_open_call_is_unknown_to_the_fork() {
        for (cause, expected) in [(None, "forked from"), (Some("it timed out"), "it timed out")] {
            let result = result_of_open_call(Uuid::nil().into(), cause);
            assert_eq!(result.outcome, CallOutcome::Unknown);
            assert!(text_of(&result.parts).contains(expected));
        }
    }
}
