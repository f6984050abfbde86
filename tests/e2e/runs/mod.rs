//! Starting, controlling, recovering and recording runs.

mod control;
mod recovery;
mod regression;
mod schedules;
mod session_values;
mod trees;
