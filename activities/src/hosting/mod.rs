//! This worker as a host: the runs whose MCP sessions and workspaces live here, and the lease that keeps them here.

pub(crate) mod hosted_run;
pub(crate) mod placement;
pub(crate) mod running_harness;

use std::{collections::HashMap, convert::Infallible, sync::Arc, time::Duration};

use abide_proto::{
    id::{HostId, RunId},
    run::RunState,
};
use abide_rules::{hosting::Hosting, lease::RENEW_EVERY};
use abide_sandbox::SandboxRegistry;
use abide_store::Store;
use abide_workspace::WorkspaceRoot;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::{Interruption, Result, hosting::hosted_run::HostedRun};

/// A run that has waited this long for a person holds nothing on any worker, unless a command of its runs.
const IDLE_LIMIT: Duration = Duration::from_secs(600);
/// Nor do those that have waited longest, beyond this many.
const MOST_IDLE: usize = 256;
const TIDY_EVERY: Duration = Duration::from_secs(3600);
const SWEEP_EVERY: Duration = Duration::from_secs(5);

pub(crate) struct Host {
    pub id: HostId,
    store: Store,
    guests: Mutex<HashMap<RunId, Arc<HostedRun>>>,
}

impl Host {
    pub async fn new(store: Store) -> abide_store::Result<Self> {
        Ok(Self { id: store.new_host().await?, store, guests: Mutex::default() })
    }

    /// Takes the run in, unless it lives on another host. With `seizes`, even then.
    pub async fn admit(&self, run: RunId, seizes: bool) -> Result<Arc<HostedRun>> {
        let tenure = loop {
            match if seizes {
                self.store.force_claim_run(run, self.id).await?
            } else {
                self.store.claim_run(run, self.id).await?
            } {
                Hosting::Here(tenure) => break tenure,
                Hosting::Elsewhere(host) => return Err(Interruption::Elsewhere(host)),
                Hosting::Doubtful => sleep(Duration::from_millis(100)).await,
            }
        };
        let mut guests = self.guests.lock();
        // Sessions from before the run was away would hold stale state.
        let guest = guests
            .get(&run)
            .filter(|guest| guest.epoch == tenure)
            .cloned()
            .unwrap_or_else(|| Arc::new(HostedRun::new(tenure)));
        *guest.last_used.lock() = Instant::now();
        guests.insert(run, guest.clone());
        Ok(guest)
    }

    pub fn release(&self, run: RunId) {
        self.guests.lock().remove(&run);
    }

    pub async fn retire(&self) -> abide_store::Result<()> {
        self.guests.lock().clear();
        self.store.retire_host(self.id).await
    }

    pub async fn keep(&self, grounds: &WorkspaceRoot, docks: Option<&SandboxRegistry>) -> Infallible {
        let renew = async {
            loop {
                sleep(RENEW_EVERY).await;
                // An idle worker leaves the disk alone.
                let idle = self.guests.lock().is_empty() && docks.is_none_or(SandboxRegistry::are_empty);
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
                abide_workspace::finish_interrupted_reviews(&self.store, grounds).await;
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
        let guests: Vec<_> = self.guests.lock().iter().map(|(run, guest)| (*run, guest.epoch)).collect();
        let mut waiting = Vec::new();
        for (run, tenure) in guests {
            let state = self.store.state_here(run, tenure).await;
            let mut guests = self.guests.lock();
            let Some(guest) = guests.get(&run).filter(|guest| guest.epoch == tenure) else { continue };
            if Arc::strong_count(guest) > 1 || guest.has_commands() {
                *guest.last_used.lock() = Instant::now();
            }
            let last_used = *guest.last_used.lock();
            match state {
                Ok(None) => drop(guests.remove(&run)),
                _ if last_used.elapsed() > IDLE_LIMIT => drop(guests.remove(&run)),
                Ok(Some(RunState::Waiting | RunState::Paused)) if last_used.elapsed() > SWEEP_EVERY => {
                    waiting.push((last_used, run))
                }
                _ => {}
            }
        }
        waiting.sort();
        let mut guests = self.guests.lock();
        for (last_used, run) in waiting.iter().rev().skip(MOST_IDLE) {
            if guests.get(run).is_some_and(|guest| *guest.last_used.lock() == *last_used) {
                guests.remove(run);
            }
        }
    }
}
