//! The rules for a channel's queued messages: when one is given up, and what follows each try to send it.
//!
//! Who may send a piece of a message is decided by [`crate::ledger`].

use std::time::Duration;

use abide_proto::{channel::SendOutcome, run::RunState};

use crate::ledger::State;

/// How long an answer stays queued. A token that expires before a weekend can be renewed after it.
const LONGEST_QUEUED_ANSWER: Duration = Duration::from_secs(7 * 24 * 3600);
/// How long a message from a tool call stays queued.
const LONGEST_QUEUED_MESSAGE: Duration = Duration::from_secs(24 * 3600);

/// Where a queued message comes from.
#[derive(Clone, Copy, Debug)]
pub enum MessageOrigin {
    /// It answers the sender whose message started the run.
    Answer,
    /// A tool call tried to send it, and the provider deferred it.
    Call { run_state: RunState, is_resolved_as_not_sent: bool },
}

/// Says why a message is not to be sent any more.
pub fn reason_to_give_up(origin: MessageOrigin, age: Duration) -> Option<&'static str> {
    use MessageOrigin::{Answer, Call};
    match origin {
        _ if age >= LONGEST_QUEUED_ANSWER => Some("it could not be sent for a week"),
        Answer => None,
        Call { .. } if age >= LONGEST_QUEUED_MESSAGE => Some("it could not be sent for a day"),
        Call { run_state: RunState::Cancelled | RunState::Terminated, .. } => Some("its run was stopped"),
        Call { is_resolved_as_not_sent: true, .. } => Some("its operation was resolved as not having happened"),
        Call { .. } => None,
    }
}

/// What has come of sending one piece of a message.
pub enum SendProgress {
    /// The piece was accepted, and more follow.
    Partly,
    /// The provider asks for another try. This holds its reason, and the time to wait.
    Deferred(String, Duration),
    /// Nothing more is sent. This holds the reason, unless the message was accepted.
    Ended(SendOutcome, Option<String>),
}

/// How a try changes a message's row.
#[derive(Debug, PartialEq)]
pub struct DeliveryUpdate {
    pub state: State,
    pub added_pieces: u32,
    pub added_refusals: u32,
    pub wait: Duration,
    /// The outcome and the reason to put in the run's log.
    pub logged: Option<(SendOutcome, Option<String>)>,
}

/// The earlier tries of a message.
#[derive(Clone, Copy, Debug)]
pub struct EarlierTries {
    pub is_answer: bool,
    pub refusals: u32,
}

pub fn update_after(progress: &SendProgress, earlier: EarlierTries) -> DeliveryUpdate {
    let mut update = DeliveryUpdate {
        state: State::NotSent,
        added_pieces: 0,
        added_refusals: 0,
        wait: Duration::ZERO,
        logged: None,
    };
    match progress {
        SendProgress::Partly => update.added_pieces = 1,
        SendProgress::Deferred(why, wait) => {
            update.added_refusals = 1;
            update.wait = *wait;
            // For a message from a tool call, the call's result has already said that it is queued.
            if earlier.is_answer && earlier.refusals == 0 {
                update.logged = Some((SendOutcome::Queued, Some(why.clone())));
            }
        }
        SendProgress::Ended(outcome, why) => {
            update.state = if *outcome == SendOutcome::Unknown { State::Unknown } else { State::Completed };
            update.logged = Some((*outcome, why.clone()));
        }
    }
    update
}

/// What to do when a provider reports that a message which it had accepted has failed.
#[derive(Debug, PartialEq, Eq)]
pub enum AfterFailureReport {
    /// The report has overtaken the answer to the send, so the provider has to bring it again.
    TooEarly,
    QueueAgain,
    GiveUp,
}

/// `operation` is the ledger's state of the tool call that sent the message, if one did.
pub fn after_failure_report(operation: Option<State>, can_be_retried: bool) -> AfterFailureReport {
    match operation {
        Some(State::Sending) => AfterFailureReport::TooEarly,
        // Whoever resolves the operation decides whether the message is sent again.
        Some(State::Unknown) => AfterFailureReport::GiveUp,
        _ if can_be_retried => AfterFailureReport::QueueAgain,
        _ => AfterFailureReport::GiveUp,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_waits_for_a_week() {
        assert_eq!(reason_to_give_up(MessageOrigin::Answer, LONGEST_QUEUED_MESSAGE), None);
        assert!(reason_to_give_up(MessageOrigin::Answer, LONGEST_QUEUED_ANSWER).unwrap().contains("a week"));
    }

    #[test]
    fn a_message_from_a_call_waits_for_a_day_unless_a_person_has_stopped_it() {
        let reason = |run_state, is_resolved_as_not_sent, age| {
            reason_to_give_up(MessageOrigin::Call { run_state, is_resolved_as_not_sent }, age)
        };
        assert_eq!(reason(RunState::Completed, false, Duration::ZERO), None);
        assert_eq!(reason(RunState::Failed, false, Duration::ZERO), None);
        assert!(reason(RunState::Completed, false, LONGEST_QUEUED_MESSAGE).unwrap().contains("a day"));
        assert!(reason(RunState::Completed, true, Duration::ZERO).unwrap().contains("resolved"));
        for stopped in [RunState::Cancelled, RunState::Terminated] {
            assert_eq!(reason(stopped, false, Duration::ZERO), Some("its run was stopped"));
        }
    }

    #[test]
    fn only_the_first_deferral_of_an_answer_is_logged() {
        let wait = Duration::from_secs(5);
        for (is_answer, refusals, is_logged) in [(true, 0, true), (true, 1, false), (false, 0, false)] {
            let update =
                update_after(&SendProgress::Deferred("busy".into(), wait), EarlierTries { is_answer, refusals });
            assert_eq!((update.state, update.added_refusals, update.wait), (State::NotSent, 1, wait));
            assert_eq!(update.logged.is_some(), is_logged);
        }
    }

    #[test]
    fn a_message_goes_on_after_an_accepted_piece_and_never_after_an_end() {
        let earlier = EarlierTries { is_answer: true, refusals: 0 };
        let partly = update_after(&SendProgress::Partly, earlier);
        assert_eq!((partly.state, partly.added_pieces), (State::NotSent, 1));

        let state = |outcome| update_after(&SendProgress::Ended(outcome, None), earlier).state;
        assert_eq!(state(SendOutcome::Accepted), State::Completed);
        assert_eq!(state(SendOutcome::Refused), State::Completed);
        assert_eq!(state(SendOutcome::Unknown), State::Unknown);
    }

    #[test]
    fn a_failed_message_is_queued_again_only_if_its_send_is_over_and_its_outcome_is_known() {
        assert_eq!(after_failure_report(None, true), AfterFailureReport::QueueAgain);
        assert_eq!(after_failure_report(Some(State::Completed), true), AfterFailureReport::QueueAgain);
        assert_eq!(after_failure_report(Some(State::Completed), false), AfterFailureReport::GiveUp);
        assert_eq!(after_failure_report(Some(State::Unknown), true), AfterFailureReport::GiveUp);
        assert_eq!(after_failure_report(Some(State::Sending), true), AfterFailureReport::TooEarly);
    }
}
