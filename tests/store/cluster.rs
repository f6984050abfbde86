//! Workers that share a store: what they may do side by side, how they share the outbox, and who hears streamed text.

use std::{collections::HashSet, time::Duration};

use abide_proto::{
    event::Delta,
    id::{Digest, RunId, SessionId},
};
use abide_store::{OutboxMessage, QueueRows, RunLinks, RunUpdate, Store, Watch};
use abide_store_tests::{TestHome, eventually, plain_run, within};
use futures::future::join_all;
use sqlx::Connection;
use uuid::Uuid;

const LONG_LEASE: Duration = Duration::from_secs(3600);

async fn two_workers(home: &TestHome) -> [Store; 2] {
    [home.store().await, home.store().await]
}

async fn start(store: &Store, links: RunLinks) -> RunId {
    store.create_run(plain_run("o"), links).await.unwrap()
}

fn in_session(session: SessionId) -> RunLinks {
    RunLinks { session: Some(session), ..RunLinks::default() }
}

#[tokio::test]
async fn racing_starts_with_one_request_id_make_one_run() {
    let home = TestHome::new().await;
    let workers = two_workers(&home).await;
    for request_id in ["first", "second", "third"] {
        let links = || RunLinks { request: Some((request_id.into(), Digest::of_bytes(b"hi"))), ..RunLinks::default() };
        let runs = join_all(workers.iter().cycle().take(8).map(|store| start(store, links()))).await;
        assert_eq!(HashSet::<RunId>::from_iter(runs).len(), 1);
    }
}

#[tokio::test]
async fn of_racing_starts_in_one_session_only_the_first_in_its_queue_is_launched() {
    let home = TestHome::new().await;
    let workers = two_workers(&home).await;
    let session = SessionId::from(Uuid::new_v4());
    join_all(workers.iter().cycle().take(8).map(|store| start(store, in_session(session)))).await;

    let mut database = home.database().await;
    let launched = sqlx::query_scalar::<_, i64>("SELECT turn FROM runs WHERE launched");
    assert_eq!(launched.fetch_all(&mut database).await.unwrap(), [1]);
    assert_eq!(workers[0].gauges().await.unwrap().outbox, 1);
}

#[tokio::test]
async fn racing_batches_with_the_same_files_in_opposite_orders_are_both_stored() {
    let home = TestHome::new().await;
    let [first, second] = two_workers(&home).await;
    let files: Vec<_> = (0..200).map(|number| format!("file {number}").into_bytes()).collect();
    let reversed = files.iter().rev().cloned().collect();
    tokio::try_join!(first.put_blobs(files.clone()), second.put_blobs(reversed)).unwrap();

    let digests: Vec<_> = files.iter().map(|file| Digest::of_bytes(file)).collect();
    assert_eq!(first.known_blobs(&digests).await.unwrap().len(), files.len());
}

#[tokio::test]
async fn on_postgres_a_slow_start_holds_up_only_changes_to_its_own_organisation() {
    let home = TestHome::new().await;
    if !home.is_on_postgres() {
        return;
    }
    let store = home.store().await;
    let session = SessionId::from(Uuid::new_v4());
    start(&store, in_session(session)).await;
    let mut observer = home.database().await;
    let mut until_waiting = async |count: i64| {
        let select =
            "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'";
        let waiting = || sqlx::query_scalar::<_, i64>(select);
        eventually("a wait for a lock", async || waiting().fetch_one(&mut observer).await.unwrap() == count).await;
    };
    let mut database = home.database().await;
    let mut lock = database.begin().await.unwrap();
    sqlx::query("UPDATE sessions SET runs = runs").execute(&mut *lock).await.unwrap();

    let meanwhile = async {
        until_waiting(1).await;
        start(&store, RunLinks::default()).await;
        store.put_blobs(vec![b"a file".to_vec()]).await.unwrap();
        store.apply("another", Vec::new(), "ada").await.unwrap();

        let release = async {
            until_waiting(2).await;
            store.create_run(plain_run("another"), RunLinks::default()).await.unwrap();
            lock.commit().await.unwrap();
        };
        tokio::join!(store.apply("o", Vec::new(), "ada"), release).0.unwrap();
    };
    within("the other work", async { tokio::join!(start(&store, in_session(session)), meanwhile) }).await;
}

#[tokio::test]
async fn workers_send_each_outbox_message_once_and_those_of_a_run_in_order() {
    let home = TestHome::new().await;
    let workers = two_workers(&home).await;
    let mut runs = Vec::new();
    for _ in 0..12 {
        let run = start(&workers[0], RunLinks::default()).await;
        workers[1].cancel(run, "ada").await.unwrap();
        runs.push(run);
    }

    let sent = std::sync::Mutex::new(Vec::new());
    let deliver = async |store: &Store| {
        while store.gauges().await.unwrap().outbox > 0 {
            let taken = store.take_outgoing(QueueRows::Untried, 3, LONG_LEASE).await.unwrap();
            assert!(taken.len() <= 3);
            // A loop that finds nothing would otherwise use up the task's budget, and starve the loop that holds the rows.
            tokio::task::yield_now().await;
            for row in taken {
                tokio::task::yield_now().await;
                sent.lock().unwrap().push((RunId::from(row.workflow), row.message.clone()));
                store.delivered(&row).await.unwrap();
            }
        }
    };
    within("an empty outbox", join_all(workers.iter().cycle().take(4).map(deliver))).await;

    let sent = sent.into_inner().unwrap();
    for run in runs {
        let messages: Vec<_> = sent.iter().filter(|(to, _)| *to == run).map(|(_, message)| message).collect();
        assert_eq!(messages, [&OutboxMessage::Start, &OutboxMessage::Cancel]);
    }
}

