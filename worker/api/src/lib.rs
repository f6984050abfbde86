//! The gRPC service. A handler checks access, converts its request, and calls a use case of `abide-runs` or reads the store.
//!
//! Changes reach Temporal through the store's outbox. Only schedules, histories and garbage collection ask it directly.

mod access;
mod admin;
mod apply;
mod bearer;
mod end_user_view;
mod forget;
mod inbox;
mod logins;
mod operations;
mod ownership;
mod peers;
mod plugins;
mod recording;
mod records;
mod resources;
mod review;
mod runs;
mod schedules;
mod servers;
mod service;
mod session_keys;
mod sessions;
mod sign_ins;
mod slack_clicks;
mod spending;
mod start;
mod start_limits;
mod tokens;
mod triggers;
mod watch;
mod worker;

use std::{str::FromStr, sync::Arc, time::Duration};

use abide_documents::Kind;
use abide_runs::{GivenValues, Runs};
use abide_store::Store;
pub use access::AuthorizingService;
pub use bearer::Bearer;
pub use logins::BrowserCallback;
use tokio_util::sync::CancellationToken;
use tonic::Status;
pub use worker::{HistoriesAsJson, ScheduleState, TemporalAccess, WorkerInfo};

/// What a handler works with. Each call gets a copy with its own `bearer`.
#[derive(Clone)]
pub struct Api {
    pub store: Store,
    pub runs: Runs,
    pub activities: abide_activities::Activities,
    pub temporal: Arc<dyn TemporalAccess>,
    pub worker: Arc<dyn WorkerInfo>,
    pub bearer: Bearer,
    pub executor: Arc<dyn abide_executor::Executor>,
    pub stopping: CancellationToken,
}

/// Why a handler has failed. It lets `?` take a status, an error of the store, or an error of a use case.
struct HandlerError(Status);

type Result<T, E = HandlerError> = std::result::Result<T, E>;

impl From<abide_store::Error> for HandlerError {
    fn from(error: abide_store::Error) -> Self {
        Self(status(error))
    }
}

impl From<abide_runs::Error> for HandlerError {
    fn from(error: abide_runs::Error) -> Self {
        Self(match error {
            abide_runs::Error::Invalid(message) => Status::invalid_argument(message),
            abide_runs::Error::Refused(message) => Status::failed_precondition(message),
            abide_runs::Error::NotFound(message) => Status::not_found(message),
            abide_runs::Error::Internal(message) => Status::internal(message),
            abide_runs::Error::Store(error) => status(error),
        })
    }
}

impl From<Status> for HandlerError {
    fn from(status: Status) -> Self {
        Self(status)
    }
}

impl From<HandlerError> for Status {
    fn from(error: HandlerError) -> Self {
        error.0
    }
}

fn status(error: abide_store::Error) -> Status {
    match error {
        abide_store::Error::NotFound(message) => Status::not_found(message),
        abide_store::Error::Refused(message) => Status::failed_precondition(message),
        abide_store::Error::Denied(message) => Status::permission_denied(message),
        abide_store::Error::TooManyRuns(message) => Status::resource_exhausted(message),
        abide_store::Error::Peer(error) => abide_api::status_of_peer_error(error),
        transient if transient.is_transient() => Status::unavailable(transient.to_string()),
        other => Status::internal(other.to_string()),
    }
}

fn parse<T: FromStr>(what: &str, text: &str) -> Result<T, Status> {
    text.parse().map_err(|_| Status::invalid_argument(format!("`{text}` is not a {what}")))
}

/// A longer time than a century would overflow the store's clock.
fn duration(seconds: u64) -> Duration {
    Duration::from_secs(seconds.min(100 * 365 * 24 * 3600))
}

fn kind(text: &str) -> Result<Kind, Status> {
    text.parse().map_err(Status::invalid_argument)
}

fn given_values(values: Option<abide_api::Values>) -> GivenValues {
    let abide_api::Values { environments, ambient, explicit } = values.unwrap_or_default();
    GivenValues { environments, ambient, explicit, inherited: None }
}

impl Api {
    fn temporal_unreachable(&self, cause: &Status) -> Status {
        Status::aborted(format!("cannot read from Temporal at {}: {}", self.temporal.address(), cause.message()))
    }
}
