//! Lists runs, and controls one.

use abide_api::{
    ControlRunRequest, Convert, GetHistoryRequest, GetHistoryResponse, ListRunsRequest, ListRunsResponse, Page, Run,
};
use abide_proto::{id::RunId, names::slugify, run::RunState};
use abide_rules::tags::{MAX_METADATA_KEYS, metadata_key};
use abide_runs::RunCommand;
use abide_store::RunFilter;
use futures::{StreamExt, stream::BoxStream};
use tonic::Status;

use super::{Api, Result, parse};

impl Api {
    pub(super) async fn run(&self, run: RunId) -> Result<Option<Run>> {
        Ok(Some(self.shown_run(self.store.run(run).await?).into()))
    }

    pub(super) async fn list_runs(&self, request: ListRunsRequest) -> Result<ListRunsResponse> {
        let page = Page::read("runs", request.limit, request.cursor.as_deref())?;
        // An end user is shown neither, and could otherwise find them out by guessing.
        if self.bearer.end_user().is_some() && (request.reason.is_some() || !request.metadata.is_empty()) {
            return Err(Status::permission_denied("an end user cannot filter by reason or by metadata").into());
        }
        let session = match &request.session {
            Some(prefix) => Some(self.store.find_session(&request.org, prefix).await?),
            None => None,
        };
        let reason = request.reason.map(|code| parse("failure code", &code.to_uppercase()));
        let filter = RunFilter {
            state: request.state.as_deref().map(|state| parse::<RunState>("state", state)).transpose()?,
            session,
            agent: request.agent.as_deref().map(slugify),
            reason: reason.transpose()?,
            metadata: request.metadata.into_iter().map(|(key, value)| (metadata_key(&key).to_owned(), value)).collect(),
            since: Convert::from_api(request.since).map_err(|error| error.in_request("since"))?,
            until: Convert::from_api(request.until).map_err(|error| error.in_request("until"))?,
            children: request.children,
            reach: self.bearer.reach(),
            after: page.after,
            limit: page.fetch_limit(),
        };
        if filter.metadata.len() > MAX_METADATA_KEYS {
            return Err(
                Status::invalid_argument(format!("a filter may have {MAX_METADATA_KEYS} keys of metadata")).into()
            );
        }
        let (runs, next_cursor) =
            page.cut(self.store.runs(&request.org, filter).await?, |run| (run.created_at, run.id));
        Ok(ListRunsResponse { runs: runs.into_iter().map(|run| self.shown_run(run).into()).collect(), next_cursor })
    }

    pub(super) async fn control(
        &self,
        ControlRunRequest { org, run, command, message }: ControlRunRequest,
    ) -> Result<RunId> {
        let run = self.store.find_run(&org, &run).await?;
        let parsed = RunCommand::parse(&command, message)?;
        if self.bearer.end_user().is_some() && parsed != RunCommand::Cancel {
            return Err(
                Status::permission_denied(format!("an end user can cancel a run, and cannot {command} it")).into()
            );
        }
        self.require_control(&org, run, "controlling").await?;
        if let Some(caller) = self.runs.identity_used_by(run, &parsed).await? {
            self.require_environments_of(run).await?;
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
        let responses =
            histories.map(|json| json.map(|text| GetHistoryResponse { history: Some(abide_api::Json { text }) }));
        Ok(futures::stream::iter(responses).boxed())
    }
}
