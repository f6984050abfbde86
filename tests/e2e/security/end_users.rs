//! What end users, and tokens that are limited to agents and environments, can do and see.

use serde_json::{Value, json};

use crate::{
    coder::has,
    flows::text,
    http_api::HttpApi,
    shop::{PRIVATE, Shop, Transport, calls, charge, lookup},
};

const MORE: &str = "---
{kind: Agent, metadata: {name: needy}, spec: {env: {HIDDEN_VARIABLE: {}}}}
---
{kind: Environment, metadata: {name: prod}, spec: {data: {SHOP_KEY: {value: production-key, is_secret: true}}}}
---
{kind: Workflow, metadata: {name: flow}, spec: {do: [ask: {call: human, with: {prompt: Ship}}]}}
---
{kind: Schedule, metadata: {name: yearly}, spec: {target: flow, cron: '0 0 1 7 *', environment: prod}}
";

async fn token(shop: &Shop, args: &str) -> String {
    let args: Vec<_> = ["token", "create"].into_iter().chain(args.split(' ')).collect();
    text(&shop.json(0, &args).await["secret"]).into()
}

fn ids(runs: Value) -> Vec<Value> {
    runs.as_array().unwrap().iter().map(|run| run["id"].clone()).collect()
}

#[tokio::test]
async fn an_end_user_has_only_their_own_conversations_and_sees_nothing_internal() {
    let shop = Shop::playing([calls([lookup(1), ("whoami", json!({}))]), calls([charge(2)])]).await;
    // An end user brings no key, so the worker needs its own.
    shop.abide(&["down"]).await.exits(0);
    shop.abide(&["up"]).await.exits(0);
    let yaml = shop.yaml(Transport::Http);
    shop.apply(&format!("{yaml}  end_users: {{show_calls: [{{tool_name: lookup, arguments: [n]}}]}}\n{MORE}")).await;
    let backend = token(&shop, "backend --permissions end-users --agents clerk,needy,gone").await;
    let mint =
        ["token", "create", "ann", "--end-user", "--agents", "clerk,needy,gone", "--metadata", "customer=7", "--json"];
    let minted = shop.as_holder_of(&backend, &mint).await.exits(0).json();
    assert!(minted["expires_at"].is_string());
    let ann = text(&minted["secret"]);
    let bob = token(&shop, "bob --end-user --agents clerk,flow --environments prod").await;
    let bob_without_prod = token(&shop, "bob --end-user --agents clerk").await;
    has(
        &shop.as_holder_of(&backend, &["token", "create", "x", "--end-user", "--agents", "boss"]).await.exits(1).stderr,
        &["`boss`"],
    );

    let start = ["run", "clerk", "Hello", "--request-id", "1", "--json"];
    let run = shop.as_holder_of(ann, &start).await.exits(3).json();
    let bobs = shop.as_holder_of(&bob, &start).await.exits(3).json();
    assert_ne!(run["id"], bobs["id"]);
    assert_eq!(shop.as_holder_of(ann, &start).await.exits(3).json()["id"], run["id"]);
    assert_eq!(run["waiting"]["for_staff"], true);
    let id = text(&run["id"]);
    let session = text(&run["session"]);
    let approval = text(&run["waiting"]["approvals"][0]["id"]);
    let caller = shop.store().await.caller(session.parse().unwrap()).await.unwrap();
    assert_eq!(caller.identity(), Some(("end_user", "ann")));
    assert_eq!(ids(shop.json(0, &["runs", "--metadata", "customer=7"]).await), [id]);
    assert_eq!(ids(shop.as_holder_of(ann, &["runs", "--json"]).await.exits(0).json()), [id]);

    for (token, command, why) in [
        (ann, &["approve", approval][..], "staff"),
        (ann, &["resume", id], "cannot resume"),
        (ann, &["run", "clerk", "x", "--approve-all"], "cannot set `approve_all`"),
        (ann, &["run", "clerk", "x", "--model", "openai/other"], "cannot set `model`"),
        (ann, &["run", "clerk", "x", "--environment", "prod"], "cannot set `values`"),
        (ann, &["run", "clerk", "x", "--metadata", "customer=8"], "cannot set `session_metadata`"),
        (ann, &["run", "clerk", "x", "--context-from", text(&bobs["id"])], "cannot set `context_from`"),
        (ann, &["run", "needy", "x"], "(INTERNAL): the agent could not finish"),
        (ann, &["run", "gone", "x"], "cannot be done now"),
        (&bob, &["run", "needy", "x"], "not for the agent"),
        (&bob, &["cancel", id], "no run has"),
        (&bob, &["approve", approval], "no approval has"),
        (&bob, &["run", "clerk", "x", "--session", session], "no session has"),
        (&bob_without_prod, &["run", "clerk", "x", "--session", text(&bobs["session"])], "that the token lacks"),
    ] {
        has(&shop.as_holder_of(token, command).await.exits(1).stderr, &[why]);
    }

    shop.abide(&["reject", approval, "--message", PRIVATE]).await.exits(0);
    shop.completed(id).await;
    let log = shop.as_holder_of(ann, &["logs", id, "--view", "debug", "--json"]).await.exits(0).stdout;
    has(&log, &["Hello", "lookup", r#""n":1"#, "assistant_message", "ended"]);
    let shown = shop.as_holder_of(ann, &["show", id, "--json"]).await.exits(0).stdout;
    for seen in [log, shown, run.to_string()] {
        for hidden in [PRIVATE, "whoami", "harge", "openai", "\"ada\""] {
            assert!(!seen.contains(hidden), "{hidden} is in {seen}");
        }
    }
    shop.as_holder_of(ann, &["run", "clerk", "Again", "--session", session, "--detach"]).await.exits(0);
    shop.as_holder_of(&bob, &["cancel", text(&bobs["id"])]).await.exits(0);

    let as_bob = HttpApi::of(&shop).await.with_token(&bob);
    let misnamed_file = json!({"name": "clerk", "attachments": [{"path": "a/b", "content": ""}]});
    has(text(&as_bob.post("/v1/runs", misnamed_file, 400).await["message"]), &["`a/b` cannot be attached"]);
    let flow = shop.as_holder_of(&bob, &["run", "flow", "--json"]).await.exits(3).json();
    shop.abide(&["answer", text(&flow["waiting"]["questions"][0]["id"]), "approve"]).await.exits(0);
    assert!(shop.completed(text(&flow["id"])).await["output"]["reviewer"].is_string());
    let output = as_bob.get(&format!("/v1/runs/{}", text(&flow["id"])), 200).await["output"].take();
    assert_eq!(output["outcome"], "approve");
    assert_eq!(output.get("reviewer"), None);
}

#[tokio::test]
async fn a_token_keeps_to_its_agents_and_environments() {
    let shop = Shop::playing([calls([charge(1)])]).await;
    shop.apply(MORE).await;
    let run = shop.run(&["--environment", "prod"]).await;
    let approval = shop.approvals(&run).await.remove(0);
    let of_agent = token(&shop, "cy --permissions run,control-others,approve --agents needy").await;
    let of_environment = token(&shop, "ada --permissions run,approve --environments staging").await;
    let colleague = token(&shop, "di --permissions run").await;
    for (token, command, why) in [
        (&of_agent, &["run", "clerk", "x"][..], "not for the agent"),
        (&of_agent, &["show", &run], "no run has"),
        (&of_agent, &["approve", &approval], "no approval has"),
        (&of_agent, &["run", "needy", "x", "--context-from", &run], "no session has"),
        (&of_agent, &["get", "agent", "clerk"], "not for that document"),
        (&of_environment, &["run", "clerk", "x", "--environment", "prod"], "`prod`"),
        (&of_environment, &["fork", &run], "`prod`"),
        (&of_environment, &["steer", &run, "x"], "`prod`"),
        (&of_environment, &["approve", &approval], "`prod`"),
        (&of_environment, &["send", &run, "order.paid"], "`prod`"),
        (&of_environment, &["schedule", "trigger", "yearly"], "`prod`"),
        (&of_agent, &["schedule", "trigger", "yearly"], "limited to agents"),
        (&colleague, &["send", &run, "order.paid"], "`control-others`"),
        (&colleague, &["schedule", "pause", "yearly"], "`control-others`"),
    ] {
        has(&shop.as_holder_of(token, command).await.exits(1).stderr, &[why]);
    }
    for list in ["runs", "inbox"] {
        assert!(!shop.as_holder_of(&of_agent, &[list, "--json"]).await.exits(0).stdout.contains(&run), "{list}");
        assert!(shop.as_holder_of(&of_environment, &[list, "--json"]).await.exits(0).stdout.contains(&run), "{list}");
    }
    shop.as_holder_of(&of_environment, &["cancel", &run]).await.exits(0);
}
