//! The activities that start a run, for a schedule or for a user's own Temporal workflow.

pub(crate) mod caller_workflow;
pub(crate) mod schedule;
