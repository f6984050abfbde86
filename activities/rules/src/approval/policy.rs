//! The layers of the approval policy, as a pure function.

use abide_proto::{
    catalog::{Change, ReportedTool, Verdict},
    run::Source,
};
use abide_rules::plan::PlannedTool;
use serde_json::Value;

/// What holds beside the tool's own rules.
#[derive(Clone, Copy, Debug, Default)]
pub struct Circumstances {
    pub leased: bool,
    /// The tool has changed during the run, and nobody has approved a call of it since.
    pub drifted: bool,
    pub approve_all: bool,
    pub unknown_outcome: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Judgement {
    pub source: Source,
    pub gated: bool,
    /// What to ask, with its placeholders still in it.
    pub template: String,
}

/// Each layer that applies overrules those before it. Without arguments, this tells whether any call could be gated.
/// A rule that still has a condition gates, so the rules for a call come from [`crate::evaluate_rules`].
pub fn judge(tool: &PlannedTool, arguments: Option<&Value>, circumstances: Circumstances) -> Judgement {
    let mut layers = vec![match &tool.verdict {
        None | Some(Verdict::Failed) => (Source::Unclassified, true, None),
        Some(Verdict::Cleared) => (Source::Classifier, false, None),
        Some(Verdict::Gated { message }) => (Source::Classifier, true, Some(message)),
    }];
    layers.extend(tool.definition.is_marked_as_writing().then_some((Source::Annotation, true, None)));
    layers.extend(tool.definition.built_in.then_some((Source::Builtin, false, None)));
    layers.extend(tool.gate.iter().map(|(gate, message)| (Source::Builtin, gate.stops(arguments), Some(message))));
    for pin in &tool.pins {
        layers.push((Source::Pinned, true, pin.message.as_ref()));
    }
    let mut failed = false;
    for rule in &tool.overrides {
        failed |= rule.when.is_some();
        layers.push((Source::Override, rule.requires_approval || failed, rule.message.as_ref()));
    }
    let Circumstances { leased, drifted, approve_all, unknown_outcome } = circumstances;
    let access_question = tool.gate.as_ref().and_then(|(gate, _)| gate.access_question(arguments?));
    let later = [
        (leased, Source::Lease, false),
        (access_question.is_some(), Source::Access, true),
        (drifted, Source::Drift, true),
        (approve_all, Source::ApproveAll, false),
        (unknown_outcome, Source::UnknownOutcome, true),
    ];
    layers.extend(later.into_iter().filter(|(applies, ..)| *applies).map(|(_, source, gated)| (source, gated, None)));

    let (source, gated, _) = *layers.last().expect("the first layer always applies");
    let template = layers.iter().rev().find_map(|(.., message)| message.filter(|message| !message.is_empty()));
    let template = template.map_or("Execute {{tool_name}}", String::as_str);
    // It comes first, so that a long command cannot push it out of sight.
    Judgement { source, gated, template: access_question.unwrap_or_default() + template }
}

/// How a tool stands outside any run.
pub fn report(tool: &PlannedTool, change: Change) -> ReportedTool {
    let (definition, judgement) = (&tool.definition, judge(tool, None, Circumstances::default()));
    let verdict = tool.verdict.as_ref().filter(|verdict| **verdict != Verdict::Failed);
    ReportedTool {
        name: definition.name.clone(),
        requires_approval: judgement.gated,
        source: judgement.source,
        from_destructive_hint: judgement.source == Source::Annotation && definition.destructive == Some(true),
        classifier_gates: verdict.map(|verdict| *verdict != Verdict::Cleared),
        repeatable: tool.is_repeatable(),
        message: judgement.gated.then(|| judgement.template.replace("{{tool_name}}", &definition.name)),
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

    fn word(tool: &PlannedTool, arguments: Value, circumstances: Circumstances) -> (Source, bool) {
        let Judgement { source, gated, .. } = judge(tool, Some(&arguments), circumstances);
        (source, gated)
    }

    #[test]
    fn each_layer_overrules_all_before_it() {
        type Layer = (fn(&mut PlannedTool, &mut Circumstances), Source, bool);
        let layers: [Layer; 10] = [
            (|tool, _| tool.verdict = Some(Verdict::Failed), Source::Unclassified, true),
            (|tool, _| tool.verdict = Some(Verdict::Cleared), Source::Classifier, false),
            (|tool, _| tool.definition.read_only = Some(false), Source::Annotation, true),
            (|tool, _| tool.definition.built_in = true, Source::Builtin, false),
            (|tool, _| tool.pins = from_value(json!([{"tool_name": ""}])).unwrap(), Source::Pinned, true),
            (
                |tool, _| tool.overrides = from_value(json!([{"tool_name": "", "requires_approval": false}])).unwrap(),
                Source::Override,
                false,
            ),
            (|_, now| now.leased = true, Source::Lease, false),
            (|_, now| now.drifted = true, Source::Drift, true),
            (|_, now| now.approve_all = true, Source::ApproveAll, false),
            (|_, now| now.unknown_outcome = true, Source::UnknownOutcome, true),
        ];
        for subset in 0..1u32 << layers.len() {
            let (mut tool, mut now, mut expected) = (tool(), Circumstances::default(), (Source::Unclassified, true));
            for (_, (apply, source, gated)) in layers.iter().enumerate().filter(|(bit, _)| subset >> bit & 1 == 1) {
                apply(&mut tool, &mut now);
                expected = (*source, *gated);
            }
            assert_eq!(word(&tool, json!({}), now), expected, "{subset:b}");
        }
    }

    #[test]
    fn only_a_person_or_approve_all_grants_what_a_command_asks_for() {
        let mut tool = tool();
        tool.gate = Some((abide_documents::builtin::Gate::CommandsExcept(vec!["make".into()]), "Run it".into()));
        tool.overrides = from_value(json!([{"tool_name": "", "requires_approval": false}])).unwrap();
        let leased = Circumstances { leased: true, ..Default::default() };
        let nothing = json!({"command": "make", "network": false, "read_paths": []});
        assert_eq!(word(&tool, nothing, leased), (Source::Lease, false));
        for (name, value, question) in [
            ("network", json!(true), "With the whole network: Run it"),
            ("read_paths", json!(["~/a"]), r#"With permission to read ["~/a"]: Run it"#),
            ("write_paths", json!(["/b"]), r#"With permission to write ["/b"]: Run it"#),
        ] {
            let arguments = json!({"command": "make", name: value});
            let Judgement { source, gated, template } = judge(&tool, Some(&arguments), leased);
            assert_eq!((source, gated, fill(&template, "", &arguments).as_str()), (Source::Access, true, question));
            let approve_all = Circumstances { approve_all: true, ..leased };
            assert_eq!(word(&tool, arguments, approve_all), (Source::ApproveAll, false));
        }
    }

    #[test]
    fn annotations_clear_nothing() {
        let mut tool = tool();
        (tool.definition.read_only, tool.definition.destructive) = (Some(true), Some(false));
        assert_eq!(word(&tool, json!({}), Circumstances::default()), (Source::Unclassified, true));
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
