//! Runs an agent's steps with an external harness in place of a model.
//!
//! A step lets the harness work until it makes a request or ends its turn. A request is a call through the gateway, or
//! a request for permission. It becomes the step's tool call, and is dispatched like any other. The next step delivers
//! the results to the harness.
//!
//! So the workflow, the approval gate, the ledger and the review need not know about harnesses. The process is only a
//! cache: a new process is told where the last one stopped.

mod authorship;
mod live_text;
mod permissions;
mod prompt;
mod turn_loop;

use std::{
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use abide_contract::{ModelStep, NextStep, Turn};
use abide_documents::HarnessSpec;
use abide_harness::{Harness, LoginMask, Preparation, Request, StartOptions};
use abide_llm::{Model, Reply};
use abide_proto::{
    failure::{Code, Failure},
    harness::{HarnessPermission, Notes},
    id::StepId,
    tool::ToolDefinition,
};
use abide_rules::plan::Plan;
use abide_store::StepInputs;
use abide_workspace::Handle;
pub(crate) use permissions::{grant, plan};
use tokio::sync::OwnedMutexGuard;

use self::prompt::AnsweredCall;
use crate::{
    Result, Services,
    context::RunContext,
    hosting::hosted_run::HostedRun,
    llm_call::{guards::Notices, reply, transcript::Transcript},
    tool_call::own_tools::{OPERATION_READ, RESULT_READ},
    unless_stopped,
};

/// How often one step starts a harness that then crashes or stalls.
const MAX_STARTS: u32 = 3;

/// The worker's settings for all harnesses.
pub struct HarnessSettings {
    pub own_binary: PathBuf,
    /// How long a harness may be silent outside a tool.
    pub stall: Duration,
}

/// A harness's process, with the requests that it has made. It is kept from one step to the next.
pub(crate) struct Live {
    harness: Harness,
    /// The requests that became the last step's calls, each with its call's id.
    pending: Vec<(String, Request)>,
    /// The calls of earlier processes, and the writes whose results this process may have missed. If it repeats one of
    /// them, it gets the stored answer, once.
    earlier_calls: Vec<AnsweredCall>,
    /// The writes whose results were delivered last, and when. An identical request from before that time is a retry.
    answered: Vec<(AnsweredCall, Instant)>,
    /// The reasons why permissions were refused, which only a prompt can carry. The flag is true if a person gave the
    /// reason.
    unreported_refusals: Vec<(String, bool)>,
}

/// One activity attempt's lock on the run's harness. A step takes the harness out, and puts it back only once the step
/// is stored. So an abandoned attempt leaves no harness in a state that the store does not know.
pub(crate) struct HarnessGuard {
    hosted_run: Arc<HostedRun>,
    running: OwnedMutexGuard<Option<Live>>,
}

/// The read-only inputs of one step.
#[derive(Clone, Copy)]
pub(crate) struct StepContext<'a> {
    pub services: &'a Services,
    pub context: &'a RunContext,
    pub plan: &'a Plan,
    pub model: &'a Model,
    pub transcript: &'a Transcript,
    pub step: ModelStep,
}

/// Checks that the run can use its harness, as far as setup can tell. Returns the model that represents the harness in
/// plans and logs.
pub(crate) fn check(services: &Services, context: &RunContext, spec: &HarnessSpec) -> Result<Model, Failure> {
    if !services.settings.allow_stdio || services.docks.is_some() {
        let why = "a harness runs on the worker's own machine, and this worker is in cloud mode or uses sandboxes; remove `harness`, \
            or use a worker with `allow_stdio = true` and no `sandbox`";
        return Err(Code::HarnessUnavailable.because(why));
    }
    abide_harness::locate(spec, &context.pin.agent.origin)?;
    Ok(services.settings.registry.harness(&spec.name()))
}

impl HarnessGuard {
    /// Returns `None` if the run has no harness.
    pub async fn take(services: &Services, context: &RunContext) -> Result<Option<Self>> {
        if context.pin.harness().is_none() {
            return Ok(None);
        }
        let hosted_run = services.admit(context).await?;
        Ok(Some(Self { running: hosted_run.harness.clone().lock_owned().await, hosted_run }))
    }

