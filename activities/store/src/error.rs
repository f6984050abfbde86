//! Turns the errors of the database drivers and of the blob store into the store's own.

use abide_proto::{
    id::RunId,
    store_error::{BackendFailure, StoreError},
};

use crate::sql::DriverError;

pub(crate) fn database_error(error: impl Into<DriverError>) -> StoreError {
    let error = error.into();
    if error.is_unstorable() {
        return StoreError::Refused(format!("a value cannot be stored: {error}"));
    }
    let is_transient = error.is_outage();
    let advice = match error {
        DriverError::Sqlite(_) if is_transient => "another process keeps it locked",
        _ if is_transient => "check that its server runs, and takes writes",
        _ => "check that its disk has room, and can be written to",
    };
    StoreError::Database(BackendFailure { message: format!("the store failed ({error}); {advice}"), is_transient })
}

pub(crate) fn blob_error(error: object_store::Error) -> StoreError {
    let advice = "check that it can be reached, has room, and can be written to";
    StoreError::Objects(BackendFailure {
        message: format!("the blob store failed ({error}); {advice}"),
        is_transient: matches!(error, object_store::Error::Generic { store: "S3", .. }),
    })
}

pub(crate) fn unknown_run(run: RunId) -> StoreError {
    StoreError::NotFound(format!("this store has no run {run}"))
}
