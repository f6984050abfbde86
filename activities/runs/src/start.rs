//! Starts the run that a person asks for: in a new session, in one that goes on, or as a fork.

use abide_documents::Kind;
use abide_proto::{
    id::{Digest, RunId, SessionId},
    message::{Role, clip, text_of},
    placeholders::Values,
    run_limits::SpendingCap,
};
use abide_rules::tags::metadata_with_context;
use abide_store::{Fork, RunLinks};
use serde_json::Value;

use crate::{
    Attachment, Error, GivenValues, RequestedInputs, Result, Runs, carry_over::CarriedOver, prepare::RunOptions,
};

const MAX_CONTEXT_CHARS: usize = 12_000;

pub struct StartRequest {
    pub org: String,
    /// The name of an agent or a workflow.
    pub name: String,
    pub conversation: Conversation,
    /// The caller's id for the request, and a digest of its input. Repeating both returns the same run.
    pub idempotency_key: Option<(String, Digest)>,
    pub message: Option<String>,
    pub model: Option<String>,
    pub values: GivenValues,
    pub inputs: RequestedInputs,
    pub approve_all: bool,
    pub unattended: bool,
    pub session_name: Option<String>,
    pub session_metadata: Values,
    /// The budget of the end user's token that asks for the run.
    pub end_user_budget: Option<SpendingCap>,
    /// A prefix of the id of a run or a session, whose messages the new session is told of.
    pub context_from: Option<String>,
    pub by: String,
}

/// The conversation that a run belongs to.
pub enum Conversation {
    /// Without a `kind`, the run is of whichever agent or workflow has the name.
    New {
        kind: Option<Kind>,
    },
    /// An agent's new session, whose id follows from the caller's key. Of two first runs, the later joins the earlier.
    NewWithId(SessionId),
    Continued(SessionId),
    Forked(Fork),
}

impl Runs {
    pub async fn start(&self, request: StartRequest) -> Result<RunId> {
        let org = request.org.as_str();
        // This comes before any document is looked up, since the agent may be gone by now.
        if let Some(key) = &request.idempotency_key
            && let Some(run) = self.store.run_of_request(org, key).await?
        {
            return Ok(run);
        }

        let (kind, carried_over) = match &request.conversation {
            Conversation::New { kind } => (*kind, CarriedOver::default()),
            Conversation::NewWithId(_) => (Some(Kind::Agent), CarriedOver::default()),
            Conversation::Continued(session) => (Some(Kind::Agent), self.carry_over_from_session(*session).await?),
            Conversation::Forked(fork) => (Some(Kind::Agent), self.carry_over_to_fork(fork.of).await?),
        };
        let resource = self.find_runnable(org, kind, &request.name).await?;
        let is_workflow = resource.document.kind() == Kind::Workflow;
        let input = request.message.as_ref().map(|text| {
            if is_workflow && let Ok(json) = text.parse::<Value>() { json } else { Value::String(text.clone()) }
        });
        let options = RunOptions {
            by: request.by,
            input,
            attachments: request.inputs.attachments.iter().filter_map(Attachment::to_part).collect(),
            has_no_message: matches!(request.conversation, Conversation::Forked(_)) && request.message.is_none(),
            model: request.model.or(carried_over.model),
            values: request.values,
            inputs: self.resolve_inputs(&request.inputs, carried_over.inputs).await?,
            approve_all: request.approve_all,
            unattended: request.unattended,
            earlier_values: carried_over.value_origins,
            ..RunOptions::default()
        };
        let run = self.prepare(org, &resource, options).await?;

        let RequestedInputs { attachments, skills, plan_mode, .. } = &request.inputs;
        if is_workflow
            && (request.context_from.is_some() || *plan_mode || !attachments.is_empty() || !skills.is_empty())
        {
            return Err(Error::invalid(
                "--attach, --skill, --plan and --context-from are for an agent; a workflow takes its input",
            ));
        }
        let mut links = RunLinks {
            request: request.idempotency_key,
            session_metadata: request.session_metadata,
            session_name: request.session_name,
            end_user_budget: request.end_user_budget,
            ..RunLinks::default()
        };
        let mut new_session = None;
        match request.conversation {
            Conversation::New { .. } => {}
            Conversation::NewWithId(session) => new_session = Some(session),
            Conversation::Continued(session) => links.session = Some(session),
            Conversation::Forked(fork) => links.fork = Some(fork),
        }
        if let Some(prefix) = &request.context_from {
            let earlier = self.find_session_or_that_of_run(org, prefix).await?;
            let metadata = self.store.session_summary(earlier).await?.metadata;
            links.session_metadata =
                metadata_with_context(&metadata, links.session_metadata).map_err(Error::invalid)?;
            links.context = Some(self.context_from(earlier).await?);
        }
        links.login_user = self.login_user(&run.by, &links).await?;
        // This comes last, since the steps above take a linked session to be stored already.
        links.session = links.session.or(new_session);
        Ok(self.store.create_run(run, links).await?)
    }

    async fn find_session_or_that_of_run(&self, org: &str, prefix: &str) -> Result<SessionId> {
        Ok(match self.store.find_run(org, prefix).await {
            Err(abide_store::Error::NotFound(_)) => self.store.find_session(org, prefix).await?,
            run => self.store.run(run?).await?.session,
        })
    }

    /// Returns what was said in a session, without its tool calls.
    async fn context_from(&self, session: SessionId) -> Result<String> {
        let (summarised, mut context) = self.store.compaction(session).await?.unwrap_or_default();
        for message in self.store.messages(session, summarised).await? {
            match (&message.role, clip(text_of(&message.parts), MAX_CONTEXT_CHARS / 4)) {
                (Role::User, text) => context += &format!("\nuser: {text}"),
                (Role::Assistant { .. }, text) if !text.is_empty() => context += &format!("\nassistant: {text}"),
                _ => {}
            }
        }
        Ok(clip(context.trim().replace("</earlier_session>", ""), MAX_CONTEXT_CHARS))
    }
}
