//! The keys of the table `inbox_index`. What can be long, or a customer's text, is there as a digest.

use abide_proto::id::Digest;

pub const ALL: &str = "all";
/// Whoever may approve can decide a wait that has no rule for its approvers.
pub const ANY_APPROVER: &str = "any approver";

/// A wait is listed under its own run's agent and its root's.
pub fn agent(slug: &str) -> String {
    format!("agent {slug}")
}

pub fn root_agent(slug: &str) -> String {
    format!("root {slug}")
}

pub fn tool(name: &str) -> String {
    format!("tool {}", digest(&[name]))
}

pub fn metadata(key: &str, value: &str) -> String {
    format!("metadata {}", digest(&[key, value]))
}

/// `key` is one by which a rule means a person or a group.
pub fn decider(key: &str) -> String {
    format!("decider {}", digest(&[key]))
}

fn digest(parts: &[&str]) -> String {
    Digest::of_json(&serde_json::json!(parts)).as_str()[..32].into()
}
