//! The activity for one model call.

pub(crate) mod compaction;
pub(crate) mod models;
pub(crate) mod prompt;

use abide_contract::{ModelStep, Readiness, ReplySummary};
use abide_llm::{CachedMessage, Error, Model, Reply, Request, TokenCounts, Tool, estimated_tokens};
use abide_peers::ReceivedMessage;
use abide_proto::{
    failure::{Code, Failure},
    id::StepId,
    message::text_of,
    tool::ToolDefinition,
};
use abide_rules::{
    guards::{self, GuardInputs, Notices},
    plan::Plan,
};
use abide_store::StepInputs;
use abide_tools::{
    builtin::describe_state,
    own_tools::{OPERATION_READ, RESULT_READ},
};
use futures::FutureExt;

use crate::{
    Result, Services,
    context::{RunContext, transcript::Transcript},
    harness::{HarnessGuard, StepContext},
    llm_call::models::{Attempt, retry},
    reply::{self, streaming::Streamer},
    unless_stopped,
};

/// How many summaries one attempt may make before its request has to fit.
const MAX_COMPACTIONS: u32 = 12;
const TOO_LONG: &str = "the request is too long, and no summary can shorten it further; send less, offer fewer tools, or \
                        use a model with a larger window";

pub(crate) async fn run(services: &Services, step: ModelStep, attempt: Attempt) -> Result<Readiness<ReplySummary>> {
    let store = &services.store;
    let run = step.id.run;
    let mut compactions = 0..MAX_COMPACTIONS;
    let mut overflow = None;
    loop {
        if let Some(turn) = store.reply_summary(step.id).await? {
            return Ok(Readiness::Ready(turn));
        }
        if let Some(pause) = store.paused(run).await? {
            return Ok(Readiness::Waiting(pause));
        }
        let context = services.contexts.get(run).await?;
        let harness_guard = HarnessGuard::take(services, &context).await?;
        let plan = context.plan().await?;
        let mut inputs = store.step_inputs(step.id, context.run_spec.corrections.unwrap_or(reply::CORRECTIONS)).await?;
        let transcript = context.transcript().await?;
        // An attempt that was given up may have stored the reply during those reads, which then ran ahead of this step.
        if let Some(turn) = store.reply_summary(step.id).await? {
            return Ok(Readiness::Ready(turn));
        }
        let model = services.settings.registry.model_or_harness(&plan.model)?;
        let model_caller = ModelCaller { services, context: &context, plan: &plan, model: &model, step: step.id };
        let notices = notices(step, &inputs)?;
        inputs.mail = inputs.mail.into_iter().map(|message| message.masked(&context.mask)).collect();
        if let Some(harness_guard) = harness_guard {
            let step_context =
                StepContext { services, context: &context, plan: &plan, model: &model, transcript: &transcript, step };
            return Box::pin(harness_guard.step(step_context, inputs, notices)).await.map(Readiness::Ready);
        }
        let steers = inputs.steers.iter().map(|(_, steer)| CachedMessage::from(steer.clone()));
        let new_messages: Vec<_> = steers
            .chain(inputs.mail.iter().map(ReceivedMessage::to_text).chain(notices.text()).map(CachedMessage::user))
            .collect();
        let request = model_caller.request(&transcript, &inputs, &new_messages);

        let progress = async {
            if (overflow.is_some() || is_nearly_full(&model, &request, &transcript, &inputs))
                && compactions.next().is_some()
            {
                let model_caller = &model_caller;
                let window = model.window();
                let ask = move |part: CachedMessage| async move {
                    model_caller.ask(&Request { run: Some(run), ..compaction::request(&part, window) }, false).await
                };
                if let Some((messages, reply)) = compaction::summarise(&transcript, window, ask).await? {
                    return Ok(Progress::Summary(messages, reply));
                }
            }
            match overflow.take() {
                Some(why) => Err(Code::LlmContextOverflow.because(format!("{TOO_LONG} ({why})")).into()),
                None => match model_caller.ask(&request, true).await {
                    Err(Error::Fatal(Failure { code: Code::LlmContextOverflow, message })) => {
                        Ok(Progress::Overflow(message))
                    }
                    other => other.map(Progress::Reply),
                },
            }
        };
        match unless_stopped(store, run, Box::pin(progress).map(Ok)).await? {
            Ok(Progress::Summary(messages, reply)) => {
                store.compact(run, messages, text_of(&reply.parts), model.usage(reply.tokens)).await?;
                overflow = None;
            }
            Ok(Progress::Reply(reply)) => {
                let judged = reply::judge(store, &context, step, &model, reply, &inputs, notices).await?;
                return Ok(Readiness::Ready(store.record_step(judged).await?));
            }
            Ok(Progress::Overflow(why)) => overflow = Some(why),
            Err(Error::Fatal(failure)) => return Err(failure.into()),
            Err(Error::Transient { message, .. })
                if !inputs.has_answered
                    && let Some(failure) = attempt.gives_up(&message) =>
            {
                return Err(failure.into());
            }
            Err(Error::Transient { message, retry_after }) => {
                return Err(retry(services, step.id, attempt, message, retry_after).await?);
            }
        }
    }
}

