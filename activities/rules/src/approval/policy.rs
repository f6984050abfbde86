//! The layers of the approval policy, and their order.

use abide_proto::{
    catalog::{ReportedTool, ToolChange, Verdict},
    run::PolicySource,
};
use serde_json::Value;

use crate::plan::PlannedTool;

/// Each layer that applies to a call overrules those before it. All that depends on the order reads it from here.
const LAYERS: [PolicySource; 14] = [
    PolicySource::Unclassified,
    PolicySource::Classifier,
    PolicySource::Annotation,
    PolicySource::Toolset,
    PolicySource::Builtin,
    PolicySource::Workflow,
    PolicySource::Pinned,
    PolicySource::Override,
    PolicySource::BlanketApproval,
    PolicySource::Access,
    PolicySource::Drift,
    PolicySource::ApproveAll,
    PolicySource::Approvers,
    PolicySource::UnknownOutcome,
];

pub(super) fn overrules(layer: PolicySource, other: PolicySource) -> bool {
    let position = |source| LAYERS.iter().position(|listed| *listed == source).expect("every layer is listed");
    position(layer) > position(other)
}

/// What has happened in the run that bears on a call, apart from the tool's own rules.
#[derive(Clone, Copy, Debug, Default)]
pub struct PolicyInputs {
    /// A blanket approval covers the tool.
    pub has_blanket_approval: bool,
    /// The tool has changed during the run, and nobody has approved a call of it since.
    pub drifted: bool,
    /// The run was started with `--approve-all`.
    pub approve_all: bool,
    /// The call may repeat a write whose outcome is unknown.
    pub unknown_outcome: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PolicyDecision {
    /// The last layer that applied.
    pub source: PolicySource,
    pub gated: bool,
    /// What to ask, with its placeholders still in it.
    pub template: String,
}

/// One rule that applies to a call.
struct AppliedRule<'a> {
    source: PolicySource,
    gated: bool,
    message: Option<&'a str>,
}

/// Decides whether a call needs approval. Without arguments, this tells whether any call of the tool could.
///
/// A rule that still has a condition gates, so the caller evaluates the conditions first.
pub fn apply_policy(tool: &PlannedTool, arguments: Option<&Value>, circumstances: PolicyInputs) -> PolicyDecision {
    let access_question = tool.gate.as_ref().and_then(|(gate, _)| gate.access_question(arguments?));
    let mut rules = Vec::new();
    for source in LAYERS {
        let mut apply = |gated, message| rules.push(AppliedRule { source, gated, message });
        match source {
            PolicySource::Unclassified => apply(true, None),
            PolicySource::Classifier => match &tool.verdict {
                Some(Verdict::Cleared) => apply(false, None),
                Some(Verdict::Gated { message }) => apply(true, Some(message.as_str())),
                Some(Verdict::Failed) | None => {}
            },
            PolicySource::Annotation if tool.definition.is_marked_as_writing() => apply(true, None),
            PolicySource::Toolset if tool.is_from_toolset => apply(tool.definition.read_only != Some(true), None),
            PolicySource::Builtin => match &tool.gate {
                Some((gate, message)) => apply(gate.stops(arguments), Some(message.as_str())),
                None if tool.definition.built_in => apply(false, None),
                None => {}
            },
            PolicySource::Pinned => {
                for pin in &tool.pins {
                    apply(true, pin.message.as_deref());
                }
            }
            PolicySource::Override => {
                let mut has_failed_condition = false;
                for rule in &tool.overrides {
                    has_failed_condition |= rule.when.is_some();
                    apply(rule.requires_approval || has_failed_condition, rule.message.as_deref());
                }
            }
            PolicySource::BlanketApproval if circumstances.has_blanket_approval => apply(false, None),
            PolicySource::Access if access_question.is_some() => apply(true, None),
            PolicySource::Drift if circumstances.drifted => apply(true, None),
            PolicySource::ApproveAll if circumstances.approve_all => apply(false, None),
            PolicySource::Approvers => {
                for pin in tool.pins.iter().filter(|pin| pin.rule.is_set()) {
                    apply(true, pin.message.as_deref());
                }
            }
            PolicySource::UnknownOutcome if circumstances.unknown_outcome => apply(true, None),
            _ => {}
        }
    }

    let last = rules.last().expect("the first layer always applies");
    let message = rules.iter().rev().filter_map(|rule| rule.message).find(|message| !message.is_empty());
    // The request for access comes first, so that a long command cannot push it out of sight.
    let template = access_question.unwrap_or_default() + message.unwrap_or("Execute {{tool_name}}");
    PolicyDecision { source: last.source, gated: last.gated, template }
}

/// Describes how the policy treats a tool outside any run.
pub fn report(tool: &PlannedTool, change: ToolChange) -> ReportedTool {
    let definition = &tool.definition;
    let decision = apply_policy(tool, None, PolicyInputs::default());
    let verdict = tool.verdict.as_ref().filter(|verdict| **verdict != Verdict::Failed);
    ReportedTool {
        name: definition.name.clone(),
        requires_approval: decision.gated,
        source: decision.source,
        from_destructive_hint: decision.source == PolicySource::Annotation && definition.destructive == Some(true),
        classifier_gates: verdict.map(|verdict| *verdict != Verdict::Cleared),
        repeatable: tool.is_repeatable(),
        message: decision.gated.then(|| decision.template.replace("{{tool_name}}", &definition.name)),
        change,
    }
}

