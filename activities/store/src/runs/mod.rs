//! Runs and their sessions: creating, starting and reading them.

mod context;
mod create;
mod list;
mod plan;
mod queue;
mod read;

pub use context::StoredRunContext;
pub use create::{NewRun, RunLinks};
pub use list::RunFilter;
