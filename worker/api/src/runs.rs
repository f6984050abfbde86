//! Lists runs, and controls one.

use abide_api::{ControlRunRequest, GetHistoryRequest, GetHistoryResponse, ListRunsRequest, Run};
use abide_proto::{id::RunId, run::RunState};
use abide_store::{Error, RunFilter};
use futures::{StreamExt, stream::BoxStream};
use tonic::Status;

use super::{Api, Result, page_size, parse, start::MAX_INPUT_BYTES};
use crate::history;

impl Api {
    pub(super) async fn run(&self, run: RunId) -> Result<Option<Run>> {
        Ok(Some(self.store.run(run).await?.into()))
    }

    pub(super) async fn runs(&self, request: ListRunsRequest) -> Result<Vec<Run>> {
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
        let (store, by) = (&self.store, &self.bearer.name);
        let run = store.find_run(&org, &run).await?;
        match command.as_str() {
            "pause" => store.pause(run, by).await,
            "resume" => store.resume(run, by).await,
            "cancel" => store.cancel(run, by).await,
            "terminate" => store.terminate(run, by).await,
            "steer" if message.trim().is_empty() || message.len() > MAX_INPUT_BYTES => {
                return Err(Status::invalid_argument("the message must hold some text, and at most 4 MiB").into());
            }
            "steer" => match store.brief(run).await {
                Ok(brief) => {
                    self.require_identity(&brief.caller, "steering a run that acts for somebody else")?;
                    store.steer(run, brief.variables.mask(&self.providers.values).text(&message), by).await
                }
                Err(Error::Stopped) => Err(Error::Refused(format!("run {run} has already ended"))),
                Err(error) => Err(error),
            },
            _ => {
                return Err(
                    Status::invalid_argument("the command must be pause, resume, steer, cancel or terminate").into()
                );
            }
        }?;
        self.bearer.acts_on(format!("{command} {run}"));
        Ok(run)
    }

    pub(super) async fn histories(
        &self,
        request: GetHistoryRequest,
    ) -> Result<BoxStream<'static, Result<GetHistoryResponse, Status>>> {
        let run = self.store.find_run(&request.org, &request.run).await?;
        let histories = self.temporal.histories(run).await.map_err(|cause| self.unreachable(&cause))?;
        if histories.is_empty() {
            return Err(Status::not_found(format!(
                "Temporal has no history of run {run}: it has not started, or retention has removed it"
            ))
            .into());
        }
        let encode = |found| {
            history::to_json(&found)
                .map(|history_json| GetHistoryResponse { history_json })
                .map_err(|error| Status::internal(error.to_string()))
        };
        Ok(futures::stream::iter(histories).map(encode).boxed())
    }
}
