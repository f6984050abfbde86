//! A store and a Temporal namespace belong together. A worker that would mix two pairs does not start.

use abide_contract::TASK_QUEUE;
use abide_proto::id::RunId;
use abide_store::Store;
use anyhow::{Result, bail, ensure};

use super::Temporal;
use crate::env;

/// A second ledger for one queue would let a write repeat.
pub async fn refuse_foreign_runs(temporal: &Temporal, store: &Store) -> Result<()> {
    let query = format!(
        "TaskQueue = '{TASK_QUEUE}' AND ExecutionStatus = 'Running' AND WorkflowType IN ('abide.ExecuteAgent', 'abide.ExecuteWorkflow')"
    );
    let live = temporal
        .list(query, 20)
        .await
        .inspect_err(|status| tracing::warn!("cannot check whose runs the queue has: {}", status.message()));
    for run in live.unwrap_or_default().iter().filter_map(|id| id.parse::<RunId>().ok()) {
        let Err(abide_store::Error::NotFound(_)) = store.incarnation(run).await else { continue };
        // The list may lag.
        ensure!(
            !temporal.is_open(run).await?,
            "the namespace `{}` has live runs of another store, such as {run}; give this worker the others' ABIDE_DATABASE_URL, or a namespace of its own. If this database is from a backup, check what those runs have done, and terminate their workflows",
            temporal.namespace
        );
    }
    Ok(())
}

/// On another Temporal, the reconciler would find no workflow for the live runs, and close them as lost.
pub async fn refuse_to_strand_runs(store: &Store, place: &str, namespace_id: &str) -> Result<()> {
    if let (Some(last_place), Some(last_id)) =
        (store.setting("temporal").await?, store.setting("temporal_namespace_id").await?)
        && last_place != place
        && last_id != namespace_id
    {
        // Other workers may be there, and would start runs later.
        ensure!(
            env("ABIDE_DATABASE_URL").is_none() || env("ABIDE_MOVE_TEMPORAL").is_some(),
            "this database's workers use {last_place}, and not {place}; check TEMPORAL_ADDRESS and TEMPORAL_NAMESPACE. To move them, stop all, and start one with ABIDE_MOVE_TEMPORAL=1"
        );
        if let Some(run) = store.runs_in_temporal(None, 1).await?.first().map(|incarnation| incarnation.run) {
            bail!(
                "this home has live runs, such as {run}, on {last_place}; finish or cancel them there, or give {place} another ABIDE_HOME"
            );
        }
    }
    if store.setting("temporal_namespace_id").await?.is_some_and(|last| last != namespace_id) {
        store.announce_schedules().await?;
    }
    store.set_setting("temporal", place).await?;
    Ok(store.set_setting("temporal_namespace_id", namespace_id).await?)
}
