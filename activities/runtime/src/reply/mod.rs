//! Turns a model's reply into a step, in which each call is refused, gated or free.

mod correction;
pub mod streaming;

use std::borrow::Cow;

use abide_contract::ModelStep;
use abide_dispatch::{Evaluator, assess, check_arguments};
use abide_llm::{Model, Reply, StopReason};
use abide_proto::{
    message::{Part, calls_of, text_of},
    run::PolicySource,
    tool::ToolResult,
};
use abide_rules::{
    approval::gate::GateDecision,
    call_refusal,
    call_refusal::ReplyLimits,
    plan::{Plan, PlannedTool},
    run_limits,
    run_limits::Notices,
    tool_kind::ToolKind,
    tool_loading::{AlwaysLoaded, TOOL_CALL, unwrapped},
};
use abide_store::{NewCall, NewStep, StepInputs, Store};
use abide_tools::own_tools;
use futures::future::{try_join, try_join_all};
use serde_json::Value;

use self::correction::AnswerFault;
use crate::{Result, context::RunContext};

/// How often an answer is asked for again that is incomplete, or does not fit the output schema.
pub const CORRECTIONS: u32 = 2;
/// A request lists `result_read` and `operation_read` beside the tools of the plan.
const ALWAYS_LISTED_TOOLS: usize = 2;

/// Judges the reply by the plan that was read last, and asks the store meanwhile whether that is still the run's.
pub async fn to_step(
    store: &Store,
    context: &RunContext,
    step: ModelStep,
    model: &Model,
    reply: Reply,
    inputs: &StepInputs,
    notices: Notices,
) -> Result<NewStep> {
    loop {
        let (version, _) = context.last_plan().await?;
        let judging = to_step_by_last_plan(store, context, step, model, reply.clone(), inputs, notices.clone());
        let (is_plan_current, new_step) = store.read_together(try_join(context.has_plan(&version), judging)).await?;
        if is_plan_current {
            return Ok(new_step);
        }
    }
}

async fn to_step_by_last_plan(
    store: &Store,
    context: &RunContext,
    step: ModelStep,
    model: &Model,
    mut reply: Reply,
    inputs: &StepInputs,
    notices: Notices,
) -> Result<NewStep> {
    let (_, plan) = context.last_plan().await?;
    let usage = model.usage(reply.tokens);
    if reply.stop == StopReason::Discarded {
        reply.parts.clear();
    }
    let is_answer = calls_of(&reply.parts).next().is_none();
    let allowed_corrections = context.run_spec.corrections.unwrap_or(CORRECTIONS);
    let corrections = inputs.schema_violations;
    let mut fault = if is_answer { answer_fault(context, model, &mut reply).await } else { None };
    // A model that stays silent when it is asked again has nothing to say.
    if matches!(fault, Some(AnswerFault::Empty)) && corrections >= allowed_corrections.min(1) {
        fault = None;
    }
    let stop = match &fault {
        Some(fault) if corrections >= allowed_corrections => fault.failure(corrections),
        None if is_answer => None,
        _ => run_limits::spent_budget(&inputs.budgets, usage),
    };
    let limits = ReplyLimits {
        has_spent_budget: stop.is_some(),
        remaining_rounds: step.rounds,
        is_cut_off: reply.stop == StopReason::CutOff,
    };
    let mut calls = Vec::new();
    for written in calls_of(&reply.parts) {
        let mut call = unwrapped(written);
        // Unwrapping may take away a level of escapes that hid a secret.
        if let Cow::Owned(inner) = &mut call {
            inner.arguments = context.mask.text(&inner.arguments);
        }
        let tool = plan.tool(&call.name);
        let definition = match (tool, ToolKind::of("", &call.name)) {
            (Some(tool), _) => Some(&tool.definition),
            (None, ToolKind::Own(own_tool)) => Some(own_tools::definition_of(own_tool)),
            (None, _) => None,
        };
        let secret_label = context.mask.label_in(&call.arguments);
        let checked = match (call_refusal::refusal(limits, secret_label), definition) {
            (Some(why), _) => Err(why),
            (None, Some(definition)) => match check_arguments(&*context.evaluator, definition, &call).await {
                Err(why)
                    if written.name == TOOL_CALL || may_be_unloaded(context, &plan, model, inputs, tool).await? =>
                {
                    Err(format!("{why} Its schema is: {}", definition.input_schema))
                }
                checked => checked,
            },
            (None, None) => Err(call_refusal::unknown_tool(&plan, &call.name)),
        };
        // The gate reads the store, which it does for all calls side by side.
        calls.push(async move {
            let (gate_decision, arguments) = match checked {
                Ok(arguments) if let Some(tool) = tool => {
                    (assess(store, &context.call_context(tool).await?, &arguments).await?, arguments)
                }
                Ok(arguments) => (GateDecision::Free(PolicySource::Builtin), arguments),
                Err(why) => {
                    let as_written = call.parsed_arguments().map_or_else(|_| call.arguments.clone().into(), Into::into);
                    (GateDecision::Refused(ToolResult::not_run(why)), as_written)
                }
            };
            Result::<_>::Ok(NewCall {
                provider_id: call.id.clone(),
                server: tool.map(|tool| tool.server.clone()).unwrap_or_default(),
                tool: tool.map_or(&call.name, |tool| &tool.definition.name).clone(),
                arguments,
                repeatable: tool.map_or(definition.is_some(), |tool| tool.is_repeatable()),
                gate_decision,
            })
        });
    }
    let calls = try_join_all(calls).await?;
    Ok(NewStep {
        id: step.id,
        model: model.to_string(),
        notice: notices.text(),
        warns_of_budget: notices.warns_of_budget,
        announces: inputs.commands.iter().map(|command| command.id.clone()).collect(),
        steered_to: inputs.steers.last().map_or(0, |(number, _)| *number),
        mail: inputs.mail.clone(),
        schema_violation: fault.map(|fault| fault.correction(reply.stop)),
        stop,
        usage,
        request: None,
        faulty: !calls.is_empty() && calls.iter().all(|call| matches!(call.gate_decision, GateDecision::Refused(_))),
        warning: if is_answer { warning(model, &reply) } else { None },
        parts: reply.parts,
        calls,
    })
}

