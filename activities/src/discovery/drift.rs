//! Compares a server's live tools with the run's plan, and revises the plan where they differ.

use std::{collections::BTreeMap, sync::atomic::Ordering::Relaxed};

use abide_documents::ToolPin;
use abide_mcp::Listing;
use abide_proto::{event::EventKind, message::clip};
use abide_rules::{
    plan::{Plan, PlannedTool},
    tool_rules,
};

use crate::{Result, Services, context::RunContext, discovery::selection};

const MAX_DIFFERENCE_CHARS: usize = 20_000;

pub(crate) async fn revise_plan(
    services: &Services,
    context: &RunContext,
    slug: &str,
    listing: &Listing,
) -> Result<()> {
    // Another server's drift may revise the plan first, so this goes on until nothing differs.
    while !listing.compared.load(Relaxed) {
        // Setup takes the tools as it finds them.
        let Some((version, plan)) = context.versioned_plan().await? else { break };
        let model = services.settings.registry.model_or_harness(&plan.model)?;
        let planned: BTreeMap<_, _> =
            plan.tools.iter().filter(|tool| tool.server == slug).map(|tool| (&tool.definition.name, tool)).collect();
        let live: BTreeMap<_, _> = selection::enabled(context, slug, listing).map(|tool| (&tool.name, tool)).collect();
        // In plan mode, what the plan lacks was left out on purpose.
        let room =
            if context.run_spec.inputs.reads_only { 0 } else { model.max_tools().saturating_sub(plan.tools.len()) };
        let new = live
            .values()
            .filter(|tool| !planned.contains_key(&tool.name) && model.rejection_reason(&tool.input_schema).is_none())
            .take(room);
        let mut changes: Vec<_> = new.map(|tool| (tool.name.clone(), "it is new".to_owned())).collect();
        for (name, tool) in planned {
            match live.get(name) {
                Some(now) if **now == tool.definition => {}
                Some(now) => changes.push((name.clone(), tool.definition.difference(now))),
                None => changes.push((name.clone(), "it is gone".into())),
            }
        }
        if changes.is_empty() {
            listing.compared.store(true, Relaxed);
            break;
        }

        let mut selection = selection::select(services, context, &model, slug, listing).await?;
        let change_of =
            |tool: &PlannedTool| changes.iter().find(|(name, _)| tool.server == slug && *name == tool.definition.name);
        let mut revised = Plan::clone(&plan);
        revised.tools.retain(|tool| change_of(tool).is_none());
        for tool in selection.tools {
            let Some((_, difference)) = change_of(&tool) else { continue };
            // A second change must not hide a first that nobody has seen.
            let earlier = plan
                .tool(&tool.name)
                .and_then(|was| was.drift.as_ref())
                .map(|drift| format!("{drift}; then "))
                .unwrap_or_default();
            let drift = (!tool.definition.built_in).then(|| clip(earlier + difference, MAX_DIFFERENCE_CHARS));
            revised.tools.push(PlannedTool { drift, ..tool });
        }
        selection.warnings.extend(gate_possible_renames(context, slug, listing, &mut revised));
        services.store.revise_plan(context.run, &version, &revised, slug, &changes).await?;
        for message in selection.warnings {
            services.store.log(context.run, EventKind::Warning { message }).await?;
        }
    }
    Ok(())
}

/// While a pin or an override names a tool that has gone, any tool that is new or changed may be that one under another
/// name. Each of them is pinned. Gives a warning that names the rules.
fn gate_possible_renames(context: &RunContext, slug: &str, listing: &Listing, plan: &mut Plan) -> Option<String> {
    let mut rules = tool_rules::of_agent(&context.run_spec, slug);
    rules.retain(|rule| rule.can_gate);
    let unmatched = tool_rules::unmatched(slug, &listing.catalog, rules)?;
    for tool in plan.tools.iter_mut().filter(|tool| tool.server == slug && tool.drift.is_some()) {
        let pin = ToolPin {
            tool_name: tool.definition.name.clone(),
            message: Some("Execute {{tool_name}}, which may have replaced a tool that needs approval".into()),
            when: None,
        };
        if !tool.pins.contains(&pin) {
            tool.pins.insert(0, pin);
        }
    }
    Some(format!("every call of a new or changed tool of `{slug}` needs approval from now on: {unmatched}"))
}