    /// Runs one step, and stores its reply.
    pub async fn step(
        mut self,
        step_context: StepContext<'_>,
        mut inputs: StepInputs,
        notices: Notices,
    ) -> Result<Turn> {
        let StepContext { services: Services { store, .. }, context, model, step, .. } = step_context;
        let workspace = unless_stopped(store, context.run, step_context.services.workspace(context, false)).await?;
        let notes = store.harness_notes(context.session).await?;
        let mask = match &*self.running {
            Some(running) => running.harness.mask(),
            None => LoginMask::new(context.mask.clone()),
        };
        let mut runner = StepRunner {
            step_context,
            hosted_run: &self.hosted_run,
            workspace,
            mask,
            stored: notes.clone(),
            notes,
            reply: Reply::default(),
        };
        let advanced =
            unless_stopped(store, context.run, runner.advance(self.running.take(), &mut inputs, &notices)).await;
        let running = match advanced {
            Ok(running) => running,
            Err(interruption) => {
                // This is best effort, because a failure of the store may be what ended the step.
                let _ = runner.abandon().await;
                return Err(interruption);
            }
        };
        runner.snapshot().await?;
        runner.save().await?;
        let judged = reply::judge(store, context, step, model, runner.reply, &inputs, notices).await?;
        let turn = store.record_step(judged).await?;
        match turn.sequel {
            NextStep::GoOn => *self.running = Some(running),
            // The harness stops before the review, so that none of its processes keeps editing.
            NextStep::Answer | NextStep::Stop(_) => running.harness.close().await,
        }
        Ok(turn)
    }
}

/// The state of a step that is in progress.
struct StepRunner<'a> {
    step_context: StepContext<'a>,
    hosted_run: &'a HostedRun,
    workspace: Handle,
    mask: LoginMask,
    notes: Notes,
    /// The notes as they were last saved.
    stored: Notes,
    reply: Reply,
}

