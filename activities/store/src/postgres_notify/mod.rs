//! Carries changes of runs between the workers on one PostgreSQL, by `NOTIFY`. A lost one only makes a watcher late.
//!
//! Every worker hears which runs have changed. Streamed text is far more, so it goes only to the workers that follow its run,
//! each of which listens on a channel of its own. A worker announces each run that it begins to follow, and all of them now and
//! then.
//!
//! A listening connection that has gone silent looks like one with no news. So a worker announces even an empty list, and one
//! that hears nothing for too long connects anew.

mod batch;
mod followers;

use std::{
    collections::HashMap,
    sync::{Arc, Weak, atomic::Ordering},
    time::{Duration, Instant},
};

use abide_postgres::{Parameter, PipelineStatement};
use abide_proto::{event::Delta, id::RunId};
use batch::{Batch, Message, SHARED_CHANNEL, channel_of};
use followers::Followers;
use parking_lot::Mutex;
use sqlx::postgres::PgListener;
use tokio::{sync::mpsc, time::timeout};
use uuid::Uuid;

use crate::{
    RunUpdate,
    live::{OtherWorkers, UpdateChannels},
    sql::postgres_pool::{Pool, Server},
};

const BACKLOG: usize = 4096;
/// Each batch is one transaction, and PostgreSQL commits those that notify one at a time.
const PAUSE: Duration = Duration::from_millis(10);
const ANNOUNCE_EVERY: Duration = Duration::from_secs(2);
const SILENCE_LIMIT: Duration = Duration::from_secs(6);

/// This worker's end of the exchange.
struct Relay {
    worker: Uuid,
    queue: mpsc::Sender<Queued>,
    /// How many watchers in this process follow each run.
    followed: Mutex<HashMap<RunId, usize>>,
    followers: Mutex<Followers>,
}

enum Queued {
    Message(Message),
    /// A piece of text, for the workers that followed its run when it was streamed.
    Delta {
        run: RunId,
        delta: Delta,
        workers: Vec<Uuid>,
    },
    /// All the runs that this worker follows are to be announced now.
    Announcement,
}

impl OtherWorkers for Relay {
    fn send(&self, run: RunId, update: &RunUpdate) {
        match update {
            RunUpdate::Changed => self.enqueue(Queued::Message(Message::Changed(run))),
            RunUpdate::Delta(delta) => {
                let workers: Vec<_> = self.followers.lock().of(run).collect();
                if !workers.is_empty() {
                    self.enqueue(Queued::Delta { run, delta: delta.clone(), workers });
                }
            }
        }
    }

    fn follow(&self, run: RunId) {
        *self.followed.lock().entry(run).or_default() += 1;
        self.enqueue(Queued::Message(Message::Follows(run)));
    }

    /// The other workers stop sending the text once the run has not been announced for a while.
    fn unfollow(&self, run: RunId) {
        let mut followed = self.followed.lock();
        let Some(watchers) = followed.get_mut(&run) else { return };
        *watchers -= 1;
        if *watchers == 0 {
            followed.remove(&run);
        }
    }
}

impl Relay {
    /// If the queue is full, polling finds the change, the stored reply has the text, and the next announcement has the run.
    fn enqueue(&self, queued: Queued) {
        let _ = self.queue.try_send(queued);
    }

    fn batch_of(&self, queued: impl Iterator<Item = Queued>, mut should_announce: bool) -> Batch {
        let mut batch = Batch::new(self.worker);
        for queued in queued {
            match queued {
                Queued::Announcement => should_announce = true,
                Queued::Message(Message::Changed(run)) => batch.add_change(run),
                Queued::Delta { run, delta, workers } => batch.add_delta(run, delta, &workers),
                Queued::Message(message) => batch.add_for_all(&message),
            }
        }
        if should_announce {
            self.followers.lock().forget_expired(Instant::now());
            let followed: Vec<_> = self.followed.lock().keys().copied().collect();
            batch.add_announcement(followed);
        }
        batch
    }

