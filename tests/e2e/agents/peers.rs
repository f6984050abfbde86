//! Agents that work together: messages, negotiations, pauses, and what is refused.

use abide_peers::{Envelope, PeerErrorCode, signing::Signer};
use abide_proto::id::SessionId;
use abide_store::{Error, PeerAction, PeerActor};
use abide_tests::{Asked, Gate, McpClient, Model, Play, Stack, Wire, eventually};
use serde_json::{Value, json};

use crate::{coder::has, flows::text, shop::stack};

/// The agents `buyer` and `seller`, whose instructions are their names.
async fn market(brain: impl Fn(&Asked) -> Play + Send + Sync + 'static) -> (Stack, Model) {
    let (mut stack, model) = (stack().await, Model::start(brain).await);
    stack.use_model(&model);
    let agent = |name| {
        let spec = json!({"model": Wire::Chat.model(), "instructions": name, "builtin_tools": ["sessions"]});
        json!({"kind": "Agent", "metadata": {"name": name}, "spec": spec}).to_string()
    };
    stack.apply(&["buyer", "seller"].map(agent).join("\n---\n")).await;
    (stack, model)
}

fn result(asked: &Asked, index: usize) -> Value {
    asked.results[index].parse().unwrap()
}

fn wait_for_mail() -> Play {
    Play::call("!inbox_read", json!({"wait_seconds": 86_400}))
}

fn last_of(model: &Model, agent: &str) -> Asked {
    model.asked().into_iter().rfind(|asked| asked.system == agent).unwrap()
}

/// The texts of all the messages that a request holds, whichever way they came.
fn mail(asked: &Asked) -> Vec<String> {
    let entered =
        asked.user.iter().filter_map(|text| text.split_once("<peer_message>\n")?.1.lines().next()?.parse().ok());
    let read = asked.results.iter().filter_map(|result| result.parse::<Value>().ok()?["messages"].as_array().cloned());
    entered.chain(read.flatten()).map(|message: Value| text(&message["text"]).into()).collect()
}

async fn vigils(stack: &Stack, count: i64) {
    let mut database = stack.database().await;
    let select = || sqlx::query_scalar::<_, i64>("SELECT count(*) FROM vigils WHERE NOT ended");
    eventually("a wait", async || select().fetch_one(&mut database).await.unwrap() == count).await;
}

#[tokio::test]
async fn two_agents_settle_a_negotiation_across_a_workers_death() {
    let gate = Gate::default();
    let held = gate.clone();
    let (stack, model) = market(move |asked| match (asked.system.as_str(), asked.turn) {
        ("buyer", 0) => Play::call("!negotiation_open", json!({"topic": "a teapot", "signers": ["buyer", "seller"]})),
        ("buyer", 1) => Play::call("!message_send", json!({"to": "seller", "text": result(asked, 0)["negotiation"]})),
        ("buyer", 2) => Play::call(
            "!negotiation_read",
            json!({"negotiation": result(asked, 0)["negotiation"], "after": 1, "wait_seconds": 86_400}),
        ),
        ("buyer", 3) => {
            let (it, offer) = (result(asked, 0)["negotiation"].take(), result(asked, 2)["entries"][0]["hash"].take());
            Play::Call(vec![
                ("!negotiation_sign", json!({"negotiation": it, "offer": offer})),
                ("!message_send", json!({"to": "seller", "text": "Signed."})),
            ])
        }
        ("seller", 0) => wait_for_mail(),
        // The model has the message, and its reply never comes.
        ("seller", 1) if !held.is_open() => Play::Pause("Let me", held.clone(), " think."),
        ("seller", 1) => {
            Play::call("!negotiation_offer", json!({"negotiation": mail(asked)[0], "terms": "42 dollars"}))
        }
        ("seller", _) if mail(asked).len() < 2 => wait_for_mail(),
        ("seller", _) if !asked.results.last().unwrap().contains("\"settled\"") => {
            let offered = result(asked, 1);
            Play::call(
                "!negotiation_sign",
                json!({"negotiation": offered["negotiation"], "offer": offered["entries"][0]["hash"]}),
            )
        }
        _ => Play::say("done"),
    })
    .await;
    let seller = stack.start(&["seller", "sell"]).await;
    vigils(&stack, 1).await;
    let buyer = stack.start(&["buyer", "buy"]).await;
    gate.reached().await;
    vigils(&stack, 1).await;
    stack.kill_worker().await;
    gate.open();

    stack.completed(&buyer).await;
    stack.completed(&seller).await;
    let last = last_of(&model, "seller");
    let end = result(&last, last.results.len() - 1);
    assert_eq!((&end["state"], &end["length"]), (&json!("settled"), &json!(4)));
    let mut got = mail(&last);
    got.retain(|text| *text != end["negotiation"]);
    assert_eq!((mail(&last).len(), got), (2, vec!["Signed.".to_owned()]));
    assert_eq!(stack.logged(&seller, "peer_message", "hops").await, [1, 1]);

    stack.abide(&["gc", "--keep", "0s"]).await.exits(0);
    let left =
        "SELECT (SELECT count(*) FROM peers) + (SELECT count(*) FROM envelopes) + (SELECT count(*) FROM negotiations)";
    assert_eq!(sqlx::query_scalar::<_, i64>(left).fetch_one(&mut stack.database().await).await.unwrap(), 0);
}

