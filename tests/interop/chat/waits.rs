//! What a chat's clients meet less often: a login, a sub-agent's approval, a queued message, steering and a failure.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use abide_tests::{Gate, Issuer, Model, Play, Stack, Tools};
use reqwest::{Client, Response, redirect::Policy};
use serde_json::{Value, json};

use super::{Clients, end_user_token};
use crate::stack;

/// Returns a worker that has the documents, and its HTTP address.
async fn worker(model: &Model, tools: &Tools, documents: &str) -> (Stack, Value) {
    let mut stack = stack().await;
    stack.use_model(model);
    stack.abide(&["up"]).await.exits(0);
    stack.apply(&documents.replace("SHOP", &tools.url)).await;
    let address = stack.json(0, &["status"]).await["http"].take();
    (stack, address)
}

/// Does what a browser does with a login's form.
async fn log_in(address: &str, link: &str, token: &str) {
    let client = Client::builder().redirect(Policy::none()).tls_certs_only([]).build().unwrap();
    let header = |response: &Response, name: &str| response.headers()[name].to_str().unwrap().to_owned();
    let form = client.post(link).header("origin", address).header("content-type", "application/x-www-form-urlencoded");
    let begun = form.body(format!("token={token}")).send().await.unwrap();
    let authorized = client.get(header(&begun, "location")).send().await.unwrap();
    let cookie = header(&begun, "set-cookie");
    let callback = client.get(header(&authorized, "location")).header("cookie", cookie.split(';').next().unwrap());
    assert_eq!(callback.send().await.unwrap().status(), 200);
}

