//! Checks and converts the requests to start a run and to recover one.

use abide_api::{RecoverRunRequest, StartRunRequest, WorkspaceEntry, workspace_entry::Origin};
use abide_proto::{
    access::Permission,
    caller::Caller,
    id::{Digest, RunId, SessionId},
    names::slugify,
};
use abide_runs::{Attachment, Conversation, RequestedEntry, RequestedInputs, RequestedSource, StartRequest};
use abide_store::Fork;
use prost::Message;
use serde_json::{Value, json};
use tonic::Status;

use super::{Api, Result, given_values, kind, start_limits::refuse_settings};

const MAX_REQUEST_ID_BYTES: usize = 256;

impl Api {
    pub(super) async fn start(&self, mut request: StartRunRequest) -> Result<RunId> {
        move_input_into_message(&mut request)?;
        if request.name.is_empty() {
            request.name = self.agent_of_session(&request).await?;
        }
        if self.bearer.end_user().is_some() {
            refuse_settings(&request)?;
        }
        check(&request)?;
        if request.approve_all {
            self.bearer.require(Permission::Approve, "--approve-all")?;
        }
        if Caller::is_claimed_in(&request.session_metadata) {
            self.bearer.require(Permission::Channel, "metadata that names a channel's sender or an end user")?;
        }
        let store = &self.store;
        let org = request.org.as_str();
        let keyed = match &request.session_key {
            Some(key) => Some(self.keyed_session(org, &request.name, key).await?),
            None => None,
        };
        let keyed_id = keyed.map(|keyed| keyed.id);
        let session = match &request.session {
            Some(prefix) => Some(store.find_session(org, prefix).await?),
            None => keyed.filter(|keyed| keyed.exists).map(|keyed| keyed.id),
        };
        let fork = match &request.fork {
            Some(fork) => Some(Fork { of: store.find_run(org, &fork.run).await?, step: fork.step }),
            None => None,
        };
        if let Some(session) = session {
            self.require_identity(&store.caller(session).await?, "going on with somebody else's session")?;
        }
        // A fork belongs to whoever makes it, but it keeps the sender.
        if let Some(fork) = &fork
            && store.caller(store.run(fork.of).await?.session).await?.sender().is_some()
        {
            self.bearer.require(Permission::Channel, "forking the run of a channel's sender or of an end user")?;
        }

        let idempotency_key = request
            .request_id
            .clone()
            // A chat's client chooses the ids of its messages, and keeps them apart only within that chat.
            .map(|id| if let Some(session) = keyed_id { format!("{session}/{id}") } else { id })
            .map(|id| (id, store.keyed_digest(&input_of_request(&request, session.or(keyed_id), fork.as_ref()))));
        let conversation = match (fork, session) {
            (Some(fork), _) => Conversation::Forked(fork),
            (None, Some(session)) => Conversation::Continued(session),
            (None, None) if let Some(id) = keyed_id => Conversation::NewWithId(id),
            (None, None) => Conversation::New { kind: request.kind.as_deref().map(kind).transpose()? },
        };
        let attachments =
            request.attachments.into_iter().map(|file| Attachment { name: file.path, content: file.content });
        let start = StartRequest {
            end_user_budget: None,
            org: request.org,
            name: request.name,
            conversation,
            idempotency_key,
            message: request.message,
            model: request.model,
            values: given_values(request.values),
            inputs: RequestedInputs {
                workspace: request.workspace.into_iter().map(requested_entry).collect(),
                attachments: attachments.collect(),
                skills: request.skills,
                plan_mode: request.plan,
            },
            approve_all: request.approve_all,
            unattended: request.unattended,
            session_name: request.session_name,
            session_metadata: request.session_metadata,
            context_from: request.context_from,
            by: self.bearer.name.clone(),
        };
        Box::pin(self.start_within_limits(start)).await
    }

    async fn agent_of_session(&self, request: &StartRunRequest) -> Result<String> {
        let Some(prefix) = &request.session else {
            return Err(Status::invalid_argument("`name` must name the agent or the workflow to run").into());
        };
        Ok(self.store.session(self.store.find_session(&request.org, prefix).await?).await?.agent)
    }

