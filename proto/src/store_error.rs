//! Why a read or a write of the store failed.
//!
//! It names no driver's type, so that a crate can declare what it needs of a store without depending on the store.

use crate::peer_error::PeerError;

pub type StoreResult<T, E = StoreError> = Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("{0}")]
    NotFound(String),
    /// The request cannot be met in the state that things are in.
    #[error("{0}")]
    Refused(String),
    /// The rules for approvers do not let this person decide.
    #[error("{0}")]
    Denied(String),
    /// A budget allows no further live run for now.
    #[error("{0}")]
    TooManyRuns(String),
    /// A peer's request cannot be met.
    #[error(transparent)]
    Peer(#[from] PeerError),
    #[error("the run was told to stop")]
    Stopped,
    #[error("the run has moved to another worker")]
    Fenced,
    #[error("the store holds damaged data ({0}); restore it from a backup")]
    Corrupt(String),
    #[error(
        "a secret in the store was encrypted with another key; restore the key file, or set ABIDE_SECRET_KEY to that key"
    )]
    WrongKey,
    #[error("{}", .0.message)]
    Database(BackendFailure),
    #[error("the database cannot be used by this version of abide: {0}")]
    Migration(String),
    #[error("{}", .0.message)]
    Objects(BackendFailure),
    #[error("a file cannot be copied to or from the store ({0}); check that the disk has room")]
    Copy(#[from] std::io::Error),
    /// A sandbox has lost its worker, or a worker its sandbox.
    #[error("{0}")]
    Unreachable(String),
}

/// What the database or the blob store has reported.
#[derive(Debug)]
pub struct BackendFailure {
    /// It names the cause, and says what to check.
    pub message: String,
    pub is_transient: bool,
}

impl StoreError {
    /// Whether the same request may well succeed in a moment, with nobody doing anything about it.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Database(failure) | Self::Objects(failure) => failure.is_transient,
            other => matches!(other, Self::Unreachable(_)),
        }
    }

    /// Whether the store is at fault and not the request, as in an outage or on a full disk.
    pub fn is_unavailable(&self) -> bool {
        matches!(self, Self::Database(_) | Self::Objects(_) | Self::Copy(_) | Self::Unreachable(_))
    }
}
