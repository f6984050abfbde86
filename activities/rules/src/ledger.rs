//! The ledger's rules, as a pure function. The store applies them under the run's lock, and so does the simulator.
//!
//! ```text
//!          ┌───────────── claim ────────────┐
//!          ▼                                │
//! claim ▶ sending ──▶ not_sent, needs_input ┘
//!          ├────────▶ completed
//!          └────────▶ unknown      (also when the holder's lease runs out)
//! ```

use crate::LEASE_MS;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum State {
    Sending,
    Completed,
    NotSent,
    NeedsInput,
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub state: State,
    /// The attempt that may send, or that last could.
    pub holder: String,
    pub lease_until: i64,
}

#[derive(Clone, Copy, Debug)]
pub enum Move<'a> {
    Claim(&'a str),
    Renew(&'a str),
    Release(&'a str, State),
    Expire,
}

/// None if the move is not allowed.
pub fn after(entry: Option<&Entry>, step: Move<'_>, now: i64) -> Option<Entry> {
    use {Move::*, State::*};
    let held_by = |holder: &str| Entry { state: Sending, holder: holder.to_owned(), lease_until: now + LEASE_MS };
    match (entry.map(|entry| (entry.state, entry)), step) {
        (None | Some((NotSent | NeedsInput, _)), Claim(holder)) => Some(held_by(holder)),
        (Some((Sending, entry)), Renew(holder)) if entry.holder == holder => Some(held_by(holder)),
        (Some((Sending, entry)), Release(holder, state)) if entry.holder == holder => {
            Some(Entry { state, ..entry.clone() })
        }
        (Some((Sending, entry)), Expire) if entry.lease_until <= now => Some(Entry { state: Unknown, ..entry.clone() }),
        (Some((Sending | Completed | Unknown, _)), Claim(_)) | (_, Renew(_) | Release(..) | Expire) => None,
    }
}

impl Entry {
    pub fn lets_send(&self, holder: &str, now: i64) -> bool {
        self.state == State::Sending && self.holder == holder && self.lease_until > now
    }
}
