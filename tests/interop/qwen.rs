//! The real Qwen Code as a harness, on the stand-in model.

use std::fs;

use abide_tests::{Model, Play, Tools, services::installed};
use serde_json::{Value, json};

use crate::stack;

/// With these it calls nothing but its model.
pub fn quiet_settings() -> Value {
    json!({
        "general": {"enableAutoUpdate": false, "preventSystemSleep": false},
        "agents": {"crossSessionMessaging": false},
        "privacy": {"usageStatisticsEnabled": false},
        "telemetry": {"enabled": false},
        "ui": {"enableFollowupSuggestions": false},
        "memory": {"enableManagedAutoMemory": false, "enableManagedAutoDream": false, "enableAutoSkill": false},
    })
}

#[tokio::test]
async fn qwen_code_edits_a_file_and_calls_a_tool_through_the_gateway_across_two_kills() {
    let (mut stack, tools) = (stack().await, Tools::start().await);
    stack.write("work/notes.txt", "draft\n");
    let file = stack.folder().canonicalize().unwrap().join("work/receipt.txt");
    // After each crash it makes its last call again, as Qwen Code tells it to.
    let model = Model::start(move |asked| {
        let has_result = |words| asked.results.iter().any(|result| result.contains(words));
        match () {
            () if !has_result("Successfully created") => {
                Play::call("!write_file", json!({"file_path": file, "content": "paid\n"}))
            }
            () if !has_result("outcome_unknown") => Play::call("!mcp__abide-run__shop__charge", json!({"n": 42})),
            () => Play::say("Charged, perhaps."),
        }
    })
    .await;
    stack.set(
        "PATH",
        format!("{}:{}:{}", installed("qwen/node_modules/.bin"), installed("node/bin"), stack.env["PATH"]),
    );
    stack.write(".qwen/settings.json", quiet_settings().to_string());
    stack
        .apply(&format!(
            "kind: McpServer
metadata: {{name: shop}}
spec: {{http: {{url: '{}'}}}}
---
kind: Agent
metadata: {{name: clerk}}
spec:
  harness: qwen
  mcp_server_usages: [shop]
  env:
    OPENAI_BASE_URL: {{default: '{}/v1'}}
    OPENAI_API_KEY: {{default: x}}
    OPENAI_MODEL: {{default: unsigned}}
    QWEN_CODE_DISABLE_PRECONNECT: {{default: '1'}}
    QWEN_DISABLE_AUTO_TITLE: {{default: '1'}}
---
kind: Workflow
metadata: {{name: job}}
spec:
  document: {{dsl: 1.0.0, namespace: shop, name: job, version: 1.0.0}}
  do:
    - bill: {{call: agent, with: {{agent: clerk, message: Bill the customer.}}}}",
            tools.url, model.url
        ))
        .await;

    let (root, gate) = (stack.start(&["job", "--workspace", "work"]).await, tools.hold("charge"));
    let (approval, edit) = stack.awaited(&root, "approvals").await;
    assert_eq!([&edit["tool"], &edit["arguments"]["input"]["content"]], ["harness_edit", "paid\n"]);
    let run = edit["run"].as_str().unwrap();
    stack.kill_worker().await;
    stack.abide(&["approve", &approval]).await.exits(0);

    let (approval, call) = stack.awaited(run, "approvals").await;
    assert_eq!((&call["server"], &call["arguments"], tools.charges()), (&json!("shop"), &json!({"n": 42}), vec![]));
    stack.abide(&["approve", &approval]).await.exits(0);
    gate.reached().await;
    stack.kill_worker().await;
    gate.open();

    stack.json(3, &["wait", run]).await;
    let changes = stack.json(0, &["review", run]).await["changes"].take();
    assert_eq!((changes.as_array().unwrap().len(), &changes[0]["path"]), (1, &json!("receipt.txt")));
    stack.abide(&["review", run, "--approve-all"]).await.exits(0);
    assert_eq!(stack.completed(&root).await["output"]["final_text"], "Charged, perhaps.");
    assert_eq!(
        (&*fs::read_to_string(stack.folder().join("work/receipt.txt")).unwrap(), tools.charges()),
        ("paid\n", vec![42])
    );
    assert_eq!(stack.logged(run, "approval_requested", "approval").await.len(), 2);
    let log = stack.abide(&["logs", run, "--view", "debug"]).await.exits(0).stdout;
    println!("{log}");
    assert!(
        log.contains("• Writing to receipt.txt") && log.contains("shop/charge") && !log.contains("digest"),
        "{log}"
    );
}
