//! Stops the sandboxes that are idle, and removes those that nothing will need again. Every worker does this.

use std::{convert::Infallible, sync::Arc, time::Duration};

use abide_rules::sandboxes::{CleanupAction, CleanupLimits};
use abide_sandbox_drivers::State;
use tokio::time::{sleep, timeout};

use crate::{SandboxRegistry, SandboxScope, registry::RegistryState};

/// How long a session's stopped sandbox keeps what its snapshots ignore, such as build results.
const KEPT_FOR: Duration = Duration::from_secs(7 * 24 * 3600);
const MAX_INTERVAL: Duration = Duration::from_secs(60);
/// This is shorter than the time for which the store keeps a sandbox closed during its cleanup.
const RUNTIME_LIMIT: Duration = Duration::from_secs(45);

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

impl SandboxRegistry {
    pub async fn reap(&self) -> Infallible {
        let interval = (self.0.settings.idle_limit / 3).min(MAX_INTERVAL);
        // This is a separate loop, so that a slow runtime cannot make a busy sandbox look idle.
        let keep_busy_ones_alive = async {
            loop {
                sleep(interval).await;
                let links = self.0.links.lock().clone();
                for (name, _) in links.iter().filter(|(_, link)| Arc::strong_count(&link.in_use) > 1) {
                    let _ = self.0.store.touch_sandbox(name).await;
                }
            }
        };
        let reap = async {
            loop {
                sleep(interval).await;
                if let Err(error) = self.reap_once().await {
                    tracing::warn!(%error, "cannot look for idle sandboxes");
                }
            }
        };
        tokio::select! {
            never = keep_busy_ones_alive => never,
            never = reap => never,
        }
    }

    async fn reap_once(&self) -> Result<()> {
        let RegistryState { store, settings, .. } = &*self.0;
        let mut all = timeout(RUNTIME_LIMIT, settings.driver.list()).await??;
        for name in store.idle_sandboxes(settings.idle_limit).await? {
            all.entry(name).or_insert(State::Absent);
        }
        for (name, state) in all {
            if let Err(error) = self.clean_up_if_unused(&name, state, settings.idle_limit).await {
                tracing::warn!(sandbox = name, %error, "cannot stop or remove a sandbox");
            }
        }
        Ok(())
    }

    /// Removes the sandboxes that the store does not know, such as those of erased sessions.
    pub async fn remove_leaked(&self) -> Result<()> {
        for (name, state) in timeout(RUNTIME_LIMIT, self.0.settings.driver.list()).await?? {
            self.clean_up_if_unused(&name, state, self.0.settings.idle_limit).await?;
        }
        Ok(())
    }

    /// Cleans up a connect workflow's sandbox as soon as its work is done. If this fails, the reaper does it later.
    pub async fn clean_up_now(&self, scope: &SandboxScope) {
        let _ = self.clean_up_if_unused(&scope.name, State::Running, Duration::ZERO).await;
    }

    async fn clean_up_if_unused(&self, name: &str, state: State, idle: Duration) -> Result<()> {
        let RegistryState { store, settings, .. } = &*self.0;
        let limits = CleanupLimits { stop_after: idle, remove_after: KEPT_FOR };
        let Some(action) = store.begin_sandbox_cleanup(name, state == State::Running, limits).await? else {
            return Ok(());
        };
        let work = match action {
            CleanupAction::Stop => settings.driver.stop(name),
            CleanupAction::Remove => settings.driver.remove(name),
        };
        timeout(RUNTIME_LIMIT, work).await??;
        tracing::debug!(sandbox = name, ?action, "reaped");
        Ok(store.finish_sandbox_cleanup(name, action).await?)
    }
}
