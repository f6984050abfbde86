//! Settles what nobody else will: approvals whose time is up, agents' waits for peers, runs' waits for local folders,
//! and workflows that Temporal has closed without the store knowing.
//!
//! A run that waits has no activity that would notice a restored store. A restore needs a restart or an outage, so after either
//! one the reconciler compares each live run's history with the store.

use std::time::Duration;

use abide_activities::milestones_in_history;
use abide_contract::{RunEnding, RunIncarnation, temporal_call_workflow_id};
use abide_proto::{
    failure::Code,
    id::{CallId, ConnectId, DeliveryId, PushId, RunId},
};
use abide_store::{DeliveryWorkflowEnding, Store};
use anyhow::Result;
use futures::future::join_all;
use temporalio_common::protos::temporal::api::{
    enums::v1::WorkflowExecutionStatus, workflowservice::v1::DescribeWorkflowExecutionResponse,
};

use super::{Temporal, temporal::proves_absence};

/// Live runs are looked at in turn, so the cost does not grow with their number.
const RUNS_PER_ROUND: u32 = 10;
const ROUND: Duration = Duration::from_secs(1);
/// A crash costs a workflow task one attempt. More than this many mean that it fails by itself.
const STUCK_AFTER_ATTEMPTS: i32 = 2;

pub async fn run(store: Store, temporal: Temporal) -> Result<()> {
    let mut cursor = None;
    let mut may_be_restored = true;
    let mut has_missed_one = false;
    loop {
        tokio::time::sleep(ROUND).await;
        if let Err(error) = store.expire_approvals().await {
            tracing::warn!(%error, "cannot skip the approvals whose time is up");
        }
        if let Err(error) = store.review_due_tallies().await {
            tracing::warn!(%error, "cannot remind approvers");
        }
        if let Err(error) = store.end_due_peer_waits().await {
            tracing::warn!(%error, "cannot wake the agents that wait for peers");
        }
        if let Err(error) = store.start_runs_with_free_folders().await {
            tracing::warn!(%error, "cannot start the runs that wait for local folders");
        }
        if let Err(error) = reconcile_short_workflows(&store, &temporal).await {
            tracing::debug!(%error, "some connect, push, message or call is not reconciled in this round");
        }
        let Ok(runs) = store.runs_in_temporal(cursor, RUNS_PER_ROUND).await else {
            cursor = None;
            may_be_restored = true;
            continue;
        };
        for incarnation in &runs {
            if may_be_restored && let Err(error) = compare_history(&store, &temporal, incarnation.run).await {
                tracing::debug!(run = %incarnation.run, %error, "not compared with its history in this round");
                has_missed_one = true;
            }
            if let Err(error) = reconcile(&store, &temporal, *incarnation).await {
                tracing::debug!(run = %incarnation.run, %error, "not reconciled in this round");
            }
        }
        cursor = runs.get(RUNS_PER_ROUND as usize - 1).map(|incarnation| incarnation.run);
        if cursor.is_none() {
            may_be_restored = std::mem::take(&mut has_missed_one);
        }
    }
}

/// During an upgrade of a cluster, an older worker opens and closes waits without the inbox's index.
pub async fn keep_repairing_inbox(store: Store) -> Result<()> {
    loop {
        tokio::time::sleep(Duration::from_secs(60)).await;
        repair_inbox(&store).await;
    }
}

/// Adds the runs of earlier releases to the totals. During an upgrade of a cluster, an older worker goes on starting some.
pub async fn keep_tagging_older_runs(store: Store) -> Result<()> {
    loop {
        if let Err(error) = Box::pin(store.tag_older_runs()).await {
            tracing::warn!(%error, "budgets may not cover the runs that an earlier version has started");
        }
        tokio::time::sleep(Duration::from_secs(5)).await;
    }
}

pub async fn repair_inbox(store: &Store) {
    if let Err(error) = Box::pin(store.repair_inbox()).await {
        tracing::warn!(%error, "the inbox may lack what an earlier version has added to it");
    }
}

/// Stops the run if Temporal knows more of it than the store does.
pub async fn compare_history(store: &Store, temporal: &Temporal, run: RunId) -> Result<()> {
    match milestones_in_history(&temporal.client, run).await {
        Ok(milestones) => store.confirm_milestones(run, &milestones).await?,
        Err(status) if proves_absence(&status) => return Ok(()),
        Err(status) => return Err(status.into()),
    };
    Ok(())
}

