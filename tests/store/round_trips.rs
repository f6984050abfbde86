//! How many round trips to PostgreSQL the parts of a step take, and that statements which share one still behave as if they did not.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use abide_contract::{TaskPosition, TaskStep};
use abide_dispatch::{Capture, Settlement};
use abide_proto::{
    event::EventKind,
    id::{Digest, RunId, StepId},
    message::{Part, text_of},
    run::{CallOutcome, PolicySource, Usage},
    tool::ToolResult,
};
use abide_rules::{approval::gate::GateDecision, hosting::Hosting, tasks::TaskState};
use abide_store::{ModelCall, NewCall, NewStep, SaveOutcome, Store, TaskChange, TaskSave};
use abide_store_tests::{TestHome, open_store, plain_run, store_settings};
use serde_json::json;
use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

/// A store that reaches PostgreSQL through a proxy, which counts each time that a client speaks after the server.
struct CountedStore {
    store: Store,
    round_trips: Arc<AtomicUsize>,
    _home: TempDir,
}

impl CountedStore {
    /// Returns None on SQLite.
    async fn open() -> Option<Self> {
        let mut settings = store_settings().await;
        let url = settings.get_mut("ABIDE_DATABASE_URL")?;
        let server = url.split(['@', '/']).rev().nth(1).unwrap().to_owned();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        *url = url.replace(&server, &listener.local_addr().unwrap().to_string());
        let round_trips = Arc::new(AtomicUsize::new(0));
        let count = round_trips.clone();
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(relay(client, TcpStream::connect(&server).await.unwrap(), count.clone()));
            }
        });
        let home = tempfile::tempdir().unwrap();
        Some(Self { store: open_store(home.path(), &settings).await, round_trips, _home: home })
    }

    /// Lowers `fewest` to the round trips of the work. New connections and notifications can only add to a count.
    async fn count<T>(&self, fewest: &mut usize, work: impl Future<Output = abide_store::Result<T>>) -> T {
        let before = self.round_trips.load(Ordering::Relaxed);
        let outcome = work.await.unwrap();
        *fewest = (self.round_trips.load(Ordering::Relaxed) - before).min(*fewest);
        outcome
    }
}

async fn relay(mut client: TcpStream, mut server: TcpStream, round_trips: Arc<AtomicUsize>) -> std::io::Result<()> {
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let mut request = Vec::with_capacity(1 << 20);
    let mut answer = Vec::with_capacity(1 << 20);
    let mut has_server_spoken = true;
    // No step waits for a notification. It has the name of its channel as a parameter, after its length.
    let is_notification = |request: &[u8]| request.windows(6).any(|window| window == b"\x05abide");
    loop {
        tokio::select! {
            biased;
            read = client.read_buf(&mut request) => {
                if read? == 0 {
                    return Ok(());
                }
                if has_server_spoken && !is_notification(&request) {
                    round_trips.fetch_add(1, Ordering::Relaxed);
                }
                has_server_spoken = false;
                server.write_all(&request).await?;
                request.clear();
            }
            read = server.read_buf(&mut answer) => {
                if read? == 0 {
                    return Ok(());
                }
                has_server_spoken = true;
                client.write_all(&answer).await?;
                answer.clear();
            }
        }
    }
}

async fn new_run(store: &Store) -> RunId {
    store.create_run(plain_run("o"), Default::default()).await.unwrap()
}

/// A reply with a free read and a free write.
fn reply(id: StepId) -> NewStep {
    let call = |tool: &str, repeatable| NewCall {
        provider_id: tool.into(),
        server: "shop".into(),
        tool: tool.into(),
        arguments: json!({"step": id.ordinal}),
        repeatable,
        gate_decision: GateDecision::Free(PolicySource::Builtin),
    };
    NewStep {
        id,
        model: "m".into(),
        notice: None,
        warns_of_budget: false,
        announces: Vec::new(),
        steered_to: 0,
        mail: Vec::new(),
        schema_violation: None,
        stop: None,
        parts: vec![Part::Text(format!("reply {}", id.ordinal))],
        usage: Usage::default(),
        request: None,
        faulty: false,
        calls: vec![call("find", true), call("charge", false)],
        warning: None,
    }
}

#[derive(Debug, PartialEq)]
struct StepRoundTrips {
    before_model_call: usize,
    claim: usize,
    reply: usize,
    result_of_read: usize,
    capture: usize,
    before_send: usize,
    result_of_write: usize,
}

fn no_usage() -> abide_rules::spending::ModelUsage {
    abide_rules::spending::ModelUsage::new("", Usage::default())
}