#[tokio::test]
async fn two_that_answer_each_other_stop_at_the_hop_limit() {
    let (stack, model) = market(|asked| {
        let (is_buyer, sent) =
            (asked.system == "buyer", asked.results.iter().filter(|it| it.contains("recipient_is_present")).count());
        match () {
            () if asked.results.iter().any(|result| result.contains("hop_limit")) => Play::say("enough"),
            () if sent >= mail(asked).len() + usize::from(is_buyer) => wait_for_mail(),
            () => Play::call(
                "!message_send",
                json!({"to": if is_buyer { "seller" } else { "buyer" }, "text": "No, you."}),
            ),
        }
    })
    .await;
    let (seller, buyer) = (stack.start(&["seller", "talk"]).await, stack.start(&["buyer", "talk"]).await);
    assert_eq!(stack.completed(&buyer).await["output"], "enough");
    assert_eq!(stack.logged(&seller, "peer_message", "hops").await, [1, 3, 5, 7]);
    assert_eq!(stack.logged(&buyer, "peer_message", "hops").await, [2, 4, 6, 8]);
    assert_eq!(mail(&last_of(&model, "buyer")).len(), 4);
    stack.abide(&["cancel", &seller]).await.exits(0);
}

#[tokio::test]
async fn who_pauses_an_ancestor_stops_too() {
    let (stack, model) = market(|asked| match (asked.system.as_str(), asked.turn) {
        ("buyer", 0) => Play::call("!session_create", json!({"agent": "seller", "message": "help", "name": "aide"})),
        ("buyer", 1) => Play::call("!session_wait", json!({"session": "aide", "until_ended": true})),
        ("seller", 0) => Play::Call(vec![("!session_pause", json!({"session": "buyer"}))]),
        ("seller", 1) => Play::Call(vec![
            ("!session_resume", json!({"session": "bystander"})),
            ("!session_events", json!({"session": "stranger"})),
        ]),
        ("seller", _) => Play::say("helped"),
        _ => Play::say("done"),
    })
    .await;
    let idle = Model::start(|_| wait_for_mail()).await;
    stack.apply("{kind: Agent, metadata: {name: bystander}, spec: {model: openai/x, builtin_tools: [sessions]}}\n---\n{kind: Agent, metadata: {name: stranger}, spec: {model: openai/x, builtin_tools: [sessions]}}").await;
    let elsewhere = format!("OPENAI_BASE_URL={}/v1", idle.url);
    let bystander = stack.start(&["bystander", "--env", &elsewhere]).await;
    let sender =
        ["--metadata", "stigmer.ai/channel-sender-kind=slack", "--metadata", "stigmer.ai/channel-sender-identity=u1"];
    stack.start(&[&["stranger", "--env", &elsewhere][..], &sender].concat()).await;
    stack.abide(&["pause", &bystander]).await.exits(0);

    let parent = stack.start(&["buyer", "go"]).await;
    assert_eq!(stack.json(3, &["wait", &parent]).await["state"], "paused");
    let child = stack.logged(&parent, "child_started", "run").await.remove(0);
    assert_eq!(stack.json(3, &["wait", text(&child)]).await["state"], "paused");
    stack.kill_worker().await;
    assert_eq!(last_of(&model, "seller").turn, 0);

    stack.abide(&["resume", &parent]).await.exits(0);
    stack.completed(&parent).await;
    assert_eq!(result(&last_of(&model, "buyer"), 1)["run"]["output"], "helped");
    assert_eq!(stack.logged(&parent, "paused", "by").await.len(), 1);
    let refusals = last_of(&model, "seller").results;
    has(&refusals[1], &["only what you have paused"]);
    has(&refusals[2], &["acts for somebody else"]);
}

