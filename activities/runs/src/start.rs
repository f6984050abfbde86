//! Starts a run: in a new session, in one that goes on, or as a fork.

use abide_api as api;
use abide_api::StartRunRequest;
use abide_documents::{ApprovalMode, Kind, run_inputs::RunInputs, variables::Variables};
use abide_proto::{
    access::Permission,
    caller::Caller,
    id::{Digest, RunId},
    message::{Part, Role, clip, text_of},
    names::slugify,
};
use abide_rules::{plan::RunSpec, value_origins::ValueOrigins};
use abide_store::{Error, Fork, NewRun};
use prost::Message;
use serde_json::{Value, json};
use tonic::Status;

use super::{Api, Result, kind, setting::forked};

pub(super) const MAX_INPUT_BYTES: usize = 4 << 20;
const MAX_METADATA_BYTES: usize = 16 << 10;
const MAX_REQUEST_ID_BYTES: usize = 256;
const MAX_DIGEST_CHARS: usize = 12_000;
const DEFAULT_MESSAGE: &str = "Follow your instructions.";

impl Api {
    pub(super) async fn start(&self, request: StartRunRequest) -> Result<RunId> {
        check(&request)?;
        if request.approve_all {
            self.bearer.require(Permission::Approve, "--approve-all")?;
        }
        if Caller::is_claimed_in(&request.session_metadata) {
            self.bearer.require(Permission::Channel, "metadata that names a channel's sender")?;
        }
        let StartRunRequest { agent, message, model, approve_all, unattended, session_metadata, context_from, .. } =
            request.clone();
        let (store, org, values) = (&self.store, request.org.as_str(), request.values.clone().unwrap_or_default());
        let session = match &request.session {
            Some(prefix) => Some(store.find_session(org, prefix).await?),
            None => None,
        };
        let fork = match &request.fork {
            Some(fork) => Some(Fork { of: store.find_run(org, &fork.run).await?, step: fork.step }),
            None => None,
        };
        if let Some(session) = session {
            self.require_identity(&store.caller(session).await?, "going on with somebody else's session")?;
        }
        // A fork is its maker's, but keeps the sender.
        if let Some(fork) = &fork
            && store.caller(store.run(fork.of).await?.session).await?.sender().is_some()
        {
            self.bearer.require(Permission::Channel, "forking the run of a channel's sender")?;
        }
        let input = || {
            let attached: Vec<_> =
                request.attachments.iter().map(|file| (&file.path, Digest::of_bytes(&file.content))).collect();
            let workspace: Vec<_> = request.workspace.iter().map(|entry| hex::encode(entry.encode_to_vec())).collect();
            let flags = json!([
                model,
                values.environments,
                values.explicit,
                approve_all,
                unattended,
                session_metadata,
                context_from,
                workspace,
                attached,
                request.skills,
                request.plan,
                request.kind
            ]);
            store.keyed_digest(&json!([
                slugify(&agent),
                message,
                session,
                flags,
                fork.as_ref().map(|fork| (fork.of, fork.step))
            ]))
        };
        let key = request.request_id.clone().map(|id| (id, input()));
        // Before anything is looked up, since the agent may be gone by now.
        if let Some(key) = &key
            && let Some(run) = store.requested(org, key).await?
        {
            return Ok(run);
        }

        let (pin, variables) = match (&fork, session) {
            (Some(fork), _) => {
                let source = store.pin(fork.of).await?;
                require_own_agent(&source, "forked")?;
                let source_session = store.run(fork.of).await?.session;
                let origins = store.session_value_origins(source_session, Some(fork.of), &source).await?;
                let setting = self.setting(&request, forked(source.setting)).await?;
                self.pin_again(org, &agent, &origins, model.or(source.model), values, setting).await?
            }
            (None, Some(session)) => {
                let last = store.latest_pin(session).await?;
                require_own_agent(&last, "continued")?;
                let origins = store.session_value_origins(session, None, &last).await?;
                let setting = self.setting(&request, RunInputs { attachments: Vec::new(), ..last.setting }).await?;
                self.pin_again(org, &agent, &origins, model, values, setting).await?
            }
            (None, None) => {
                let wanted = request.kind.as_deref().map(kind).transpose()?;
                let resource = self.runnable(org, wanted, &agent).await?;
                self.pin(org, &resource, model, values, self.setting(&request, RunInputs::default()).await?).await?
            }
        };
        if pin.workflow.is_some()
            && (context_from.is_some() || request.plan || !request.attachments.is_empty() || !request.skills.is_empty())
        {
            return Err(Status::invalid_argument(
                "--attach, --skill, --plan and --context-from are for an agent; a workflow takes its input",
            )
            .into());
        }
        let unattended = unattended || pin.agent.spec.execution_config.approval_mode == ApprovalMode::Unattended;
        let context = match context_from {
            Some(prefix) => Some(self.digest(org, &prefix).await?),
            None => None,
        };
        let input =
            message.map(|text| text.parse().ok().filter(|_| pin.workflow.is_some()).unwrap_or(Value::String(text)));
        let message =
            if input.is_none() && fork.is_some() { String::new() } else { self.message(&pin, &variables, input) };
        let notify = self.targets(&pin, &variables)?;
        let (org, pin, by) = (org.into(), RunSpec { approve_all, unattended, ..pin }, self.bearer.name.clone());
        Ok(store
            .create_run(NewRun {
                org,
                session,
                request: key,
                images: request.attachments.iter().filter_map(|file| Part::image(&file.content)).collect(),
                session_metadata,
                session_name: request.session_name.clone(),
                context,
                fork,
                message,
                notify,
                pin,
                variables,
                by,
                parent: None,
                schedule: None,
                called_by: None,
                arrival: None,
                traceparent: abide_telemetry::traceparent(),
            })
            .await?)
    }

