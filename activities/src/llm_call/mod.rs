//! The activity for one model call. `join` sees to it that the call is made once, and `advance` makes it.

mod attachments;
mod called_tools;
pub(crate) mod compaction;
mod early_reads;
mod join;
mod model_caller;
pub(crate) mod prompt;
mod reading;
mod request_report;
mod saving;
mod shortening;
pub(crate) mod tool_list;

use std::sync::{Arc, OnceLock};

use abide_contract::{ModelStep, Readiness, ReplySummary};
use abide_harness_steps::StepContext;
use abide_llm::{CachedMessage, Error, Model, Reply, estimated_tokens};
use abide_peers::ReceivedMessage;
use abide_proto::{
    event::EventKind,
    failure::{Code, Failure},
    message::text_of,
};
use abide_rules::{
    request_cost::summary::SummaryMethod,
    request_prefix,
    request_prefix::StepState,
    run_limits,
    run_limits::{LimitInputs, Notices},
    spending::ModelUsage,
};
use abide_runtime::{
    Result, Services, StepKind,
    context::transcript::Transcript,
    model_call_account::{ModelCallAccount, WORKER_STOPPING, unless_quitting},
    models::{Attempt, fallbacks::ModelChain, require_price, retry},
    unless_stopped,
};
use abide_store::{ModelCallClaim, StepInputs};
use abide_tools::builtin::describe_state;
use futures::FutureExt;
pub(crate) use join::{begin, run};

use crate::llm_call::{
    attachments::WithheldAttachments,
    early_reads::EarlyReads,
    model_caller::ModelCaller,
    reading::{DueStep, StepReading},
    request_report::SentRequest,
    saving::UnsavedReply,
    shortening::{Setbacks, Shortener},
};

/// How many summaries one attempt may make before its request has to fit.
const MAX_COMPACTIONS: u32 = 12;
const TOO_LONG: &str = "the request is too long, and no summary can shorten it further; send less, offer fewer tools, or \
                        use a model with a larger window";

