//! Callers in another language: a generated gRPC client, and Temporal's own SDK.

use abide_tests::{Authority, Model, Output, Play, Stack, Tools};
use serde_json::json;

use crate::{installed, stack};

async fn python(stack: &Stack, script: &str, env: &[(&str, &str)]) -> String {
    let mut command = stack.program(
        installed("python/bin/python"),
        &["-B", &format!("{}/interop/python/{script}", env!("CARGO_MANIFEST_DIR"))],
    );
    Output::of(command.env("PYTHONPATH", installed("generated")).envs(env.iter().copied()).spawn().unwrap())
        .await
        .exits(0)
        .stdout
}

#[tokio::test]
async fn a_client_approves_a_call_over_tls_and_a_workflow_calls_an_agent_as_its_child() {
    let model = Model::start(|asked| {
        if asked.turn == 0 && asked.user[0] == "Charge it." {
            Play::call("charge", json!({"n": 1}))
        } else {
            Play::say("hello")
        }
    });
    let (model, tools, mut stack) = (model.await, Tools::start().await, stack().await);
    stack.use_model(&model);
    let authority = Authority::generate().install(&stack);
    stack.write(
        "home/config.toml",
        "callable_orgs = ['default']\n[api]\nlisten = '127.0.0.1:0'\ntls_cert = 'cert.pem'\ntls_key = 'key.pem'",
    );
    stack.abide(&["up"]).await.exits(0);
    let agent = "{kind: Agent, metadata: {name: clerk}, spec: {model: openai/stand-in, mcp_server_usages: [shop]}}";
    stack
        .apply(&format!(
            "{}\n---\n{agent}",
            json!({"kind": "McpServer", "metadata": {"name": "shop"}, "spec": {"http": {"url": tools.url}}})
        ))
        .await;
    let (status, token) = (stack.json(0, &["up"]).await, stack.token("default", "py", "run,approve").await);

    let door =
        [("ABIDE_ADDRESS", status["api_address"].as_str().unwrap()), ("ABIDE_CA", &authority), ("ABIDE_TOKEN", &token)];
    assert_eq!((&*python(&stack, "client.py", &door).await, tools.charges()), ("completed\n", vec![1]));
    assert_eq!(
        python(&stack, "caller.py", &[("TEMPORAL_ADDRESS", status["temporal_address"].as_str().unwrap())]).await,
        "completed: hello\n"
    );
}
