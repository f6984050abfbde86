//! Wakes those who wait on a run. The database has the truth; this only says when to look.

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock, atomic::AtomicBool},
    time::Duration,
};

use abide_proto::{event::Delta, id::RunId};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{Notify, mpsc};

use crate::{
    Store,
    change_signals::{ChangeSignals, Changes, FOLLOWED_RUNS},
    drafts::Drafts,
    update_queue::{RunUpdate, UpdateQueue},
};

/// Changes made by other processes are found by looking this often.
const POLL: Duration = Duration::from_millis(250);

/// Carries updates to the other workers of a cluster.
pub(crate) trait OtherWorkers: Send + Sync {
    fn send(&self, run: RunId, update: &RunUpdate);

    /// Asks them for the text that they stream for the run.
    fn follow(&self, run: RunId);

    fn unfollow(&self, run: RunId);
}

/// The channels that wake this process's watchers and its outbox sender.
#[derive(Default)]
pub(crate) struct UpdateChannels {
    runs: Mutex<HashMap<RunId, Vec<Arc<Watcher>>>>,
    /// This is locked while a piece is sent and while a follower is added, so that a follower gets each piece once.
    pub drafts: Mutex<Drafts>,
    pub working_runs: Arc<ChangeSignals>,
    followed_runs: Arc<ChangeSignals>,
    pub tokens_of_streams: Arc<ChangeSignals>,
    pub outbox: Notify,
    /// Notified whenever this process has changed a run.
    pub progress: Notify,
    pub endings: OnceLock<mpsc::UnboundedSender<RunId>>,
    /// Set while the connection on which this worker hears the others is down.
    pub has_lost_listener: AtomicBool,
    /// Only PostgreSQL has other workers.
    other_workers: Option<Arc<dyn OtherWorkers>>,
}

impl UpdateChannels {
    fn runs(&self) -> MutexGuard<'_, HashMap<RunId, Vec<Arc<Watcher>>>> {
        self.runs.lock()
    }

    pub fn shared_with(other_workers: Arc<dyn OtherWorkers>) -> Self {
        Self { other_workers: Some(other_workers), ..Self::default() }
    }

    pub fn publish(&self, run: RunId, update: RunUpdate) {
        if let Some(other_workers) = &self.other_workers {
            other_workers.send(run, &update);
        }
        self.tell_watchers(run, update);
    }

    pub fn tell_watchers(&self, run: RunId, update: RunUpdate) {
        if let RunUpdate::Changed = update {
            self.working_runs.signal(&run.to_string());
        }
        for watcher in self.runs().get(&run).into_iter().flatten() {
            watcher.queue.lock().push(&update);
            watcher.has_update.notify_one();
        }
    }
}

#[derive(Default)]
struct Watcher {
    queue: Mutex<UpdateQueue>,
    has_update: Notify,
}

/// A subscription to the changes of one run.
pub struct Watch {
    run: RunId,
    hub: Arc<UpdateChannels>,
    watcher: Arc<Watcher>,
    /// This is set for a follower, which has no timer of its own.
    followed: Option<Changes>,
}

impl Store {
    /// Subscribes to the run. A caller that does so before it reads the run misses no change.
    pub fn watch(&self, run: RunId) -> Watch {
        let watcher = Arc::<Watcher>::default();
        self.live.runs().entry(run).or_default().push(watcher.clone());
        Watch { run, hub: self.live.clone(), watcher, followed: None }
    }

    /// Does the same as [`Self::watch`] for a client, which may wait for days. It also asks the other workers for the text that
    /// they stream for the run. In the middle of a reply, its first piece is the text so far.
    pub fn follow(&self, run: RunId) -> Watch {
        let drafts = self.live.drafts.lock();
        let mut watch = self.watch(run);
        if let Some(draft) = drafts.of(run) {
            watch.watcher.queue.lock().push(&RunUpdate::Delta(draft));
        }
        drop(drafts);
        watch.followed = Some(self.live.followed_runs.subscribe(run.to_string(), &FOLLOWED_RUNS, &self.db.read));
        if let Some(other_workers) = &self.live.other_workers {
            other_workers.follow(run);
        }
        watch
    }

    /// Sends a piece of a reply to the run's watchers. It reaches another process only on PostgreSQL, and only if that
    /// process follows the run.
    pub fn stream(&self, run: RunId, delta: Delta) {
        let mut drafts = self.live.drafts.lock();
        drafts.apply(run, &delta);
        self.live.publish(run, RunUpdate::Delta(delta));
    }

    /// Forgets the text that [`Self::stream`] has kept for late followers.
    pub fn end_stream(&self, run: RunId) {
        self.live.drafts.lock().remove(run);
    }
}

impl Watch {
    pub async fn next(&mut self) -> RunUpdate {
        loop {
            if let Some(update) = self.watcher.queue.lock().pop() {
                return update;
            }
            let poll = async {
                match &mut self.followed {
                    Some(changes) => changes.changed().await,
                    None => tokio::time::sleep(POLL).await,
                }
            };
            tokio::select! {
                biased;
                () = self.watcher.has_update.notified() => {}
                () = poll => return RunUpdate::Changed,
            }
        }
    }

    /// Notes that the caller has read this step's stored reply. No piece of it, or of an earlier one, comes afterwards.
    pub fn skip_text_through(&mut self, step: u32) {
        self.watcher.queue.lock().last_read_step = Some(step);
    }

    pub async fn changed(&mut self) {
        let _ = tokio::time::timeout(POLL, async { while self.next().await != RunUpdate::Changed {} }).await;
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        if self.followed.is_some()
            && let Some(other_workers) = &self.hub.other_workers
        {
            other_workers.unfollow(self.run);
        }
        let mut runs = self.hub.runs();
        let watchers = runs.entry(self.run).or_default();
        watchers.retain(|watcher| !Arc::ptr_eq(watcher, &self.watcher));
        if watchers.is_empty() {
            runs.remove(&self.run);
        }
    }
}
