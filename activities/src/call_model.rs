//! The activity for one model call.

use std::time::Duration;

use abide_llm::{Error, Model, Reply, Request, Stop, Tokens, Tool, estimated_tokens};
use abide_proto::{
    contract::{ModelStep, Readiness, Turn},
    event::EventKind,
    failure::{Code, Failure},
    id::StepId,
    message::{Message, text_of},
    plan::Plan,
    tool::ToolDefinition,
};
use abide_store::Outlook;
use futures::FutureExt;

use crate::{
    Interruption, Result, Services, compaction,
    context::RunContext,
    guards,
    own_tools::{OPERATION_READ, RESULT_READ},
    reply,
    streaming::Streamer,
    transcript::Transcript,
    unless_stopped,
};

/// How many summaries one attempt may make before its request has to fit.
const MAX_COMPACTIONS: u32 = 12;
/// How long a provider that has never answered this run is tried. One that has is tried for ever: laptops sleep.
pub(crate) const PATIENCE: Duration = Duration::from_secs(15 * 60);
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
pub(crate) struct Attempt {
    /// From 1.
    pub number: u32,
    pub failing_for: Duration,
}

impl Attempt {
    pub fn of(ctx: &temporalio_sdk::activities::ActivityContext) -> Self {
        let failing_for = ctx.info().scheduled_time.and_then(|scheduled| scheduled.elapsed().ok()).unwrap_or_default();
        Self { number: ctx.info().attempt, failing_for }
    }
}

pub(crate) async fn run(services: &Services, step: ModelStep, attempt: Attempt) -> Result<Readiness<Turn>> {
    let (store, run) = (&services.store, step.id.run);
    let (mut compactions, mut overflow) = (0..MAX_COMPACTIONS, None);
    loop {
        if let Some(turn) = store.turn(step.id).await? {
            return Ok(Readiness::Ready(turn));
        }
        if let Some(pause) = store.paused(run).await? {
            return Ok(Readiness::Waiting(pause));
        }
        let context = services.contexts.get(run).await?;
        let (plan, outlook, transcript) = (
            context.plan().await?,
            store.outlook(step.id, context.pin.corrections.unwrap_or(reply::CORRECTIONS)).await?,
            context.transcript().await?,
        );
        // An attempt that was given up may have stored the reply during those reads, which then ran ahead of this step.
        if let Some(turn) = store.turn(step.id).await? {
            return Ok(Readiness::Ready(turn));
        }
        let model = services.settings.registry.model(&plan.model)?;
        let asker = Asker { services, context: &context, plan: &plan, model: &model, step: step.id };
        let notices = guards::before(step, &outlook)?;
        let told = notices.text().map(Message::user);
        let request = asker.request(&transcript, &outlook, told.as_ref());

        let outcome = unless_stopped(store, run, async {
            if (overflow.is_some() || is_nearly_full(&model, &request, &transcript, &outlook)) && compactions.next().is_some() {
                let (asker, window) = (&asker, model.window());
                let ask = move |part: Message| async move { asker.ask(&Request { run: Some(run), ..compaction::request(&part, window) }, false).await };
                if let Some((messages, reply)) = compaction::summarise(&transcript, window, ask).await? {
                    return Ok(Progress::Summary(messages, reply));
                }
            }
            match overflow.take() {
                Some(why) => Err(Code::LlmContextOverflow.because(format!("the request is too long, and no summary can shorten it further; send less, offer fewer tools, or use a model with a larger window ({why})")).into()),
                None => match asker.ask(&request, true).await {
                    Err(Error::Fatal(Failure { code: Code::LlmContextOverflow, message })) => Ok(Progress::Overflow(message)),
                    other => other.map(Progress::Reply),
                },
            }
        }.map(Ok));
        match outcome.await? {
            Ok(Progress::Summary(messages, reply)) => {
                store.compact(run, messages, text_of(&reply.parts), model.usage(reply.tokens)).await?;
                overflow = None;
            }
            Ok(Progress::Reply(reply)) => {
                let judged = reply::judge(store, &context, step, &model, reply, &outlook, notices).await?;
                return Ok(Readiness::Ready(store.record_step(judged).await?));
            }
            Ok(Progress::Overflow(why)) => overflow = Some(why),
            Err(Error::Fatal(failure)) => return Err(failure.into()),
            Err(Error::Transient { message, .. })
                if !outlook.has_answered && attempt.number > 1 && attempt.failing_for > PATIENCE =>
            {
                let minutes = PATIENCE.as_secs() / 60;
                return Err(Code::LlmUnavailable.because(format!("gave up after {minutes} minutes: {message}")).into());
            }
            Err(Error::Transient { message, retry_after }) => {
                return Err(retry(services, step.id, attempt, message, retry_after).await?);
            }
        }
    }
}