#[tokio::test]
async fn on_postgres_no_part_of_a_step_takes_over_two_round_trips() {
    let Some(counted) = CountedStore::open().await else { return };
    let store = &counted.store;
    let run = new_run(store).await;
    let session = store.run(run).await.unwrap().session;
    let host = store.new_host().await.unwrap();
    let Hosting::Here(epoch) = store.claim_run(run, host).await.unwrap() else { panic!("nobody else hosts it") };
    let digest = || Digest::of_bytes(b"");
    let capture = Capture {
        arguments: digest(),
        destination: digest(),
        authority: digest(),
        observer: None,
        keyed: None,
        round: 0,
    };
    let result = ToolResult::text(CallOutcome::Ok, "done");

    let mut fewest = StepRoundTrips {
        before_model_call: usize::MAX,
        claim: usize::MAX,
        reply: usize::MAX,
        result_of_read: usize::MAX,
        capture: usize::MAX,
        before_send: usize::MAX,
        result_of_write: usize::MAX,
    };
    for ordinal in 1..=5 {
        let step = StepId { run, ordinal };
        let reads = store.read_together(async {
            let inputs = store.step_inputs(step, 2);
            tokio::try_join!(store.reply_summary(step), store.paused(run), inputs, store.transcript_news(session, 0, 0))
        });
        counted.count(&mut fewest.before_model_call, reads).await;
        counted.count(&mut fewest.claim, store.claim_model_call(ModelCall::Step(step), host, &no_usage())).await;
        counted.count(&mut fewest.reply, store.save_claimed_step(reply(step), None, Some(host))).await;
        assert!(counted.count(&mut fewest.result_of_read, store.settle(step.call(0), &result)).await);
        let lease = counted.count(&mut fewest.capture, store.capture(step.call(1), &capture, epoch)).await.unwrap();
        assert!(counted.count(&mut fewest.before_send, store.may_send(&lease)).await);
        let completed = Settlement::Completed(result.clone());
        counted.count(&mut fewest.result_of_write, store.release(&lease, &completed)).await;
    }

    let expected = StepRoundTrips {
        before_model_call: 1,
        claim: 1,
        reply: 2,
        result_of_read: 2,
        capture: 2,
        before_send: 1,
        result_of_write: 2,
    };
    assert_eq!(fewest, expected);
    assert_eq!(store.messages(session, 0).await.unwrap().len(), 15);
}

#[tokio::test]
async fn on_postgres_a_batch_of_tasks_takes_three_round_trips() {
    let Some(counted) = CountedStore::open().await else { return };
    let store = &counted.store;
    let run = new_run(store).await;
    let root = TaskStep { run, task: run.root_task(), node: 0, place: None, round: 0, report: None };
    let open = TaskChange { round: 1, checkpoint: "{}".into(), ..TaskChange::default() };
    assert!(store.save_task(&root, 0, open).await.unwrap() == SaveOutcome::Done);
    let completed = |lane| {
        let place = TaskPosition { parent: root.task, round: 0, lane, ordinal: 0, after: None };
        let change = TaskChange {
            state: TaskState::Completed,
            checkpoint: "{}".into(),
            values: vec![json!(lane)],
            events: vec![EventKind::Notice],
            inherits_failed_try_from: Some(0),
            ..TaskChange::default()
        };
        TaskSave {
            step: TaskStep { task: root.task.child(0, lane, 0), place: Some(place), ..root },
            revision: 0,
            change,
        }
    };

    let mut fewest = usize::MAX;
    for first in [0, 16, 32] {
        let saving = store.save_tasks(run, (first..first + 16).map(completed).collect());
        assert!(counted.count(&mut fewest, saving).await == SaveOutcome::Done);
    }
    assert_eq!(fewest, 3);
}

#[tokio::test]
async fn a_statement_that_fails_undoes_those_before_and_after_it() {
    let home = TestHome::new().await;
    let store = home.store().await;
    let step = StepId { run: new_run(&store).await, ordinal: 1 };
    let events = store.event_count(step.run).await.unwrap();
    let mut database = home.database().await;
    let one_call_only = "CREATE UNIQUE INDEX one_call_only ON calls (run_id)";
    sqlx::query(one_call_only).execute(&mut database).await.unwrap();

    let error = store.save_step(reply(step)).await.unwrap_err().to_string();
    assert!(error.to_lowercase().contains("unique"), "{error}");
    assert!(store.reply_summary(step).await.unwrap().is_none());
    assert_eq!(store.event_count(step.run).await.unwrap(), events);

    sqlx::query("DROP INDEX one_call_only").execute(&mut database).await.unwrap();
    assert_eq!(store.save_step(reply(step)).await.unwrap().calls.len(), 2);
}

#[tokio::test]
async fn a_reader_gets_only_the_latest_summary_and_the_messages_that_it_lacks() {
    let home = TestHome::new().await;
    let store = home.store().await;
    let run = new_run(&store).await;
    let session = store.run(run).await.unwrap().session;
    for ordinal in 1..=4 {
        store.save_step(NewStep { calls: Vec::new(), ..reply(StepId { run, ordinal }) }).await.unwrap();
    }
    let news = async |summarised, known| {
        let news = store.transcript_news(session, summarised, known).await.unwrap();
        let summary = news.compaction.map(|(position, summary)| format!("{summary} of {position}"));
        summary.into_iter().chain(news.messages.iter().map(|message| text_of(&message.parts))).collect::<Vec<_>>()
    };
    assert_eq!(news(0, 2).await, ["reply 3", "reply 4"]);

    store.compact(run, 1, "older".into(), &no_usage()).await.unwrap();
    store.compact(run, 2, "newer".into(), &no_usage()).await.unwrap();
    assert_eq!(news(0, 0).await, ["newer of 2", "reply 3", "reply 4"]);
    assert_eq!(news(1, 3).await, ["newer of 2", "reply 4"]);
    assert!(news(2, 4).await.is_empty());
}

#[tokio::test]
async fn on_postgres_neither_a_new_column_nor_closed_connections_fail_a_statement() {
    let home = TestHome::new().await;
    if !home.is_on_postgres() {
        return;
    }
    let store = home.store().await;
    let run = new_run(&store).await;
    let mut database = home.database().await;
    let read_on_each_connection = async || {
        for _ in 0..8 {
            store.task_row(run, run.root_task()).await.unwrap();
        }
    };
    read_on_each_connection().await;
    sqlx::query("ALTER TABLE tasks ADD COLUMN later BIGINT").execute(&mut database).await.unwrap();
    read_on_each_connection().await;

    // Each call returns once its backend has ended.
    let close = "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity
                 WHERE datname = current_database() AND application_name = 'abide'";
    sqlx::query(close).execute(&mut database).await.unwrap();
    store.save_step(reply(StepId { run, ordinal: 1 })).await.unwrap();
    read_on_each_connection().await;
}
