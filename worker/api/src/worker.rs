//! What the service needs from the worker process that serves it.

use abide_api::GetStatusResponse;
use abide_proto::id::RunId;
use jiff::Timestamp;
use tokio::sync::watch;
use tonic::Status;

/// What a worker knows of its own process and listeners.
pub trait WorkerInfo: Send + Sync {
    fn status(&self) -> GetStatusResponse;

    /// Returns the console's origin, or None if this worker serves no console.
    fn console_address(&self) -> Option<String>;

    /// Returns the base address of the API over HTTP, or None if that is not served.
    fn http_address(&self) -> Option<String>;

    /// Whether it listens for the webhooks of channels and triggers.
    fn receives_webhooks(&self) -> bool;
}

/// A run's histories, oldest first. Each is encoded only when it is taken, since it may be large.
pub type HistoriesAsJson = Box<dyn ExactSizeIterator<Item = Result<String, Status>> + Send>;

#[derive(Default)]
pub struct ScheduleState {
    pub paused: bool,
    pub next_at: Option<Timestamp>,
}

/// The requests to Temporal that do not go through the outbox.
#[tonic::async_trait]
pub trait TemporalAccess: Send + Sync {
    fn address(&self) -> &str;

    /// The value says why Temporal cannot be reached, and is None while it can.
    fn outages(&self) -> watch::Receiver<Option<String>>;

    async fn is_workflow_open(&self, workflow_id: String) -> Result<bool, Status>;

    async fn histories_as_json(&self, run: RunId) -> Result<HistoriesAsJson, Status>;

    /// Returns None if Temporal has no schedule for this resource.
    async fn schedule_state(&self, resource_id: &str) -> Result<Option<ScheduleState>, Status>;

    async fn set_schedule_paused(&self, resource_id: &str, paused: bool, by: &str) -> Result<(), Status>;
}
