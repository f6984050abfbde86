//! Settles what nobody else will: approvals whose time is up, agents' waits for peers, and workflows that Temporal closed behind our back.

use std::time::Duration;

use abide_proto::{
    contract::{Ending, Life},
    failure::Code,
};
use abide_store::Store;
use anyhow::Result;
use temporalio_common::protos::temporal::api::enums::v1::WorkflowExecutionStatus;

use super::Temporal;

/// Live runs are looked at in turn, so the cost does not grow with their number.
const RUNS_A_ROUND: u32 = 10;
const ROUND: Duration = Duration::from_secs(1);
/// A crash costs a workflow task one attempt. More than this many mean that it fails by itself.
const STUCK_AFTER_ATTEMPTS: i32 = 2;

pub async fn run(store: Store, temporal: Temporal) -> Result<()> {
    let mut cursor = None;
    loop {
        tokio::time::sleep(ROUND).await;
        if let Err(error) = store.expire_approvals().await {
            tracing::warn!(%error, "cannot skip the approvals whose time is up");
        }
        if let Err(error) = store.end_vigils().await {
            tracing::warn!(%error, "cannot wake the agents that wait for peers");
        }
        if let Err(error) = reconcile_errands(&store, &temporal).await {
            tracing::debug!(%error, "connects, pushes and messages are not reconciled in this round");
        }
        let runs = store.runs_in_temporal(cursor, RUNS_A_ROUND).await.unwrap_or_default();
        cursor = runs.last().map(|life| life.run).filter(|_| runs.len() == RUNS_A_ROUND as usize);
        for life in runs {
            if let Err(error) = reconcile(&store, &temporal, life).await {
                tracing::debug!(run = %life.run, %error, "not reconciled in this round");
            }
        }
    }
}

pub async fn reconcile(store: &Store, temporal: &Temporal, life @ Life { run, .. }: Life) -> Result<()> {
    use WorkflowExecutionStatus::*;
    let description = temporal.describe(run).await?;
    let status = description
        .as_ref()
        .map(|found| found.workflow_execution_info.as_ref().map_or(Unspecified, |info| info.status()));
    let ending = match status {
        None => Ending::Failed(Code::WorkflowLost),
        Some(Terminated) => Ending::Terminated,
        Some(Canceled) => Ending::Cancelled,
        // A workflow that ends in order has closed the record first, and the first ending stands.
        Some(Completed | Failed | TimedOut) => Ending::Failed(Code::Internal),
        Some(_) => {
            let attempts = description.and_then(|found| found.pending_workflow_task).map_or(0, |task| task.attempt);
            let stuck = "a task of its workflow keeps failing, most likely because the worker's build cannot replay its history; \
                         check with `abide history` and `abide replay`";
            return Ok(store.note_stuck(run, (attempts > STUCK_AFTER_ATTEMPTS).then_some(stuck)).await?);
        }
    };
    store.close(life, ending).await?;
    Ok(())
}

async fn reconcile_errands(store: &Store, temporal: &Temporal) -> Result<()> {
    for connect in store.connects_in_temporal().await? {
        if !temporal.is_open(connect).await? {
            store.conclude_connect(connect, None).await?;
        }
    }
    for push in store.pushes_in_temporal().await? {
        if !temporal.is_open(push).await? {
            store.close_push(push).await?;
        }
    }
    for delivery in store.deliveries_in_temporal().await? {
        if !temporal.is_open(delivery).await? {
            store.abandon_delivery(delivery).await?;
        }
    }
    Ok(())
}
