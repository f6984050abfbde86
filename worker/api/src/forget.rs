//! Erases a customer.

use abide_api::{ForgetRequest, ForgetResponse};
use abide_runs::{ErasureReport, ErasureRequest};
use tonic::Status;

use super::{Api, Result};

impl Api {
    pub(super) async fn forget(self, request: ForgetRequest) -> Result<ForgetResponse> {
        let bearer = self.bearer.clone();
        // A task of its own goes on if the caller leaves.
        let erasure = tokio::spawn(async move {
            let ForgetRequest { org, metadata, confirm } = request;
            let request = ErasureRequest { org: &org, metadata, is_confirmed: confirm, by: &self.bearer.name };
            let remove_sandboxes = async {
                let Some(sandboxes) = self.activities.sandboxes() else { return Ok(()) };
                sandboxes.remove_leaked().await.map_err(|error| error.to_string())
            };
            Box::pin(self.runs.forget(request, remove_sandboxes)).await
        });
        let report = erasure.await.map_err(|_| Status::aborted("the erasure was interrupted; ask again"))??;
        let ErasureReport {
            erased,
            sessions,
            runs,
            live_runs,
            artifacts,
            records,
            logins,
            tokens,
            unknown_writes,
            audit_name,
        } = report;
        bearer.set_audit_subject(format!("{audit_name}: {sessions} sessions, {runs} runs, {records} records"));
        Ok(ForgetResponse {
            erased,
            sessions,
            runs,
            live_runs,
            artifacts,
            records,
            logins,
            tokens,
            unknown_writes,
            audit_name,
        })
    }
}