/// Whether the model may have called this tool without having its definition.
async fn may_be_unloaded(
    context: &RunContext,
    plan: &Plan,
    model: &Model,
    inputs: &StepInputs,
    tool: Option<&PlannedTool>,
) -> Result<bool> {
    if tool.is_some() && plan.tools.len() + ALWAYS_LISTED_TOOLS > model.max_tools() {
        return Ok(true);
    }
    if tool.is_none_or(|tool| AlwaysLoaded::of(&context.run_spec.agent.spec).contains(tool)) {
        return Ok(false);
    }
    let prefix = context.request_prefix(inputs.request_prefix.as_ref()).await?;
    Ok(plan.tool_index.is_some() || prefix.is_some_and(|prefix| prefix.loads_tools_on_demand()))
}

/// Returns why a reply without calls cannot stand as the answer.
async fn answer_fault<'a>(context: &'a RunContext, model: &Model, reply: &mut Reply) -> Option<AnswerFault<'a>> {
    // A script says what its author meant, and a harness has already decided to end its turn.
    let is_from_provider = model.script().is_none() && !model.is_harness();
    let fault = if is_from_provider { AnswerFault::of(reply) } else { None };
    let Some(schema) = &context.run_spec.agent.spec.execution_config.structured_output_schema else { return fault };
    let why = match fault {
        Some(AnswerFault::Incomplete(failure)) => failure.message,
        _ => schema_violation(&*context.evaluator, schema, &mut reply.parts).await?,
    };
    Some(AnswerFault::ViolatesSchema { schema, why })
}

/// Returns what the log says of a reply without calls.
fn warning(model: &Model, reply: &Reply) -> Option<String> {
    if model.is_harness() {
        return (reply.stop == StopReason::CutOff).then(|| "the answer was cut off at the model's token limit".into());
    }
    reply.incompleteness().map(|failure| failure.message)
}

/// Returns why the answer does not fit the schema. An answer that fits is left as bare JSON, without the code fence that some models put around it.
pub async fn schema_violation(evaluator: &dyn Evaluator, schema: &Value, parts: &mut Vec<Part>) -> Option<String> {
    let text = text_of(parts);
    let json = text.trim().trim_start_matches("```json").trim_matches('`').trim();
    let why = match json.parse::<Value>() {
        Ok(answer) => evaluator.violations(schema, &answer, "answer").await,
        Err(error) => Some(format!("it is not JSON ({error})")),
    };
    if why.is_none() && json != text {
        parts.retain(|part| !matches!(part, Part::Text(_)));
        parts.push(Part::Text(json.into()));
    }
    why
}
