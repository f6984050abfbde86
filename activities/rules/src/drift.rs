//! Compares a server's live tools with a run's plan, and revises the plan where they differ.

use std::collections::BTreeMap;

use abide_documents::ToolPin;
use abide_proto::{catalog::Catalog, message::clip, tool::ToolDefinition};

use crate::{
    plan::{Plan, PlannedTool, RunSpec},
    tool_rules,
};

const MAX_DIFFERENCE_CHARS: usize = 20_000;

/// A tool's name on its server, and how the tool differs from the plan.
pub type ToolChange = (String, String);

/// Returns the server's tools that are new, followed by those that have changed or are gone.
///
/// A new tool counts only if `may_be_added` says so.
pub fn changes<'a>(
    plan: &Plan,
    slug: &str,
    live_tools: impl IntoIterator<Item = &'a ToolDefinition>,
    may_be_added: impl Fn(&ToolDefinition) -> bool,
) -> Vec<ToolChange> {
    let of_server = plan.tools.iter().filter(|tool| tool.server == slug);
    let planned: BTreeMap<_, _> = of_server.map(|tool| (&tool.definition.name, tool)).collect();
    let live: BTreeMap<_, _> = live_tools.into_iter().map(|tool| (&tool.name, tool)).collect();

    let new = live.values().filter(|tool| !planned.contains_key(&tool.name) && may_be_added(tool));
    let mut changes: Vec<_> = new.map(|tool| (tool.name.clone(), "it is new".to_owned())).collect();
    for (name, tool) in planned {
        match live.get(name) {
            Some(now) => changes.extend(tool.difference_from(now).map(|difference| (name.clone(), difference))),
            None => changes.push((name.clone(), "it is gone".into())),
        }
    }
    changes
}

/// Returns the plan with the changes applied. `selected` has the tools that the run would get from the server now.
pub fn revised_plan(plan: &Plan, slug: &str, changes: &[ToolChange], selected: Vec<PlannedTool>) -> Plan {
    let change_of =
        |tool: &PlannedTool| changes.iter().find(|(name, _)| tool.server == slug && *name == tool.definition.name);
    let mut revised = plan.clone();
    revised.tools.retain(|tool| change_of(tool).is_none());
    for tool in selected {
        let Some((_, difference)) = change_of(&tool) else { continue };
        // A second change must not hide a first that nobody has seen.
        let description = match plan.tool(&tool.name).and_then(|planned| planned.drift.as_ref()) {
            Some(earlier) => format!("{earlier}; then {difference}"),
            None => difference.clone(),
        };
        let drift = if tool.definition.built_in { None } else { Some(clip(description, MAX_DIFFERENCE_CHARS)) };
        revised.tools.push(PlannedTool { drift, ..tool });
    }
    revised
}

