//! A workflow's run under a person's hand, and under its budget.

use abide_tests::{Model, Play, Wire, eventually};
use serde_json::json;

use crate::{
    durability::replay::check_history,
    flows::{Flows, text},
    shop::{calls, charge, lookup},
};

#[tokio::test]
async fn recover_goes_on_at_the_failed_task_and_inside_a_failed_child() {
    let model = Model::start(|asked| match asked.number {
        0 => calls([charge(1)]),
        1 => Play::refuse(401, "no such key"),
        _ => Play::say("paid"),
    });
    let flows = Flows::with(model.await).await;
    let tasks = "
do:
- each:
    for: {in: '[0, 1]'}
    do: [post: {call: http, with: {method: post, endpoint: '${ \"WEB/fails/\\($item)\" }'}}]
- ask: {call: agent, with: {agent: clerk, message: pay}, output: {as: .final_text}}
";
    let run = flows.begin(tasks, &["--approve-all"]).await;
    assert_eq!(flows.error(&run).await["status"], 503);
    assert_eq!(flows.json(1, &["recover", &run]).await["reason"]["code"], "TASK_FAILED");
    let child = flows.logged(&run, "child_started", "run").await.remove(0);
    assert!(flows.abide(&["recover", text(&child)]).await.exits(1).stderr.contains(&run));
    assert!(flows.abide(&["fork", &run]).await.exits(1).stderr.contains("a workflow cannot be forked"));

    assert_eq!(flows.json(0, &["recover", &run]).await["output"], "paid");
    assert_eq!(["/fails/0", "/fails/1"].map(|path| flows.web.visits(path).len()), [1, 2]);
    assert_eq!((flows.tools.charges(), flows.logged(&run, "child_started", "run").await), (vec![1], vec![child]));
}

#[tokio::test]
async fn pause_holds_the_next_task_and_cancel_reaches_every_branch() {
    let flows = Flows::with(Model::playing([calls([charge(1)])]).await).await;
    let tasks = "
do:
- first: {call: http, with: {method: post, endpoint: WEB/held}}
- second: {call: http, with: {method: post, endpoint: WEB/second}}
- all:
    fork:
      branches:
      - sleep: {wait: {days: 1}}
      - command: {run: {shell: {command: sleep 300}}}
      - pay: {call: agent, with: {agent: clerk, message: pay}}
";
    let run = flows.begin(tasks, &[]).await;
    flows.web.held.reached().await;
    flows.abide(&["pause", &run]).await.exits(0);
    flows.web.held.open();
    eventually("the first task's end", async || flows.tasks(&run, "task_completed").await == ["first"]).await;
    flows.kill_worker().await;
    assert_eq!(flows.json(3, &["wait", &run]).await["state"], "paused");
    assert!(flows.web.visits("/second").is_empty());

    flows.abide(&["resume", &run]).await.exits(0);
    let child = flows.waits_for(&run, &["flow/pay/clerk"], &[]).await["approvals"][0]["run"].take();
    eventually("the command", async || flows.logged(&run, "captured", "call").await.len() == 3).await;
    flows.reaches(&run, "sleep").await;
    let shown = flows.abide(&["show", &run]).await.exits(0).stdout.replace(&text(&child)[..8], "CHILD");
    let tree: Vec<_> = shown.lines().filter(|line| line.contains('─')).collect();
    insta::assert_snapshot!(tree.join("\n"));

    flows.abide(&["cancel", &run]).await.exits(0);
    for run in [&run, text(&child)] {
        assert_eq!(flows.json(1, &["wait", run]).await["state"], "cancelled");
    }
    assert_eq!(flows.json(0, &["inbox"]).await["approvals"], json!([]));
    check_history(&flows, &run, "workflow_cancelled").await;
}

#[tokio::test]
async fn a_budget_holds_between_tasks_and_inside_children_and_no_catch_outlives_it() {
    let model =
        Model::start(|asked| if asked.tools.is_empty() { Play::say("hi") } else { calls([lookup(asked.turn as u64)]) });
    let flows = Flows::with(model.await).await;
    let spent = async |budget: &str, task: &str| {
        let guarded = format!(
            "do: [guard: {{try: [{task}], catch: {{do: [post: {{call: http, with: {{method: post, endpoint: WEB/late}}}}]}}}}]"
        );
        let ended = flows.json(1, &["wait", &flows.begin(&format!("budget: {budget}\n{guarded}"), &[]).await]).await;
        assert_eq!(ended["reason"]["code"], "BUDGET_EXCEEDED", "{ended:#}");
        ended["usage"]["input_tokens"].clone()
    };
    let again = format!("ask: {{call: llm, with: {{model: {}, prompt: hi}}, then: ask}}", Wire::Chat.model());
    assert_eq!(spent("{max_total_tokens: 300}", &again).await, 300);
    let corrected =
        again.replace("prompt: hi", "prompt: hi, response_schema: {type: object}, on_invalid: retry, max_retries: 3");
    assert_eq!(spent("{max_total_tokens: 200}", &corrected).await, 200);
    assert_eq!(spent("{max_total_tokens: 300}", "ask: {call: agent, with: {agent: clerk, message: go}}").await, 300);
    assert_eq!(spent("{max_duration_seconds: 1}", "sleep: {wait: {days: 1}}").await, 0);
    assert!(flows.web.visits("/late").is_empty());
}
