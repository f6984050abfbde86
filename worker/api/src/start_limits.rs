//! What an end user, or a token that is limited to agents or environments, may ask of a new run.

use abide_api::StartRunRequest;
use abide_proto::{access::Token, actor::END_USER_KEY, id::RunId};
use abide_runs::{Conversation, StartRequest};
use abide_store::Findable;
use serde_json::json;
use tonic::{Code, Status};

use super::{Api, HandlerError, Result};

/// Refuses whatever an end user sets besides the agent, the session, and the message with its files.
pub(super) fn refuse_settings(request: &StartRunRequest) -> Result<(), Status> {
    // No field is left out here, so that a new one has to be decided on.
    let StartRunRequest {
        org: _,
        name: _,
        input: _,
        kind: _,
        message: _,
        attachments: _,
        session: _,
        session_key: _,
        request_id: _,
        model,
        values,
        approve_all,
        unattended,
        session_metadata,
        session_name,
        context_from,
        fork,
        workspace,
        skills,
        plan,
    } = request;
    let settings = [
        ("model", model.is_some()),
        ("values", values.as_ref().is_some_and(|values| *values != Default::default())),
        ("approve_all", *approve_all),
        ("unattended", *unattended),
        ("session_metadata", !session_metadata.is_empty()),
        ("session_name", session_name.is_some()),
        ("context_from", context_from.is_some()),
        ("fork", fork.is_some()),
        ("workspace", !workspace.is_empty()),
        ("skills", !skills.is_empty()),
        ("plan", *plan),
    ];
    match settings.into_iter().find(|(_, is_set)| *is_set) {
        Some((name, _)) => Err(Status::permission_denied(format!("an end user cannot set `{name}`"))),
        None => Ok(()),
    }
}

impl Api {
    /// Starts the run, if the token's limits allow it.
    pub(super) async fn start_within_limits(&self, mut start: StartRequest) -> Result<RunId> {
        self.bearer.require_agents(std::slice::from_ref(&start.name))?;
        self.bearer.require_environments(&start.values.environments)?;
        // A run keeps the environments of its conversation's earlier runs.
        match &start.conversation {
            Conversation::Continued(session) if self.bearer.has_environment_limit() => {
                self.bearer.require_environments(&self.store.latest_run_spec(*session).await?.environments)?;
            }
            Conversation::Forked(fork) => self.require_environments_of(fork.of).await?,
            _ => {}
        }
        if let Some(token) = self.bearer.end_user() {
            return self.start_for_end_user(token, start).await;
        }
        let reach = self.bearer.reach();
        if reach.is_limited() {
            self.refuse_reused_request_id(&start).await?;
        }
        if reach.is_limited()
            && let Some(prefix) = &mut start.context_from
        {
            *prefix = match self.store.find_within(&start.org, &reach, Findable::Run, prefix).await {
                Err(abide_store::Error::NotFound(_)) => {
                    self.store.find_within(&start.org, &reach, Findable::Session, prefix).await?
                }
                run => run?,
            };
        }
        Ok(self.runs.start(start).await?)
    }

    /// Whoever speaks to a run can have it use its environments.
    pub(super) async fn require_environments_of(&self, run: RunId) -> Result<()> {
        if self.bearer.has_environment_limit() {
            self.bearer.require_environments(&self.store.run_spec(run).await?.environments)?;
        }
        Ok(())
    }

    /// Whoever decides for a run lets it use its environments. One that only a workflow's task names does not count.
    pub(super) async fn require_environments_to_decide(&self, run: RunId) -> Result<()> {
        if self.bearer.has_environment_limit() {
            self.require_environments_of(self.store.ownership(run).await?.root).await?;
        }
        Ok(())
    }

    /// The store's own refusal names the earlier run, which may be out of the token's reach.
    async fn refuse_reused_request_id(&self, start: &StartRequest) -> Result<()> {
        let Some(request) = &start.idempotency_key else { return Ok(()) };
        match self.store.run_of_request(&start.org, request).await {
            Ok(_) => Ok(()),
            Err(abide_store::Error::Refused(_)) => {
                Err(Status::already_exists("this request id has been used for another run").into())
            }
            Err(error) => Err(error.into()),
        }
    }

    async fn start_for_end_user(&self, token: &Token, mut start: StartRequest) -> Result<RunId> {
        // The errors of the start below are hidden from them, and this is one that they can mend.
        abide_runs::check_attachments(&start.inputs.attachments)?;
        start.values.environments.clone_from(&token.environments);
        start.session_metadata.clone_from(&token.metadata);
        start.session_metadata.insert(END_USER_KEY.into(), token.person.clone());
        start.end_user_budget = token.budget;
        if let Some(request) = &mut start.idempotency_key {
            // Request ids are unique in the organisation, and nobody must be able to take or to find another person's.
            request.0 = self.store.keyed_digest(&json!([self.bearer.name, request.0])).to_string();
        }
        self.refuse_reused_request_id(&start).await?;
        // The gate hides the message of a failed precondition. These others would name documents, variables or paths.
        self.runs.start(start).await.map_err(|error| match HandlerError::from(error).0 {
            status if matches!(status.code(), Code::NotFound | Code::InvalidArgument) => {
                Status::failed_precondition(status.message()).into()
            }
            status => status.into(),
        })
    }
}