/// Pins each new or changed tool of the server, if a pin or an override names a tool that is gone.
///
/// Any of those tools may be that one under another name. Returns a warning that names the rules.
pub fn gate_possible_renames(run_spec: &RunSpec, slug: &str, catalog: &Catalog, plan: &mut Plan) -> Option<String> {
    let mut rules = tool_rules::of_agent(run_spec, slug);
    rules.retain(|rule| rule.can_gate);
    let unmatched = tool_rules::unmatched(slug, catalog, rules)?;
    // The arguments may have been renamed too, so a rule for approvers holds without its condition.
    let pins = run_spec.servers[slug].spec.pinned_tool_approvals.iter().filter(|pin| !catalog.lists(&pin.tool_name));
    let inherited_rules: Vec<_> = pins.map(|pin| pin.rule.clone()).chain([Default::default()]).collect();
    for tool in plan.tools.iter_mut().filter(|tool| tool.server == slug && tool.drift.is_some()) {
        for rule in &inherited_rules {
            let pin = ToolPin {
                tool_name: tool.definition.name.clone(),
                message: Some("Execute {{tool_name}}, which may have replaced a tool that needs approval".into()),
                when: None,
                rule: rule.clone(),
            };
            if !tool.pins.contains(&pin) {
                tool.pins.insert(0, pin);
            }
        }
    }
    Some(format!("every call of a new or changed tool of `{slug}` needs approval from now on: {unmatched}"))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn definition(name: &str) -> ToolDefinition {
        ToolDefinition { name: name.into(), ..Default::default() }
    }

    fn planned(slug: &str, definition: ToolDefinition) -> PlannedTool {
        PlannedTool::new(slug, &Default::default(), definition, &Default::default())
    }

    /// The plan has `refund` and `status` of the server `shop`, and `refund` of the server `bank`.
    fn plan() -> Plan {
        let tools = [("shop", "refund"), ("shop", "status"), ("bank", "refund")];
        Plan { tools: tools.map(|(slug, name)| planned(slug, definition(name))).into(), ..Default::default() }
    }

    fn run_spec(server: Value) -> RunSpec {
        let frozen = |slug: &str, spec: Value| json!({"slug": slug, "version": 1, "origin": "/", "spec": spec});
        let mut run_spec = RunSpec::of(from_value(frozen("clerk", json!({}))).unwrap());
        run_spec.servers.insert("shop".into(), from_value(frozen("shop", server)).unwrap());
        run_spec
    }

    fn change(name: &str, difference: &str) -> ToolChange {
        (name.into(), difference.into())
    }

    #[test]
    fn new_changed_and_missing_tools_are_changes() {
        assert!(changes(&plan(), "shop", &["status", "refund"].map(definition), |_| true).is_empty());

        let reworded = ToolDefinition { description: "Pays twice.".into(), ..definition("refund") };
        let difference = definition("refund").difference(&reworded);
        assert_eq!(
            changes(&plan(), "shop", &[reworded, definition("track")], |_| true),
            [change("track", "it is new"), change("refund", &difference), change("status", "it is gone")]
        );
    }

    #[test]
    fn a_new_tool_counts_only_if_the_model_can_take_it() {
        let live = ["refund", "status", "a", "b"].map(definition);
        assert_eq!(changes(&plan(), "shop", &live, |tool| tool.name != "a"), [change("b", "it is new")]);
    }

    #[test]
    fn a_revision_touches_only_the_changed_tools_and_keeps_earlier_differences() {
        let selected = || vec![planned("shop", definition("refund"))];
        let first = [change("refund", "first"), change("status", "it is gone")];
        let once = revised_plan(&plan(), "shop", &first, selected());
        let twice = revised_plan(&once, "shop", &[change("refund", "second")], selected());
        let tools: Vec<_> = twice.tools.iter().map(|tool| (tool.name.as_str(), tool.drift.as_deref())).collect();
        assert_eq!(tools, [("bank__refund", None), ("shop__refund", Some("first; then second"))]);
    }

    #[test]
    fn a_tool_that_abide_provides_is_not_marked_as_changed() {
        let tool = planned("shop", ToolDefinition { built_in: true, ..definition("read_resource") });
        let revised = revised_plan(&plan(), "shop", &[change("read_resource", "it is new")], vec![tool]);
        assert_eq!(revised.tool("shop__read_resource").unwrap().drift, None);
    }

    #[test]
    fn a_renamed_tool_keeps_its_approvers() {
        let pin = json!({"tool_name": "charge", "when": ".n > 5", "quorum": 2});
        let run_spec = run_spec(json!({"pinned_tool_approvals": [pin]}));
        let mut plan = plan();
        plan.tools[0].drift = Some("it is new".into());
        gate_possible_renames(&run_spec, "shop", &Catalog::default(), &mut plan);
        assert!(plan.tools[0].pins.iter().any(|pin| pin.rule.needed() == 2 && pin.when.is_none()));
    }

    #[test]
    fn a_changed_tool_is_pinned_once_while_a_pinned_tool_is_gone() {
        let run_spec = run_spec(json!({"pinned_tool_approvals": [{"tool_name": "charge"}]}));
        let catalog =
            |names: &[&str]| Catalog { tools: names.iter().copied().map(definition).collect(), ..Default::default() };
        let pin_counts = |plan: &Plan| plan.tools.iter().map(|tool| tool.pins.len()).collect::<Vec<_>>();
        let mut plan = plan();
        plan.tools[0].drift = Some("it is new".into());
        plan.tools[2].drift = Some("it is new".into());

        let complete = catalog(&["charge", "refund", "status"]);
        assert_eq!(gate_possible_renames(&run_spec, "shop", &complete, &mut plan), None);
        assert_eq!(pin_counts(&plan), [0, 0, 0]);

        for _ in 0..2 {
            let warning = gate_possible_renames(&run_spec, "shop", &catalog(&["refund", "status"]), &mut plan);
            assert!(warning.unwrap().contains("`charge`"));
            assert_eq!(pin_counts(&plan), [1, 0, 0]);
        }
    }
}
