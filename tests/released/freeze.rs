//! Has a released binary write a home, and keeps that as the fixture which every later build has to open.
//!
//! `docs/testing.md` has the command. With PostgreSQL, the fixture holds a dump in place of `abide.db`.

mod stand_ins;

use std::{collections::BTreeMap, fs, path::Path, process::Stdio};

use abide_tests::{Issuer, Messenger, Output, Posting, Stack, Tools, eventually, services};
use flate2::{Compression, write::GzEncoder};
use serde_json::{Value, json};
use stand_ins::StandIns;

/// These have rows only while a worker runs, or only for a folder or a sandbox of one machine.
const MAY_BE_EMPTY: [&str; 8] =
    ["hosts", "outbox", "notifications", "pushes", "presences", "sandboxes", "folder_claims", "_sqlx_migrations"];

type Runs = BTreeMap<&'static str, String>;

#[tokio::test]
async fn freeze() {
    let setting = |name| std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set"));
    let mut stack = Stack::new(&setting("FREEZE_BINARY")).await;
    let is_shared = stack.env.contains_key("ABIDE_DATABASE_URL");
    if is_shared {
        stack.set("ABIDE_BLOB_URL", format!("file://{}/blobs", stack.home().display()));
        stack.write("home/keys/secret.key", &stack.env["ABIDE_SECRET_KEY"]);
    }
    stack.write("home/config.toml", "webhooks_listen = '127.0.0.1:0'");
    let stand_ins = StandIns::start(&mut stack).await;
    let messenger = Messenger::start().await;
    let token = apply_everything(&stack, &messenger).await;
    let mut runs = ended_runs(&stack, &stand_ins, &messenger).await;
    runs.extend(runs_in_flight(&stack).await);
    let outputs = outputs(&stack, &runs).await;

    // The timer comes last, so that it has not fired when the worker stops.
    runs.insert("timer", stack.start(&["later"]).await);
    let describe = ["workflow", "show", "--workflow-id", &runs["timer"]];
    eventually("the timer", async || stack.logged(&runs["timer"], "task_started", "type").await.len() == 2).await;
    eventually("the timer", async || stack.temporal(&describe).await.stdout.contains("TimerStarted")).await;
    stack.abide(&["down"]).await.exits(0);
    require_rows_in_every_table(&stack, is_shared).await;

    let expected = json!({"runs": runs, "token": token, "outputs": outputs});
    stack.write("home/expected.json", format!("{expected:#}"));
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("released").join(setting("FREEZE_FORMAT"));
    fs::create_dir_all(&folder).unwrap();
    pack(&stack, &folder.join(if is_shared { "postgres.tar.gz" } else { "home.tar.gz" }), is_shared).await;
}

/// From the root folder, which every machine has, since a document remembers where it was applied.
async fn apply(stack: &Stack, yaml: &str) {
    let file = fs::File::open(stack.write("applied.yaml", yaml)).unwrap();
    let mut command = stack.program(&stack.binary, &["apply", "-f", "-"]);
    Output::of(command.current_dir("/").stdin(Stdio::from(file)).spawn().unwrap()).await.exits(0);
}

