//! A long loop and a wide fan-out, each at a tenth of its size and at its size, on a dev server with its default limits.

use std::time::Instant;

use abide_tests::{Model, Stack};
use serde_json::json;

const DOCUMENTS: &str = "
kind: Agent
metadata: {name: helper}
spec: {model: openai/stand-in}
---
document: {dsl: 1.0.0, namespace: bench, name: loop, version: 1.0.0}
do:
- each: {for: {in: '[range(.)]'}, do: [count: {set: '${ $index + 1 }'}]}
---
document: {dsl: 1.0.0, namespace: bench, name: fan-out, version: 1.0.0}
do:
- each:
    for: {in: '[range(.)]', parallel: 500}
    do: [ask: {call: agent, with: {agent: helper, message: 'Item ${ $item }'}}]
    output: {as: 'map(select(.final_text == \"done\")) | length'}
";

#[tokio::main]
async fn main() {
    let (model, mut stack) = (Model::playing([]).await, Stack::new(env!("CARGO_BIN_EXE_abide-under-test")).await);
    stack.use_model(&model);
    stack.apply(DOCUMENTS).await;
    let only = std::env::args().skip(1).find(|arg| !arg.starts_with('-'));
    println!("{:10}{:>8}{:>10}{:>12}{:>12}", "workflow", "items", "seconds", "ms an item", "worker MB");
    for (name, size) in [("loop", 10_000), ("fan-out", 500)]
        .into_iter()
        .filter(|(name, _)| only.as_ref().is_none_or(|only| only == name))
    {
        for items in [size / 10, size] {
            let (began, run) = (Instant::now(), stack.start(&[name, &items.to_string()]).await);
            let ended = stack.spawn(&["wait", &run, "--json"]).wait_with_output().await.unwrap();
            let (seconds, ended) =
                (began.elapsed().as_secs_f64(), serde_json::from_slice::<serde_json::Value>(&ended.stdout).unwrap());
            assert_eq!(ended["output"], json!(items), "{ended:#}");
            let (pace, memory) = (seconds * 1000.0 / f64::from(items), stack.worker_memory().await / 1000);
            println!("{name:10}{items:8}{seconds:10.1}{pace:12.1}{memory:12}");
        }
    }
}
