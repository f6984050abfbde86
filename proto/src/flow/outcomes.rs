//! The outcomes of `call: human`, and which of them refuse.

use serde_json::Value;

use crate::json::{items, plain};

/// An outcome with one of these names is the one that refuses.
const REFUSALS: [&str; 8] = ["reject", "rejected", "deny", "denied", "decline", "declined", "refuse", "refused"];
/// These are probably refusals too. A person may choose one, but abide does not, because `cancel` can name an action.
const PROBABLE_REFUSALS: [&str; 4] = ["no", "cancel", "abort", "stop"];

/// What a document has to do so that [`Outcomes::refusal`] finds one.
pub const HOW_TO_NAME_A_REFUSAL: &str = "call exactly one outcome `reject`, `deny`, `decline` or `refuse`";

/// There is at least one.
pub struct Outcomes(Vec<String>);

impl Outcomes {
    /// Reads a task's `outcomes`.
    pub fn of(listed: &Value) -> Self {
        let names: Vec<_> = items(listed).map(|outcome| plain(outcome.get("name").unwrap_or(outcome))).collect();
        Self(if names.is_empty() { vec!["approve".into(), "reject".into()] } else { names })
    }

    pub fn names(&self) -> &[String] {
        &self.0
    }

    /// The outcome for a declined question and for `on_timeout: deny`. None unless exactly one refuses.
    pub fn refusal(&self) -> Option<&String> {
        let mut refusals = self.0.iter().filter(|name| REFUSALS.contains(&name.to_lowercase().as_str()));
        let first = refusals.next()?;
        if refusals.next().is_some() { None } else { Some(first) }
    }

    /// The outcome for `on_timeout: approve`.
    pub fn approval(&self) -> Option<&String> {
        self.0.iter().find(|name| !stops_the_workflow(name))
    }
}

/// Whether this outcome is an error when it has no `then`. That includes a name such as `reject_refund`.
pub fn stops_the_workflow(outcome: &str) -> bool {
    let name = outcome.to_lowercase();
    let first_word = name.split(|letter: char| !letter.is_alphanumeric()).next().unwrap_or_default();
    REFUSALS.contains(&first_word) || PROBABLE_REFUSALS.contains(&name.as_str())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::document::read;

    #[test]
    fn the_refusal_is_found_by_its_name_in_any_place() {
        for listed in [json!(["Refuse", "pay"]), json!(["pay", {"name": "Refuse"}, "later"])] {
            let outcomes = Outcomes::of(&listed);
            assert_eq!(outcomes.refusal().unwrap(), "Refuse");
            assert_eq!(outcomes.approval().unwrap(), "pay");
        }
        assert_eq!(Outcomes::of(&Value::Null).refusal().unwrap(), "reject");
    }

    #[test]
    fn a_name_that_probably_refuses_stops_the_workflow() {
        for name in ["reject", "DENIED", "reject_refund", "Decline the order", "no", "cancel"] {
            assert!(stops_the_workflow(name), "{name}");
        }
        for name in ["approve", "no_changes", "cancel_order", "rejection_letter", ""] {
            assert!(!stops_the_workflow(name), "{name}");
        }
    }

    #[test]
    fn a_document_is_refused_if_its_timeout_has_no_clear_outcome() {
        let errors = |outcomes: &str, on_timeout: &str| {
            let with = format!("{{prompt: Pay, outcomes: {outcomes}, timeout: 1h, on_timeout: {on_timeout}}}");
            let dsl = format!("document: {{dsl: 1.0.0, name: a}}\ndo: [ask: {{call: human, with: {with}}}]");
            let stigmer = format!(
                "kind: Workflow\nmetadata: {{name: a}}\nspec: {{tasks: [{{name: ask, kind: human_input, task_config: {with}}}]}}"
            );
            [dsl, stigmer].map(|text| read("a.yaml", text.as_bytes()).errors.len())
        };
        for clear in ["[]", "[refuse, pay]", "[pay, {name: deny, then: end}]"] {
            assert_eq!(errors(clear, "deny"), [0, 0], "{clear}");
        }
        for unclear in ["[hold, pay]", "[pay, {name: hold, then: end}]", "[reject, deny]", "[keep, cancel]"] {
            assert_eq!(errors(unclear, "deny"), [1, 1], "{unclear}");
        }
        assert_eq!(errors("[reject]", "approve"), [1, 1]);
    }
}
