//! Chooses a model, calls it, and decides when to retry. An agent's steps and a workflow's tasks both use this.

pub mod fallbacks;
pub mod queueing;
pub mod settings;

use std::time::Duration;

use abide_documents::script::Script;
use abide_llm::{Error, Model, Reply, Request, StopReason, TokenCounts};
use abide_proto::{
    backoff::ExponentialBackoff,
    event::EventKind,
    failure::{Code, Failure},
    id::StepId,
    message::text_of,
};

use crate::{
    Interruption, Result, Services,
    context::RunContext,
    model_call_account::ModelCallAccount,
    models::{fallbacks::Candidate, queueing::LimitedCall},
};

/// How long a provider is tried. One that has answered an agent's run is tried without a limit, since a laptop may sleep.
const RETRY_LIMIT: Duration = Duration::from_secs(15 * 60);
const BACKOFF: ExponentialBackoff =
    ExponentialBackoff { first_delay: Duration::from_secs(1), max_delay: Duration::from_secs(30) };
/// About this many attempts fit in `RETRY_LIMIT` if none of them queues.
const ATTEMPTS_IN_RETRY_LIMIT: u32 = 40;
/// A backoff is shorter by a random part of up to this share, so that runs which failed together do not return together.
const JITTER_SHARE: f64 = 0.25;

#[derive(Clone, Copy)]
pub struct Attempt {
    /// The first attempt has the number 1.
    pub number: u32,
    /// How long ago the first attempt was scheduled.
    pub failing_for: Duration,
}

impl Attempt {
    /// Returns the failure to report if the call is not to be tried again.
    ///
    /// If the model has lately answered calls that had queued, this call's time may have gone by in that queue, in
    /// any attempt and on any worker. Then its attempts are counted instead.
    fn gives_up(self, cause: &str, since_queued_answer: Option<Duration>) -> Option<Failure> {
        let has_moving_queue = since_queued_answer.is_some_and(|since| since < RETRY_LIMIT);
        if has_moving_queue && self.number < ATTEMPTS_IN_RETRY_LIMIT {
            return None;
        }
        (self.number > 1 && self.failing_for > RETRY_LIMIT).then(|| {
            Code::LlmUnavailable.because(format!("gave up after {} minutes: {cause}", RETRY_LIMIT.as_secs() / 60))
        })
    }
}

/// A missing key fails the run here, before any server is started.
pub async fn choose(services: &Services, context: &RunContext, name: Option<&str>) -> Result<(Model, Option<Script>)> {
    let caller = &context.variables.provider;
    let worker = &context.variables.worker_settings(&services.settings.providers);
    let model = services.settings.registry.choose(name, caller, worker)?;
    check_price(services, context, &model).await?;
    let Some(file) = model.script() else {
        return Ok((model.served_at(&model.endpoint(caller, worker)?), None));
    };
    let path = context.run_spec.agent.origin.join(file);
    let unreadable =
        |why: String| Code::ScriptError.because(format!("cannot read the script {}: {why}", path.display()));
    let is_packaged = context.run_spec.agent.package.is_some() && abide_plugin::resolve("", file).is_some();
    if !services.settings.allow_stdio && !is_packaged {
        return Err(Code::ScriptError
            .because("a worker in cloud mode reads no script from its disk; use a provider's model")
            .into());
    }
    let metadata = tokio::fs::metadata(&path).await.map_err(|error| unreadable(error.to_string()))?;
    if !metadata.is_file() || metadata.len() > abide_documents::MAX_FILE_BYTES as u64 {
        return Err(unreadable("it is not a file of at most 4 MiB".into()).into());
    }
    let bytes = tokio::fs::read(&path).await.map_err(|error| unreadable(error.to_string()))?;
    let script = abide_documents::read_as(file, &bytes)
        .map_err(|errors| unreadable(errors.iter().map(|error| format!("\n{error}")).collect()))?;
    Ok((model, Some(script)))
}

pub async fn check_price(services: &Services, context: &RunContext, model: &Model) -> Result<()> {
    if let Err(failure) = require_price(model)
        && Box::pin(limits_cost(services, context)).await?
    {
        return Err(failure.into());
    }
    Ok(())
}

/// Fails if a limit on cost could not be kept with this model.
pub fn require_price(model: &Model) -> Result<(), Failure> {
    if model.usage(Default::default()).cost_micros.is_some() {
        return Ok(());
    }
    let fix = if model.is_harness() {
        "limit it with `max_tool_rounds`"
    } else if model.has_unknown_surcharge() {
        "leave `service_tier`, `speed` and `inference_geo` out of `extra_body`, or use `max_total_tokens`"
    } else {
        "add its price to the worker's models.toml, or use `max_total_tokens`"
    };
    let message = format!("`max_cost_usd` cannot be kept, since the price of {model} is not known; {fix}");
    Err(Code::PriceUnknown.because(message))
}

async fn limits_cost(services: &Services, context: &RunContext) -> Result<bool> {
    let (own, shared) = services.store.all_budgets(context.run).await?;
    Ok(own.iter().any(|(budget, _)| budget.cost_micros.is_some()) || shared.limits_cost())
}

/// Sends the request when its turn comes. A refusal is an error. `spent` is set to what the request has cost, even if it fails.
pub async fn complete(
    services: &Services,
    context: &RunContext,
    account: &ModelCallAccount<'_>,
    candidate: &Candidate,
    request: &Request<'_>,
    spent: &mut TokenCounts,
    on_text: impl FnMut(&str) + Send,
) -> Result<Reply, Error> {
    let Candidate { model, script, has_fallback, .. } = candidate;
    let reply = match script {
        Some(script) => abide_llm::scripted_reply(script, request)?,
        None => {
            let variables = &context.variables;
            let endpoint =
                model.endpoint(&variables.provider, &variables.worker_settings(&services.settings.providers))?;
            let endpoint = &endpoint.with_fallback(*has_fallback);
            let call = LimitedCall { services, model, endpoint, request, org: &context.org, run: Some(context.run) };
            call.send(account, &candidate.queue_report, spent, on_text).await?
        }
    };
    if reply.stop == StopReason::Refused {
        let why = format!("the provider refused to answer; reword the request. {}", text_of(&reply.parts));
        return Err(Code::LlmRefused.because(why.trim_end()).into());
    }
    Ok(reply)
}

/// Logs the wait, where a person can see it, and hands it to Temporal, where it outlives this worker.
pub async fn retry(
    services: &Services,
    step: StepId,
    attempt: Attempt,
    message: String,
    asked_for: Option<Duration>,
) -> Result<Interruption> {
    let backoff = BACKOFF.delay(attempt.number.saturating_sub(1)).mul_f64(1.0 - JITTER_SHARE * fastrand::f64());
    let after = asked_for.map_or(backoff, |asked| asked.max(Duration::from_millis(100)));
    let event =
        EventKind::Retry { step: step.ordinal, attempt: attempt.number, wait_ms: after.as_millis() as u64, message };
    services.store.log(step.run, event).await?;
    Ok(Interruption::Retry { label: "LLM_UNAVAILABLE", after })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_in_a_queue_that_moves_does_not_use_up_the_retries() {
        let gives_up = |number, since_queued_answer: Option<u64>| {
            let attempt = Attempt { number, failing_for: RETRY_LIMIT * 2 };
            attempt.gives_up("busy", since_queued_answer.map(Duration::from_secs)).is_some()
        };
        assert!(!gives_up(3, Some(10)));
        assert!(gives_up(3, None) && gives_up(3, Some(1000)));
        assert!(gives_up(ATTEMPTS_IN_RETRY_LIMIT, Some(10)));
    }
}
