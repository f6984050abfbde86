//! The decisions that abide makes, as pure functions with their tests beside them.
//!
//! Nothing here reads a clock, a file or the database. A caller reads, decides by one of these functions, and writes.

pub mod approval;
pub mod call_refusal;
pub mod deliveries;
pub mod drift;
pub mod early_reads;
pub mod end_user_view;
pub mod fail_over;
pub mod file_review;
pub mod hand_over;
pub mod hosting;
pub mod keyed_writes;
pub mod lease;
pub mod ledger;
pub mod lifecycle;
pub mod peers;
pub mod plan;
pub mod plugins;
pub mod prompt_cache;
pub mod records;
pub mod repeats;
pub mod request_cost;
pub mod request_prefix;
pub mod resources;
pub mod result_text;
pub mod retention;
pub mod run_limits;
pub mod sandboxes;
pub mod senders;
pub mod server_instructions;
pub mod shared_budgets;
pub mod spending;
pub mod system_prompt;
pub mod tags;
pub mod task_queues;
pub mod task_stops;
pub mod task_writes;
pub mod tasks;
pub mod throttling;
pub mod tokens;
pub mod tool_kind;
pub mod tool_loading;
pub mod tool_rules;
pub mod tool_selection;
pub mod unconfined;
pub mod value_origins;
pub mod workspaces;

#[cfg(test)]
mod stored_json_tests;
