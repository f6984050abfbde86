//! Rows that keep failing, or that stay for long, hold up no others in any queue.

use std::{collections::HashSet, time::Duration};

use abide_contract::{RunEnding, RunIncarnation};
use abide_documents::Notify;
use abide_proto::id::RunId;
use abide_rules::plan::{Frozen, RunSpec};
use abide_store::{ConnectRequest, NewRun, NotificationTarget, OutboxMessage, QueueRows, Store};
use abide_store_tests::{TestHome, eventually};
use uuid::Uuid;

fn frozen<Spec: Default>() -> Frozen<Spec> {
    Frozen { slug: "clerk".into(), version: 1, origin: "/".into(), package: None, plugin: None, spec: Spec::default() }
}

async fn create_run(store: &Store, notifications: usize) -> RunId {
    let target = |_| NotificationTarget {
        notify: Notify { webhook: None, secret: None, command: vec!["true".into()] },
        folder: "/".into(),
    };
    let mut run = NewRun::plain("o", RunSpec::of(frozen()), "hi", "ada");
    run.notify = (0..notifications).map(target).collect();
    store.create_run(run, Default::default()).await.unwrap()
}

async fn messages(store: &Store, attempt: QueueRows) -> Vec<(RunId, OutboxMessage)> {
    store
        .take_outgoing(attempt, 2, Duration::ZERO)
        .await
        .unwrap()
        .into_iter()
        .map(|row| (row.workflow.into(), row.message))
        .collect()
}

#[tokio::test]
async fn failing_outbox_messages_hold_up_only_their_own_workflows_and_take_turns() {
    let home = TestHome::new().await;
    let store = home.store().await;
    let mut failing = Vec::new();
    for _ in 0..3 {
        failing.push(create_run(&store, 0).await);
    }
    store.cancel(failing[0], "ada").await.unwrap();
    let failed_rows = store.take_outgoing(QueueRows::Untried, 10, Duration::ZERO).await.unwrap();
    for row in &failed_rows {
        store.note_failed_delivery(row.id).await.unwrap();
    }
    let healthy = create_run(&store, 0).await;
    assert_eq!(messages(&store, QueueRows::Untried).await, [(healthy, OutboxMessage::Start)]);

    let mut retried = HashSet::new();
    eventually("a retry of each", async || {
        for row in store.take_outgoing(QueueRows::Failed, 2, Duration::ZERO).await.unwrap() {
            assert_eq!(row.message, OutboxMessage::Start);
            retried.insert(RunId::from(row.workflow));
            store.note_failed_delivery(row.id).await.unwrap();
        }
        failing.iter().all(|run| retried.contains(run))
    })
    .await;

    store.delivered(&failed_rows[0]).await.unwrap();
    let expected = [(failing[0], OutboxMessage::Cancel), (healthy, OutboxMessage::Start)];
    assert_eq!(messages(&store, QueueRows::Untried).await, expected);
}

#[tokio::test]
async fn each_organisation_gets_a_turn_at_the_outbox_with_its_workflows_messages_in_order() {
    let home = TestHome::new().await;
    let store = home.store().await;
    let mut runs = Vec::new();
    for org in ["big", "big", "big", "small"] {
        runs.push(store.create_run(abide_store_tests::plain_run(org), Default::default()).await.unwrap());
    }
    store.cancel(runs[3], "ada").await.unwrap();
    let turn = async || -> Vec<(RunId, OutboxMessage)> {
        let rows = store.take_outgoing_of_each_org(10, Duration::from_secs(600)).await.unwrap();
        rows.into_iter().map(|row| (row.workflow.into(), row.message)).collect()
    };
    assert_eq!(turn().await, [(runs[0], OutboxMessage::Start), (runs[3], OutboxMessage::Start)]);
    // The cancellation waits until the start has been delivered.
    assert_eq!(turn().await, [(runs[1], OutboxMessage::Start)]);
}

