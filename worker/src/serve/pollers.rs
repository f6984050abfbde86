//! The SDK's two workers: one on the shared queue, and one on this host's own.
//!
//! They are replaced from time to time. Version 1.1 of the SDK keeps a cancellation token for every activity that a worker
//! has ever begun (`task_tokens_to_cancels`), which is about 340 bytes each.

use std::time::Duration;

use abide_activities::Activities;
use abide_contract::{TASK_QUEUE, host_queue};
use abide_workflows::register_all;
use anyhow::{Result, anyhow, ensure};
use futures::{FutureExt, StreamExt, future::LocalBoxFuture, stream::FuturesUnordered};
use temporalio_client::Client;
use temporalio_common::{
    telemetry::TelemetryOptions,
    worker::{VersioningBehavior, WorkerDeploymentOptions, WorkerDeploymentVersion},
};
use temporalio_sdk::{Runtime, Worker, WorkerOptions, runtime::RuntimeOptions};
use tokio_util::sync::CancellationToken;

use crate::env;

/// How long a workflow task waits for the worker that has the run in its cache.
const STICKY_TIMEOUT: Duration = Duration::from_secs(1);

/// A run that has dropped out is replayed when it wakes.
const CACHED_WORKFLOWS: usize = 256;

pub struct Pollers {
    runtime: Runtime,
    client: Client,
    activities: Activities,
    deployment: Option<WorkerDeploymentOptions>,
}

impl Pollers {
    /// Versioning is set by the variables that Temporal's own worker controller sets.
    pub fn new(client: Client, activities: Activities, telemetry: TelemetryOptions, pin_runs: bool) -> Result<Self> {
        let runtime = Runtime::from_current_tokio(
            RuntimeOptions::builder().telemetry_options(telemetry).build().map_err(|why| anyhow!(why))?,
        )?;
        let deployment = env("TEMPORAL_DEPLOYMENT_NAME").map(|name| {
            let version = WorkerDeploymentVersion::builder()
                .deployment_name(name)
                .build_id(env("TEMPORAL_WORKER_BUILD_ID").unwrap_or_else(crate::build_id));
            let behavior = if pin_runs { VersioningBehavior::Pinned } else { VersioningBehavior::AutoUpgrade };
            WorkerDeploymentOptions::new(version.build())
                .use_worker_versioning(true)
                .default_versioning_behavior(behavior)
                .build()
        });
        ensure!(deployment.is_some() || !pin_runs, "`pin_runs` in config.toml needs TEMPORAL_DEPLOYMENT_NAME");
        Ok(Self { runtime, client, activities, deployment })
    }

    /// This has to be polled on one thread. Old workers take no new task, and finish those that they have.
    pub async fn run(self, renew_after: u32, stopping: CancellationToken) -> Result<()> {
        let mut generations = FuturesUnordered::new();
        while !stopping.is_cancelled() {
            let (work, stop_polling) = self.generation()?;
            generations.push(work);
            loop {
                tokio::select! {
                    Some(ended) = generations.next() => ended?,
                    () = self.activities.wait_for_attempts(renew_after) => break tracing::debug!("the SDK's workers are renewed"),
                    () = stopping.cancelled() => break,
                }
            }
            stop_polling();
        }
        self.activities.quit();
        generations.collect::<Vec<_>>().await.into_iter().collect()
    }

    /// Also returns the function that has them stop taking tasks.
    fn generation(&self) -> Result<(LocalBoxFuture<'static, Result<()>>, impl Fn() + use<>)> {
        // The SDK's own build id is a checksum, for which it reads the whole program.
        let unversioned = || WorkerDeploymentOptions::from_build_id(crate::build_id());
        let options = |queue: String, deployment: Option<&WorkerDeploymentOptions>| {
            WorkerOptions::new(queue)
                .deployment_options(deployment.cloned().unwrap_or_else(unversioned))
                .max_cached_workflows(CACHED_WORKFLOWS)
                .register_activities(self.activities.clone())
                .sticky_queue_schedule_to_start_timeout(STICKY_TIMEOUT)
                .max_heartbeat_throttle_interval(Duration::from_millis(500))
        };
        let worker =
            |options| Worker::new(&self.runtime, self.client.clone(), options).map_err(|error| anyhow!("{error}"));
        // A host's queue stays out of the deployment, whose versions may each have only so many.
        let shared = options(TASK_QUEUE.into(), self.deployment.as_ref());
        let mut shared = worker(register_all!(shared).build())?;
        let mut own = worker(options(host_queue(self.activities.host()), None).build())?;
        let handles = (shared.shutdown_handle(), own.shutdown_handle());
        let work = async move {
            tokio::try_join!(shared.run(), own.run())
                .map(drop)
                .map_err(|error| anyhow!("the Temporal worker failed: {error}"))
        };
        Ok((work.boxed_local(), move || (handles.0(), handles.1()).0))
    }
}