/// Applies the guards, and adds the background commands that have ended.
fn notices(step: ModelStep, inputs: &StepInputs) -> Result<Notices, Failure> {
    let mut notices = guards::before_model_call(&GuardInputs {
        remaining_rounds: step.rounds,
        budgets: &inputs.budgets,
        budget_warned: inputs.budget_warned,
        rounds: &inputs.rounds,
    })?;
    for command in &inputs.commands {
        let hint = if command.output.is_some() { "; command_read has its output" } else { "" };
        notices.push(format!("{}{hint}.", describe_state(&command.id, command.state)));
    }
    Ok(notices)
}

enum Progress {
    Reply(Reply),
    /// The reply is a summary of this many of the session's messages.
    Summary(usize, Reply),
    /// The provider says that the request does not fit the model's context window.
    Overflow(String),
}

/// Whether the request fills 90% of the window, by the model's own last count and an estimate of what has come since.
fn is_nearly_full(model: &Model, request: &Request<'_>, transcript: &Transcript, inputs: &StepInputs) -> bool {
    let since = |(tokens, counted): (u64, usize)| {
        let new = transcript.messages.get(counted.checked_sub(transcript.summarised)?..)?;
        Some(tokens + new.iter().map(|message| estimated_tokens(&message.parts)).sum::<u64>())
    };
    model.window().is_some_and(|window| {
        inputs.measured.and_then(since).unwrap_or_else(|| request.estimated_tokens()) * 10 >= u64::from(window) * 9
    })
}

struct ModelCaller<'a> {
    services: &'a Services,
    context: &'a RunContext,
    plan: &'a Plan,
    model: &'a Model,
    step: StepId,
}

impl<'a> ModelCaller<'a> {
    fn request(
        &self,
        transcript: &'a Transcript,
        inputs: &StepInputs,
        new_messages: &'a [CachedMessage],
    ) -> Request<'a> {
        let own = [(transcript.has_handles, &*RESULT_READ), (inputs.has_unknown_outcomes, &*OPERATION_READ)];
        let own: Vec<_> = own.into_iter().filter(|(needed, _)| *needed).map(|(_, tool)| (&tool.name, tool)).collect();
        let planned =
            self.plan.tools.iter().map(|tool| (&tool.name, &tool.definition)).take(self.model.max_tools() - own.len());
        let tool = |(name, definition): (&'a String, &'a ToolDefinition)| Tool {
            name,
            description: &definition.description,
            schema: &definition.input_schema,
        };
        Request {
            system: &self.plan.system,
            tools: planned.chain(own).map(tool).collect(),
            messages: transcript.iter().chain(new_messages).collect(),
            reply_schema: self.context.run_spec.agent.spec.execution_config.structured_output_schema.as_ref(),
            run: Some(self.step.run),
            cache_key: Some(self.context.session.to_string()),
            ..Request::default()
        }
    }

    /// Calls the model, and masks its reply or its error. The cost of a failed call is charged to the run here.
    async fn ask(&self, request: &Request<'_>, streams_text: bool) -> Result<Reply, Error> {
        let Self { services, context, model, step, .. } = self;
        let mut spent = TokenCounts::default();
        let streamer = Streamer::new(&services.store, *step, &context.mask);
        let on_text = |text: &str| streamer.push(if streams_text { text } else { "" });
        let reply =
            models::complete(services, context, (model, self.plan.script.as_ref()), request, &mut spent, on_text);
        let error = match streamer.stream_during(reply).await {
            Ok(mut reply) => {
                context.mask.parts(&mut reply.parts);
                return Ok(reply);
            }
            Err(error) => error,
        };
        if spent != TokenCounts::default()
            && let Err(error) = services.store.add_usage(step.run, model.usage(spent)).await
        {
            tracing::warn!(%error, "cannot charge a run for a failed model call");
        }
        Err(error.masked(&context.mask))
    }
}