/// Gives the secret of a token.
async fn apply_everything(stack: &Stack, messenger: &Messenger) -> String {
    let documents = include_str!("documents.yaml");
    apply(stack, &documents.replace("Mind the shop.", "An earlier version.")).await;
    apply(stack, documents).await;
    apply(stack, &include_str!("../../examples/clinic.yaml").replace("script/scripts/clinic.yaml", "openai/stand-in"))
        .await;
    apply(stack, &messenger.yaml("receptionist")).await;
    apply(stack, "{kind: Agent, metadata: {name: theirs, org: acme}, spec: {model: openai/stand-in}}").await;
    stack.abide(&["schedule", "pause", "new-year"]).await.exits(0);

    stack.write("kit/plugin.json", r#"{"name": "kit", "version": "1.0.0"}"#);
    stack.write("kit/skills/pdf/SKILL.md", "---\nname: pdf\ndescription: Fills forms.\n---\nFill the form.");
    stack.abide(&["plugin", "push", "kit"]).await.exits(0);

    let remote = Tools::start().await;
    remote.trust(&Issuer::start(&remote.url).await);
    apply(
        stack,
        &format!("{{kind: McpServer, metadata: {{name: remote}}, spec: {{http: {{url: '{}'}}}}}}", remote.url),
    )
    .await;
    stack.log_in(&["remote"]).await.exits(0);
    stack.json(0, &["connect", "shop", "--model", "openai/stand-in"]).await;
    stack.json(0, &["console", "--no-browser"]).await;
    stack.token("acme", "bob", "read").await
}

async fn ended_runs(stack: &Stack, stand_ins: &StandIns, messenger: &Messenger) -> Runs {
    let mut runs = Runs::new();
    // Its result is large enough for the blob store.
    let run = stack
        .start(&["clerk", &json!([["lookup", {"n": 1, "size": 360_000}], ["charge", {"n": 1}]]).to_string()])
        .await;
    stack.abide(&["approve", &stack.approvals(&run).await[0], "--all"]).await.exits(0);
    stack.completed(&run).await;
    runs.insert("completed", run);

    stand_ins.tools.fail("charge", &[502]);
    let run = stack.start(&["clerk", r#"[["charge", {"n": 2}]]"#, "--approve-all"]).await;
    stack.completed(&run).await;
    runs.insert("unknown outcome", run);

    let lookups: Vec<_> = (0..6).map(|n| json!(["lookup", {"n": n, "size": 20_000}])).collect();
    stand_ins.model.set_window(25_000);
    let run = stack.start(&["clerk", &json!(lookups).to_string()]).await;
    stack.completed(&run).await;
    stand_ins.model.set_window(1_000_000);
    runs.insert("compacted", run);

    let record = json!({"slot": "2027-01-05T10:00:00+05:30", "patient_name": "Asha Rao"});
    let booking = json!([["!insert_record", {"collection": "bookings", "record": record}]]).to_string();
    let webhook =
        format!("{}/channels/default/wa", stack.json(0, &["status"]).await["webhooks_address"].as_str().unwrap());
    let posting = Posting::whatsapp("messages", Posting::text_message("1", "919800000002", &booking, 0));
    assert_eq!(posting.to(&webhook).await.0, 200);
    messenger.await_sent(1).await;
    let run = stack.json(0, &["runs"]).await[0]["id"].as_str().unwrap().to_owned();
    eventually("the delivery", async || !stack.logged(&run, "delivery", "outcome").await.is_empty()).await;
    runs.insert("channel", run);
    runs
}

async fn runs_in_flight(stack: &Stack) -> Runs {
    let start = async |agent: &str, calls: Value, flags: &[&str]| {
        stack.start(&[&[agent, &calls.to_string()], flags].concat()).await
    };
    let edits = json!([
        ["!write_file", {"path": "kept.txt", "content": "kept\n"}],
        ["!write_file", {"path": "dropped.txt", "content": "dropped\n"}],
        ["!execute", {"command": "echo hello"}],
        ["!publish_artifact", {"path": "kept.txt"}],
    ]);
    let delegation = json!([["!task", {"subagent_type": "cashier", "prompt": r#"[["charge", {"n": 5}]]"#}]]);
    let mut runs = Runs::from([
        ("approval", start("clerk", json!([["charge", {"n": 3}]]), &["--environment", "live"]).await),
        ("review", start("coder", edits, &[]).await),
        ("question", start("clerk", json!([["!ask_user", {"question": "Which colour?"}]]), &[]).await),
        ("child", stack.start(&["delegate"]).await),
        ("sub-agent", start("clerk", delegation, &[]).await),
        ("human", stack.start(&["confirm"]).await),
    ]);
    for run in runs.values() {
        stack.json(3, &["wait", run]).await;
    }
    let session = stack.json(0, &["show", &runs["approval"]]).await["session"].as_str().unwrap().to_owned();
    stack.abide(&["steer", &runs["approval"], "Be polite."]).await.exits(0);
    stack.abide(&["send", &runs["human"], "order.paid", r#"{"order": 7}"#]).await.exits(0);
    runs.insert("queued", start("clerk", json!([]), &["--session", &session, "--environment", "live"]).await);

    let exchange = json!([
        ["!negotiation_open", {"topic": "a teapot", "signers": [session]}],
        ["!message_send", {"to": session, "text": "Hello."}],
        ["!session_wait", {"session": runs["question"], "until_ended": true}],
    ]);
    runs.insert("peer", start("clerk", exchange, &[]).await);
    let mut database = stack.database().await;
    let vigils = || sqlx::query_scalar::<_, i64>("SELECT count(*) FROM vigils");
    eventually("the wait for a peer", async || vigils().fetch_one(&mut database).await.unwrap() > 0).await;
    runs
}

/// What the released build says of all that it has stored, as pairs of a command and its JSON.
async fn outputs(stack: &Stack, runs: &Runs) -> Vec<Value> {
    let kinds = ["agent", "server", "environment", "skill", "workflow", "schedule", "datastore", "channel"];
    let mut commands: Vec<Vec<&str>> = kinds.iter().map(|kind| vec!["get", kind]).collect();
    commands.extend([
        vec!["get", "agent", "--org", "acme"],
        vec!["plugin", "show", "kit"],
        vec!["records", "clinic", "bookings"],
        vec!["token", "list", "--org", "acme"],
        vec!["audit", "--org", "acme"],
        vec!["operations"],
        vec!["inbox"],
        vec!["review", &runs["review"]],
    ]);
    // A peer's wait has a limit, which has passed when the fixture is opened.
    for (_, run) in runs.iter().filter(|(name, _)| **name != "peer") {
        commands.extend([vec!["show", run], vec!["logs", run, "--view", "debug"]]);
    }
    let mut outputs = Vec::new();
    for command in commands {
        let printed = stack.abide(&[&command[..], &["--json"]].concat()).await.stdout;
        let values: Vec<Value> = serde_json::Deserializer::from_str(&printed).into_iter().map(Result::unwrap).collect();
        assert!(values[0].get("error").is_none(), "{command:?}: {printed}");
        outputs.push(json!([command, values]));
    }
    outputs
}

async fn require_rows_in_every_table(stack: &Stack, is_shared: bool) {
    let select = match is_shared {
        true => "SELECT CAST(tablename AS TEXT) FROM pg_tables WHERE schemaname = current_schema()",
        false => "SELECT name FROM sqlite_master WHERE type = 'table'",
    };
    let mut database = stack.database().await;
    let mut empty = Vec::new();
    for table in sqlx::query_scalar::<_, String>(select).fetch_all(&mut database).await.unwrap() {
        let count = sqlx::query_scalar::<_, i64>(sqlx::AssertSqlSafe(format!("SELECT count(*) FROM {table}")));
        if count.fetch_one(&mut database).await.unwrap() == 0 && !MAY_BE_EMPTY.contains(&table.as_str()) {
            empty.push(table);
        }
    }
    assert_eq!(empty, [""; 0], "these tables have no row");
    sqlx::Connection::close(database).await.unwrap();
}

/// Leaves out what a worker makes anew: logs, locks, caches, and the folders that it restores from the store.
async fn pack(stack: &Stack, archive: &Path, is_shared: bool) {
    if is_shared {
        let flags = ["--no-owner", "--file", "home/dump.sql", &stack.env["ABIDE_DATABASE_URL"]];
        Output::of(stack.program(services::installed("postgres/bin/pg_dump"), &flags).spawn().unwrap()).await.exits(0);
    }
    for folder in ["logs", "run", "cache", "workspaces", "plugins"] {
        let _ = fs::remove_dir_all(stack.home().join(folder));
    }
    fs::remove_file(stack.home().join("temporal/server.json")).unwrap();
    let file = fs::File::create_new(archive).expect("a released fixture is never written again");
    let mut tar = tar::Builder::new(GzEncoder::new(file, Compression::best()));
    tar.append_dir_all(".", stack.home()).unwrap();
    tar.into_inner().unwrap().finish().unwrap();
}
