//! A session keeps the harness, or the native loop, that it began with.
//!
//! A harness has a memory of its own, which would lack whatever another harness has done in the session.

use crate::plan::RunSpec;

const WARNING: &str =
    "the agent's `harness` has changed, and this session keeps its first; a new session gets the new one";

/// Gives `later` the harness of `first`, the session's first run that made a step. Returns a warning if that changes it.
pub fn keep_first_harness(first: RunSpec, later: &mut RunSpec) -> Option<&'static str> {
    if first.harness().map(|harness| harness.name()) == later.harness().map(|harness| harness.name()) {
        return None;
    }
    later.agent.spec.harness = first.agent.spec.harness;
    if later.inputs.entries.is_none() {
        later.inputs.entries = first.inputs.entries;
    }
    Some(WARNING)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn run_spec(agent: Value) -> RunSpec {
        RunSpec::of(from_value(json!({"slug": "coder", "version": 1, "origin": "/", "spec": agent})).unwrap())
    }

    #[test]
    fn a_later_run_gets_the_first_harness_and_its_workspace() {
        let mut first = run_spec(json!({"harness": {"preset": "cursor"}}));
        first.inputs.entries = Some(Vec::new());
        let mut later = run_spec(json!({}));
        assert_eq!(keep_first_harness(first, &mut later), Some(WARNING));
        assert!(later.harness().is_some());
        assert!(later.inputs.entries.is_some());
    }

    #[test]
    fn naming_the_native_loop_is_no_change() {
        let mut later = run_spec(json!({"harness": {"preset": "native"}}));
        assert_eq!(keep_first_harness(run_spec(json!({})), &mut later), None);
    }
}
