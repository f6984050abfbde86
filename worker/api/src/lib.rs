//! The gRPC service. It answers from the store, and leaves Temporal to the outbox, but for schedules and histories.

mod access;
mod admin;
mod apply;
mod channels;
mod documents;
mod former_numbers;
mod inbox;
mod launcher;
mod peers;
mod plugins;
mod recording;
mod records;
mod recovery;
mod review;
mod runs;
mod schedules;
mod servers;
mod service;
mod setting;
mod sign_ins;
mod start;
mod watch;

use std::{str::FromStr, sync::Arc};

use abide_api::GetStatusResponse;
use abide_documents::{Kind, Notify, variables};
use abide_proto::{access::Permission, caller::Caller};
use abide_store::Store;
pub use access::{Bearer, Gate};
use tokio_util::sync::CancellationToken;
use tonic::Status;

use crate::{
    local::{dev_server::DevServer, home::Home},
    serve::{ConsoleConfig, Temporal},
};

#[derive(Clone)]
pub struct Api {
    pub store: Store,
    pub temporal: Temporal,
    pub home: Home,
    pub bearer: Bearer,
    pub providers: variables::Providers,
    /// The worker's own, beside each agent's.
    pub notify: Option<Notify>,
    pub allow_commands: bool,
    pub executor: Arc<dyn abide_executor::Executor>,
    pub grounds: abide_workspace::WorkspaceRoot,
    pub activities: abide_activities::Activities,
    pub logins: Arc<servers::Logins>,
    pub background: bool,
    pub api_address: Option<String>,
    pub metrics_address: Option<String>,
    pub webhooks_address: Option<String>,
    pub console: Arc<ConsoleConfig>,
    pub temporal_ui: Option<String>,
    pub stopping: CancellationToken,
}

/// What `?` makes of a status, and of the store's errors.
enum Refusal {
    Status(Status),
    Store(abide_store::Error),
}

type Result<T, E = Refusal> = std::result::Result<T, E>;

impl From<abide_store::Error> for Refusal {
    fn from(error: abide_store::Error) -> Self {
        Self::Store(error)
    }
}

impl From<Status> for Refusal {
    fn from(status: Status) -> Self {
        Self::Status(status)
    }
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Status(status) => status,
            Refusal::Store(error) => status(error),
        }
    }
}

fn status(error: abide_store::Error) -> Status {
    match error {
        abide_store::Error::NotFound(message) => Status::not_found(message),
        abide_store::Error::Refused(message) => Status::failed_precondition(message),
        abide_store::Error::Rebuffed(rebuff) => abide_api::status_of_peer_error(rebuff),
        passing if passing.is_transient() => Status::unavailable(passing.to_string()),
        other => Status::internal(other.to_string()),
    }
}

fn parse<T: FromStr>(what: &str, text: &str) -> Result<T, Status> {
    text.parse().map_err(|_| Status::invalid_argument(format!("`{text}` is not a {what}")))
}

fn kind(text: &str) -> Result<Kind, Status> {
    text.parse().map_err(Status::invalid_argument)
}

fn page_size(limit: u32) -> Result<u32, Status> {
    Some(limit)
        .filter(|limit| (1..=1000).contains(limit))
        .ok_or(Status::invalid_argument("the limit must be from 1 to 1000"))
}

impl Api {
    fn unreachable(&self, cause: &Status) -> Status {
        Status::aborted(format!("cannot read from Temporal at {}: {}", self.temporal.address, cause.message()))
    }

    fn status(&self) -> GetStatusResponse {
        let dev_server = DevServer(&self.home).running().ok().flatten().filter(|_| self.temporal.is_dev_server());
        GetStatusResponse {
            pid: std::process::id(),
            version: env!("CARGO_PKG_VERSION").into(),
            build: crate::build_id(),
            temporal_address: self.temporal.address.clone(),
            temporal_namespace: self.temporal.namespace.clone(),
            temporal_ui: (self.temporal_ui.clone())
                .or(dev_server.map(|server| format!("http://127.0.0.1:{}", server.ui_port))),
            dev_server_pid: dev_server.map(|server| server.pid),
            outage: self.temporal.outages().borrow().clone().or(self.activities.store_trouble().borrow().clone()),
            background: self.background,
            api_address: self.api_address.clone(),
            metrics_address: self.metrics_address.clone(),
            webhooks_address: self.webhooks_address.clone(),
            console_address: self.console.address(&self.home),
        }
    }

    /// MCP servers take a run for the one whose session it is.
    fn require_identity(&self, caller: &Caller, what: &str) -> Result<(), Status> {
        if caller.is_person(&self.bearer.name) { Ok(()) } else { self.bearer.require(Permission::Channel, what) }
    }
}