/// Takes the step as far as it can go. Returns None if another worker has its call.
///
/// `incarnation` is set to that of the run for which the call is made.
async fn advance(
    services: &Arc<Services>,
    step: ModelStep,
    attempt: Attempt,
    account: &ModelCallAccount<'_>,
    incarnation: &OnceLock<u32>,
) -> Result<Option<Readiness<ReplySummary>>> {
    let store = &services.store;
    let run = step.id.run;
    let mut compactions = 0..MAX_COMPACTIONS;
    let mut overflow = None;
    let mut withheld = WithheldAttachments::default();
    let mut setbacks = Setbacks::default();
    let mut chain: Option<ModelChain> = None;
    let mut reservation = None;
    loop {
        // A worker that is stopping finishes the request that it has sent, and sends no other.
        if services.quitting.is_cancelled() {
            return Err(WORKER_STOPPING);
        }
        // The budgets have to count the requests that have failed so far.
        account.charge().await?;
        let reservation = match &mut reservation {
            Some(reservation) => reservation,
            none => none.insert(services.reserve(run, StepKind::ModelCall).await?),
        };
        let DueStep { context, harness_lock, plan, mut inputs, stored_prefix, mut transcript } =
            match Box::pin(reading::read(services, step.id)).await? {
                StepReading::NotDue(readiness) => return Ok(Some(readiness)),
                StepReading::Due(due) => *due,
            };
        incarnation.get_or_init(|| context.incarnation);
        let mut notices = notices(step, &inputs)?;
        inputs.mail = inputs.mail.into_iter().map(|message| message.masked(&context.mask)).collect();
        if let Some(harness_lock) = harness_lock {
            let model = services.settings.registry.model_or_harness(&plan.model)?;
            require_price_for_shared_budgets(&model, &inputs)?;
            let step_context =
                StepContext { services, context: &context, plan: &plan, model: &model, transcript: &transcript, step };
            // A harness's step may take hours, so a worker that is stopping does not wait for it.
            let summary = unless_quitting(services, Box::pin(harness_lock.step(step_context, inputs, notices))).await?;
            return Ok(Some(Readiness::Ready(summary)));
        }
        reservation.resize(context.model_call_bytes(&transcript));

        let chain = match &mut chain {
            Some(chain) => chain,
            none => none.insert(ModelChain::of_agent(services, &context, &plan, step.id, attempt).await?),
        };
        let candidate = chain.current();
        let model = &candidate.model;
        require_price_for_shared_budgets(model, &inputs)?;

        let agent = &context.run_spec.agent.spec;
        let called_tools = Box::pin(called_tools::at_step(
            store,
            &context,
            &plan,
            stored_prefix.as_deref(),
            &transcript,
            model.window(),
        ))
        .await?;
        let tool_index =
            request_prefix::tool_index(stored_prefix.as_deref(), &plan, agent, transcript.summary_message());
        let has_records_to_read = transcript.has_handles || inputs.has_unknown_outcomes;
        let state = StepState {
            plan: &plan,
            tools: tool_list::callable(&plan, agent, tool_index.as_deref(), &called_tools, has_records_to_read),
            summary: transcript.summary_message(),
            last_reply: transcript.last_reply(),
            max_tool_result_chars: context.run_spec.agent.spec.execution_config.tool_result_chars(),
            withheld_attachments: &withheld.positions,
        };
        let mut revision = request_prefix::revise(stored_prefix.as_ref(), &state);
        if revision.prefix.called_tools != called_tools {
            revision.edit().called_tools = called_tools;
        }
        transcript.withhold_attachments(&revision.prefix.withheld_attachments);

        let measured_tokens = measured_tokens(&transcript, &inputs);
        let shortener = Shortener {
            store,
            context: &context,
            plan: &plan,
            candidate: &candidate,
            rounds: step.rounds,
            measured_tokens,
            setbacks: &setbacks,
        };
        let shortening = Box::pin(shortener.shorten(&mut revision, &mut transcript)).await?;
        let prefix = &*revision.prefix;
        for change in revision.notices.iter().chain(&shortening.notice) {
            notices.push_paragraph(context.mask.text(change));
        }
        let steers = inputs.steers.iter().map(|(_, steer)| CachedMessage::from(steer.clone()));
        let new_messages: Vec<_> = steers
            .chain(inputs.mail.iter().map(ReceivedMessage::to_text).chain(notices.text()).map(CachedMessage::user))
            .collect();

        let model_caller = ModelCaller { services, context: &context, candidate: &candidate, step: step.id, account };
        let mut request = model_caller.request(&plan, prefix, &transcript, &new_messages);
        request.cache_anchors = shortening::cache_anchors(stored_prefix.as_deref(), prefix, &transcript);
        let prompt_tokens = match measured_tokens {
            Some(tokens) => tokens.saturating_sub(shortening.saved_tokens) + tokens_of(&new_messages),
            None => request.estimated_tokens(),
        };
        if account.claim(model, prompt_tokens).await? == ModelCallClaim::HeldElsewhere {
            return Ok(None);
        }
        let mut early_reads = EarlyReads::new(services, &context, &plan, step);
        early_reads.listen_to(&mut request, model, prompt_tokens, &inputs);

        let progress = async {
            let window = model_caller.window().await?;
            let is_full = overflow.is_some() || is_nearly_full(window, prompt_tokens);
            let method = if is_full { Some(SummaryMethod::OwnRequest) } else { shortening.summary };
            if let Some(method) = method
                && compactions.next().is_some()
            {
                match Box::pin(model_caller.summarise(method, &request, &transcript, &prefix.cleared, window)).await {
                    Ok(Some((messages, reply))) => return Ok(Progress::Summary(messages, reply)),
                    Ok(None) => {}
                    Err(Error::Fatal(failure)) if !is_full => return Ok(Progress::FailedSummary(failure)),
                    Err(error) => return Err(error),
                }
            }
            if let Some(why) = overflow.take() {
                return Ok(Progress::Refused(Code::LlmContextOverflow.because(format!("{TOO_LONG} ({why})"))));
            }
            match early_reads.start_during(Box::pin(model_caller.ask_for_reply(&request))).await {
                Ok(reply) => Ok(Progress::Reply(reply)),
                Err(Error::Fatal(Failure { code: Code::LlmContextOverflow, message })) => {
                    Ok(Progress::Overflow(message))
                }
                Err(Error::Fatal(failure)) => Ok(Progress::Refused(failure)),
                Err(error) => Err(error),
            }
        };
        let error = match unless_stopped(store, run, Box::pin(progress).map(Ok)).await? {
            Ok(Progress::Summary(messages, reply)) => {
                let spent = ModelUsage::new(model, model.usage(reply.tokens));
                store.compact(run, messages, text_of(&reply.parts), &spent).await?;
                account.note_charged(&spent);
                chain.note_answer(services, &context).await;
                overflow = None;
                continue;
            }
            Ok(Progress::FailedSummary(failure)) => {
                let message = format!(
                    "a summary that was to save tokens has failed, so the step goes on without it: {}",
                    failure.message
                );
                store.log(run, EventKind::Warning { message }).await?;
                setbacks.has_summary_failed = true;
                continue;
            }
            Ok(Progress::Reply(reply)) => {
                let sent = SentRequest { request: &request, model, prefix, earlier_prefix: stored_prefix.as_deref() };
                let (last_request, cache_warning) = sent.report(reply.tokens, &inputs);
                let mut warnings = withheld.warnings(&transcript, model);
                warnings.extend(cache_warning);
                let (corrected_prefix, edit_warning) = shortening::after_failed_edit(&request, &reply, prefix).unzip();
                warnings.extend(edit_warning);
                let unsaved = UnsavedReply {
                    context: &context,
                    step,
                    model,
                    reply,
                    inputs: &inputs,
                    notices,
                    warnings,
                    request: last_request,
                    clearing: shortening.event,
                    changed_prefix: corrected_prefix.as_deref().or(revision.is_changed.then_some(prefix)),
                };
                let summary = Box::pin(unsaved.save(services, account)).await?;
                early_reads.confirm(&summary);
                chain.note_answer(services, &context).await;
                // A summary that was cut off is paid for too.
                account.charge().await?;
                return Ok(Some(Readiness::Ready(summary)));
            }
            Ok(Progress::Overflow(why)) => {
                overflow = Some(why);
                continue;
            }
            Ok(Progress::Refused(failure)) if setbacks.stop_editing(&request, &failure) => continue,
            Ok(Progress::Refused(failure)) if withheld.widen(&transcript, &failure) => continue,
            Ok(Progress::Refused(failure)) => failure.into(),
            Err(error) => error,
        };

        drop(early_reads);
        // Neither the attachments nor context editing were the cause, so the next try has them again.
        setbacks = Setbacks::default();
        withheld = WithheldAttachments::default();
        overflow = None;
        match chain.fall_back(services, &context, error).await? {
            None => {}
            Some(Error::Fatal(failure)) => return Err(failure.into()),
            Some(Error::Transient { message, .. })
                if !inputs.has_answered
                    && let Some(failure) = chain.gives_up(&message) =>
            {
                return Err(failure.into());
            }
            Some(Error::Transient { message, retry_after }) => {
                return Err(retry(services, step.id, attempt, message, retry_after).await?);
            }
        }
    }
}

