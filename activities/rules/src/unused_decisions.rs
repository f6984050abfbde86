//! Which answers and approvals of people go unused when a workflow's task is stopped.

use abide_proto::run::Decision;

use crate::ledger::State;

/// Whether a person closed the question. When abide withdraws a question, it does so under its own name.
pub fn is_answer_of_person(answered_by: &str) -> bool {
    answered_by != "abide"
}

/// Whether a call without a result was approved, and never sent. `ledger_state` is `None` if the ledger lacks the call.
pub fn is_unused_approval(decision: Decision, ledger_state: Option<State>) -> bool {
    decision == Decision::Approved && matches!(ledger_state, None | Some(State::NotSent))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_question_that_abide_withdrew_has_no_answer_of_a_person() {
        assert!(is_answer_of_person("ada"));
        assert!(!is_answer_of_person("abide"));
    }

    #[test]
    fn an_approval_is_unused_only_if_its_call_was_never_sent() {
        assert!(is_unused_approval(Decision::Approved, None));
        assert!(is_unused_approval(Decision::Approved, Some(State::NotSent)));
        for state in [State::Sending, State::Completed, State::NeedsInput, State::Unknown] {
            assert!(!is_unused_approval(Decision::Approved, Some(state)), "{state}");
        }
        for decision in [Decision::Rejected, Decision::Skipped, Decision::Withdrawn] {
            assert!(!is_unused_approval(decision, None), "{decision}");
        }
    }
}