#[tokio::test]
async fn a_forged_sender_a_replay_and_a_changed_entry_are_each_refused() {
    let (stack, model) = market(|asked| if asked.turn == 0 { wait_for_mail() } else { Play::say("done") }).await;
    let run = stack.start(&["seller", "sell"]).await;
    vigils(&stack, 1).await;
    let seller: SessionId = text(&stack.json(0, &["pause", &run]).await["session"]).parse().unwrap();
    let (mut client, store) = (McpClient::ready(&stack, &[]).await, stack.store().await);
    let (key, other_key) = (Signer::from_seed(&[1; 32]), Signer::from_seed(&[2; 32]));
    store.keep_presence("default", "bo/cli", "1", Some(&key.public_key())).await.unwrap();
    let send = async |message| {
        let doer = PeerActor { org: "default", peer: "bo/cli", by: "bo", call: None };
        match store.perform_peer_action(&doer, PeerAction::Send(message)).await {
            Err(Error::Peer(rebuff)) => Some(rebuff.code),
            sent => sent.map(|_| None).unwrap(),
        }
    };
    let (org, from, to) = ("default".into(), "bo/cli".into(), seller.to_string());
    let honest = Envelope { org, id: "1".into(), from, to, in_reply_to: None, text: "Ask 42.".into() };
    assert_eq!(send(other_key.sign(honest.clone())).await, Some(PeerErrorCode::BadSignature));
    assert_eq!(
        send(key.sign(Envelope { from: "ada/mcp".into(), ..honest.clone() })).await,
        Some(PeerErrorCode::BadSignature)
    );
    assert_eq!(send(key.sign(honest.clone())).await, None);
    assert_eq!(send(key.sign(honest.clone())).await, Some(PeerErrorCode::Replayed));
    assert_eq!(send(key.sign(Envelope { id: "2".into(), text: "Ask 43.".into(), ..honest })).await, None);

    let id =
        client.call("negotiation_open", json!({"topic": "price", "signers": ["ada/mcp"]})).await["negotiation"].take();
    let offer =
        client.call("negotiation_offer", json!({"negotiation": id, "terms": "Ask 43."})).await["entries"][0]["hash"]
            .take();
    let cut = client.call("negotiation_open", json!({"topic": "cut", "signers": ["ada/mcp"]})).await;
    let mut offer_in_cut = async |terms: &str| {
        client.call("negotiation_offer", json!({"negotiation": cut["negotiation"], "terms": terms})).await
    };
    let (kept, _lost) = (offer_in_cut("Kept.").await, offer_in_cut("Lost.").await);
    let (mut database, head) = (stack.database().await, text(&kept["entries"][0]["hash"]));
    sqlx::query("UPDATE negotiations SET head = $1 WHERE topic = 'cut'")
        .bind(head)
        .execute(&mut database)
        .await
        .unwrap();
    for change in [
        "DELETE FROM negotiation_entries WHERE signed LIKE '%Lost.%'",
        "UPDATE envelopes SET signed = replace(signed, 'Ask 43.', 'Ask 1.')",
        "UPDATE negotiation_entries SET signed = replace(signed, 'Ask 43.', 'Ask 1.')",
        "INSERT INTO envelopes (org, sender, id, recipient, signed, hops, sent_at)
         SELECT org, sender, '3', recipient, signed, hops, sent_at FROM envelopes WHERE id = '1'",
    ] {
        sqlx::query(change).execute(&mut database).await.unwrap();
    }
    for id in [&id, &cut["negotiation"]] {
        assert_eq!(client.refusal("negotiation_read", json!({"negotiation": id})).await["code"], "journal_altered");
    }
    assert_eq!(
        client.refusal("negotiation_sign", json!({"negotiation": id, "offer": offer})).await["code"],
        "journal_altered"
    );
    client.call("session_resume", json!({"session": run})).await;
    stack.completed(&run).await;
    assert_eq!(mail(&model.last()), ["Ask 42."]);
    assert_eq!(result(&model.last(), 0)["dropped_for_a_false_signature"], 2);
}

