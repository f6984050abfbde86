//! The states of a DSL workflow's tasks, and whether a person's answer or a task's timeout comes first.
//!
//! An answer that comes after the deadline of an enclosing task is refused. An answer that comes before it makes the
//! timeout wait.

use abide_proto::history::{Lanes, UnixMillis};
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

#[cfg(test)]
mod tests {
    use super::*;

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
