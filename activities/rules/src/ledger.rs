//! The ledger's table of transitions, by which a write is sent at most once.
//!
//! The store applies it under the run's lock, to tool calls and to channel deliveries. The simulator applies it too.
//!
//! ```text
//!          ┌───────────── claim ────────────┐
//!          ▼                                │
//! claim ▶ sending ──▶ not_sent, needs_input ┘
//!          ├────────▶ completed
//!          └────────▶ unknown      (also when the holder's lease runs out)
//! ```

use crate::lease::LEASE_MS;

/// How far a write has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum State {
    Sending,
    Completed,
    NotSent,
    NeedsInput,
    Unknown,
}

/// The part of a write's row that decides who may send it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LedgerRow {
    pub state: State,
    /// The attempt that may send, or that last could.
    pub holder: String,
    pub lease_until: i64,
}

/// A change to a row. Each string names the attempt that asks for it.
#[derive(Clone, Copy, Debug)]
pub enum Transition<'a> {
    Claim(&'a str),
    Renew(&'a str),
    Release(&'a str, State),
    Expire,
}

/// Returns the row after the transition, or None if the transition is not allowed.
pub fn apply(row: Option<&LedgerRow>, transition: Transition<'_>, now: i64) -> Option<LedgerRow> {
    use State::*;
    use Transition::*;
    let held_by = |holder: &str| LedgerRow { state: Sending, holder: holder.to_owned(), lease_until: now + LEASE_MS };
    let in_state = |row: &LedgerRow, state| LedgerRow { state, ..row.clone() };
    match (row.map(|row| (row.state, row)), transition) {
        (None | Some((NotSent | NeedsInput, _)), Claim(holder)) => Some(held_by(holder)),
        (Some((Sending, row)), Renew(holder)) if row.holder == holder => Some(held_by(holder)),
        (Some((Sending, row)), Release(holder, state)) if row.holder == holder => Some(in_state(row, state)),
        (Some((Sending, row)), Expire) if row.lease_until <= now => Some(in_state(row, Unknown)),
        (Some((Sending | Completed | Unknown, _)), Claim(_)) | (_, Renew(_) | Release(..) | Expire) => None,
    }
}

impl LedgerRow {
    pub fn lets_send(&self, holder: &str, now: i64) -> bool {
        self.state == State::Sending && self.holder == holder && self.lease_until > now
    }
}

#[cfg(test)]
mod tests {
    use super::{State::*, Transition::*, *};

    const LEASE_END: i64 = 100;

    fn row(state: State) -> LedgerRow {
        LedgerRow { state, holder: "first".into(), lease_until: LEASE_END }
    }

    fn state_after(state: State, transition: Transition<'_>, now: i64) -> Option<State> {
        apply(Some(&row(state)), transition, now).map(|row| row.state)
    }

    #[test]
    fn only_a_write_that_has_not_run_can_be_claimed() {
        let claimed = Some(LedgerRow { state: Sending, holder: "second".into(), lease_until: 500 + LEASE_MS });
        assert_eq!(apply(None, Claim("second"), 500), claimed);
        for state in [NotSent, NeedsInput] {
            assert_eq!(apply(Some(&row(state)), Claim("second"), 500), claimed);
        }
        for state in [Sending, Completed, Unknown] {
            assert_eq!(state_after(state, Claim("second"), 500), None, "{state}");
        }
    }

    #[test]
    fn only_the_holder_renews_and_releases() {
        let renewed = apply(Some(&row(Sending)), Renew("first"), 50).unwrap();
        assert_eq!(renewed.lease_until, 50 + LEASE_MS);
        assert_eq!(state_after(Sending, Release("first", Completed), 50), Some(Completed));
        assert_eq!(state_after(Sending, Renew("second"), 50), None);
        assert_eq!(state_after(Sending, Release("second", Completed), 50), None);
    }

    #[test]
    fn a_row_that_is_not_being_sent_is_not_renewed_released_or_expired() {
        for state in [Completed, NotSent, NeedsInput, Unknown] {
            for transition in [Renew("first"), Release("first", NotSent), Expire] {
                assert_eq!(state_after(state, transition, LEASE_END), None, "{state} {transition:?}");
            }
        }
    }

    #[test]
    fn the_permission_to_send_ends_at_the_moment_when_the_row_can_expire() {
        assert!(row(Sending).lets_send("first", LEASE_END - 1));
        assert!(!row(Sending).lets_send("second", LEASE_END - 1));
        assert_eq!(state_after(Sending, Expire, LEASE_END - 1), None);

        assert!(!row(Sending).lets_send("first", LEASE_END));
        assert_eq!(state_after(Sending, Expire, LEASE_END), Some(Unknown));
    }
}
