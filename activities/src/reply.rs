//! Gives each call in a reply its fate: refused, gated or free.

use abide_dispatch::{assess, check_arguments};
use abide_llm::{Model, Reply, Stop};
use abide_proto::{
    contract::{ModelStep, Rounds},
    document::did_you_mean,
    message::calls_of,
    plan::Plan,
    tool::ToolResult,
};
use abide_store::{Fate, NewCall, NewStep, Store};

use crate::{Result, context::RunContext};

pub(crate) async fn judge(
    store: &Store,
    context: &RunContext,
    plan: &Plan,
    step: ModelStep,
    model: &Model,
    reply: Reply,
    notice: Option<String>,
) -> Result<NewStep> {
    let mut calls = Vec::new();
    for call in calls_of(&reply.parts) {
        let tool = plan.tool(&call.name);
        let checked = match tool {
            _ if step.rounds == Rounds::Spent => Err("the run has no rounds of tool calls left.".to_owned()),
            // Arguments that were cut off can still be valid JSON, and a reply's calls may depend on one another.
            _ if reply.stop == Stop::CutOff => {
                Err("your reply was cut off at the token limit. Make it shorter.".to_owned())
            }
            // The call would go out with the label in place of the value.
            _ if let Some(label) = context.mask.label_in(&call.arguments) => Err(format!(
                "its arguments hold {label}. A secret's value is masked, so it cannot be passed to a tool."
            )),
            Some(tool) => check_arguments(&tool.definition, call).map(|arguments| (tool, arguments)),
            None => {
                let hint = did_you_mean(&call.name, plan.tools.iter().map(|tool| tool.name.as_str()));
                Err(format!("there is no tool `{}`{}", call.name, hint.unwrap_or(".".into())))
            }
        };
        let (fate, arguments) = match checked {
            Ok((tool, arguments)) => (assess(store, &context.subject(tool).await?, &arguments).await?, arguments),
            Err(why) => {
                let as_written = call.parsed_arguments().map_or_else(|_| call.arguments.clone().into(), Into::into);
                (Fate::Refused(ToolResult::not_run(why)), as_written)
            }
        };
        calls.push(NewCall {
            provider_id: call.id.clone(),
            server: tool.map(|tool| tool.server.clone()).unwrap_or_default(),
            tool: tool.map_or(&call.name, |tool| &tool.definition.name).clone(),
            arguments,
            repeatable: tool.is_some_and(|tool| tool.is_repeatable()),
            fate,
        });
    }
    Ok(NewStep {
        id: step.id,
        model: model.to_string(),
        notice,
        usage: model.usage(reply.tokens),
        faulty: !calls.is_empty() && calls.iter().all(|call| matches!(call.fate, Fate::Refused(_))),
        warning: (calls.is_empty() && reply.stop == Stop::CutOff)
            .then(|| "the answer was cut off at the model's token limit".into()),
        parts: reply.parts,
        calls,
    })
}