/// The run's setup has checked the price too, but a budget may have been applied since.
fn require_price_for_shared_budgets(model: &Model, inputs: &StepInputs) -> Result<(), Failure> {
    if inputs.shared_budgets.limits_cost() { require_price(model) } else { Ok(()) }
}

/// Applies the limits, and adds the background commands that have ended.
fn notices(step: ModelStep, inputs: &StepInputs) -> Result<Notices, Failure> {
    inputs.shared_budgets.require_room(run_limits::NO_USAGE)?;
    let mut notices = run_limits::before_model_call(&LimitInputs {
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
    /// The request fits the window without the summary that has failed.
    FailedSummary(Failure),
    /// The provider says that the request exceeds the model's window, or the account's tokens a minute.
    Overflow(String),
    /// The step's request cannot succeed as it is.
    Refused(Failure),
}

/// Whether the request fills 90% of the window.
fn is_nearly_full(window: Option<u32>, prompt_tokens: u64) -> bool {
    window.is_some_and(|window| prompt_tokens * 10 >= u64::from(window) * 9)
}

/// Returns the model's own last count, with an estimate of the messages that have been stored since.
fn measured_tokens(transcript: &Transcript, inputs: &StepInputs) -> Option<u64> {
    let (tokens, counted) = inputs.measured?;
    let uncounted = transcript.messages.get(counted.checked_sub(transcript.summarised)?..)?;
    Some(tokens + tokens_of(uncounted.iter().map(|message| &**message)))
}

fn tokens_of<'a>(messages: impl IntoIterator<Item = &'a CachedMessage>) -> u64 {
    messages.into_iter().map(|message| estimated_tokens(&message.parts)).sum()
}