    pub(super) async fn recover(&self, request: RecoverRunRequest) -> Result<RunId> {
        let run = self.runs.find_run_to_recover(&request.org, &request.run).await?;
        self.require_identity(&self.store.caller(run.session).await?, "recovering somebody else's run")?;
        self.require_control(&request.org, run.id, "recovering").await?;
        let run_spec = self.store.run_spec(run.id).await?;
        self.bearer.require_environments(&run_spec.environments)?;
        if let Some(values) = &request.values {
            self.bearer.require_environments(&values.environments)?;
        }
        if run_spec.approve_all {
            self.bearer.require(Permission::Approve, "recovering a run that has --approve-all")?;
        }
        self.runs.recover(&run, &run_spec, given_values(request.values), &self.bearer.name).await?;
        Ok(run.id)
    }
}

/// Returns what has to be the same when a request id is used again. Its digest is stored, so its form must not change.
fn input_of_request(request: &StartRunRequest, session: Option<SessionId>, fork: Option<&Fork>) -> Value {
    let values = request.values.clone().unwrap_or_default();
    let attached: Vec<_> =
        request.attachments.iter().map(|file| (&file.path, Digest::of_bytes(&file.content))).collect();
    let workspace: Vec<_> = request.workspace.iter().map(|entry| hex::encode(entry.encode_to_vec())).collect();
    let flags = json!([
        request.model,
        values.environments,
        values.explicit,
        request.approve_all,
        request.unattended,
        request.session_metadata,
        request.context_from,
        workspace,
        attached,
        request.skills,
        request.plan,
        request.kind
    ]);
    json!([slugify(&request.name), request.message, session, flags, fork.map(|fork| (fork.of, fork.step))])
}

fn requested_entry(WorkspaceEntry { name, origin, branch }: WorkspaceEntry) -> RequestedEntry {
    let source = origin.map(|origin| match origin {
        Origin::Folder(folder) => RequestedSource::Folder(folder),
        Origin::GitUrl(url) => RequestedSource::Git { url, branch },
    });
    RequestedEntry { name, source }
}

/// A workflow reads a message as JSON if it can, so its input only has to be checked.
fn move_input_into_message(request: &mut StartRunRequest) -> Result<(), Status> {
    let Some(input) = request.input.take() else { return Ok(()) };
    if request.message.is_some() {
        return Err(Status::invalid_argument("a run takes a message or an input, and not both"));
    }
    if let Err(error) = serde_json::from_str::<Value>(&input.text) {
        return Err(Status::invalid_argument(format!("the input is not JSON: {error}")));
    }
    request.message = Some(input.text);
    Ok(())
}

/// Refuses fields that are too large, or that do not go together.
fn check(request: &StartRunRequest) -> Result<()> {
    if let Some(message) = &request.message {
        abide_runs::check_message(message)?;
    }
    let metadata_bytes: usize = request.session_metadata.iter().map(|(key, value)| key.len() + value.len()).sum();
    let is_bare_fork = request.fork.is_some() && request.message.is_none();
    let beginnings =
        [request.session.is_some(), request.fork.is_some(), request.context_from.is_some() || metadata_bytes > 0];
    let fault = if request.request_id.as_ref().is_some_and(|id| id.is_empty() || id.len() > MAX_REQUEST_ID_BYTES) {
        "a request id must have 1 to 256 bytes"
    } else if metadata_bytes > abide_runs::MAX_METADATA_BYTES {
        "a session's metadata may have at most 16 KiB"
    } else if request.session_metadata.len() > abide_rules::tags::MAX_METADATA_KEYS {
        "a session's metadata may have at most 64 keys"
    } else if is_bare_fork && !request.attachments.is_empty() {
        "a fork takes attachments only with a message"
    } else if request.session_key.is_some() && (request.session.is_some() || request.fork.is_some()) {
        "a session key names the session, so it goes with neither a session's id nor a fork"
    } else if beginnings.iter().filter(|given| **given).count() > 1 {
        "only a new session that is no fork takes metadata, or the context of another"
    } else {
        return Ok(());
    };
    Err(Status::invalid_argument(fault).into())
}
