//! The chat protocols with the official clients of the AI SDK and of AG-UI, and the example page in Chromium.

mod example;
mod waits;

use std::{collections::HashSet, process::Command, sync::Mutex};

use abide_tests::{Gate, Model, Play, Reply, Stack, Tools};
use serde_json::{Value, json};

use crate::{bridge::Bridge, installed, stack};

/// The clients of both protocols, which take each step together. Each has a chat that is named after its protocol.
struct Clients([(&'static str, Bridge); 2]);

impl Clients {
    fn start() -> Self {
        // The AI SDK is the one that the example installs.
        Self([("ai-sdk", "web-chat"), ("ag-ui", "chat")].map(|(protocol, packages)| {
            let script = concat!(env!("CARGO_MANIFEST_DIR"), "/interop/chat/clients.mjs");
            let mut node = Command::new(installed("node/bin/node"));
            (protocol, Bridge::start(node.args([script, protocol]).current_dir(installed(packages))))
        }))
    }

    /// Makes new clients that know only their chats' ids, as a page does after a reload.
    fn load(&mut self, address: &Value, token: &Value) -> &mut Self {
        for (protocol, bridge) in &mut self.0 {
            bridge.ask(json!(["load", address, token, protocol]));
        }
        self
    }

    #[track_caller]
    fn ask(&mut self, command: Value) -> &mut Self {
        for (_, bridge) in &mut self.0 {
            bridge.ask(command.clone());
        }
        self
    }

    fn begin(&mut self, action: &str, argument: impl Into<Value>) -> &mut Self {
        self.ask(json!(["begin", action, argument.into()]))
    }

    /// Waits for both requests to end, and checks what the clients show then.
    #[track_caller]
    fn show(&mut self, lines: &[&str], asks: &[&str]) {
        for (protocol, bridge) in &mut self.0 {
            let view = bridge.ask(json!(["settled"]));
            assert_eq!(view, json!({"lines": lines, "asks": asks, "waitsForStaff": false}), "{protocol}");
        }
    }
}

async fn end_user_token(stack: &Stack, name: &str) -> Value {
    stack.json(0, &["token", "create", name, "--end-user", "--agents", "support"]).await["secret"].take()
}

#[tokio::test(flavor = "multi_thread")]
async fn the_official_clients_carry_a_conversation_across_reloads_and_a_kill() {
    let last_words = Gate::default();
    let gate = last_words.clone();
    let broken_once = Mutex::new(0);
    let model = Model::start(move |asked| match asked.turn {
        0 => Play::call("charge", json!({"n": 1})),
        1 => Play::call("book", json!({"n": 2})),
        2 => Play::Pause("It is nearly ", gate.clone(), "done."),
        3 => Play::Call(vec![("charge", json!({"n": 3})), ("refund", json!({"n": 4}))]),
        _ => {
            let mut attempts = broken_once.lock().unwrap();
            *attempts += 1;
            if *attempts % 2 == 1 { Play::Break("This breaks ") } else { Play::say("Goodbye.") }
        }
    })
    .await;
    let tools = Tools::start().await;
    let schema = json!({"type": "object", "properties": {"seat": {"type": "string"}}});
    tools.add("book", move |_| Reply::Ask(json!({"message": "Which seat?", "requestedSchema": schema})));
    tools.add("refund", |_| Reply::text("refunded"));
    let mut clients = Clients::start();
    let mut stack = stack().await;
    stack.use_model(&model);
    // An end user brings no key, so the worker needs its own.
    stack.abide(&["up"]).await.exits(0);
    stack.apply(&include_str!("documents.yaml").replace("SHOP", &tools.url)).await;
    let address = stack.json(0, &["status"]).await["http"].take();
    let ann = end_user_token(&stack, "ann").await;

    clients.load(&address, &ann).show(&[], &[]);
    clients.begin("say", "Book it.").ask(json!(["settled"]));
    clients.load(&address, &ann).ask(json!(["sees", r#""asks":["approval"]"#])).ask(json!(["settled"]));
    assert_eq!(tools.charges(), [0; 0]);

    // The arguments in a client's history are not the ones that are approved.
    clients.begin("forge", ()).begin("decide", true).ask(json!(["settled"]));
    assert_eq!(tools.charges(), [1, 1]);
    clients.load(&address, &ann).ask(json!(["sees", r#""asks":["Which seat?"]"#])).ask(json!(["settled"]));

    clients.begin("answer", json!({"seat": "aisle"})).ask(json!(["sees", "It is nearly"]));
    // A page that is loaded in the middle of a reply shows its text so far.
    clients.load(&address, &ann).ask(json!(["sees", "It is nearly"]));
    stack.kill_worker().await;
    clients.ask(json!(["settled"])).ask(json!(["sees", r#""error":"#]));
    stack.abide(&["up"]).await.exits(0);
    clients.begin("reconnect", ());
    last_words.reached_by(4).await;
    last_words.open();
    let booked = format!(r#"shop__book {{"n":2}} -> {}"#, model.last().results[1]);
    assert!(booked.contains("aisle"), "{booked}");
    let mut lines =
        vec!["user: Book it.", r#"shop__charge {"n":1} -> charged 1"#, &booked, "assistant: It is nearly done."];
    clients.show(&lines, &[]);

    // One call is the user's to decide, and the other waits for staff.
    clients.begin("say", "Once more.").ask(json!(["settled"])).ask(json!(["sees", r#""waitsForStaff":true"#]));
    clients.begin("decide", false).ask(json!(["sees", "-> rejected"])).ask(json!(["sees", "shop__refund"]));
    let waiting = stack.json(0, &["inbox"]).await;
    for approval in waiting["approvals"].as_array().unwrap() {
        stack.abide(&["approve", approval["id"].as_str().unwrap()]).await.exits(0);
        stack.completed(approval["run"].as_str().unwrap()).await;
    }
    lines.push("user: Once more.");
    lines.extend([r#"shop__charge {"n":3} -> rejected"#, r#"shop__refund {"n":4} -> refunded"#, "assistant: Goodbye."]);
    clients.show(&lines, &[]);
    clients.load(&address, &ann).show(&lines, &[]);
    assert_eq!(tools.charges(), [1, 1]);
    assert!(model.asked().iter().all(|asked| !asked.body.to_string().contains("666}")));

    // The same ids name other chats for another user.
    let bob = end_user_token(&stack, "bob").await;
    clients.load(&address, &bob).show(&[], &[]);
    clients.begin("say", "Hello.").ask(json!(["settled"]));
    assert_eq!(model.last().user, ["Hello."]);
    let post = async |token: &Value, chat: &str, id: &str, role: &str, text: &str| {
        let message = json!({"id": id, "role": role, "parts": [{"type": "text", "text": text}]});
        let request = reqwest::Client::new().post(format!("{}/v1/chat/support", address.as_str().unwrap()));
        let body = json!({"id": chat, "messages": [message]}).to_string();
        let response = request.bearer_auth(token.as_str().unwrap()).body(body).send().await.unwrap();
        response.status().as_u16()
    };
    let reply_to_ann = format!("abide-{}", waiting["approvals"][0]["run"].as_str().unwrap());
    assert_eq!(post(&bob, "ai-sdk", &reply_to_ann, "assistant", "").await, 404);
    assert_eq!(post(&ann, "another", &reply_to_ann, "assistant", "").await, 404);

    // A message's id counts once in its chat.
    for (chat, text, status) in [("a", "Hi.", 200), ("a", "Hi.", 200), ("a", "Edited.", 409), ("b", "Hi.", 200)] {
        assert_eq!(post(&bob, chat, "1", "user", text).await, status, "{chat} {text}");
    }
    let runs = stack.json(0, &["runs"]).await;
    let sessions: HashSet<_> = runs.as_array().unwrap().iter().map(|run| run["session"].as_str()).collect();
    assert_eq!((runs.as_array().unwrap().len(), sessions.len()), (8, 6));
}
