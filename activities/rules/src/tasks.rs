//! The states of a DSL workflow's tasks, which of their writes may be sent again, and whether
//! a person's answer or a task's timeout comes first.
//!
//! An answer that comes after the deadline of an enclosing task is refused. An answer that comes before it makes the
//! timeout wait.

use crate::ledger::State;
use abide_dsl::unconfirmed_write::WriteStatus;
use abide_proto::history::Lanes;
use abide_proto::history::UnixMillis;
use abide_proto::run::CallOutcome;
use jiff::Timestamp;
use serde::Deserialize;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum TaskState {
    #[default]
    Open,
    Completed,
    Skipped,
    Failed,
    /// The task around it has ended, or has gone on without it.
    Cancelled,
}

/// The parts of a task's stored record that are times.
#[derive(Deserialize)]
pub struct TaskTimes {
    deadline: Option<UnixMillis>,
    lanes: Option<Lanes>,
    answer_taken_at: Option<UnixMillis>,
}

/// Refuses an answer that is too late for this task, which encloses the one that asked.
pub fn require_timely_answer(task_name: &str, times: TaskTimes, now: UnixMillis) -> Result<(), String> {
    let deadline = match times.lanes {
        Some(lanes) => lanes.deadline,
        None => times.deadline,
    };
    match deadline {
        Some(deadline) if deadline <= now => Err(format!(
            "this answer is too late, since the time of `{task_name}` ran out at {:.0}, and its timeout stands",
            Timestamp::from_millisecond(deadline).unwrap_or_default()
        )),
        _ => Ok(()),
    }
}

/// Whether a task whose question is closed has not taken its answer yet, or took it after `since`.
pub fn is_recent_answer(state: TaskState, times: &TaskTimes, since: UnixMillis) -> bool {
    state == TaskState::Open || times.answer_taken_at.is_some_and(|taken_at| taken_at > since)
}

/// Returns why a retry must not send the write again, or `None` if it may.
///
/// `happened` is what somebody has found out about an unknown outcome. `outcome` is that of the call's result.
pub fn write_status(state: State, happened: Option<bool>, outcome: Option<CallOutcome>) -> Option<WriteStatus> {
    match state {
        State::Sending => Some(WriteStatus::InFlight),
        // It was in flight a moment ago, when the calls were read.
        State::Completed if outcome.is_none() => Some(WriteStatus::InFlight),
        State::Completed if outcome == Some(CallOutcome::Ok) => Some(WriteStatus::AnsweredLate),
        State::Unknown if happened == Some(false) => None,
        State::Unknown => Some(WriteStatus::Unknown),
        State::Completed | State::NotSent | State::NeedsInput => None,
    }
}

/// Returns why another task must not send the same request, or `None` if it may. Any resolution allows it.
pub fn identical_write_status(
    state: State,
    happened: Option<bool>,
    outcome: Option<CallOutcome>,
) -> Option<WriteStatus> {
    if happened.is_some() { None } else { write_status(state, happened, outcome) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_is_unconfirmed_unless_it_is_known_to_have_had_no_effect() {
        for (state, happened, outcome, expected) in [
            (State::Sending, None, None, Some(WriteStatus::InFlight)),
            (State::Completed, None, None, Some(WriteStatus::InFlight)),
            (State::Completed, None, Some(CallOutcome::Ok), Some(WriteStatus::AnsweredLate)),
            (State::Unknown, None, Some(CallOutcome::Unknown), Some(WriteStatus::Unknown)),
            (State::Unknown, Some(true), Some(CallOutcome::Unknown), Some(WriteStatus::Unknown)),
            (State::Unknown, Some(false), Some(CallOutcome::Unknown), None),
            (State::NotSent, None, Some(CallOutcome::NotRun), None),
        ] {
            assert_eq!(write_status(state, happened, outcome), expected, "{state}");
        }
    }

    #[test]
    fn an_answer_is_refused_from_the_deadline_on() {
        let until = |deadline| TaskTimes { deadline, lanes: None, answer_taken_at: None };
        assert_eq!(require_timely_answer("sign", until(None), 1000), Ok(()));
        assert_eq!(require_timely_answer("sign", until(Some(1000)), 999), Ok(()));
        let refusal = require_timely_answer("sign", until(Some(1000)), 1000).unwrap_err();
        assert!(refusal.contains("`sign` ran out at 1970-01-01T00:00:01Z"), "{refusal}");
    }

    #[test]
    fn an_answer_is_recent_until_its_task_has_taken_it() {
        let taken = |answer_taken_at| TaskTimes { deadline: None, lanes: None, answer_taken_at };
        assert!(is_recent_answer(TaskState::Open, &taken(None), 1000));
        assert!(is_recent_answer(TaskState::Completed, &taken(Some(1001)), 1000));
        assert!(!is_recent_answer(TaskState::Completed, &taken(Some(1000)), 1000));
        assert!(!is_recent_answer(TaskState::Cancelled, &taken(None), 1000));
    }
}
