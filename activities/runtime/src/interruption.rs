//! Why an activity can end without its result, and which errors of the lower crates mean what.

use std::time::Duration;

use abide_proto::{
    failure::{Code, Failure},
    id::{HostId, RunId},
};
use abide_store::Store;

/// Why an activity ends without its result.
#[derive(Clone)]
pub enum Interruption {
    Elsewhere(HostId),
    Failed(Failure),
    Stopped,
    /// The store cannot be used, as when the disk is full. The activity is tried until that is over.
    StoreDown(String),
    /// Temporal is to try again. The label goes into history, so it is fixed text.
    Retry {
        label: &'static str,
        after: Duration,
    },
}

pub type Result<T, E = Interruption> = std::result::Result<T, E>;

impl Interruption {
    /// Ends the attempt of a keyed write until its next send is due, so that the wait holds no slot and delays no drain.
    pub fn resend_after(wait: Duration) -> Self {
        Self::Retry { label: "AWAITING_RESEND", after: wait }
    }
}

impl From<Failure> for Interruption {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

impl From<abide_store::Error> for Interruption {
    fn from(error: abide_store::Error) -> Self {
        use abide_store::Error::*;
        match error {
            Stopped => Self::Stopped,
            Fenced => Self::Retry { label: "RUN_MOVED", after: Duration::from_millis(1) },
            // A worker with another store shares the namespace. The run's own worker will get a later attempt.
            NotFound(_) => {
                tracing::warn!(%error, "an activity is left to another worker; give each home a namespace of its own");
                Self::Retry { label: "NOT_IN_THIS_STORE", after: Duration::from_millis(200) }
            }
            Corrupt(_) | WrongKey => {
                Self::Failed(Code::StoreDamaged.because(format!("{error}, and then run `abide recover`")))
            }
            Refused(_) | Denied(_) | Peer(_) | Migration(_) => Self::Failed(Code::Internal.because(error.to_string())),
            TooManyRuns(why) => Self::Failed(Code::BudgetExceeded.because(why)),
            Unreachable(_) => Self::Retry { label: "SANDBOX_LOST", after: Duration::from_millis(200) },
            Database(_) | Objects(_) | Copy(_) => Self::StoreDown(error.to_string()),
        }
    }
}

impl From<abide_workspace::Error> for Interruption {
    fn from(error: abide_workspace::Error) -> Self {
        match error {
            abide_workspace::Error::Store(error) => error.into(),
            abide_workspace::Error::Failed(failure) => failure.into(),
            abide_workspace::Error::Refused(why) => Code::WorkspaceUnavailable.because(why).into(),
        }
    }
}

/// Gives up on the work when the run is told to stop.
pub async fn unless_stopped<T>(store: &Store, run: RunId, work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::select! {
        biased;
        () = store.stopped(run) => Err(Interruption::Stopped),
        result = work => result,
    }
}
