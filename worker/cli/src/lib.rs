//! The `abide` command line. It reaches runs and resources through the API alone.
//!
//! `grammar` lists the commands, `execute` hands each to its module in `commands`, and `render` formats what they
//! print.
//! The binary supplies what needs the worker's own code: [`WorkerCommands`], and a [`local_stack::LocalStack`].

pub mod address;
mod browser;
mod commands;
pub mod connection;
pub mod decision;
pub mod endpoint;
mod entry_point;
mod environment;
mod execute;
mod exit;
mod file_review;
mod follow;
mod globals;
mod grammar;
mod inputs;
pub mod local_stack;
mod openapi_documents;
mod org_flag;
pub mod output;
pub mod progress;
pub mod prompt;
mod queries;
mod reference;
pub mod render;
mod run_ref;
mod run_report;
mod sources;
mod spreadsheet;
mod time_span;
mod values;
pub mod watch;
mod worker_commands;
mod yaml;

pub use commands::status::print_status;
pub use entry_point::main;
pub use environment::env;
pub use exit::{Exit, UsageError};
pub use globals::Globals;
pub use worker_commands::{WorkerArgs, WorkerCommands};
