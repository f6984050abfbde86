//! What a released build has stored opens whole in this one, and its runs in flight finish.

#[path = "../../released/stand_ins.rs"]
mod stand_ins;

use std::{fs, path::Path};

use abide_store::Keys;
use abide_tests::{Output, Stack, eventually, services};
use flate2::read::GzDecoder;
use serde_json::Value;
use stand_ins::StandIns;

use crate::{
    flows::text,
    shop::{own_temporal, stack},
};

/// With the tests' shared store it restores the PostgreSQL dump. Gives what the released build said of its content.
async fn unpack(stack: &mut Stack, format: &str) -> Value {
    let database_url = stack.env.get("ABIDE_DATABASE_URL").cloned();
    let name = if database_url.is_some() { "postgres.tar.gz" } else { "home.tar.gz" };
    let archive = fs::File::open(Path::new(env!("CARGO_MANIFEST_DIR")).join("released").join(format).join(name));
    tar::Archive::new(GzDecoder::new(archive.unwrap())).unpack(stack.home()).unwrap();
    if let Some(url) = database_url {
        let flags = ["--quiet", "--set", "ON_ERROR_STOP=1", "--file", "home/dump.sql", &url];
        Output::of(stack.program(services::installed("postgres/bin/psql"), &flags).spawn().unwrap()).await.exits(0);
        stack.set("ABIDE_BLOB_URL", format!("file://{}/blobs", stack.home().display()));
    }
    // With a new key in front, `abide reseal` has to open every secret.
    let key = fs::read_to_string(stack.home().join("keys/secret.key")).unwrap();
    stack.set("ABIDE_SECRET_KEY", format!("{},{}", Keys::generate(), key.trim()));
    fs::read_to_string(stack.home().join("expected.json")).unwrap().parse().unwrap()
}

/// A later build may add fields, and nothing else.
fn assert_holds(now: &Value, released: &Value, place: &str) {
    match (now, released) {
        (Value::Object(_), Value::Object(fields)) => {
            for (name, field) in fields {
                assert_holds(&now[name], field, &format!("{place}.{name}"));
            }
        }
        (Value::Array(items), Value::Array(released_items)) if items.len() == released_items.len() => {
            for (index, item) in released_items.iter().enumerate() {
                assert_holds(&items[index], item, &format!("{place}[{index}]"));
            }
        }
        _ => assert_eq!(now, released, "{place}"),
    }
}

#[tokio::test]
async fn format_1_opens_whole_and_its_runs_finish() {
    let _temporal = own_temporal();
    let mut stack = stack().await;
    let expected = unpack(&mut stack, "1").await;
    let stand_ins = StandIns::start(&mut stack).await;
    for output in expected["outputs"].as_array().unwrap() {
        let command: Vec<_> = output[0].as_array().unwrap().iter().map(text).chain(["--json"]).collect();
        let printed = stack.abide(&command).await.stdout;
        let values: Value =
            serde_json::Deserializer::from_str(&printed).into_iter::<Value>().map(Result::unwrap).collect();
        assert_holds(&values, &output[1], &command.join(" "));
    }
    let socket = format!("unix:{}", stack.home().join("run/api.sock").display());
    let as_bob = [("ABIDE_ADDRESS", socket.as_str()), ("ABIDE_TOKEN", text(&expected["token"]))];
    stack.abide_with(&as_bob, &["get", "agent", "theirs"]).await.exits(0);
    assert!(stack.json(0, &["reseal"]).await["resealed"].as_u64() > Some(10));

    let run = |name: &str| text(&expected["runs"][name]);
    for name in ["approval", "child", "sub-agent"] {
        stack.abide(&["approve", &stack.approvals(run(name)).await[0]]).await.exits(0);
    }
    for (name, answer) in [("question", "green"), ("human", "approve")] {
        stack.abide(&["answer", &stack.awaited(run(name), "questions").await.0, answer]).await.exits(0);
    }
    stack.abide(&["review", run("review"), "--reject", "dropped.txt", "--approve-all"]).await.exits(0);
    for (name, run) in expected["runs"].as_object().unwrap() {
        let mut shown = Value::Null;
        eventually(name, async || {
            shown = stack.json(0, &["show", text(run)]).await;
            !shown["ended_at"].is_null()
        })
        .await;
        assert_eq!(shown["state"], "completed", "{name}: {shown:#}");
    }

    // The report has what the released build has spent, and what its runs have spent since.
    let runs = stack.json(0, &["runs", "--limit", "1000"]).await;
    let spent: u64 = runs.as_array().unwrap().iter().map(|run| run["usage"]["input_tokens"].as_u64().unwrap()).sum();
    assert!(spent > 0);
    assert_eq!(stack.json(0, &["cost", "--since", "2020-01"]).await["total"]["input_tokens"], spent);

    let mut charges = stand_ins.tools.charges();
    charges.sort();
    assert_eq!((charges, stand_ins.tools.received("lookup").len()), (vec![3, 4, 5], 1));
    let with_secret = |call: &Value| call["process"]["env"]["SHOP_KEY"] == "s3cr3t-of-the-shop";
    assert!(stand_ins.tools.received("charge").iter().any(with_secret));
    assert!(stand_ins.model.asked().iter().any(|asked| asked.body.to_string().contains("Be polite.")));
    let session = text(&stack.json(0, &["show", run("review")]).await["session"]).to_owned();
    let listing = stack.start(&["coder", r#"[["!ls", {}]]"#, "--session", &session]).await;
    stack.completed(&listing).await;
    let files = stack.logged(&listing, "result", "text").await[0].to_string();
    assert!(files.contains("kept.txt") && !files.contains("dropped.txt"), "{files}");

    // The ledger still knows the write that got no answer.
    let session = text(&stack.json(0, &["show", run("unknown outcome")]).await["session"]).to_owned();
    let repeat = stack.start(&["clerk", r#"[["charge", {"n": 2}]]"#, "--session", &session, "--approve-all"]).await;
    assert_eq!(stack.awaited(&repeat, "approvals").await.1["source"], "unknown_outcome");
}
