//! npm under confinement, with a registry of one package on loopback.

use abide_tests::{Model, Output, Play, serve};
use axum::{Json, Router, http::HeaderMap, routing::get};
use serde_json::json;

use crate::stack;

#[tokio::test]
async fn npm_install_works_under_confinement() {
    let mut stack = stack().await;
    let manifest = json!({"name": "greeting", "version": "1.0.0", "scripts": {"postinstall": "echo built > built"}});
    stack.write("package/package.json", manifest.to_string());
    stack.write("package/index.js", "module.exports = 'hello'");
    Output::of(stack.program("tar", &["czf", "greeting.tgz", "package"]).spawn().unwrap()).await.exits(0);
    let archive = std::fs::read(stack.folder().join("greeting.tgz")).unwrap();
    let versions = async |headers: HeaderMap| {
        let dist = json!({"tarball": format!("http://{}/greeting.tgz", headers["host"].to_str().unwrap())});
        let version = json!({"name": "greeting", "version": "1.0.0", "hasInstallScript": true, "dist": dist});
        Json(json!({"name": "greeting", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}}))
    };
    let registry =
        serve(Router::new().route("/greeting", get(versions)).route("/greeting.tgz", get(async move || archive))).await;

    let command = format!(
        "npm install greeting --registry {registry} --no-audit --no-update-notifier && cat node_modules/greeting/built && node -p 'require(`greeting`)'"
    );
    let model = Model::playing([Play::call(
        "!execute",
        json!({"command": command, "network": true, "yield_time_ms": 200_000}),
    )])
    .await;
    stack.use_model(&model);
    stack.write("app/package.json", "{}");
    stack.write("app/.gitignore", "node_modules");
    stack.apply("{kind: Agent, metadata: {name: coder}, spec: {model: openai/stand-in}}").await;
    let run = stack.json(0, &["run", "coder", "go", "--workspace", "app", "--approve-all"]).await;

    assert!(model.last().results[0].ends_with("built\nhello\n"), "{:?}", model.last().results);
    let set = stack.json(0, &["review", run["id"].as_str().unwrap()]).await;
    let paths: Vec<_> = set["changes"].as_array().unwrap().iter().map(|change| &change["path"]).collect();
    assert_eq!(paths, ["package-lock.json", "package.json"]);
}
