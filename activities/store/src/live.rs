//! Wakes those who wait on a run. The database has the truth; this only says when to look.

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock, atomic::AtomicBool},
    time::Duration,
};

use abide_proto::{event::Delta, id::RunId};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{Notify, broadcast, mpsc};

use crate::Store;

/// Changes made by other processes are found by looking this often.
const POLL: Duration = Duration::from_millis(250);

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub enum Pulse {
    /// The run may have changed.
    Changed,
    Delta(Delta),
}

#[derive(Default)]
pub(crate) struct Hub {
    runs: Mutex<HashMap<RunId, broadcast::Sender<Pulse>>>,
    pub outbox: Notify,
    pub endings: OnceLock<mpsc::UnboundedSender<RunId>>,
    /// Set while the connection on which this worker hears the others is down.
    pub has_lost_listener: AtomicBool,
    /// To the other workers.
    relay: Option<mpsc::Sender<(RunId, Pulse)>>,
}

impl Hub {
    fn runs(&self) -> MutexGuard<'_, HashMap<RunId, broadcast::Sender<Pulse>>> {
        self.runs.lock()
    }

    pub fn relaying(relay: mpsc::Sender<(RunId, Pulse)>) -> Self {
        Self { relay: Some(relay), ..Self::default() }
    }

    pub fn publish(&self, run: RunId, pulse: Pulse) {
        self.relay.iter().for_each(|relay| _ = relay.try_send((run, pulse.clone())));
        self.tell_watchers(run, pulse);
    }

    pub fn tell_watchers(&self, run: RunId, pulse: Pulse) {
        if let Some(watchers) = self.runs().get(&run) {
            // The last watcher may just have left.
            let _ = watchers.send(pulse);
        }
    }
}

pub struct Watch {
    run: RunId,
    hub: Arc<Hub>,
    pulses: broadcast::Receiver<Pulse>,
}

impl Store {
    /// Call it before reading what is to be watched, and no change is missed.
    pub fn watch(&self, run: RunId) -> Watch {
        let pulses = self.live.runs().entry(run).or_insert_with(|| broadcast::channel(128).0).subscribe();
        Watch { run, hub: self.live.clone(), pulses }
    }

    /// On SQLite it reaches this process's watchers only.
    pub fn stream(&self, run: RunId, delta: Delta) {
        self.live.publish(run, Pulse::Delta(delta));
    }
}

impl Watch {
    pub async fn next(&mut self) -> Pulse {
        // A watcher that lagged has lost deltas, which the finished message makes good.
        tokio::time::timeout(POLL, self.pulses.recv()).await.ok().and_then(Result::ok).unwrap_or(Pulse::Changed)
    }

    pub async fn changed(&mut self) {
        let _ = tokio::time::timeout(POLL, async { while let Ok(Pulse::Delta(_)) = self.pulses.recv().await {} }).await;
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let mut runs = self.hub.runs();
        if runs.get(&self.run).is_some_and(|watchers| watchers.receiver_count() == 1) {
            runs.remove(&self.run);
        }
    }
}
