//! Whether a new run may be created.

use abide_proto::id::{Digest, RunId, SessionId};

/// The most ancestors that a run may have.
pub const MAX_DEPTH: i64 = 10;
/// The most live runs that one sender on a channel may have.
const MAX_RUNS_OF_A_SENDER: i64 = 20;

/// A request id may be used again only with the same input. `earlier_input` is the input that `earlier_run` was created with.
pub fn require_same_input(
    request_id: &str,
    input: &Digest,
    earlier_run: RunId,
    earlier_input: &Digest,
) -> Result<(), String> {
    if input == earlier_input {
        return Ok(());
    }
    Err(format!("the request id `{request_id}` belongs to run {earlier_run}, which had other input; use a new id"))
}

/// All runs of a session have the same agent.
pub fn require_same_agent(session: SessionId, session_agent: &str, agent: &str) -> Result<(), String> {
    if session_agent == agent {
        return Ok(());
    }
    Err(format!("session {session} is a conversation with `{session_agent}`, not with `{agent}`"))
}

pub fn require_allowed_depth(ancestors: i64) -> Result<(), String> {
    if ancestors > MAX_DEPTH {
        return Err(format!("runs may start one another {MAX_DEPTH} deep"));
    }
    Ok(())
}

/// `live_runs` counts the runs of the sender's session that have not ended.
pub fn require_room_for_message(live_runs: i64) -> Result<(), String> {
    if live_runs >= MAX_RUNS_OF_A_SENDER {
        return Err(format!("{MAX_RUNS_OF_A_SENDER} messages of this sender wait for their answers already"));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use uuid::Uuid;

    use super::*;

    #[test]
    fn a_request_id_is_bound_to_its_input() {
        let run = Uuid::nil().into();
        let input = Digest::of_bytes(b"first");
        assert_eq!(require_same_input("order-1", &input, run, &input), Ok(()));
        let refusal = require_same_input("order-1", &Digest::of_bytes(b"second"), run, &input).unwrap_err();
        assert!(refusal.contains("`order-1` belongs to run"), "{refusal}");
    }

    #[test]
    fn a_session_keeps_its_agent() {
        let session = Uuid::nil().into();
        assert_eq!(require_same_agent(session, "clerk", "clerk"), Ok(()));
        let refusal = require_same_agent(session, "clerk", "critic").unwrap_err();
        assert!(refusal.ends_with("with `clerk`, not with `critic`"), "{refusal}");
    }

    #[test]
    fn a_run_may_have_ten_ancestors() {
        assert!(require_allowed_depth(10).is_ok());
        assert!(require_allowed_depth(11).is_err());
    }

    #[test]
    fn a_sender_may_have_twenty_live_runs() {
        assert!(require_room_for_message(19).is_ok());
        assert!(require_room_for_message(20).is_err());
    }
}
