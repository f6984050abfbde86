//! What crosses a boundary in abide: ids, failure codes, events, runs and messages.
//!
//! Every other crate waits for this one, so it stays small and has no heavy dependency. It does no I/O.

pub mod access;
pub mod actor;
pub mod approvers;
pub mod attached;
pub mod backoff;
pub mod caller;
pub mod catalog;
pub mod channel;
pub mod control_flow;
pub mod event;
pub mod failure;
pub mod form;
pub mod harness;
pub mod history;
pub mod hosts;
pub mod id;
pub mod json;
pub mod large_stack;
pub mod message;
pub mod misspelt_keys;
pub mod model_settings;
pub mod names;
pub mod operation;
pub mod peer_error;
pub mod placeholders;
mod plain_text;
pub mod question;
pub mod review;
pub mod run;
pub mod run_limits;
pub mod store_error;
#[cfg(test)]
mod stored_json_tests;
pub mod tool;
pub mod wording;
pub mod workspace;

pub use abide_json::broken_unicode;
