//! This worker as a host: the runs whose MCP sessions and workspaces live here, and the lease that keeps them here.

use std::{
    collections::HashMap,
    convert::Infallible,
    sync::{Arc, Mutex},
    time::Duration,
};

use abide_proto::id::{HostId, RunId};
use abide_sandbox::Docks;
use abide_store::{Hosting, RENEW_EVERY, Store};
use abide_workspace::Grounds;
use tokio::time::{Instant, sleep};

use crate::{Interruption, Result, context::lock, guest::Guest};

/// A run that has waited this long for a person holds nothing on any worker, unless a command of its runs.
const IDLE_LIMIT: Duration = Duration::from_secs(600);
const TIDY_EVERY: Duration = Duration::from_secs(3600);
const SWEEP_EVERY: Duration = Duration::from_secs(5);

pub(crate) struct Host {
    pub id: HostId,
    store: Store,
    guests: Mutex<HashMap<RunId, Arc<Guest>>>,
}

impl Host {
    pub async fn new(store: Store) -> abide_store::Result<Self> {
        Ok(Self { id: store.new_host().await?, store, guests: Mutex::default() })
    }

    /// Takes the run in, unless it lives on another host. With `seizes`, even then.
    pub async fn admit(&self, run: RunId, seizes: bool) -> Result<Arc<Guest>> {
        let tenure = loop {
            match if seizes {
                self.store.seize_run(run, self.id).await?
            } else {
                self.store.claim_run(run, self.id).await?
            } {
                Hosting::Here(tenure) => break tenure,
                Hosting::Elsewhere(host) => return Err(Interruption::Elsewhere(host)),
                Hosting::Doubtful => sleep(Duration::from_millis(100)).await,
            }
        };
        let mut guests = lock(&self.guests);
        // Sessions from before the run was away would hold stale state.
        let guest = guests
            .get(&run)
            .filter(|guest| guest.tenure == tenure)
            .cloned()
            .unwrap_or_else(|| Arc::new(Guest::new(tenure)));
        *lock(&guest.last_used) = Instant::now();
        guests.insert(run, guest.clone());
        Ok(guest)
    }

    pub fn release(&self, run: RunId) {
        lock(&self.guests).remove(&run);
    }

    pub async fn retire(&self) -> abide_store::Result<()> {
        lock(&self.guests).clear();
        self.store.retire_host(self.id).await
    }

    pub async fn keep(&self, grounds: &Grounds, docks: Option<&Docks>) -> Infallible {
        let renew = async {
            loop {
                sleep(RENEW_EVERY).await;
                // An idle worker leaves the disk alone.
                let idle = lock(&self.guests).is_empty() && docks.is_none_or(Docks::are_empty);
                if !idle && let Err(error) = self.store.renew_host(self.id).await {
                    tracing::warn!(%error, "cannot renew this host's lease");
                }
            }
        };
        let sweep = async {
            loop {
                sleep(SWEEP_EVERY).await;
                self.sweep().await;
            }
        };
        let tidy = async {
            loop {
                let grounds = grounds.clone();
                let _ = tokio::task::spawn_blocking(move || grounds.sweep()).await;
                sleep(TIDY_EVERY).await;
            }
        };
        tokio::select! {
            never = tidy => never,
            never = renew => never,
            never = sweep => never,
        }
    }

    /// Lets go of runs that have ended, moved, or waited too long.
    async fn sweep(&self) {
        let guests: Vec<_> = lock(&self.guests).iter().map(|(run, guest)| (*run, guest.tenure)).collect();
        for (run, tenure) in guests {
            let gone = matches!(self.store.still_hosts(run, tenure).await, Ok(false));
            let mut guests = lock(&self.guests);
            let Some(guest) = guests.get(&run).filter(|guest| guest.tenure == tenure) else { continue };
            if Arc::strong_count(guest) > 1 || guest.has_commands() {
                *lock(&guest.last_used) = Instant::now();
            }
            if gone || lock(&guest.last_used).elapsed() > IDLE_LIMIT {
                guests.remove(&run);
            }
        }
    }
}