enum Progress {
    Reply(Reply),
    /// Of this many of the session's messages.
    Summary(usize, Reply),
    Overflow(String),
}

/// At 90% of the window, by the model's own last count and an estimate of what has come since.
fn is_nearly_full(model: &Model, request: &Request<'_>, transcript: &Transcript, outlook: &Outlook) -> bool {
    let since = |(tokens, counted): (u64, usize)| {
        let new = transcript.messages.get(counted.checked_sub(transcript.summarised)?..)?;
        Some(tokens + new.iter().map(|message| estimated_tokens(&message.parts)).sum::<u64>())
    };
    model.window().is_some_and(|window| {
        outlook.measured.and_then(since).unwrap_or_else(|| request.estimated_tokens()) * 10 >= u64::from(window) * 9
    })
}

struct Asker<'a> {
    services: &'a Services,
    context: &'a RunContext,
    plan: &'a Plan,
    model: &'a Model,
    step: StepId,
}

impl<'a> Asker<'a> {
    fn request(&self, transcript: &'a Transcript, outlook: &'a Outlook, told: Option<&'a Message>) -> Request<'a> {
        let own = [(transcript.has_handles, &*RESULT_READ), (outlook.has_unknown_outcomes, &*OPERATION_READ)];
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
            messages: transcript.iter().chain(outlook.steers.iter().map(|(_, steer)| steer)).chain(told).collect(),
            reply_schema: self.context.pin.agent.spec.execution_config.structured_output_schema.as_ref(),
            run: Some(self.step.run),
            cache_key: Some(self.context.session.to_string()),
            ..Request::default()
        }
    }

    /// What comes back is masked. What a failure has cost is charged to the run here.
    async fn ask(&self, request: &Request<'_>, watched: bool) -> Result<Reply, Error> {
        let Self { services, context, model, step, .. } = self;
        let mut spent = Tokens::default();
        let outcome = match &self.plan.script {
            Some(script) => abide_llm::play(script, request).map_err(Error::from),
            None => {
                let variables = &context.variables;
                let endpoint =
                    model.endpoint(&variables.provider, &variables.worker_settings(&services.settings.providers))?;
                let streamer = Streamer::new(&services.store, *step, &context.mask);
                let on_text = |text: &str| streamer.push(if watched { text } else { "" });
                streamer.alongside(services.models.complete(model, &endpoint, request, &mut spent, on_text)).await
            }
        };
        let error = match outcome {
            Ok(mut reply) if reply.stop != Stop::Refused => {
                context.mask.parts(&mut reply.parts);
                return Ok(reply);
            }
            Ok(reply) => Code::LlmRefused
                .because(
                    format!("the provider refused to answer; reword the request. {}", text_of(&reply.parts)).trim_end(),
                )
                .into(),
            Err(error) => error,
        };
        if spent != Tokens::default()
            && let Err(error) = services.store.charge(step.run, model.usage(spent)).await
        {
            tracing::warn!(%error, "cannot charge a run for a failed model call");
        }
        Err(error.masked(&context.mask))
    }
}

/// Logs the wait, where a person can see it, and hands it to Temporal, where it outlives this worker.
pub(crate) async fn retry(
    services: &Services,
    step: StepId,
    attempt: Attempt,
    message: String,
    asked_for: Option<Duration>,
) -> Result<Interruption> {
    let backoff = (Duration::from_millis(500) * (1 << attempt.number.min(10))).min(LONGEST_BACKOFF);
    let after = asked_for.map_or(backoff, |asked| asked.max(Duration::from_millis(100)));
    let event =
        EventKind::Retry { step: step.ordinal, attempt: attempt.number, wait_ms: after.as_millis() as u64, message };
    services.store.log(step.run, event).await?;
    Ok(Interruption::Retry { label: "LLM_UNAVAILABLE", after })
}
