//! Applies each organisation's `retention`, and removes this machine's folders of sessions that are gone.

use std::time::Duration;

use abide_runs::Runs;
use abide_store::{Store, SweepOptions};
use anyhow::Result;
use tokio::time::sleep;

use super::Temporal;

const READ_SETTINGS_EVERY: Duration = Duration::from_secs(2);
const REMOVE_FOLDERS_EVERY: Duration = Duration::from_secs(60);
/// A sweep reads all of an organisation's runs, so it is made only this often in the time for which they are kept.
const SWEEPS_PER_RETENTION: u32 = 30;
const MAX_SWEEP_INTERVAL: Duration = Duration::from_secs(6 * 3600);
const CONTENT_GRACE: Duration = Duration::from_secs(3600);

pub async fn apply(store: Store, temporal: Temporal) -> Result<()> {
    loop {
        sleep(READ_SETTINGS_EVERY).await;
        if let Err(error) = sweep_where_due(&store, &temporal).await {
            tracing::warn!(%error, "cannot remove the sessions that are past their retention");
            sleep(REMOVE_FOLDERS_EVERY).await;
        }
    }
}

async fn sweep_where_due(store: &Store, temporal: &Temporal) -> Result<()> {
    for (org, settings) in store.organizations().await? {
        let Some(keep) = settings.parsed_retention() else { continue };
        if !store.claim_retention_sweep(Some(&org), (keep / SWEEPS_PER_RETENTION).min(MAX_SWEEP_INTERVAL)).await? {
            continue;
        }
        let may_be_open = async |workflow| temporal.is_open(workflow).await.unwrap_or(true);
        store.remove_old_sessions(Some(&org), keep, false, &may_be_open).await?;
        // This reads the whole store, so no organisation's setting may make it more frequent.
        if store.claim_retention_sweep(None, CONTENT_GRACE).await? {
            let options = SweepOptions { org: None, keep: None, grace: CONTENT_GRACE, dry_run: false };
            store.sweep(options, may_be_open).await?;
        }
    }
    Ok(())
}

pub async fn remove_leftovers(runs: Runs) -> Result<()> {
    loop {
        sleep(REMOVE_FOLDERS_EVERY).await;
        if let Err(error) = runs.remove_orphaned_folders().await {
            tracing::warn!(%error, "cannot remove the folders of sessions that are gone");
        }
        if let Err(error) = runs.store.delete_expired_content_holds().await {
            tracing::warn!(%error, "cannot delete the holds on content that have expired");
        }
    }
}
