//! Fixes the JSON of each machine's state, which a history holds as the input of a workflow.
//!
//! Replay compares only commands, so it would not notice a renamed field. A failure here means that runs in flight
//! would break. Keep the stored name with `#[serde(rename)]`, and leave the literals as they are.

use abide_contract::RunIncarnation;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::{dsl, execute_agent};

const RUN: &str = "00000000-0000-4000-8000-000000000001";
const CHILD: &str = "00000000-0000-4000-8000-000000000002";
const WAIT: &str = "00000000-0000-4000-8000-000000000003";
const TASK: &str = "00000000-0000-4000-8000-000000000004";

/// Asserts that the value can be read as a `T`, and is then written back unchanged.
#[track_caller]
fn assert_round_trips<T: Serialize + DeserializeOwned>(stored: Value) {
    let read: T = serde_json::from_value(stored.clone()).unwrap_or_else(|error| panic!("{stored}: {error}"));
    assert_eq!(serde_json::to_value(read).unwrap(), stored);
}

fn stored_incarnation() -> Value {
    json!({"run": RUN, "number": 1, "after_step": 2})
}

fn stored_children() -> Value {
    let unsaved = json!([["approvals", 3], ["reviews", 2]]);
    json!({"entries": {CHILD: {"seq": 3, "approvals": [WAIT], "reviews": [], "unsaved": unsaved}}})
}

#[test]
fn a_new_machine_keeps_its_json() {
    let incarnation: RunIncarnation = serde_json::from_value(stored_incarnation()).unwrap();
    assert_eq!(
        json!(execute_agent::Machine::new(incarnation)),
        json!({
            "version": 1,
            "life": stored_incarnation(),
            "phase": "new",
            "step": 2,
            "max_tool_rounds": 0,
            "edits": false,
            "faulty_replies": 0,
            "early": [],
            "children": {"entries": {}},
        })
    );
    assert_eq!(
        json!(dsl::Machine::new(incarnation)),
        json!({
            "version": 1,
            "life": stored_incarnation(),
            "phase": {"setting_up": []},
            "tasks": {},
            "children": {"entries": {}},
        })
    );
}

#[test]
fn the_agent_machine_keeps_its_json_in_every_phase() {
    let phases = [
        json!("new"),
        json!("setting_up"),
        json!({"awaiting_set_up": WAIT}),
        json!("between_steps"),
        json!("calling_model"),
        json!({"paused": WAIT}),
        json!({"calling_tools": [
            {"tool": "a", "repeatable": true, "state": "ready"},
            {"tool": "b", "repeatable": true, "state": {"running": [WAIT]}},
            {"tool": "c", "repeatable": false, "state": {"gated": WAIT}},
            {"tool": "d", "repeatable": false, "state": "settled"},
        ]}),
        json!("answered"),
        json!("reviewing"),
        json!({"awaiting_review": WAIT}),
        json!("finishing"),
        json!("over"),
    ];
    for phase in phases {
        assert_round_trips::<execute_agent::Machine>(json!({
            "version": 1,
            "life": stored_incarnation(),
            "phase": phase,
            "step": 5,
            "max_tool_rounds": 7,
            "edits": true,
            "faulty_replies": 1,
            "early": [WAIT],
            "children": stored_children(),
        }));
    }
}

#[test]
fn the_dsl_machine_keeps_its_json_in_every_phase_and_task_state() {
    let phases = [
        json!({"setting_up": [WAIT]}),
        json!({"awaiting_set_up": WAIT}),
        json!("running"),
        json!("finishing"),
        json!("over"),
    ];
    let step = json!({"run": RUN, "task": TASK, "node": 0, "place": null, "round": 0, "report": null});
    let lanes =
        json!({"round": 0, "list": {"first": 1, "len": 2}, "spread": "once", "not_before": null, "deadline": 2000});
    let task_states = [
        json!("due"),
        json!({"waiting": {"wait": WAIT, "until": 1000}}),
        json!({"open": {"lanes": lanes, "begun": 2, "open": 1, "last": TASK}}),
    ];
    for phase in &phases {
        for state in &task_states {
            assert_round_trips::<dsl::Machine>(json!({
                "version": 1,
                "life": stored_incarnation(),
                "phase": phase,
                "tasks": {TASK: {"step": step, "state": state}},
                "children": stored_children(),
            }));
        }
    }
}
