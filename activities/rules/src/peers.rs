//! The limits on what peers send to one another, and on the names that they use, and when a wait for a peer is over.

use abide_peers::{BlockedNotice, MAX_HOPS, check_name, check_text};
use abide_proto::{
    peer_error::{PeerError, PeerErrorCode},
    run::RunState,
};

const MAX_UNREAD: i64 = 256;
const MAX_CLIENT_NAMES: i64 = 100;
const MAX_SESSION_NAME_BYTES: usize = 80;
const MAX_BLOCKAGE_BYTES: usize = 2000;

/// Returns the refusal of a message whose id its sender has used before.
///
/// Both messages are signed JSON. `earlier` is `None` once garbage collection has deleted its text.
pub fn reused_id_error(id: &str, message: &str, earlier: Option<&str>) -> PeerError {
    if earlier.is_some_and(|earlier| earlier != message) {
        return PeerErrorCode::Refused.because(format!("you have sent another message as `{id}`; use a new id"));
    }
    PeerErrorCode::Replayed.because("this message was sent before, and is delivered once")
}

/// `unread` counts the messages that the recipient has not read.
pub fn require_deliverable(sender: &str, recipient: &str, unread: i64) -> Result<(), PeerError> {
    if recipient == sender {
        return Err(PeerErrorCode::Refused.because("that is your own address"));
    }
    if unread >= MAX_UNREAD {
        let message = format!("{recipient} has {MAX_UNREAD} unread messages; wait until it reads");
        return Err(PeerErrorCode::InboxFull.because(message));
    }
    Ok(())
}

/// The hop counts of the messages that a new message replies to.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReplyChain {
    /// A message counts as a reply to the last one that was read from its recipient, whether or not the model says so.
    pub hops_of_last_read: Option<i64>,
    pub has_in_reply_to: bool,
    /// This is `None` if the sender has got no message with the id in `in_reply_to`.
    pub hops_of_in_reply_to: Option<i64>,
}

/// Returns the hop count of the new message. The limit keeps two agents from answering each other for ever.
pub fn next_hop(chain: ReplyChain) -> Result<i64, PeerError> {
    if chain.has_in_reply_to && chain.hops_of_in_reply_to.is_none() {
        return Err(PeerErrorCode::NotFound.because("you have got no message with the id in `in_reply_to`"));
    }
    let hops = 1 + chain.hops_of_last_read.max(chain.hops_of_in_reply_to).unwrap_or(0);
    if hops > i64::from(MAX_HOPS) {
        let message =
            format!("this chain of replies has had {MAX_HOPS} messages, and ends here; go on without an answer");
        return Err(PeerErrorCode::HopLimit.because(message));
    }
    Ok(hops)
}

/// Limits how often an agent steers a run that it has not started. Two agents could otherwise steer each other for ever.
pub fn require_below_steering_limit(times_steered: i64) -> Result<(), PeerError> {
    if times_steered < i64::from(MAX_HOPS) {
        return Ok(());
    }
    let message =
        format!("you have steered this run {MAX_HOPS} times, which is the limit for one that you have not started");
    Err(PeerErrorCode::HopLimit.because(message))
}

pub fn check_blockage(blockage: &BlockedNotice) -> Result<(), PeerError> {
    check_name("a scope", &blockage.scope)?;
    check_text("a reason", &blockage.reason, MAX_BLOCKAGE_BYTES)?;
    check_text("`needs`", &blockage.needs, MAX_BLOCKAGE_BYTES)?;
    Ok(())
}

pub fn check_session_name(name: &str) -> Result<(), PeerError> {
    check_text("a session's name", name, MAX_SESSION_NAME_BYTES)?;
    if name.contains(|character: char| character == '/' || character.is_control()) {
        return Err(PeerErrorCode::InvalidArguments.because("a session's name is one line, without a slash"));
    }
    Ok(())
}

/// `count` is the number of names that one person's clients have, with the one that is asked for.
pub fn check_client_name_count(count: i64) -> Result<(), String> {
    if count > MAX_CLIENT_NAMES {
        return Err(format!("a person may have {MAX_CLIENT_NAMES} clients' names; use one of those"));
    }
    Ok(())
}

