//! Histories: what they must not hold, the recorded ones, and replay.

use std::{path::PathBuf, time::Duration};

use abide::history;
use abide_tests::{Stack, eventually};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::Value;
use temporalio_macros::{workflow, workflow_methods};
use temporalio_sdk::{WorkflowContext, WorkflowResult, workflow_replayer::WorkflowReplayerOptions};

use crate::shop::{PRIVATE, Shop, calls, charge, stack};

fn recorded(name: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "histories", name].iter().collect()
}

/// The text, with each payload decoded beside it.
fn in_the_clear(value: &Value) -> String {
    match value {
        Value::String(text) => {
            format!("{text} {}\n", String::from_utf8_lossy(&BASE64_STANDARD.decode(text).unwrap_or_default()))
        }
        Value::Array(items) => items.iter().map(in_the_clear).collect(),
        Value::Object(fields) => fields.values().map(in_the_clear).collect(),
        _ => String::new(),
    }
}

/// The history of a run or a connect that has ended. Fails if it holds a prompt, an argument, a result, an error's body or a secret.
pub async fn contentless_history(stack: &Stack, run: &str) -> String {
    // The store hears of the end before Temporal does.
    let describe = ["workflow", "describe", "--workflow-id", run, "--output", "json"];
    eventually("the workflow's end", async || {
        stack.temporal(&describe).await.json()["workflowExecutionInfo"]["closeTime"].is_string()
    })
    .await;
    let is_run = stack.abide(&["show", run]).await.code == 0;
    let json = match is_run {
        true => stack.abide(&["history", run]).await.exits(0).stdout,
        false => stack.temporal(&["workflow", "show", "--workflow-id", run, "-o", "json"]).await.stdout,
    };
    let clear: String =
        serde_json::Deserializer::from_str(&json).into_iter().map(|history| in_the_clear(&history.unwrap())).collect();
    // A schedule's workflow is named after the resource that it is given.
    let id = run.strip_prefix("abide-").map_or(run, |rest| &rest[..36]);
    assert!(clear.contains(&format!("\"{id}\"")), "payloads are not being decoded");
    for content in [PRIVATE, "charged ", "looked up", "s3cr3t", "-stand-in", "127.0.0.1", "too much", "Takes money"] {
        assert!(!clear.contains(content), "the history holds `{content}`");
    }
    json
}

/// Checks that the history holds no content and replays. With RECORD_HISTORIES set, it becomes the fixture of this name.
pub async fn check_history(stack: &Stack, run: &str, name: &str) {
    keep_history(stack, &contentless_history(stack, run).await, name).await;
}

/// The same for a history that may hold content.
pub async fn keep_history(stack: &Stack, json: &str, name: &str) {
    stack.write("history.json", json);
    stack.abide(&["replay", "history.json"]).await.exits(0);
    let fixture = recorded(&format!("{name}.json"));
    if std::env::var_os("RECORD_HISTORIES").is_some() {
        std::fs::write(&fixture, json).unwrap();
    }
    assert!(fixture.exists(), "{name} has not been recorded");
}

#[tokio::test]
async fn the_recorded_histories_replay() {
    let files: Vec<_> =
        std::fs::read_dir(recorded("")).unwrap().map(|file| file.unwrap().path().display().to_string()).collect();
    let args: Vec<_> = ["replay"].into_iter().chain(files.iter().map(String::as_str)).collect();
    assert_eq!(stack().await.abide(&args).await.exits(0).stdout.lines().count(), files.len());
}

/// The agent's workflow, as a careless change might leave it.
#[workflow]
#[derive(Default)]
pub struct Changed;

#[workflow_methods]
impl Changed {
    #[run(name = "abide.ExecuteAgent")]
    pub async fn run(ctx: &mut WorkflowContext<Self>, _machine: Value) -> WorkflowResult<()> {
        ctx.timer(Duration::from_secs(1)).await;
        Ok(())
    }
}

#[tokio::test]
async fn a_changed_workflow_fails_the_replay() {
    let json = std::fs::read_to_string(recorded("parallel_calls.json")).unwrap();
    let changed = WorkflowReplayerOptions::new().register_workflow::<Changed>().unwrap().build();
    let error = history::replay_with(changed, history::from_json(&json).unwrap().remove(0)).await.unwrap_err();
    assert!(error.to_string().contains("nondeterministic"), "{error}");

    // And the other way round: today's workflow, on the history of one that scheduled something else.
    let stack = stack().await;
    stack.write("other.json", json.replace("abide.CallTool", "abide.CallModel"));
    assert!(stack.abide(&["replay", "other.json"]).await.exits(1).stderr.contains("nondeterministic"));
    stack.write("other.json", "{}");
    stack.abide(&["replay", "other.json"]).await.exits(2);
}

#[tokio::test]
async fn replay_reads_what_temporal_writes_even_of_a_run_in_flight() {
    let shop = Shop::playing([calls([charge(1)])]).await;
    let run = shop.run(&[]).await;
    let approvals = shop.approvals(&run).await;
    let show = ["workflow", "show", "--workflow-id", &run, "-o", "json"];
    shop.write("waiting.json", shop.temporal(&show).await.stdout);
    shop.abide(&["approve", &approvals[0]]).await.exits(0);
    shop.completed(&run).await;
    let ours: Value = contentless_history(&shop, &run).await.parse().unwrap();
    let theirs = shop.temporal(&show).await;
    shop.write("ended.json", abide_tests::in_utf16(&theirs.stdout));

    shop.abide(&["replay", "waiting.json", "ended.json"]).await.exits(0);
    assert_eq!(ours["events"][0], theirs.json()["events"][0]);
}