    fn receive(&self, sender: Uuid, message: Message, hub: &UpdateChannels) {
        match message {
            Message::Changed(run) => hub.tell_watchers(run, RunUpdate::Changed),
            Message::Delta(run, delta) => hub.tell_watchers(run, RunUpdate::Delta(delta)),
            Message::Follows(run) => self.note_follower(run, sender, hub),
            Message::Joined => self.enqueue(Queued::Announcement),
        }
    }

    /// A worker that begins to follow in the middle of a reply gets the text so far.
    fn note_follower(&self, run: RunId, worker: Uuid, hub: &UpdateChannels) {
        let drafts = hub.drafts.lock();
        let mut followers = self.followers.lock();
        let is_new = followers.of(run).all(|known| known != worker);
        followers.note(run, worker, Instant::now());
        if is_new && let Some(delta) = drafts.of(run) {
            self.enqueue(Queued::Delta { run, delta, workers: vec![worker] });
        }
    }
}

pub(crate) fn start(pool: Pool) -> Arc<UpdateChannels> {
    let (queue, queued) = mpsc::channel(BACKLOG);
    let relay =
        Arc::new(Relay { worker: Uuid::new_v4(), queue, followed: Mutex::default(), followers: Mutex::default() });
    let hub = Arc::new(UpdateChannels::shared_with(relay.clone()));
    tokio::spawn(send(pool.clone(), Arc::downgrade(&relay), queued));
    tokio::spawn(receive(pool.server().clone(), relay, Arc::downgrade(&hub)));
    hub
}

async fn send(pool: Pool, relay: Weak<Relay>, mut queue: mpsc::Receiver<Queued>) {
    let mut queued = Vec::new();
    let mut announced_at = Instant::now();
    loop {
        let until_announcement = ANNOUNCE_EVERY.saturating_sub(announced_at.elapsed());
        let _ = timeout(until_announcement, queue.recv_many(&mut queued, BACKLOG)).await;
        let should_announce = announced_at.elapsed() >= ANNOUNCE_EVERY;
        if should_announce {
            announced_at = Instant::now();
        }
        let Some(batch) = relay.upgrade().map(|relay| relay.batch_of(queued.drain(..), should_announce)) else {
            return;
        };
        let _ = notify(&pool, batch.finish()).await;
        tokio::time::sleep(PAUSE).await;
    }
}

async fn notify(pool: &Pool, notifications: Vec<(String, String)>) -> sqlx::Result<()> {
    let notify = |(channel, payload): (String, String)| PipelineStatement {
        sql: "SELECT pg_notify($1, $2)",
        parameters: vec![Parameter::text(Some(channel)), Parameter::text(Some(payload))],
    };
    let statements: Vec<_> = notifications.into_iter().map(notify).collect();
    pool.acquire().await?.run(&statements).await?;
    Ok(())
}

async fn receive(server: Arc<Server>, relay: Arc<Relay>, hub: Weak<UpdateChannels>) {
    loop {
        if let Ok(Ok(listener)) = timeout(server.connector.connect_limit(), listen(&server, relay.worker)).await {
            relay.enqueue(Queued::Message(Message::Joined));
            pass_on(listener, &server, &relay, &hub).await;
        }
        let Some(hub) = hub.upgrade() else { return };
        hub.has_lost_listener.store(true, Ordering::Relaxed);
        drop(hub);
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

async fn listen(server: &Server, worker: Uuid) -> sqlx::Result<PgListener> {
    let mut listener = server.connector.listener().await?;
    listener.listen_all([SHARED_CHANNEL, &channel_of(worker)]).await?;
    Ok(listener)
}

/// Tells this worker's watchers what other workers send, until the connection fails or the store is gone.
async fn pass_on(mut listener: PgListener, server: &Server, relay: &Relay, hub: &Weak<UpdateChannels>) {
    loop {
        let notification = match timeout(SILENCE_LIMIT, listener.try_recv()).await {
            Ok(Ok(Some(notification))) => notification,
            Ok(Ok(None) | Err(_)) => return,
            Err(_) => return server.retire_connections(),
        };
        let Some(hub) = hub.upgrade() else { return };
        hub.has_lost_listener.store(false, Ordering::Relaxed);
        if let Some((sender, messages)) = batch::read(notification.payload())
            && sender != relay.worker
        {
            for message in messages {
                relay.receive(sender, message, &hub);
            }
        }
    }
}