#[tokio::test]
async fn an_agent_means_its_own_child_lifts_no_pause_of_a_person_and_steers_another_only_so_often() {
    let (mut stack, model) = market(|asked| match (asked.user[0].as_str(), asked.turn) {
        ("lead", 0) => Play::call("!session_create", json!({"agent": "seller", "message": "help", "name": "aide"})),
        ("lead", 1) => Play::call("!session_wait", json!({"session": "aide"})),
        ("lead", 2) => Play::call("!session_wait", json!({"session": "seller"})),
        ("meddle", 0) => Play::call("!session_pause", json!({"session": "seller"})),
        ("meddle", 1) | ("idle", _) => wait_for_mail(),
        ("meddle", 2) => {
            let steer = |n: u32| ("!session_steer", json!({"session": "seller", "message": n.to_string()}));
            Play::Call(
                [("!session_resume", json!({"session": "seller"}))].into_iter().chain((0..9).map(steer)).collect(),
            )
        }
        _ => Play::say("done"),
    })
    .await;
    for _ in 0..2 {
        let lead = stack.json(0, &["run", "buyer", "lead"]).await;
        let (child, asked) = (stack.logged(text(&lead["id"]), "child_started", "run").await, model.last());
        assert!([1, 2].iter().all(|index| result(&asked, *index)["run"]["id"] == child[0]), "{:?}", asked.results);
    }

    let idle = stack.start(&["seller", "idle"]).await;
    vigils(&stack, 1).await;
    let meddler = stack.start(&["buyer", "meddle", "--approve-all"]).await;
    vigils(&stack, 2).await;
    stack.abide(&["pause", &idle]).await.exits(0);
    let (mut owner, call) = (McpClient::ready(&stack, &[]).await, json!({"to": "buyer", "text": "Go on."}));
    let token = stack.token("default", "bo", "run").await;
    stack.set("ABIDE_ADDRESS", format!("unix:{}", stack.home().join("run/api.sock").display()));
    stack.set("ABIDE_TOKEN", token);
    let mut stranger = McpClient::ready(&stack, &["--name", "bo"]).await;
    has(text(&stranger.refusal("message_send", call.clone()).await["message"]), &["asks for no approvals"]);
    has(
        text(&stranger.refusal("session_rename", json!({"session": idle, "name": "x"})).await["message"]),
        &["`channel`"],
    );
    has(text(&stranger.refusal("session_resume", json!({"session": idle})).await["message"]), &["`control-others`"]);
    owner.call("message_send", call).await;
    stack.completed(&meddler).await;
    let results = last_of(&model, "buyer").results;
    has(&results[2], &["only what you have paused"]);
    has(&results[11], &["hop_limit"]);
    assert_eq!(
        (stack.logged(&idle, "paused", "by").await.len(), stack.logged(&idle, "steered", "by").await.len()),
        (2, 8)
    );
    // So that its worker can be stopped.
    stack.env.retain(|name, _| !["ABIDE_ADDRESS", "ABIDE_TOKEN"].contains(&name.as_str()));
}
