//! What workers on one PostgreSQL share: the locks of starts, streamed text, and the outbox. Run it under `with-shared-store`.
//!
//! Each worker is a real store, behind a proxy that delays each request by 10 ms, so that the figures show waits for
//! one another more than the speed of the machine. A wait of 25 ms stands in for Temporal.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use abide_proto::{event::Delta, id::RunId};
use abide_rules::lease::LEASE;
use abide_store::{QueueRows, RunLinks, RunUpdate, Store};
use abide_store_tests::{SHARED_STORE, connect_to_database, open_store, plain_run, store_settings, within};
use futures::future::join_all;
use tokio::{task::JoinSet, time::sleep};
use uuid::Uuid;

const WORKERS: usize = 4;
const DATABASE_DELAY: Duration = Duration::from_millis(10);
const TEMPORAL_DELAY: Duration = Duration::from_millis(25);
const MEASURE_FOR: Duration = Duration::from_secs(2);
const MESSAGES: i32 = 1024;
const STREAMS_PER_WORKER: usize = 2000;
const FOLLOWED_PER_WORKER: usize = 100;
const PIECES_PER_SECOND: u32 = 25;

#[tokio::main]
async fn main() {
    let server = std::env::var(SHARED_STORE).expect("run this under with-shared-store");
    let server = server.rsplit('@').next().unwrap().to_owned();
    let received_bytes = Arc::new(AtomicUsize::new(0));
    let home = tempfile::tempdir().unwrap();
    let mut settings = store_settings().await;
    let mut database = connect_to_database(home.path(), &settings).await;
    let url = settings["ABIDE_DATABASE_URL"].replace(&server, &start_proxy(server.clone(), received_bytes.clone()));
    settings.insert("ABIDE_DATABASE_URL".into(), url);
    let mut workers = Vec::new();
    for _ in 0..WORKERS {
        workers.push(open_store(home.path(), &settings).await);
    }

    // This opens the connections, and prepares the statements.
    starts_per_second(&workers, 8).await;
    for (count, at_once) in [(1, 1), (1, 8), (WORKERS, 8)] {
        let rate = starts_per_second(&workers[..count], at_once).await;
        println!("starts in one organisation, {count} workers with {at_once} at once: {rate:.0} a second");
    }

    for count in [1, WORKERS] {
        sqlx::query("DELETE FROM outbox").execute(&mut database).await.unwrap();
        let fill = "INSERT INTO outbox (workflow_id, message) SELECT gen_random_uuid(), '\"start\"' FROM generate_series(1, $1)";
        sqlx::query(fill).bind(MESSAGES).execute(&mut database).await.unwrap();
        let began = Instant::now();
        let sends: usize = join_all(workers[..count].iter().map(deliver_all)).await.into_iter().sum();
        let rate = f64::from(MESSAGES) / began.elapsed().as_secs_f64();
        println!("outbox, {count} workers: {rate:.0} messages a second, {sends} sends for {MESSAGES} messages");
    }

    for followed in [0, FOLLOWED_PER_WORKER] {
        let bytes = stream_one_second(&workers, followed, &received_bytes).await / WORKERS;
        println!(
            "text, {WORKERS} workers with {STREAMS_PER_WORKER} streams each, {followed} of them followed elsewhere: {} kB to each",
            bytes / 1000
        );
    }
}

async fn starts_per_second(workers: &[Store], at_once: usize) -> f64 {
    let began = Instant::now();
    let keep_starting = |store: Store| async move {
        let mut started = 0;
        while began.elapsed() < MEASURE_FOR {
            store.create_run(plain_run("o"), RunLinks::default()).await.unwrap();
            started += 1;
        }
        started
    };
    let clients = workers.iter().cycle().take(workers.len() * at_once).cloned();
    let started = JoinSet::from_iter(clients.map(keep_starting)).join_all().await;
    started.into_iter().sum::<usize>() as f64 / began.elapsed().as_secs_f64()
}

/// Returns how many messages this worker has sent.
async fn deliver_all(store: &Store) -> usize {
    let mut sends = 0;
    loop {
        let taken = store.take_outgoing(QueueRows::Untried, 32, LEASE).await.unwrap();
        if taken.is_empty() {
            return sends;
        }
        sends += taken.len();
        sleep(TEMPORAL_DELAY).await;
        for delivered in join_all(taken.iter().map(|row| store.delivered(row))).await {
            delivered.unwrap();
        }
    }
}

/// Streams one second's text, until the followers have all of it. Returns how many bytes the database has sent meanwhile.
async fn stream_one_second(workers: &[Store], followed: usize, received_bytes: &AtomicUsize) -> usize {
    let mut streams = Vec::new();
    let mut watches = Vec::new();
    for (index, store) in workers.iter().enumerate() {
        for number in 0..STREAMS_PER_WORKER {
            let run = RunId::from(Uuid::new_v4());
            streams.push((store, run));
            if number < followed {
                watches.push(workers[(index + 1) % workers.len()].follow(run));
            }
        }
    }
    // The workers tell one another what they follow.
    sleep(Duration::from_millis(500)).await;

    let bytes_before = received_bytes.load(Relaxed);
    for _ in 0..PIECES_PER_SECOND {
        for (store, run) in &streams {
            store.stream(*run, Delta::Text { step: 1, text: "two tokens".into(), offset: 0 });
        }
        sleep(Duration::from_secs(1) / PIECES_PER_SECOND).await;
    }
    for mut watch in watches {
        for _ in 0..PIECES_PER_SECOND {
            within("each piece", async { while watch.next().await == RunUpdate::Changed {} }).await;
        }
    }
    received_bytes.load(Relaxed) - bytes_before
}

/// Returns the proxy's address. It has threads of its own, so that busy workers do not add to the delay.
fn start_proxy(server: String, received_bytes: Arc<AtomicUsize>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let server = TcpStream::connect(&server).unwrap();
            let from_client = client.try_clone().unwrap();
            let to_server = server.try_clone().unwrap();
            thread::spawn(move || forward(from_client, to_server, |_| thread::sleep(DATABASE_DELAY)));
            let received_bytes = received_bytes.clone();
            thread::spawn(move || forward(server, client, |length| _ = received_bytes.fetch_add(length, Relaxed)));
        }
    });
    address
}

fn forward(mut from: TcpStream, mut to: TcpStream, before_each: impl Fn(usize)) -> io::Result<()> {
    to.set_nodelay(true)?;
    let mut buffer = vec![0; 65_536];
    while let length @ 1.. = from.read(&mut buffer)? {
        before_each(length);
        to.write_all(&buffer[..length])?;
    }
    to.shutdown(Shutdown::Write)
}