    /// As it is stored: for an agent text, and for a workflow JSON.
    pub(super) fn message(&self, pin: &RunSpec, variables: &Variables, input: Option<Value>) -> String {
        match (input.map(|input| variables.mask(&self.providers.values).json(&input)), &pin.workflow) {
            (Some(Value::String(text)), None) if !text.trim().is_empty() => text,
            (None | Some(Value::Null | Value::String(_)), None) => DEFAULT_MESSAGE.into(),
            (input, _) => input.unwrap_or(json!({})).to_string(),
        }
    }

    /// Pins an agent for a conversation that goes on, with the environments that it has had.
    async fn pin_again(
        &self,
        org: &str,
        agent: &str,
        origins: &ValueOrigins,
        model: Option<String>,
        mut values: api::Values,
        setting: RunInputs,
    ) -> Result<(RunSpec, Variables)> {
        values.environments = origins.environments_with(&values.environments);
        let resource = self.store.resource(org, Kind::Agent, agent).await?;
        let (mut pin, variables) = self.pin(org, &resource, model, values, setting).await?;
        origins.pass_on(&mut pin, &variables).map_err(Status::failed_precondition)?;
        Ok((pin, variables))
    }

    /// What was said in a session, without its calls.
    async fn digest(&self, org: &str, session_or_run: &str) -> Result<String> {
        let session = match self.store.find_run(org, session_or_run).await {
            Err(Error::NotFound(_)) => self.store.find_session(org, session_or_run).await?,
            run => self.store.run(run?).await?.session,
        };
        let (summarised, mut digest) = self.store.compaction(session).await?.unwrap_or_default();
        for message in self.store.messages(session, summarised).await? {
            match (&message.role, clip(text_of(&message.parts), MAX_DIGEST_CHARS / 4)) {
                (Role::User, text) => digest += &format!("\nuser: {text}"),
                (Role::Assistant { .. }, text) if !text.is_empty() => digest += &format!("\nassistant: {text}"),
                _ => {}
            }
        }
        Ok(clip(digest.trim().replace("</earlier_session>", ""), MAX_DIGEST_CHARS))
    }
}

pub(super) fn require_own_agent(pin: &RunSpec, done: &str) -> Result<(), Status> {
    let whose = if pin.workflow.is_some() {
        "a workflow"
    } else if pin.depth > 0 {
        "a sub-agent"
    } else {
        return Ok(());
    };
    Err(Status::failed_precondition(format!("the run of {whose} cannot be {done}; only an agent's own can")))
}

fn check(request: &StartRunRequest) -> Result<(), Status> {
    let metadata_bytes: usize = request.session_metadata.iter().map(|(key, value)| key.len() + value.len()).sum();
    let is_bare_fork = request.fork.is_some() && request.message.is_none();
    let beginnings =
        [request.session.is_some(), request.fork.is_some(), request.context_from.is_some() || metadata_bytes > 0];
    let fault = match () {
        () if request.message.as_ref().is_some_and(|text| text.trim().is_empty() || text.len() > MAX_INPUT_BYTES) => {
            "the message must hold some text, and at most 4 MiB"
        }
        () if request.request_id.as_ref().is_some_and(|id| id.is_empty() || id.len() > MAX_REQUEST_ID_BYTES) => {
            "a request id must have 1 to 256 bytes"
        }
        () if metadata_bytes > MAX_METADATA_BYTES => "a session's metadata may have at most 16 KiB",
        () if is_bare_fork && !request.attachments.is_empty() => "a fork takes attachments only with a message",
        () if beginnings.iter().filter(|given| **given).count() > 1 => {
            "only a new session that is no fork takes metadata, or the context of another"
        }
        () => return Ok(()),
    };
    Err(Status::invalid_argument(fault))
}