/// Fills in `{{tool_name}}` and `{{args.<key>}}`.
pub fn fill(template: &str, tool: &str, arguments: &Value) -> String {
    let mut filled = String::new();
    let mut rest = template;
    while let Some((before, after)) = rest.split_once("{{")
        && let Some((name, tail)) = after.split_once("}}")
    {
        let nested = |key: &str| arguments.pointer(&format!("/{}", key.replace('.', "/")));
        let argument = name.trim().strip_prefix("args.").and_then(|key| arguments.get(key).or_else(|| nested(key)));
        filled += before;
        match argument {
            Some(Value::String(text)) => filled += text,
            Some(value) => filled += &value.to_string(),
            None if name.trim() == "tool_name" => filled += tool,
            None => filled += "<unknown>",
        }
        rest = tail;
    }
    filled + rest
}

#[cfg(test)]
mod tests {
    use abide_proto::tool::ToolDefinition;
    use serde_json::{from_value, json};

    use super::*;

    fn tool() -> PlannedTool {
        PlannedTool::new("shop", &Default::default(), ToolDefinition::default(), &Default::default())
    }

    fn decide(tool: &PlannedTool, arguments: Value, circumstances: PolicyInputs) -> (PolicySource, bool) {
        let PolicyDecision { source, gated, .. } = apply_policy(tool, Some(&arguments), circumstances);
        (source, gated)
    }

    #[test]
    fn each_layer_overrules_all_before_it() {
        type Layer = (fn(&mut PlannedTool, &mut PolicyInputs), PolicySource, bool);
        let layers: [Layer; 11] = [
            (|tool, _| tool.verdict = Some(Verdict::Failed), PolicySource::Unclassified, true),
            (|tool, _| tool.verdict = Some(Verdict::Cleared), PolicySource::Classifier, false),
            (|tool, _| tool.definition.read_only = Some(false), PolicySource::Annotation, true),
            (|tool, _| tool.definition.built_in = true, PolicySource::Builtin, false),
            (|tool, _| tool.pins = from_value(json!([{"tool_name": ""}])).unwrap(), PolicySource::Pinned, true),
            (
                |tool, _| tool.overrides = from_value(json!([{"tool_name": "", "requires_approval": false}])).unwrap(),
                PolicySource::Override,
                false,
            ),
            (|_, now| now.has_blanket_approval = true, PolicySource::BlanketApproval, false),
            (|_, now| now.drifted = true, PolicySource::Drift, true),
            (|_, now| now.approve_all = true, PolicySource::ApproveAll, false),
            (
                |tool, _| tool.pins.push(from_value(json!({"tool_name": "", "quorum": 2})).unwrap()),
                PolicySource::Approvers,
                true,
            ),
            (|_, now| now.unknown_outcome = true, PolicySource::UnknownOutcome, true),
        ];
        for subset in 0..1u32 << layers.len() {
            let (mut tool, mut now, mut expected) =
                (tool(), PolicyInputs::default(), (PolicySource::Unclassified, true));
            for (_, (apply, source, gated)) in layers.iter().enumerate().filter(|(bit, _)| subset >> bit & 1 == 1) {
                apply(&mut tool, &mut now);
                expected = (*source, *gated);
            }
            assert_eq!(decide(&tool, json!({}), now), expected, "{subset:b}");
        }
    }

    #[test]
    fn only_a_person_or_approve_all_grants_what_a_command_asks_for() {
        let mut tool = tool();
        tool.gate = Some((abide_documents::builtin::BuiltinGate::CommandsExcept(vec!["make".into()]), "Run it".into()));
        tool.overrides = from_value(json!([{"tool_name": "", "requires_approval": false}])).unwrap();
        let leased = PolicyInputs { has_blanket_approval: true, ..Default::default() };
        let nothing = json!({"command": "make", "network": false, "read_paths": []});
        assert_eq!(decide(&tool, nothing, leased), (PolicySource::BlanketApproval, false));
        for (name, value, question) in [
            ("network", json!(true), "With the whole network: Run it"),
            ("read_paths", json!(["~/a"]), r#"With permission to read ["~/a"]: Run it"#),
            ("write_paths", json!(["/b"]), r#"With permission to write ["/b"]: Run it"#),
        ] {
            let arguments = json!({"command": "make", name: value});
            let PolicyDecision { source, gated, template } = apply_policy(&tool, Some(&arguments), leased);
            assert_eq!(
                (source, gated, fill(&template, "", &arguments).as_str()),
                (PolicySource::Access, true, question)
            );
            let approve_all = PolicyInputs { approve_all: true, ..leased };
            assert_eq!(decide(&tool, arguments, approve_all), (PolicySource::ApproveAll, false));
        }
    }

    #[test]
    fn annotations_clear_nothing() {
        let mut tool = tool();
        tool.definition.read_only = Some(true);
        tool.definition.destructive = Some(false);
        assert_eq!(decide(&tool, json!({}), PolicyInputs::default()), (PolicySource::Unclassified, true));
        assert!(!tool.is_repeatable());
    }

    #[test]
    fn messages_take_arguments_as_text() {
        let arguments = json!({"order": "{{tool_name}}", "id": 9007199254740993u64, "to": {"name": "Ada"}});
        assert_eq!(
            fill(
                "{{tool_name}} {{ args.order }} {{args.id}} {{args.to}} {{args.to.name}} {{args.x}} {{",
                "refund",
                &arguments
            ),
            r#"refund {{tool_name}} 9007199254740993 {"name":"Ada"} Ada <unknown> {{"#
        );
    }
}
