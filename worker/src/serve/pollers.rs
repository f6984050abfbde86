//! The SDK's two workers: one on the shared queue, and one on this host's own.
//!
//! They are replaced from time to time. Version 1.1 of the SDK keeps a cancellation token for every activity that a worker
//! has ever begun (`task_tokens_to_cancels`), which is about 340 bytes each.

use std::time::Duration;

use abide_activities::Activities;
use abide_proto::contract::{TASK_QUEUE, host_queue};
use abide_workflows::{
    agent::ExecuteAgent, connect::Connect, dsl::ExecuteWorkflow, plugin::PushPlugin, scheduled::Scheduled,
};
use anyhow::{Result, anyhow};
use futures::{FutureExt, StreamExt, future::LocalBoxFuture, stream::FuturesUnordered};
use temporalio_client::Client;
use temporalio_sdk::{Runtime, Worker, WorkerOptions};
use tokio_util::sync::CancellationToken;

/// How long a workflow task waits for the worker that has the run in its cache.
const STICKY_TIMEOUT: Duration = Duration::from_secs(1);

/// To be polled on one thread. Old workers take no new task, and finish those that they have.
pub async fn run(client: Client, activities: Activities, renew_after: u64, stopping: CancellationToken) -> Result<()> {
    let (runtime, mut attempts) = (Runtime::from_current_tokio(Default::default())?, activities.attempts());
    let mut generations = FuturesUnordered::new();
    while !stopping.is_cancelled() {
        let ((work, stop_polling), worn_at) =
            (generation(&runtime, &client, &activities)?, *attempts.borrow() + renew_after);
        generations.push(work);
        loop {
            tokio::select! {
                Some(ended) = generations.next() => ended?,
                _ = attempts.wait_for(|count| *count >= worn_at) => break tracing::debug!("the SDK's workers are renewed"),
                () = stopping.cancelled() => break,
            }
        }
        stop_polling();
    }
    activities.quit();
    generations.collect::<Vec<_>>().await.into_iter().collect()
}

/// Also gives the function that has them stop taking tasks.
fn generation(
    runtime: &Runtime,
    client: &Client,
    activities: &Activities,
) -> Result<(LocalBoxFuture<'static, Result<()>>, impl Fn() + use<>)> {
    let options = |queue: String| {
        WorkerOptions::new(queue)
            .register_activities(activities.clone())
            .sticky_queue_schedule_to_start_timeout(STICKY_TIMEOUT)
            .max_heartbeat_throttle_interval(Duration::from_millis(500))
    };
    let worker = |options| Worker::new(runtime, client.clone(), options).map_err(|error| anyhow!("{error}"));
    let mut shared = worker(
        options(TASK_QUEUE.into())
            .register_workflow::<ExecuteAgent>()?
            .register_workflow::<ExecuteWorkflow>()?
            .register_workflow::<Connect>()?
            .register_workflow::<PushPlugin>()?
            .register_workflow::<Scheduled>()?
            .build(),
    )?;
    let mut own = worker(options(host_queue(activities.host())).build())?;
    let handles = (shared.shutdown_handle(), own.shutdown_handle());
    let work = async move {
        tokio::try_join!(shared.run(), own.run())
            .map(drop)
            .map_err(|error| anyhow!("the Temporal worker failed: {error}"))
    };
    Ok((work.boxed_local(), move || (handles.0(), handles.1()).0))
}