impl Clients {
    /// Waits for both requests to end, and checks what they ask and the last line that they show.
    #[track_caller]
    fn end_with(&mut self, line: &str, asks: &[&str]) -> &mut Self {
        for (protocol, bridge) in &mut self.0 {
            let view = bridge.ask(json!(["settled"]));
            let last_line = view["lines"].as_array().unwrap().last().unwrap().as_str().unwrap();
            assert!(last_line.contains(line), "{protocol}: {view}");
            assert_eq!((&view["asks"], &view["error"]), (&json!(asks), &Value::Null), "{protocol}: {view}");
        }
        self
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_official_clients_log_in_and_decide_for_a_sub_agent_and_from_a_queued_message() {
    let model = Model::start(|asked| match (asked.user.last().unwrap().as_str(), asked.turn) {
        ("Delegate.", 0) => Play::call("!task", json!({"subagent_type": "helper", "prompt": "Charge."})),
        ("Charge.", 0 | 1) => Play::call("charge", json!({"n": asked.turn + 1})),
        ("And then?", _) => Play::say("That was all."),
        _ => Play::say("Charged."),
    })
    .await;
    let tools = Tools::start().await;
    let issuer = Issuer::start(&tools.url).await;
    tools.trust(&issuer);
    tools.add("book", |_| abide_tests::Reply::text("booked"));
    tools.add("refund", |_| abide_tests::Reply::text("refunded"));
    let documents = include_str!("documents.yaml").replace("  repeatable", "  auth: {per_user: true}\n  repeatable");
    let documents = documents + "  sub_agents: [{name: helper, mcp_access: [{mcp_server: shop}]}]\n";
    let mut clients = Clients::start();
    let (stack, address) = worker(&model, &tools, &documents).await;
    let ann = end_user_token(&stack, "ann").await;

    clients.load(&address, &ann).show(&[], &[]);
    clients.begin("say", "Delegate.").ask(json!(["sees", r#""asks":[""#]));
    let [(_, ai_sdk), (_, ag_ui)] = &mut clients.0;
    let link = ai_sdk.ask(json!(["link"]));
    assert!(ag_ui.ask(json!(["link"])).is_string());
    log_in(address.as_str().unwrap(), link.as_str().unwrap(), ann.as_str().unwrap()).await;
    // The AI SDK's stream has stayed open.
    ag_ui.ask(json!(["begin", "answer", null]));
    clients.ask(json!(["sees", r#""asks":["approval"]"#])).end_with("", &["approval"]);
    clients.begin("decide", true).end_with("", &["approval"]);
    assert_eq!(tools.charges(), [1, 1]);

    // The new message's stream asks for what the reply ahead of it waits for. AG-UI's client sends no message then.
    let [(_, ai_sdk), (_, ag_ui)] = &mut clients.0;
    ai_sdk.ask(json!(["begin", "say", "And then?"]));
    assert_eq!(ai_sdk.ask(json!(["settled"]))["asks"], json!(["approval"]));
    ag_ui.ask(json!(["begin", "decide", true]));
    ag_ui.ask(json!(["settled"]));
    ag_ui.ask(json!(["begin", "say", "And then?"]));
    ai_sdk.ask(json!(["begin", "decide", true]));
    clients.end_with("assistant: That was all.", &[]);
    assert_eq!(tools.charges(), [1, 1, 2, 2]);
    clients.load(&address, &ann).end_with("assistant: That was all.", &[]).ask(json!(["sees", "assistant: Charged."]));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_official_clients_show_steering_and_a_queued_reply_and_a_failed_one_is_regenerated() {
    let first_reply = Gate::default();
    let is_failing = Arc::new(AtomicBool::new(true));
    let (gate, fails) = (first_reply.clone(), is_failing.clone());
    let model = Model::start(move |asked| match asked.user.last().unwrap().as_str() {
        "Begin." => Play::Pause("One ", gate.clone(), "moment."),
        "Next." => Play::say("Second."),
        text if text.contains("Hurry.") => Play::say("First."),
        _ if fails.load(Ordering::SeqCst) => Play::refuse(400, "the request is wrong"),
        _ => Play::say("Third."),
    })
    .await;
    let tools = Tools::start().await;
    let mut clients = Clients::start();
    let documents = "kind: Agent\nmetadata: {name: support}\nspec: {model: anthropic/claude-sonnet-4-6}";
    let (stack, address) = worker(&model, &tools, documents).await;
    // Only staff see steering messages.
    let ada = stack.json(0, &["token", "create", "ada", "--permissions", "read,run"]).await["secret"].take();
    let runs = async || stack.json(0, &["runs"]).await.as_array().unwrap().clone();

    clients.load(&address, &ada).show(&[], &[]);
    clients.begin("say", "Begin.").ask(json!(["sees", "One "]));
    for run in runs().await {
        stack.abide(&["steer", run["id"].as_str().unwrap(), "Hurry."]).await.exits(0);
    }
    let mut second_tab = Clients::start();
    second_tab.load(&address, &ada).ask(json!(["sees", "One "])).begin("say", "Next.");
    abide_tests::eventually("the queued runs", async || runs().await.len() == 4).await;
    first_reply.open();
    // A steering message is logged when it is sent, and a reply when it is complete.
    let mut lines = vec!["user: Begin.", "user: Hurry.", "assistant: One moment.", "assistant: First."];
    clients.show(&lines, &[]);
    lines.extend(["user: Next.", "assistant: Second."]);
    second_tab.show(&lines, &[]);

    let (_, ai_sdk) = &mut second_tab.0[0];
    let mut view_after = |action: &str| {
        ai_sdk.ask(json!(["begin", action, "Fail."]));
        ai_sdk.ask(json!(["settled"]))
    };
    assert!(view_after("say")["error"].is_string());
    assert!(view_after("regenerate")["error"].is_string());
    is_failing.store(false, Ordering::SeqCst);
    lines.extend(["user: Fail.", "assistant: Third."]);
    // The second time repeats the stored reply.
    for _ in 0..2 {
        assert_eq!(view_after("regenerate"), json!({"lines": lines, "asks": [], "waitsForStaff": false}));
    }
    assert_eq!(runs().await.len(), 7);
}
