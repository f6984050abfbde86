//! A run's spec and plan, as version 0.1 stored them, must be read and written back with the same names and values.

use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::plan::{Plan, RunSpec};

const DIGEST: &str = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855";

fn assert_is_written_back<T: Serialize + DeserializeOwned>(stored: &Value) {
    let read: T = serde_json::from_value(stored.clone()).unwrap();
    assert_keeps_keys(stored, &serde_json::to_value(read).unwrap(), "");
}

/// An object may have gained keys.
fn assert_keeps_keys(stored: &Value, written: &Value, path: &str) {
    match (stored, written) {
        (Value::Object(stored), Value::Object(written)) => {
            for (key, value) in stored {
                let path = format!("{path}/{key}");
                let written = written.get(key).unwrap_or_else(|| panic!("{path} is lost"));
                assert_keeps_keys(value, written, &path);
            }
        }
        (Value::Array(stored), Value::Array(written)) => {
            assert_eq!(stored.len(), written.len(), "{path}");
            for (index, item) in stored.iter().enumerate() {
                assert_keeps_keys(item, &written[index], &format!("{path}/{index}"));
            }
        }
        _ => assert_eq!(stored, written, "{path}"),
    }
}

fn stored_run_spec() -> Value {
    let agent = json!({
        "slug": "support", "version": 2, "origin": "/shop", "package": DIGEST, "plugin": "kit",
        "spec": {
            "instructions": "Help.", "model": "script/replies",
            "mcp_server_usages": [{"mcp_server_ref": {"slug": "shop"}, "enabled_tools": ["refund"], "optional": true}],
            "execution_config": {"max_tool_rounds": 7},
        },
    });
    let server = json!({
        "slug": "shop", "version": 1, "origin": "/shop", "package": null, "plugin": null,
        "spec": {
            "stdio": {"command": "shop", "args": ["serve"]},
            "pinned_tool_approvals": [{"tool_name": "refund", "message": "Refund?"}],
            "repeatable_tools": ["find"],
        },
    });
    let inputs = json!({
        "entries": [
            {"name": "a", "origin": {"folder": "/shop/a"}},
            {"name": "b", "origin": {"git": {"url": "https://example.com/b.git", "branch": "main"}}},
            {"name": "c", "origin": "copy"},
        ],
        "machine": "laptop",
        "attachments": [{"name": "notes.txt", "sha256": DIGEST, "size": 0}],
        "skills": [{"slug": "tone"}],
        "reads_only": true,
    });
    json!({
        "agent": agent, "servers": {"shop": server}, "setting": inputs, "workflow": null,
        "skills": {"tone": {"description": "How to write.", "instructions": "Be brief."}},
        "sub_agent_skills": {"missing": null},
        "depth": 1, "corrections": 3, "model": "script/other", "approve_all": true, "unattended": true,
        "answers_on": "slack", "environments": ["production"], "given": ["TOKEN"],
    })
}

#[test]
fn the_run_spec_of_an_agent_keeps_its_json() {
    assert_is_written_back::<RunSpec>(&stored_run_spec());
}

#[test]
fn the_run_spec_of_a_workflow_keeps_its_json() {
    let filter = json!({"expr": {"jq": ".order"}, "schema": {"type": "object"}});
    let node = |action: Value| {
        json!({
            "name": "step", "reference": "/do/0/step", "kind": "do", "condition": {"jq": ".ready"},
            "input": filter, "output": filter, "export": filter,
            "timeout": {"literal": "PT1S"}, "then": {"goto": 1}, "action": action,
        })
    };
    let nodes = [
        node(json!({"do": {"first": 1, "len": 2}})),
        node(json!({"set": {"literal": {"count": 1}}})),
        node(json!({"call": {"callee": "http", "with": {"jq": "."}, "routes": [["done", "end"]]}})),
    ];
    let mut stored = stored_run_spec();
    stored["workflow"] = json!({
        "program": {"nodes": nodes, "definition": {"do": []}},
        "max_duration_seconds": 60, "passes_on": ["TOKEN"], "generation": 1,
    });
    assert_is_written_back::<RunSpec>(&stored);
}

#[test]
fn a_plan_keeps_its_json() {
    let of_server = json!({
        "name": "shop__refund", "server": "shop",
        "definition": {
            "name": "refund", "description": "Refunds.", "input_schema": {"type": "object"},
            "read_only": false, "destructive": true,
        },
        "verdict": {"gated": {"message": "Refund?"}}, "declared_repeatable": true, "observer": "find", "gate": null,
        "pins": [{"tool_name": "refund", "when": "args.amount > 5"}],
        "overrides": [{"tool_name": "refund", "requires_approval": true, "message": "Sure?"}],
        "drift": "its description has changed",
    });
    let built_in = json!({
        "name": "execute", "server": "",
        "definition": {"name": "execute", "description": "Runs.", "input_schema": {}, "built_in": true},
        "verdict": "cleared", "declared_repeatable": false, "observer": null,
        "gate": [{"commands_except": ["ls"]}, "Run it?"], "pins": [], "overrides": [], "drift": null,
    });
    assert_is_written_back::<Plan>(&json!({
        "model": "script/replies", "system": "Help.", "tools": [of_server, built_in],
        "script": {"replies": [{"text": "Hello.", "calls": [{"tool": "shop__refund", "arguments": {"amount": 6}}]}]},
    }));
}