/// What is known of an agent's wait for a message, for another run, or for a negotiation.
#[derive(Clone, Copy, Debug, Default)]
pub struct PeerWait {
    pub has_timed_out: bool,
    /// The waiting run has been told to stop.
    pub is_stopping: bool,
    pub has_unread_message: bool,
    pub has_unread_steering: bool,
    /// The awaited negotiation has an entry that the agent does not know.
    pub has_new_entry: bool,
    /// The state of the awaited run, if the wait is for one.
    pub awaited_state: Option<RunState>,
    /// The agent waits for that run's end, and not for it to wait or to be paused.
    pub until_ended: bool,
}

impl PeerWait {
    /// A message or steering ends any wait, so that the agent can answer.
    pub fn is_over(&self) -> bool {
        let is_interrupted = self.is_stopping || self.has_unread_message || self.has_unread_steering;
        let has_run_got_there = match self.awaited_state {
            Some(RunState::Waiting | RunState::Paused) => !self.until_ended,
            Some(state) => state.is_final(),
            None => false,
        };
        self.has_timed_out || is_interrupted || self.has_new_entry || has_run_got_there
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reused_id_is_a_replay_unless_the_message_is_known_to_differ() {
        assert_eq!(reused_id_error("m1", "a", Some("a")).code, PeerErrorCode::Replayed);
        assert_eq!(reused_id_error("m1", "a", None).code, PeerErrorCode::Replayed);
        assert_eq!(reused_id_error("m1", "a", Some("b")).code, PeerErrorCode::Refused);
    }

    #[test]
    fn a_message_goes_to_another_peer_whose_inbox_has_room() {
        assert_eq!(require_deliverable("ann", "bob", 255), Ok(()));
        assert_eq!(require_deliverable("ann", "bob", 256).unwrap_err().code, PeerErrorCode::InboxFull);
        assert_eq!(require_deliverable("ann", "ann", 0).unwrap_err().code, PeerErrorCode::Refused);
    }

    #[test]
    fn naming_an_older_message_does_not_shorten_a_chain() {
        let limit = i64::from(MAX_HOPS);
        let chain =
            |hops| ReplyChain { hops_of_last_read: Some(hops), has_in_reply_to: true, hops_of_in_reply_to: Some(1) };
        assert_eq!(next_hop(ReplyChain::default()), Ok(1));
        assert_eq!(next_hop(chain(limit - 1)), Ok(limit));
        assert_eq!(next_hop(chain(limit)).unwrap_err().code, PeerErrorCode::HopLimit);
        let unknown = ReplyChain { hops_of_in_reply_to: None, ..chain(1) };
        assert_eq!(next_hop(unknown).unwrap_err().code, PeerErrorCode::NotFound);
    }

    #[test]
    fn steering_has_the_same_limit_as_replies() {
        assert!(require_below_steering_limit(i64::from(MAX_HOPS) - 1).is_ok());
        assert!(require_below_steering_limit(i64::from(MAX_HOPS)).is_err());
    }

    #[test]
    fn a_session_name_is_one_short_line_without_a_slash() {
        assert_eq!(check_session_name("release notes"), Ok(()));
        for name in ["ann/editor", "two\nlines", &"x".repeat(81)] {
            assert!(check_session_name(name).is_err(), "{name}");
        }
    }

    #[test]
    fn a_person_has_up_to_a_hundred_client_names() {
        assert_eq!(check_client_name_count(100), Ok(()));
        assert!(check_client_name_count(101).is_err());
    }

    #[test]
    fn a_timeout_a_stop_or_any_news_ends_a_wait() {
        let open = PeerWait::default();
        assert!(!open.is_over());
        for wait in [
            PeerWait { has_timed_out: true, ..open },
            PeerWait { is_stopping: true, ..open },
            PeerWait { has_unread_message: true, ..open },
            PeerWait { has_unread_steering: true, ..open },
            PeerWait { has_new_entry: true, ..open },
        ] {
            assert!(wait.is_over(), "{wait:?}");
        }
    }

    #[test]
    fn a_run_that_waits_ends_a_wait_unless_that_is_for_its_end() {
        for (state, ends_any_wait, ends_wait_for_end) in [
            (RunState::Running, false, false),
            (RunState::Waiting, true, false),
            (RunState::Paused, true, false),
            (RunState::Failed, true, true),
        ] {
            let wait = PeerWait { awaited_state: Some(state), ..Default::default() };
            assert_eq!(wait.is_over(), ends_any_wait, "{state}");
            assert_eq!(PeerWait { until_ended: true, ..wait }.is_over(), ends_wait_for_end, "{state}");
        }
    }
}
