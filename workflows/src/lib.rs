//! abide's workflows. An agent's and a declarative one are each a pure machine and a thin driver. The rest are straight lines.
//!
//! Nothing here touches a clock, a random source, a hash map's order or I/O; `clippy.toml` holds the list.

// The workflow macros emit paths under this name.
extern crate temporalio_common_wasm as temporalio_common;

pub mod call_agent_status;
pub mod connect_mcp_server;
pub mod delivery;
pub mod dsl;
mod events;
pub mod execute_agent;
pub mod plugin_push;
pub mod run_workflow;
pub mod scheduled;
mod scheduler;
#[cfg(test)]
mod stored_json_tests;

pub use events::News;

/// Adds every workflow to the options of a worker or of a replayer, whose builders share no trait. So replay knows all that can run.
#[macro_export]
macro_rules! register_all {
    ($builder:expr) => {
        $builder
            .register_workflow::<$crate::execute_agent::ExecuteAgent>()?
            .register_workflow::<$crate::dsl::ExecuteWorkflow>()?
            .register_workflow::<$crate::run_workflow::RunWorkflow>()?
            .register_workflow::<$crate::connect_mcp_server::Connect>()?
            .register_workflow::<$crate::delivery::Deliver>()?
            .register_workflow::<$crate::plugin_push::PushPlugin>()?
            .register_workflow::<$crate::scheduled::Scheduled>()?
    };
}