pub async fn reconcile(
    store: &Store,
    temporal: &Temporal,
    incarnation @ RunIncarnation { run, .. }: RunIncarnation,
) -> Result<()> {
    use WorkflowExecutionStatus::*;
    let description = temporal.describe(run).await?;
    let status = description
        .as_ref()
        .map(|found| found.workflow_execution_info.as_ref().map_or(Unspecified, |info| info.status()));
    let ending = match status {
        None => RunEnding::Failed(Code::WorkflowLost),
        Some(Terminated) => RunEnding::Terminated,
        Some(Canceled) => RunEnding::Cancelled,
        // A workflow that ends in order has closed the run first, and the first ending stands.
        Some(Completed | Failed | TimedOut) => RunEnding::Failed(Code::Internal),
        Some(_) => {
            let why = why_stuck(store, temporal, run, description.as_ref()).await?;
            return Ok(store.note_stuck(run, why.as_deref()).await?);
        }
    };
    if store.incarnation(run).await? == incarnation && !store.run(run).await?.state.is_final() {
        match status {
            // Only the store's word that the run has completed lets a workflow complete.
            Some(Completed) => store.stop_as_behind(run).await?,
            None => store.fail_runs_queued_behind(run).await?,
            Some(_) => compare_history(store, temporal, run).await?,
        }
    }
    store.close(incarnation, ending).await?;
    Ok(())
}

/// Temporal retries a failing workflow task for ever, be it the run's own or that of a user's workflow that the run has called.
async fn why_stuck(
    store: &Store,
    temporal: &Temporal,
    run: RunId,
    description: Option<&DescribeWorkflowExecutionResponse>,
) -> Result<Option<String>> {
    if has_failing_task(description) {
        let why = "a task of its workflow keeps failing, most likely because the worker's build cannot replay its history; \
                   check with `abide history` and `abide replay`";
        return Ok(Some(why.into()));
    }
    for call in store.temporal_calls_of(run).await? {
        let workflow = call.operation();
        if has_failing_task(temporal.describe(workflow).await?.as_ref()) {
            return Ok(Some(format!(
                "a task of the workflow that it has called keeps failing, because your worker has not registered its type or \
                 its code has a fault; `temporal workflow show --detailed --workflow-id {workflow}` has the error"
            )));
        }
    }
    Ok(None)
}

fn has_failing_task(description: Option<&DescribeWorkflowExecutionResponse>) -> bool {
    let task = description.and_then(|found| found.pending_workflow_task.as_ref());
    task.is_some_and(|task| task.attempt > STUCK_AFTER_ATTEMPTS)
}

/// They are looked at concurrently, so one that fails or is slow holds up no other.
async fn reconcile_short_workflows(store: &Store, temporal: &Temporal) -> Result<()> {
    let connects = store.connects_in_temporal().await?;
    let pushes = store.pushes_in_temporal().await?;
    let deliveries = store.deliveries_in_temporal().await?;
    let calls = store.calls_in_temporal().await?;
    let (connects, pushes, deliveries, calls) = tokio::join!(
        join_all(connects.into_iter().map(|connect| reconcile_connect(store, temporal, connect))),
        join_all(pushes.into_iter().map(|push| reconcile_push(store, temporal, push))),
        join_all(deliveries.into_iter().map(|delivery| reconcile_delivery(store, temporal, delivery))),
        join_all(calls.into_iter().map(|call| reconcile_call(store, temporal, call))),
    );
    connects.into_iter().chain(pushes).chain(deliveries).chain(calls).collect()
}

async fn reconcile_call(store: &Store, temporal: &Temporal, call: CallId) -> Result<()> {
    if !temporal.is_open(temporal_call_workflow_id(call.operation())).await? {
        store.abandon_temporal_call(call).await?;
    }
    Ok(())
}

async fn reconcile_connect(store: &Store, temporal: &Temporal, connect: ConnectId) -> Result<()> {
    if !temporal.is_open(connect).await? {
        store.conclude_connect(connect, None).await?;
    }
    Ok(())
}

async fn reconcile_push(store: &Store, temporal: &Temporal, push: PushId) -> Result<()> {
    if !temporal.is_open(push).await? {
        store.close_push(push).await?;
    }
    Ok(())
}

async fn reconcile_delivery(store: &Store, temporal: &Temporal, delivery: DeliveryId) -> Result<()> {
    let ending = match temporal.describe(delivery).await?.and_then(|found| found.workflow_execution_info) {
        None => DeliveryWorkflowEnding::Gone,
        Some(info) if info.close_time.is_none() => return Ok(()),
        Some(info) if info.status() == WorkflowExecutionStatus::Completed => DeliveryWorkflowEnding::Completed,
        Some(_) => DeliveryWorkflowEnding::Interrupted,
    };
    store.abandon_delivery(delivery, ending).await?;
    Ok(())
}
