//! The ids of stored messages and of their parts. Each names its run, so a client's messages say where it stands.

use std::fmt::Display;

use abide_proto::id::RunId;

const PREFIX: &str = "abide-";

pub fn of_reply(run: RunId) -> String {
    format!("{PREFIX}{run}")
}

pub fn of_user_message(run: RunId) -> String {
    of_part(run, "user")
}

pub fn of_part(run: RunId, name: impl Display) -> String {
    format!("{PREFIX}{run}-{name}")
}

/// Returns the run that an id names, or `None` if the client has made the id.
pub fn run_of(id: &str) -> Option<RunId> {
    id.strip_prefix(PREFIX)?.get(..UUID_BYTES)?.parse().ok()
}

/// Returns the UUID with which an id ends, or else the whole id.
pub fn last_uuid(id: &str) -> &str {
    id.get(id.len().saturating_sub(UUID_BYTES)..).unwrap_or(id)
}

const UUID_BYTES: usize = 36;
