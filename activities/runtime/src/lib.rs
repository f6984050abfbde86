//! What the activities of one worker share: its settings, the runs that it hosts, their contexts, and the calls to models.
//!
//! The activities and the crates `tasks` and `harness/steps` are built on it. It does not know Temporal.

pub mod capacity;
pub mod checked_runs;
pub mod context;
mod evaluator;
pub mod hosting;
mod interruption;
pub mod jq;
pub mod keyed_mutex;
pub mod logins;
pub mod lookaheads;
pub mod model_call_account;
pub mod model_health;
pub mod model_steps;
pub mod models;
mod placement;
pub mod reply;
mod reservations;
pub mod server_checks;
mod services;

pub use interruption::{Interruption, Result, unless_stopped};
pub use reservations::StepKind;
pub use services::{HarnessSettings, Services, Settings};
