//! Clients that stock generators make from the OpenAPI document of the HTTP API.

use abide_tests::{Model, Output, Play, Stack, Tools};
use serde_json::json;

use crate::{installed, stack};

async fn run(stack: &Stack, program: &str, args: &[&str], env: &[(&str, &str)]) -> Output {
    let mut command = stack.program(installed(program), args);
    Output::of(command.envs(env.iter().copied()).spawn().unwrap()).await.exits(0)
}

async fn typescript(stack: &Stack, document: &str, env: &[(&str, &str)]) -> String {
    let script = |name: &str| installed(&format!("openapi-ts/node_modules/.bin/{name}"));
    run(stack, "node/bin/node", &[&script("openapi-ts"), "--input", document, "--output", "abide"], &[]).await;
    stack.write("client.ts", include_str!("http_clients/client.ts"));
    let flags = ["--strict", "--skipLibCheck", "--target", "es2022", "--module", "commonjs", "client.ts"];
    run(stack, "node/bin/node", &[&[script("tsc").as_str()], &flags[..]].concat(), &[]).await;
    run(stack, "node/bin/node", &["client.js"], env).await.stdout
}

async fn python(stack: &Stack, document: &str, env: &[(&str, &str)]) -> String {
    // The hooks only format the code.
    stack.write("generator.yaml", "post_hooks: []");
    let flags = ["--meta", "none", "--config", "generator.yaml", "--fail-on-warning"];
    let generate = [&["generate", "--url", document], &flags[..]].concat();
    run(stack, "openapi-python/bin/openapi-python-client", &generate, &[]).await;
    stack.write("client.py", include_str!("http_clients/client.py"));
    run(stack, "openapi-python/bin/python", &["-B", "client.py"], env).await.stdout
}

#[tokio::test]
async fn generated_clients_start_a_run_follow_it_and_approve_its_call() {
    let model = Model::start(|asked| match asked.turn {
        0 => Play::call("charge", json!({"n": 9_007_199_254_740_993_u64})),
        _ => Play::say("Charged."),
    })
    .await;
    let tools = Tools::start().await;
    let mut stack = stack().await;
    stack.use_model(&model);
    let status = stack.json(0, &["up"]).await;
    let server = json!({"kind": "McpServer", "metadata": {"name": "shop"}, "spec": {"http": {"url": tools.url}}});
    let agent = "{kind: Agent, metadata: {name: clerk}, spec: {model: openai/stand-in, mcp_server_usages: [shop]}}";
    stack.apply(&format!("{server}\n---\n{agent}")).await;
    let address = status["http"].as_str().unwrap();
    let token = stack.token("default", "app", "run,approve").await;
    let env = [("ABIDE_HTTP", address), ("ABIDE_TOKEN", &token)];
    let document = format!("{address}/v1/openapi.json");

    let (typescript, python) = tokio::join!(typescript(&stack, &document, &env), python(&stack, &document, &env));

    let conversation = "user: Charge it.\nassistant: Charged.\n404 NOT_FOUND\n";
    assert_eq!(typescript, format!("streamed: Charged.\n{conversation}"));
    assert_eq!(python, format!("charge {{'n': 9007199254740993}}\n{conversation}"));
    assert_eq!(tools.charges(), [9_007_199_254_740_993; 2]);
}
