//! The real binary on a real dev server, with stand-ins for the model and the tools. One test binary, since linking is slow.
//!
//! Tests print how long a recovery took, and never assert it.

mod approvals;
mod architecture;
mod client;
mod coder;
mod commands;
mod compaction;
mod connect;
mod control;
mod conversation;
mod crashes;
mod disk;
mod documents;
mod drift;
mod errors;
mod flows;
mod guards;
mod hostile;
mod identity;
mod ledger;
mod local_stack;
mod notify;
mod oauth;
mod operations;
mod plugins;
mod policy;
mod providers;
mod questions;
mod regression;
mod replay;
mod review;
mod schedules;
mod secrets;
mod shop;
mod simulation;
mod skills;
mod trees;
mod workflow_calls;
mod workflow_control;
mod workflow_language;
mod workspaces;