#[tokio::test]
async fn a_message_that_a_dead_worker_claimed_goes_to_another_and_is_not_overtaken() {
    let home = TestHome::new().await;
    let [dead, living] = two_workers(&home).await;
    let run = start(&dead, RunLinks::default()).await;
    dead.cancel(run, "ada").await.unwrap();
    let take = async |store: &Store, attempt| store.take_outgoing(attempt, 10, LONG_LEASE).await.unwrap();
    let claimed = take(&dead, QueueRows::Untried).await.remove(0);
    drop(dead);
    assert!(take(&living, QueueRows::Untried).await.is_empty());

    let pass_time = sqlx::query("UPDATE outbox SET claimed_until = claimed_until - $1 WHERE claimed_until > 0");
    pass_time.bind(LONG_LEASE.as_millis() as i64).execute(&mut home.database().await).await.unwrap();
    let taken_over = take(&living, QueueRows::Untried).await;
    assert_eq!(taken_over.iter().map(|row| row.id).collect::<Vec<_>>(), [claimed.id]);

    // A failure ends the claim, and a retry is claimed like a first attempt.
    living.note_failed_delivery(claimed.id).await.unwrap();
    assert_eq!(take(&living, QueueRows::Failed).await.len(), 1);
    assert!(take(&living, QueueRows::Failed).await.is_empty());
    living.delivered(&claimed).await.unwrap();
    assert_eq!(take(&living, QueueRows::Untried).await[0].message, OutboxMessage::Cancel);
}

#[tokio::test]
async fn a_message_waits_while_a_later_one_of_its_workflow_is_being_sent() {
    let home = TestHome::new().await;
    let store = home.store().await;
    let schedule = Uuid::new_v4().to_string();
    store.announce_some_schedules(&[schedule.clone(), schedule]).await.unwrap();
    // The second row was claimed before the first was committed.
    let claim = sqlx::query("UPDATE outbox SET claimed_until = $1 WHERE id = (SELECT max(id) FROM outbox)");
    claim.bind(i64::MAX).execute(&mut home.database().await).await.unwrap();
    let take = async || store.take_outgoing(QueueRows::Untried, 10, LONG_LEASE).await.unwrap();
    assert!(take().await.is_empty());

    let deliver = sqlx::query("DELETE FROM outbox WHERE claimed_until > 0");
    deliver.execute(&mut home.database().await).await.unwrap();
    assert_eq!(take().await.len(), 1);
}

fn text(text: &str) -> Delta {
    Delta::Text { step: 1, text: text.into(), offset: 0 }
}

async fn next_delta(watch: &mut Watch) -> Delta {
    loop {
        if let RunUpdate::Delta(delta) = watch.next().await {
            return delta;
        }
    }
}

#[tokio::test]
async fn a_follower_that_comes_in_the_middle_of_a_reply_begins_with_the_text_so_far() {
    let home = TestHome::new().await;
    let [streamer, other] = two_workers(&home).await;
    let run = RunId::from(Uuid::new_v4());
    let piece = |text: &str, offset| Delta::Text { step: 1, text: text.into(), offset };
    for delta in [text("void"), Delta::Reset { step: 1 }, text("It "), piece("is ", 3)] {
        streamer.stream(run, delta);
    }
    let mut watches = vec![streamer.follow(run)];
    if home.is_on_postgres() {
        watches.push(other.follow(run));
    }
    for watch in &mut watches {
        assert_eq!(within("the text so far", next_delta(watch)).await, text("It is "));
    }
    streamer.stream(run, piece("done", 6));
    for watch in &mut watches {
        assert_eq!(within("the next piece", next_delta(watch)).await, piece("done", 6));
    }

    streamer.end_stream(run);
    let mut after_the_end = streamer.follow(run);
    streamer.stream(run, text("next"));
    assert_eq!(next_delta(&mut after_the_end).await, text("next"));
}

#[tokio::test]
async fn on_postgres_streamed_text_reaches_only_the_workers_that_follow_its_run() {
    let home = TestHome::new().await;
    if !home.is_on_postgres() {
        return;
    }
    let [follower, bystander] = two_workers(&home).await;
    let [run, other_run] = [RunId::from(Uuid::new_v4()), RunId::from(Uuid::new_v4())];
    let mut followed = follower.follow(run);
    let mut only_watched = bystander.watch(run);
    let mut marker = bystander.follow(other_run);
    // This worker starts after the others have said what they follow.
    let streamer = home.store().await;
    for (run, watch) in [(run, &mut followed), (other_run, &mut marker)] {
        eventually("the first text", async || {
            streamer.stream(run, Delta::Reset { step: 1 });
            matches!(watch.next().await, RunUpdate::Delta(_))
        })
        .await;
    }

    let pieces: Vec<_> = (0..100).map(|number| text(&format!("piece {} ", number / 2))).collect();
    for piece in &pieces {
        streamer.stream(run, piece.clone());
    }
    streamer.stream(other_run, text("the end"));
    let mut heard = Vec::new();
    while heard.len() < pieces.len() {
        if let piece @ Delta::Text { .. } = within("the text", next_delta(&mut followed)).await {
            heard.push(piece);
        }
    }
    assert_eq!(heard, pieces);
    while within("the marker", next_delta(&mut marker)).await != text("the end") {}
    assert_eq!(only_watched.next().await, RunUpdate::Changed);
}
