//! Lists runs, and controls one.

use abide_api::{ControlRunRequest, GetHistoryRequest, GetHistoryResponse, ListRunsRequest, Run};
use abide_proto::{id::RunId, run::RunState};
use abide_runs::RunCommand;
use abide_store::RunFilter;
use futures::{StreamExt, stream::BoxStream};
use tonic::Status;

use super::{Api, Result, page_size, parse};

impl Api {
    pub(super) async fn run(&self, run: RunId) -> Result<Option<Run>> {
        Ok(Some(self.store.run(run).await?.into()))
    }

    pub(super) async fn list_runs(&self, request: ListRunsRequest) -> Result<Vec<Run>> {
        let limit = page_size(request.limit)?;
        let session = match &request.session {
            Some(prefix) => Some(self.store.find_session(&request.org, prefix).await?),
            None => None,
        };
        let state = request.state.as_deref().map(|state| parse::<RunState>("state", state)).transpose()?;
        let before = match &request.before {
            Some(prefix) => Some(self.store.find_run(&request.org, prefix).await?),
            None => None,
        };
        let filter = RunFilter { state, session, children: request.children, before, limit };
        let runs = self.store.runs(&request.org, filter).await?;
        Ok(runs.into_iter().map(Into::into).collect())
    }

    pub(super) async fn control(
        &self,
        ControlRunRequest { org, run, command, message }: ControlRunRequest,
    ) -> Result<RunId> {
        let run = self.store.find_run(&org, &run).await?;
        let parsed = RunCommand::parse(&command, message)?;
        if let Some(caller) = self.runs.identity_used_by(run, &parsed).await? {
            self.require_identity(&caller, "steering a run that acts for somebody else")?;
        }
        self.runs.control(run, parsed, &self.bearer.name).await?;
        self.bearer.set_audit_subject(format!("{command} {run}"));
        Ok(run)
    }

    pub(super) async fn histories(
        &self,
        request: GetHistoryRequest,
    ) -> Result<BoxStream<'static, Result<GetHistoryResponse, Status>>> {
        let run = self.store.find_run(&request.org, &request.run).await?;
        let histories =
            self.temporal.histories_as_json(run).await.map_err(|cause| self.temporal_unreachable(&cause))?;
        if histories.len() == 0 {
            return Err(Status::not_found(format!(
                "Temporal has no history of run {run}: it has not started, or retention has removed it"
            ))
            .into());
        }
        let responses = histories.map(|json| json.map(|history_json| GetHistoryResponse { history_json }));
        Ok(futures::stream::iter(responses).boxed())
    }
}
