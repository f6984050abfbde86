//! A customer's runs and cost on the command line, and a budget across their runs.

use abide_tests::{Gate, Model, Play, Wire};
use serde_json::json;

use crate::{
    coder::has,
    flows::text,
    shop::{Shop, lookup, stack},
};

const DOCUMENTS: &str = "
{kind: Agent, metadata: {name: clerk}, spec: {instructions: Help.}}
---
kind: Workflow
metadata: {name: clerk-twice}
spec:
  document: {dsl: 1.0.0, namespace: tests, name: clerk-twice, version: 1.0.0}
  do:
    - ask: {call: agent, with: {agent: clerk, message: go}}
    - sum: {call: llm, with: {prompt: sum up}}
";

fn organization(budgets: &str) -> String {
    format!("{{kind: Organization, metadata: {{name: default}}, spec: {{budgets: [{budgets}]}}}}")
}

#[tokio::test]
async fn a_customers_budget_warns_stops_and_lets_a_run_be_recovered() {
    let model = Model::start(|_| Play::say("ok")).await;
    let mut stack = stack().await;
    stack.use_model(&model);
    stack.apply(DOCUMENTS).await;
    let priced = Wire::Anthropic.model();
    let run = async |code, name, metadata, model| {
        stack.json(code, &["run", name, "go", "--metadata", metadata, "--model", model]).await
    };
    run(0, "clerk", "customer==1+1", Wire::Chat.model()).await;

    // Each reply has 110 tokens, which cost $0.00015.
    stack.apply(&organization("{for_each: customer, period: month, max_cost_usd: 0.00035}")).await;
    let first = run(0, "clerk", "customer=7", priced).await;
    let second = run(0, "clerk", "customer=7", priced).await;
    assert!(stack.logged(text(&first["id"]), "warning", "message").await.is_empty());
    let warnings = stack.logged(text(&second["id"]), "warning", "message").await;
    has(text(&warnings[0]), &["customer=7 has used 80%"]);
    let stopped = run(1, "clerk-twice", "customer=7", priced).await;
    assert_eq!((&stopped["reason"]["code"], model.asked().len()), (&json!("BUDGET_EXCEEDED"), 4));
    assert_eq!(run(1, "clerk", "customer=7", priced).await["usage"]["input_tokens"], 0);
    assert_eq!(run(1, "clerk", "customer=8", Wire::Chat.model()).await["reason"]["code"], "PRICE_UNKNOWN");
    has(&stack.abide(&["budgets"]).await.exits(0).stdout, &["customer=7", "128%"]);
    let two_customers = ["runs", "--metadata", "customer=8", "--metadata", "customer=7"];
    has(&stack.abide(&two_customers).await.exits(2).stderr, &["each key only once"]);

    let filters = ["runs", "--metadata", "customer=7", "--reason", "BUDGET_EXCEEDED", "--since", "1h", "--limit", "1"];
    let newest = stack.abide(&filters).await.exits(0);
    let cursor = newest.stderr.split_whitespace().last().unwrap();
    assert_eq!(stack.json(0, &[&filters[..], &["--cursor", cursor]].concat()).await[0]["id"], stopped["id"]);

    stack.apply(&organization("{for_each: customer, period: month, max_cost_usd: 1}")).await;
    stack.json(0, &["recover", text(&stopped["id"])]).await;
    stack.completed(text(&stopped["id"])).await;

    let csv = stack.abide(&["cost", "--by", "customer", "--csv"]).await.exits(0).stdout;
    let rows = ["7,4,400,40,0,0,0.000600,\"true\"", "\"'=1+1\",1,100,10,0,110,\"unknown\",\"false\""];
    assert_eq!(csv.lines().skip(1).collect::<Vec<_>>(), rows);
    let table = stack.abide(&["cost"]).await.exits(0);
    has(&table.stdout, &["clerk-twice (workflow)", "at least $0.0006"]);
    has(&table.stderr, &["110 tokens that have no price", Wire::Chat.model()]);
    let by_model = stack.json(0, &["cost", "--by", "model,day"]).await;
    assert_eq!((&by_model["rows"][0]["model"], &by_model["rows"][1]["cost_micros"]), (&json!(priced), &json!(null)));

    run(0, "clerk", "customer=1", priced).await;
    let told = stack.json(0, &["run", "clerk", "go", "--model", priced, "--context-from", text(&first["id"])]).await;
    assert_eq!(stack.json(0, &["runs", "--metadata", "customer=7"]).await[0]["id"], told["id"]);
    stack.apply(&organization("{for_each: customer, period: month, max_total_tokens: 1000}")).await;
    assert_eq!(stack.json(0, &["budgets"]).await[0]["value"], "7", "the value that is nearest its limit comes first");
}

#[tokio::test]
async fn a_new_cost_limit_stops_a_run_in_flight_whose_model_has_no_price() {
    let gate = Gate::default();
    let shop = Shop::playing([Play::CallAndPause(vec![lookup(1)], gate.clone()), Play::say("ok")]).await;
    let run = shop.run(&["--approve-all", "--model", Wire::Chat.model()]).await;
    gate.reached().await;
    shop.apply(&organization("{period: day, max_cost_usd: 1}")).await;
    gate.open();
    assert_eq!(shop.json(1, &["wait", &run]).await["reason"]["code"], "PRICE_UNKNOWN");
    assert_eq!(shop.model.asked().len(), 1);

    shop.apply(&organization("{period: day, max_total_tokens: 1000}")).await;
    shop.json(0, &["recover", &run]).await;
}
