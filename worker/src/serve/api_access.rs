//! Gives the API what it needs from this process: the worker's status, and requests to Temporal.

use std::sync::Arc;

use abide_activities::Activities;
use abide_api::GetStatusResponse;
use abide_proto::id::RunId;
use abide_service::{HistoriesAsJson, ScheduleState, TemporalAccess, WorkerInfo};
use jiff::Timestamp;
use tokio::sync::watch;
use tonic::Status;

use super::Temporal;
use crate::{
    history,
    local::{
        config::{ConsoleConfig, HttpConfig},
        dev_server::DevServer,
        home::Home,
    },
};

pub struct ThisWorker {
    pub home: Home,
    pub temporal: Temporal,
    pub activities: Activities,
    pub background: bool,
    pub api_address: Option<String>,
    pub metrics_address: Option<String>,
    pub webhooks_address: Option<String>,
    pub console: Arc<ConsoleConfig>,
    pub http: Arc<HttpConfig>,
    /// The base address of the API over HTTP when this worker started.
    pub http_address: Option<String>,
    pub temporal_ui: Option<String>,
}

impl WorkerInfo for ThisWorker {
    fn status(&self) -> GetStatusResponse {
        let dev_server =
            if self.temporal.is_dev_server() { DevServer(&self.home).running().ok().flatten() } else { None };
        GetStatusResponse {
            pid: std::process::id(),
            version: env!("CARGO_PKG_VERSION").into(),
            build: crate::build_id(),
            temporal_address: self.temporal.address.clone(),
            temporal_namespace: self.temporal.namespace.clone(),
            temporal_ui: (self.temporal_ui.clone())
                .or(dev_server.map(|server| format!("http://127.0.0.1:{}", server.ui_port))),
            dev_server_pid: dev_server.map(|server| server.pid),
            outage: self.temporal.outages().borrow().clone().or(self.activities.store_outages().borrow().clone()),
            background: self.background,
            api_address: self.api_address.clone(),
            metrics_address: self.metrics_address.clone(),
            webhooks_address: self.webhooks_address.clone(),
            console_address: self.console_address(),
            http_address: self.http_address(),
        }
    }

    fn console_address(&self) -> Option<String> {
        self.console.address(&self.home)
    }

    fn http_address(&self) -> Option<String> {
        self.http.default_address(&self.home).or(self.http_address.clone())
    }

    fn receives_webhooks(&self) -> bool {
        self.webhooks_address.is_some()
    }
}

#[tonic::async_trait]
impl TemporalAccess for Temporal {
    fn address(&self) -> &str {
        &self.address
    }

    fn outages(&self) -> watch::Receiver<Option<String>> {
        self.outage.subscribe()
    }

    async fn is_workflow_open(&self, workflow_id: String) -> Result<bool, Status> {
        self.is_open(workflow_id).await
    }

    async fn histories_as_json(&self, run: RunId) -> Result<HistoriesAsJson, Status> {
        let histories = self.histories(run).await?.into_iter();
        Ok(Box::new(
            histories.map(|found| history::to_json(&found).map_err(|error| Status::internal(error.to_string()))),
        ))
    }

    async fn schedule_state(&self, resource_id: &str) -> Result<Option<ScheduleState>, Status> {
        let Some(found) = self.describe_schedule(resource_id).await? else { return Ok(None) };
        if found.schedule.and_then(|schedule| schedule.state).is_some_and(|state| state.paused) {
            return Ok(Some(ScheduleState { paused: true, next_at: None }));
        }
        let next_at =
            found.info.and_then(|info| Timestamp::from_second(info.future_action_times.first()?.seconds).ok());
        Ok(Some(ScheduleState { paused: false, next_at }))
    }

    async fn set_schedule_paused(&self, resource_id: &str, paused: bool, by: &str) -> Result<(), Status> {
        self.pause_schedule(resource_id, paused, by).await
    }
}
