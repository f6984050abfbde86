//! A run's state, as a table of transitions.
//!
//! A run is created as `Pending`. While it is live, its state follows from its [`Conditions`] alone. An ending makes the
//! state final, and only a recovery leaves a final state.

use abide_proto::{
    history::RunEnding,
    run::RunState::{self, Cancelled, Completed, Failed, Paused, Pending, Running, Terminated, Waiting},
};

/// The facts that decide the state of a live run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Conditions {
    pub has_pause: bool,
    /// Whether the run or a descendant waits for a person: for an approval, an answer, a review or an unknown outcome.
    pub has_open_waits: bool,
    /// Whether setup has stored the run's plan.
    pub is_set_up: bool,
}

/// Something that can change a run's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trigger {
    ConditionsChanged(Conditions),
    Ended(RunEnding),
    Recovered(Conditions),
}

/// Returns the state after the trigger. A trigger that does not apply leaves the state as it is.
pub fn next_state(state: RunState, trigger: Trigger) -> RunState {
    use Trigger::{ConditionsChanged, Ended, Recovered};
    match (state, trigger) {
        (Pending | Running | Waiting | Paused, ConditionsChanged(conditions)) => live_state(conditions),
        (Pending | Running | Waiting | Paused, Ended(RunEnding::Completed)) => Completed,
        (Pending | Running | Waiting | Paused, Ended(RunEnding::Failed(_))) => Failed,
        (Pending | Running | Waiting | Paused, Ended(RunEnding::Cancelled)) => Cancelled,
        (Pending | Running | Waiting | Paused, Ended(RunEnding::Terminated)) => Terminated,
        (Failed | Cancelled | Terminated, Recovered(conditions)) => live_state(conditions),

        (Pending | Running | Waiting | Paused | Completed, Recovered(_)) => state,
        (Completed | Failed | Cancelled | Terminated, ConditionsChanged(_) | Ended(_)) => state,
    }
}

fn live_state(conditions: Conditions) -> RunState {
    match conditions {
        Conditions { has_pause: true, .. } => Paused,
        Conditions { has_open_waits: true, .. } => Waiting,
        Conditions { is_set_up: false, .. } => Pending,
        Conditions { is_set_up: true, .. } => Running,
    }
}

/// Whether the run's `notify` targets are told that it has entered this state.
pub fn notifies_on_entering(state: RunState, is_stopping: bool) -> bool {
    match state {
        Waiting => !is_stopping,
        Completed | Failed => true,
        Pending | Running | Paused | Cancelled | Terminated => false,
    }
}

/// Returns the state to show, for a reader that has read the state first and the waits afterwards, without a lock.
///
/// The last wait may have ended between the two reads. A run is never shown as waiting for nothing.
pub fn shown_state(stored: RunState, has_open_waits: bool) -> RunState {
    if stored != Waiting {
        return stored;
    }
    live_state(Conditions { has_pause: false, has_open_waits, is_set_up: true })
}

#[cfg(test)]
mod tests {
    use abide_proto::failure::Code;

    use super::*;

    const LIVE: [RunState; 4] = [Pending, Running, Waiting, Paused];
    const FINAL: [RunState; 4] = [Completed, Failed, Cancelled, Terminated];
    const READY: Conditions = Conditions { has_pause: false, has_open_waits: false, is_set_up: true };

    #[test]
    fn a_pause_outranks_a_wait_and_a_wait_outranks_setup() {
        let cases = [
            (false, false, false, Pending),
            (false, false, true, Running),
            (false, true, false, Waiting),
            (false, true, true, Waiting),
            (true, false, false, Paused),
            (true, false, true, Paused),
            (true, true, false, Paused),
            (true, true, true, Paused),
        ];
        for (has_pause, has_open_waits, is_set_up, expected) in cases {
            let conditions = Conditions { has_pause, has_open_waits, is_set_up };
            for state in LIVE {
                assert_eq!(next_state(state, Trigger::ConditionsChanged(conditions)), expected, "{conditions:?}");
            }
        }
    }

    #[test]
    fn the_first_ending_is_final() {
        let endings =
            [RunEnding::Completed, RunEnding::Failed(Code::Internal), RunEnding::Cancelled, RunEnding::Terminated];
        for (ending, ended) in endings.into_iter().zip(FINAL) {
            for state in LIVE {
                assert_eq!(next_state(state, Trigger::Ended(ending)), ended);
            }
            for later in endings {
                assert_eq!(next_state(ended, Trigger::Ended(later)), ended);
            }
            assert_eq!(next_state(ended, Trigger::ConditionsChanged(READY)), ended);
        }
    }

    #[test]
    fn a_recovery_applies_only_to_a_run_that_ended_without_completing() {
        for state in [Failed, Cancelled, Terminated] {
            assert_eq!(next_state(state, Trigger::Recovered(READY)), Running);
            assert_eq!(next_state(state, Trigger::Recovered(Conditions { is_set_up: false, ..READY })), Pending);
        }
        for state in [Pending, Waiting, Paused, Completed] {
            assert_eq!(next_state(state, Trigger::Recovered(READY)), state);
        }
    }

    #[test]
    fn people_hear_of_a_wait_a_completion_and_a_failure() {
        let notified = |is_stopping| -> Vec<RunState> {
            LIVE.into_iter().chain(FINAL).filter(|state| notifies_on_entering(*state, is_stopping)).collect()
        };
        assert_eq!(notified(false), [Waiting, Completed, Failed]);
        assert_eq!(notified(true), [Completed, Failed]);
    }

    #[test]
    fn a_run_is_not_shown_as_waiting_for_nothing() {
        assert_eq!(shown_state(Waiting, false), Running);
        assert_eq!(shown_state(Waiting, true), Waiting);
        assert_eq!(shown_state(Pending, true), Pending);
        assert_eq!(shown_state(Paused, false), Paused);
    }
}
