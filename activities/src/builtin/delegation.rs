//! `task`: a sub-agent is a child run with at most its parent's tools.

use abide_contract::CallProgress;
use abide_dispatch::admit;
use abide_documents::{AgentSpec, ExecutionConfig, McpServerUsage, SubAgent, builtin::Builtin};
use abide_proto::{
    names::slugify,
    run::{CallOutcome, RunState},
    tool::ToolResult,
};
use abide_rules::plan::{Pinned, PlannedTool, RunSpec};
use abide_store::{Call, Error, NewRun, Parent};

use crate::{Result, Services, context::RunContext};

/// The name, what it is for, and its instructions.
const BUILT_IN: [(&str, &str, &str); 3] = [
    ("general-purpose", "has your instructions and your tools", ""),
    (
        "explore",
        "only reads and searches",
        "Find out what you are asked. Change nothing. Answer with the facts, and where you found them.",
    ),
    (
        "shell",
        "runs commands",
        "Do what you are asked by running commands. Answer with what you ran, and what came of it.",
    ),
];

/// The declared ones, and the built-in ones whose names are free.
pub(super) fn helpers(pin: &RunSpec) -> Vec<SubAgent> {
    let (declared, has_shell) = (&pin.agent.spec.sub_agents, pin.builtins().contains(&Builtin::Execute));
    let built_in = BUILT_IN
        .into_iter()
        .filter(|(name, ..)| declared.iter().all(|own| own.name != *name) && (*name != "shell" || has_shell));
    let helper = |(name, description, instructions): (&str, &str, &str)| SubAgent {
        name: name.into(),
        description: description.into(),
        instructions: instructions.into(),
        ..SubAgent::default()
    };
    declared.iter().cloned().chain(built_in.map(helper)).collect()
}

/// The call waits for its child as for a person. None if it has to be looked at again.
pub(super) async fn call(
    services: &Services,
    context: &RunContext,
    call: &Call,
    planned: &PlannedTool,
) -> Result<Option<CallProgress>> {
    let (store, key) = (&services.store, format!("{}/{:04}", call.id.step, call.id.index));
    let Some(child) = store.child(context.run, &key).await? else {
        if let held @ Some(_) = admit(store, &context.subject(planned).await?, call).await? {
            return Ok(held);
        }
        let text = |key: &str| call.arguments[key].as_str().unwrap_or_default();
        let helper = helpers(&context.pin).into_iter().find(|helper| helper.name == text("subagent_type"));
        let pin = narrowed(&context.pin, helper.expect("the tool's schema lists them"), &context.plan().await?.model);
        let new = NewRun {
            parent: Some(Parent { run: context.run, key, task: None, is_sub_agent: true }),
            variables: context.variables.clone(),
            ..NewRun::plain(&context.org, pin, text("prompt"), &context.pin.agent.slug)
        };
        match store.create_run(new).await {
            Err(Error::Refused(why)) => drop(store.settle(call.id, &ToolResult::not_run(why)).await?),
            created => drop(created?),
        }
        return Ok(None);
    };
    let child = store.run(child).await?;
    let result = match (child.state, &child.reason) {
        (state, _) if !state.is_final() => return Ok(Some(CallProgress::Gated(child.id.into()))),
        (RunState::Completed, _) => ToolResult::text(CallOutcome::Ok, child.output_text().unwrap_or_default()),
        (state, reason) => {
            let why = reason.as_ref().map(|reason| reason.message.as_str()).unwrap_or_default();
            ToolResult::text(
                CallOutcome::Error,
                format!("The sub-agent ended as {state}: {why}. It may have done part of its task."),
            )
        }
    };
    store.settle(call.id, &result).await?;
    Ok(Some(CallProgress::Settled))
}

fn narrowed(parent: &RunSpec, helper: SubAgent, model: &str) -> RunSpec {
    let (spec, mut pin) = (&parent.agent.spec, parent.clone());
    let built_in = Some(helper.name.as_str()).filter(|name| spec.sub_agents.iter().all(|own| own.name != *name));
    let granted = |usage: &McpServerUsage| {
        let wanted =
            &helper.mcp_access.iter().find(|access| slugify(&access.mcp_server) == usage.slug())?.enabled_tools;
        let defaults = parent.servers.get(&usage.slug()).map(|server| &server.spec.default_enabled_tools);
        let held = defaults.filter(|_| usage.enabled_tools.is_empty()).unwrap_or(&usage.enabled_tools);
        let enabled_tools: Vec<_> =
            wanted.iter().filter(|tool| held.is_empty() || held.contains(tool)).cloned().collect();
        // An empty list would mean all.
        match wanted.is_empty() {
            true => Some(usage.clone()),
            false => (!enabled_tools.is_empty()).then(|| McpServerUsage { enabled_tools, ..usage.clone() }),
        }
    };
    let (mcp_server_usages, mut builtins) = match built_in {
        Some("general-purpose" | "explore") => (spec.mcp_server_usages.clone(), parent.builtins()),
        _ => (spec.mcp_server_usages.iter().filter_map(granted).collect(), parent.builtins()),
    };
    builtins.retain(|tool| helper.builtin_tools.as_ref().is_none_or(|listed| listed.contains(tool)));
    if built_in == Some("shell") {
        builtins.retain(|tool| {
            Builtin::BROWSING.contains(tool) || *tool == Builtin::Execute || tool.to_string().starts_with("command_")
        });
    }
    if built_in != Some("general-purpose") {
        let slugs = helper.skill_refs.iter().map(|reference| slugify(&reference.slug));
        pin.skills = slugs.map(|slug| (slug.clone(), parent.sub_agent_skills.get(&slug).cloned().flatten())).collect();
    }
    pin.agent = Pinned {
        slug: helper.name.clone(),
        spec: AgentSpec {
            instructions: if built_in == Some("general-purpose") {
                spec.instructions.clone()
            } else {
                helper.instructions.clone()
            },
            mcp_server_usages,
            datastore_usages: match built_in {
                Some("general-purpose" | "explore") => spec.datastore_usages.clone(),
                _ => Vec::new(),
            },
            // Those alone would bring `task` back.
            sub_agents: if builtins.contains(&Builtin::Task) { spec.sub_agents.clone() } else { Vec::new() },
            builtin_tools: Some(builtins),
            // The budget is kept over the whole tree, and the answer is for the parent.
            execution_config: ExecutionConfig {
                max_cost_usd: None,
                max_total_tokens: None,
                structured_output_schema: None,
                ..spec.execution_config.clone()
            },
            ..spec.clone()
        },
        ..pin.agent
    };
    pin.setting.reads_only |= built_in == Some("explore");
    RunSpec { model: Some(helper.model_override.unwrap_or(model.into())), depth: parent.depth + 1, ..pin }
}