impl StepRunner<'_> {
    /// Drives the harness until there is a reply, and restarts it if it crashes or stalls. Messages that the harness
    /// was not given are removed from `inputs`, so they stay queued for a later step.
    async fn advance(
        &mut self,
        mut previous: Option<Live>,
        inputs: &mut StepInputs,
        notices: &Notices,
    ) -> Result<Live> {
        self.note_step_begins(previous.as_ref()).await?;
        let mut starts = 1..MAX_STARTS;
        loop {
            if let Some(unusable) = previous.take_if(|running| !self.can_reuse(running, inputs)) {
                self.stop_harness(unusable).await?;
            }
            let mut running = match previous.take() {
                Some(running) => running,
                None => self.start().await?,
            };
            running.harness.set_tools(gateway_tools(self.step_context.plan));
            let is_prompted = running.pending.is_empty();
            if is_prompted {
                let prompt = self.build_prompt(&mut running, inputs, notices).await?;
                self.save().await?;
                running.harness.prompt(prompt);
            } else {
                self.deliver_results(&mut running, notices).await?;
            }
            match self.collect_reply(&mut running).await? {
                Ok(()) => {
                    if !is_prompted {
                        inputs.steers.clear();
                        inputs.mail.clear();
                    }
                    return Ok(running);
                }
                Err(Failure { message, .. }) if starts.next().is_some() => {
                    self.warn(format!("{message}. It is started again")).await?
                }
                Err(Failure { code, message }) => {
                    let message = self.mask_text(message).await?;
                    return Err(code.because(format!("after {MAX_STARTS} starts, {message}")).into());
                }
            }
        }
    }

    /// Whether the process can be used for this step. The protocol cannot send a message in the middle of a turn. So a
    /// steering message restarts the harness, if it can resume its conversation.
    fn can_reuse(&self, Live { harness, pending, .. }: &Live, inputs: &StepInputs) -> bool {
        let is_awaited = |(id, request): &(String, Request)| {
            !request.is_withdrawn() && prompt::stored_answer(self.step_context.transcript, id).is_some()
        };
        let is_steered = !inputs.steers.is_empty() && harness.can_resume();
        harness.is_alive()
            && (pending.is_empty() || (harness.is_in_turn() && pending.iter().all(is_awaited) && !is_steered))
    }

    async fn start(&mut self) -> Result<Live> {
        let conversation = self.notes.session.clone();
        let harness = match self.launch(conversation.as_deref()).await? {
            // A harness that was killed while it saved its conversation may exit or hang when it loads that.
            Err(failure) if conversation.is_some() && failure.code != Code::HarnessLoginRequired => {
                tracing::warn!(code = ?failure.code, "a harness has failed to start with its earlier conversation");
                self.launch(None).await??
            }
            started => started?,
        };
        if !harness.has_resumed() {
            if self.notes.session.is_some() {
                self.warn("the harness cannot load its session, so a new one gets a digest of the conversation".into())
                    .await?;
            }
            self.notes.session = Some(harness.session_id());
            self.notes.briefing = None;
        }
        let earlier_calls = self.earlier_calls().await?;
        Ok(Live { harness, pending: Vec::new(), earlier_calls, answered: Vec::new(), unreported_refusals: Vec::new() })
    }

    /// The inner error means that the harness's process failed to start.
    async fn launch(&self, conversation: Option<&str>) -> Result<Result<Harness, Failure>> {
        let StepContext { services, context, plan, .. } = self.step_context;
        let run_spec = &context.pin;
        let settings = &services.settings.harness;
        let spec = run_spec.harness().expect("only a run with a harness has a harness guard");
        let preparation = Preparation {
            launch: self.workspace.launch(!run_spec.setting.reads_only).await?,
            spec: spec.clone(),
            origin: run_spec.agent.origin.clone(),
            abide_home: services.settings.grounds.home.clone(),
            user_home: std::env::home_dir().unwrap_or_default(),
            session: context.session,
            conversation_id: conversation.map(str::to_owned),
            can_confine: services.executor.confinement_gap().await.is_none(),
            allowed_hosts: if permissions::allows_unapproved_commands(run_spec) {
                Some(run_spec.hosts_for_commands())
            } else {
                None
            },
            mask: self.mask.clone(),
        };
        let prepared = tokio::task::spawn_blocking(|| preparation.prepare()).await;
        let launch = prepared.map_err(|error| Code::Internal.because(error.to_string()))??;
        self.withhold_login_from_snapshots().await?;
        let starting = Harness::start(StartOptions {
            executor: &*services.executor,
            launch,
            spec,
            own_binary: &settings.own_binary,
            tools: gateway_tools(plan),
            conversation_to_resume: conversation,
            startup_timeout: settings.stall,
        });
        Ok(starting.await)
    }

    /// Call this before the harness is told anything that the notes record. It fails if the run has moved to another
    /// host.
    async fn save(&mut self) -> Result<()> {
        if self.notes != self.stored {
            self.step_context
                .services
                .store
                .save_harness_notes(self.id().run, self.hosted_run.tenure, &self.notes)
                .await?;
            self.stored.clone_from(&self.notes);
        }
        Ok(())
    }

    /// A workspace that is too large is no error here. The harness may still shrink it, and the review reports it
    /// otherwise.
    async fn snapshot(&self) -> Result<()> {
        self.withhold_login_from_snapshots().await?;
        match self.workspace.snapshot().await {
            Err(abide_workspace::Error::Failed(_)) => Ok(()),
            taken => Ok(taken?),
        }
    }

    /// A command may copy the login into the workspace.
    async fn withhold_login_from_snapshots(&self) -> Result<()> {
        let (name, tokens) = self.mask.tokens();
        Ok(self.workspace.add_secrets(name, tokens).await?)
    }

    fn id(&self) -> StepId {
        self.step_context.step.id
    }
}

/// Returns the gateway's tools. A harness may list them only once, so `result_read` and `operation_read` are included
/// from the start.
fn gateway_tools(plan: &Plan) -> Vec<ToolDefinition> {
    let planned = plan.tools.iter().filter(|tool| HarnessPermission::named(&tool.server, &tool.name).is_none());
    let planned = planned.map(|tool| ToolDefinition { name: tool.name.clone(), ..tool.definition.clone() });
    planned.chain([RESULT_READ.clone(), OPERATION_READ.clone()]).collect()
}
