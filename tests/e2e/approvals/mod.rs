//! What a run asks of a person, and what the answer does.

mod approvers;
mod decisions;
mod late_decisions;
mod policy;
mod questions;
mod tool_rules;
