//! The commands that need only the API, each with its arguments.

pub mod admin;
pub mod connect;
pub mod console;
pub mod control;
pub mod cost;
pub mod download;
pub mod forget;
pub mod history;
pub mod inbox;
pub mod login;
pub mod mcp;
pub mod operations;
pub mod own_logins;
pub mod plugin;
pub mod records;
pub mod regression;
pub mod resources;
pub mod review;
pub mod run;
mod run_options;
pub mod runs;
pub mod schedule;
pub mod status;
pub mod token;
pub mod trigger;