#[tokio::test]
async fn outbox_messages_that_cannot_be_read_are_kept_and_hold_up_no_others() {
    let home = TestHome::new().await;
    let store = home.store().await;
    let mut database = home.database().await;
    for _ in 0..3 {
        let insert = sqlx::query("INSERT INTO outbox (workflow_id, message) VALUES ($1, '\"newer\"')");
        insert.bind(Uuid::new_v4().to_string()).execute(&mut database).await.unwrap();
    }
    let healthy = create_run(&store, 0).await;
    assert_eq!(messages(&store, QueueRows::Untried).await, []);
    assert_eq!(messages(&store, QueueRows::Untried).await, [(healthy, OutboxMessage::Start)]);
    assert_eq!(store.gauges().await.unwrap().outbox, 4);
}

#[tokio::test]
async fn new_notifications_wait_neither_for_retries_nor_for_one_that_cannot_be_read() {
    let home = TestHome::new().await;
    let store = home.store().await;
    let end_run = async |notifications| {
        let run = create_run(&store, notifications).await;
        store.close(RunIncarnation { run, number: 0, after_step: 0 }, RunEnding::Completed).await.unwrap();
        run
    };
    let take = async |attempt| {
        let taken = store.take_notifications(attempt, 3, Duration::ZERO).await.unwrap();
        taken.iter().map(|notification| (notification.run, notification.attempt)).collect::<Vec<_>>()
    };
    let failing = end_run(3).await;
    assert_eq!(take(QueueRows::Untried).await, [(failing, 1); 3]);

    let damaged = end_run(1).await;
    let damage = sqlx::query("UPDATE notifications SET target = $1 WHERE run_id = $2");
    damage.bind(vec![0_u8; 40]).bind(damaged.to_string()).execute(&mut home.database().await).await.unwrap();
    let healthy = end_run(1).await;
    assert_eq!(take(QueueRows::Untried).await, [(healthy, 1)]);
    assert!(take(QueueRows::Failed).await.contains(&(failing, 2)));
}

#[tokio::test]
async fn connects_that_stay_open_hide_no_other_from_the_reconciler() {
    let home = TestHome::new().await;
    let store = home.store().await;
    let request = ConnectRequest {
        org: "o".into(),
        server: frozen(),
        variables: Default::default(),
        model: None,
        login_user: None,
    };
    let mut unseen = HashSet::new();
    for _ in 0..11 {
        unseen.insert(store.create_connect(&request).await.unwrap());
    }
    sqlx::query("DELETE FROM outbox").execute(&mut home.database().await).await.unwrap();
    for _ in 0..20 {
        for connect in store.connects_in_temporal().await.unwrap() {
            unseen.remove(&connect);
        }
    }
    assert_eq!(unseen, HashSet::new());
}

#[tokio::test]
async fn a_wait_for_a_peer_that_cannot_be_ended_holds_up_no_other() {
    let home = TestHome::new().await;
    let store = home.store().await;
    let mut database = home.database().await;
    let mut calls = Vec::new();
    for _ in 0..3 {
        let call = abide_proto::id::StepId { run: create_run(&store, 0).await, ordinal: 1 }.call(0);
        let insert = sqlx::query("INSERT INTO vigils VALUES ($1, $2, NULL, FALSE, 0, 0, FALSE)");
        insert.bind(call.run.to_string()).bind(call.operation().to_string()).execute(&mut database).await.unwrap();
        calls.push(call);
    }
    let damage = sqlx::query("UPDATE runs SET kind = 'damaged' WHERE id <> $1");
    damage.bind(calls[2].run.to_string()).execute(&mut database).await.unwrap();
    store.end_due_peer_waits().await.unwrap();
    assert!(!store.peer_wait_has_ended(calls[0]).await.unwrap());
    assert!(store.peer_wait_has_ended(calls[2]).await.unwrap());
}
