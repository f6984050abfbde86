//! The activity for one model call.

use std::time::Duration;

use abide_llm::{Error, Model, Reply, Request, Stop, Tool};
use abide_proto::{
    contract::{ModelStep, Rounds, Turn},
    event::EventKind,
    failure::Code,
    id::StepId,
    message::{Message, Part, Role, text_of},
    plan::Plan,
};

use crate::{Interruption, Result, Services, context::RunContext, reply, streaming::Streamer, unless_stopped};

/// How long a provider that has never answered this run is tried. One that has is tried for ever: laptops sleep.
const PATIENCE: Duration = Duration::from_secs(15 * 60);
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
pub(crate) struct Attempt {
    /// From 1.
    pub number: u32,
    pub failing_for: Duration,
}

pub(crate) async fn run(services: &Services, step: ModelStep, attempt: Attempt) -> Result<Turn> {
    let store = &services.store;
    if let Some(turn) = store.turn(step.id).await? {
        return Ok(turn);
    }
    let context = services.contexts.get(step.id.run).await?;
    let plan = context.plan().await?;
    let model = services.settings.registry.model(&plan.model)?;

    let notice = notice(step.rounds);
    let told = notice.clone().map(|text| Message { role: Role::User, parts: vec![Part::Text(text)] });
    let transcript = context.transcript().await?;
    let tools = plan.tools.iter().map(|tool| Tool {
        name: &tool.name,
        description: &tool.definition.description,
        schema: &tool.definition.input_schema,
    });
    let request = Request {
        system: &plan.system,
        tools: tools.collect(),
        messages: transcript.iter().map(|message| &**message).chain(&told).collect(),
        ..Request::default()
    };

    let asked = unless_stopped(store, step.id.run, async {
        Ok(ask(services, &context, &plan, &model, step.id, &request).await)
    });
    let mut reply = match asked.await?.map_err(|error| error.masked(&context.mask)) {
        Ok(reply) => reply,
        Err(Error::Fatal(failure)) => return Err(failure.into()),
        Err(Error::Transient { message, retry_after }) => {
            return Err(retry(services, step.id, attempt, message, retry_after).await?);
        }
    };
    context.mask.parts(&mut reply.parts);
    if reply.stop == Stop::Refused {
        let said = text_of(&reply.parts);
        return Err(Code::LlmRefused
            .because(format!("the provider refused to answer; reword the request. {said}").trim_end())
            .into());
    }
    let judged = reply::judge(store, &context, &plan, step, &model, reply, notice).await?;
    Ok(store.record_step(judged).await?)
}

async fn ask(
    services: &Services,
    context: &RunContext,
    plan: &Plan,
    model: &Model,
    step: StepId,
    request: &Request<'_>,
) -> Result<Reply, Error> {
    if let Some(script) = &plan.script {
        return Ok(abide_llm::play(script, request)?);
    }
    let endpoint = model
        .endpoint(&context.variables.provider, &context.variables.worker_settings(&services.settings.providers))?;
    let streamer = Streamer::new(&services.store, step, &context.mask);
    streamer.alongside(services.models.complete(model, &endpoint, request, |text| streamer.push(text))).await
}

/// Logs the wait, where a person can see it, and hands it to Temporal, where it outlives this worker.
async fn retry(
    services: &Services,
    step: StepId,
    attempt: Attempt,
    message: String,
    asked_for: Option<Duration>,
) -> Result<Interruption> {
    if step.ordinal == 1 && attempt.number > 1 && attempt.failing_for > PATIENCE {
        return Ok(Code::LlmUnavailable
            .because(format!("gave up after {} minutes: {message}", PATIENCE.as_secs() / 60))
            .into());
    }
    let backoff = (Duration::from_millis(500) * (1 << attempt.number.min(10))).min(LONGEST_BACKOFF);
    let after = asked_for.map_or(backoff, |asked| asked.max(Duration::from_millis(100)));
    let event =
        EventKind::Retry { step: step.ordinal, attempt: attempt.number, wait_ms: after.as_millis() as u64, message };
    services.store.log(step.run, event).await?;
    Ok(Interruption::Retry { label: "LLM_UNAVAILABLE", after })
}

fn notice(rounds: Rounds) -> Option<String> {
    match rounds {
        Rounds::Enough => None,
        Rounds::Few { left } => {
            Some(format!("[abide] Rounds of tool calls left in this run: {left}. Plan to finish within them."))
        }
        Rounds::Spent => {
            Some("[abide] This run has no rounds of tool calls left. Answer now, with what you have.".into())
        }
    }
}
