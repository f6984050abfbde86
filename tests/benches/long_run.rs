//! One run of very many steps, with compaction, on a dev server with its default limits.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use abide_tests::{Model, Play, Stack, Tools};
use serde_json::json;

#[tokio::main]
async fn main() {
    let steps: usize = std::env::args().skip(1).find_map(|arg| arg.parse().ok()).unwrap_or(10_000);
    let times = Arc::new(Mutex::new(Vec::new()));
    let seen = times.clone();
    let model = Model::start(move |asked| {
        if asked.wants_summary() {
            return Play::say("Many things were looked up.");
        }
        let mut times = seen.lock().unwrap();
        times.push(Instant::now());
        if times.len() > steps {
            Play::say("done")
        } else {
            Play::call("lookup", json!({"n": times.len(), "size": 1000}))
        }
    });
    let (model, tools, mut stack) =
        (model.await, Tools::start().await, Stack::new(env!("CARGO_BIN_EXE_abide-under-test")).await);
    model.set_window(16_000);
    stack.use_model(&model);
    stack.write("home/models.toml", "openai.models.stand-in.window = 16000");
    let server = json!({"kind": "McpServer", "metadata": {"name": "shop"}, "spec": {"http": {"url": tools.url}, "repeatable_tools": ["lookup"]}});
    let spec =
        json!({"model": "openai/stand-in", "mcp_server_usages": ["shop"], "execution_config": {"max_tool_rounds": 0}});
    stack
        .apply(&format!("{server}\n---\n{}", json!({"kind": "Agent", "metadata": {"name": "clerk"}, "spec": spec})))
        .await;
    let run = stack.start(&["clerk", "go", "--approve-all"]).await;

    let (tenth, mut paces) = (steps / 10, Vec::new());
    println!("{:>8}{:>12}{:>12}", "step", "ms a step", "worker MB");
    for step in (1..=10).map(|tenths| tenths * tenth) {
        while times.lock().unwrap().len() <= step {
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        let [from, to] = [step - tenth, step].map(|step| times.lock().unwrap()[step]);
        let took = to - from;
        paces.push(took.as_secs_f64() * 1000.0 / tenth as f64);
        println!("{step:8}{:12.1}{:12}", paces[paces.len() - 1], stack.worker_memory().await / 1000);
    }
    stack.completed(&run).await;
    let summaries = model.asked().iter().filter(|asked| asked.wants_summary()).count();
    println!(
        "completed, with {summaries} compactions; the last tenth took {:.2} times as long as the first",
        paces[9] / paces[0]
    );
}
