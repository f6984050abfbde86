//! The rules of a run, from its creation to its end and its recovery.
//!
//! | Question | Module |
//! | --- | --- |
//! | May the run be created? | [`admission`] |
//! | Where does a fork cut the transcript? | [`fork`] |
//! | Which harness does the run use? | [`harness`] |
//! | When does it start? | [`queue`] |
//! | Which state is it in? | [`state`] |
//! | Does this reply of the model end it? | [`reply`] |
//! | May it be paused, resumed, steered or stopped? | [`control`] |
//! | What does it tell its parent? | [`child_status`] |
//! | What is recorded when it ends? | [`ending`] |
//! | May it be recovered, and with which documents? | [`recovery`] |
//! | Has the store lost part of it? | [`milestones`] |
//!
//! Where a function returns `Err(String)`, it refuses a request, and the string is the message for the user.

pub mod admission;
pub mod child_status;
pub mod control;
pub mod ending;
pub mod fork;
pub mod harness;
pub mod milestones;
pub mod queue;
pub mod recovery;
pub mod reply;
pub mod state;

use abide_proto::{
    id::{RunId, SessionId},
    run::{RunKind, RunState},
};

/// What the rules need to know of a run, as it was when its row was locked.
#[derive(Clone, Copy, Debug)]
pub struct RunFacts<'a> {
    pub id: RunId,
    pub session: SessionId,
    pub kind: RunKind,
    pub state: RunState,
    pub is_child: bool,
    /// Whether the run has left the queue, so that it has a workflow or soon will.
    pub is_launched: bool,
    /// Whether the run has been told to stop, or has ended.
    pub is_stopping: bool,
    pub was_recovered: bool,
    pub has_pause: bool,
    /// Who paused the run last. It stays set after the run is resumed.
    pub paused_by: Option<&'a str>,
}

#[cfg(test)]
impl RunFacts<'_> {
    /// Returns an agent's run that has no parent.
    fn in_state(state: RunState) -> Self {
        Self {
            id: uuid::Uuid::from_u128(1).into(),
            session: uuid::Uuid::from_u128(2).into(),
            kind: RunKind::Agent,
            state,
            is_child: false,
            is_launched: true,
            is_stopping: state.is_final(),
            was_recovered: false,
            has_pause: false,
            paused_by: None,
        }
    }
}
