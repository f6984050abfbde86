//! The outcomes of `call: human`, and which of them refuse.

use abide_proto::json::{items, plain};
use heck::ToSnakeCase;
use serde_json::Value;

use super::FlowDirective;

/// An outcome with one of these names is the one that refuses.
const REFUSALS: [&str; 8] = ["reject", "rejected", "deny", "denied", "decline", "declined", "refuse", "refused"];
/// A word that begins with one of these probably refuses. A person may choose such an outcome, but abide does not,
/// because `cancel` can name an action.
const REFUSING_STEMS: &str = "reject deny denie denial declin refus cancel abort stop veto abandon \
                              disapprov disallow disagree unapprov unaccept unauthori unconfirm";
/// These are written without their apostrophes.
const NEGATIONS: [&str; 9] = ["no", "nope", "not", "non", "never", "dont", "cant", "cannot", "wont"];
/// `no` before a word that begins with one of these agrees, as in `no_changes`.
const OBJECTION_STEMS: [&str; 5] = ["change", "objection", "issue", "problem", "comment"];
/// An outcome with one of these names agrees, even if its label is "Cancel the order".
const APPROVALS: [&str; 7] = ["approve", "approved", "accept", "accepted", "confirm", "confirmed", "yes"];

/// What a document has to do so that [`Outcomes::refusal`] finds one.
pub const HOW_TO_NAME_A_REFUSAL: &str = "call exactly one outcome `reject`, `deny`, `decline` or `refuse`";

/// The outcomes that a person can choose from. There is at least one.
pub struct Outcomes {
    names: Vec<String>,
    /// The names of the outcomes whose label refuses.
    refusing_by_label: Vec<String>,
}

impl Outcomes {
    /// Reads a task's `outcomes`.
    pub fn of(listed: &Value) -> Self {
        let name_of = |outcome: &Value| plain(outcome.get("name").unwrap_or(outcome));
        let mut names: Vec<_> = items(listed).map(name_of).collect();
        if names.is_empty() {
            names = vec!["approve".into(), "reject".into()];
        }
        let refusing_by_label = items(listed)
            .filter(|outcome| outcome["label"].as_str().is_some_and(reads_as_refusal))
            .map(name_of)
            .filter(|name| !APPROVALS.contains(&name.to_lowercase().as_str()))
            .collect();
        Self { names, refusing_by_label }
    }

    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// The outcome for a declined question and for `on_timeout: deny`. None unless exactly one refuses.
    pub fn refusal(&self) -> Option<&String> {
        let mut refusals = self.names.iter().filter(|name| REFUSALS.contains(&name.to_lowercase().as_str()));
        let first = refusals.next()?;
        if refusals.next().is_some() { None } else { Some(first) }
    }

    /// The outcome for `on_timeout: approve`.
    pub fn approval(&self) -> Option<&String> {
        self.names.iter().find(|name| !self.stops_the_workflow(name))
    }

    /// Whether this outcome is an error when it has no `then`. Its name and its label both count.
    pub fn stops_the_workflow(&self, outcome: &str) -> bool {
        reads_as_refusal(outcome) || self.refusing_by_label.iter().any(|name| name == outcome)
    }

    /// Returns those of a task's `outcomes` that may only sound like a refusal, and have a `then`, as `cancel_order` may.
    pub fn actions_that_read_as_refusals(listed: &Value) -> Vec<String> {
        let outcomes = Self::of(listed);
        let mut actions = Vec::new();
        for outcome in items(listed) {
            let name = plain(&outcome["name"]);
            let has_route = !outcome["then"].is_null();
            let is_refusal = plainly_refuses(&name) || outcome["label"].as_str().is_some_and(plainly_refuses);
            if has_route && !is_refusal && outcomes.stops_the_workflow(&name) {
                actions.push(name);
            }
        }
        actions
    }

    /// The outcomes after which the workflow simply goes on. `routes` are those that have a `then`.
    pub(super) fn going_on(&self, routes: &[(String, FlowDirective)]) -> Vec<&str> {
        let has_route = |name: &str| routes.iter().any(|(routed, _)| routed == name);
        self.names
            .iter()
            .map(String::as_str)
            .filter(|name| !has_route(name) && !self.stops_the_workflow(name))
            .collect()
    }
}

fn plainly_refuses(text: &str) -> bool {
    let snake_case = text.to_snake_case();
    snake_case == "no" || snake_case.split('_').next().is_some_and(|first_word| REFUSALS.contains(&first_word))
}

/// A wrong yes only stops a workflow, while a wrong no runs what a person has refused. So one word is enough.
fn reads_as_refusal(text: &str) -> bool {
    let snake_case = text.replace(['\'', '’'], "").to_snake_case();
    let words: Vec<&str> = snake_case.split('_').collect();
    words.iter().enumerate().any(|(index, word)| {
        let next_word = words.get(index + 1).copied().unwrap_or_default();
        let is_before_objection = OBJECTION_STEMS.into_iter().any(|stem| next_word.starts_with(stem));
        let agrees = *word == "no" && is_before_objection;
        REFUSING_STEMS.split_whitespace().any(|stem| word.starts_with(stem)) || (NEGATIONS.contains(word) && !agrees)
    })
}

#[cfg(test)]
mod tests {
    use abide_documents::read;
    use serde_json::json;

    use super::*;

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
    fn an_outcome_with_a_route_is_an_action_unless_it_plainly_refuses() {
        let listed = json!([
            {"name": "cancel_order", "then": "cancel"},
            {"name": "pay_now", "label": "Do not wait", "then": "pay"},
            {"name": "reject_claim", "then": "apologise"},
            {"name": "no", "then": "apologise"},
            "abort",
        ]);
        assert_eq!(Outcomes::actions_that_read_as_refusals(&listed), ["cancel_order", "pay_now"]);
    }

    #[test]
    fn a_name_or_label_that_probably_refuses_stops_the_workflow() {
        let stops = |outcome: Value| {
            let outcomes = Outcomes::of(&json!([outcome]));
            outcomes.stops_the_workflow(&outcomes.names()[0])
        };
        let refusing = "reject DENIED reject_refund rejectRefund refundDeclined rejection no no_thanks cancel cancelled \
                        Canceled cancel_order not_approved doNotPay unapproved disapprove";
        for text in refusing.split_whitespace().chain(["Decline the order", "Don't pay"]) {
            assert!(stops(json!(text)), "{text}");
            assert!(stops(json!({"name": "hold", "label": text})), "{text}");
        }
        for text in ["approve", "no_changes", "notify", "payNow", "Close them", ""] {
            assert!(!stops(json!(text)), "{text}");
            assert!(!stops(json!({"name": "pay", "label": text})), "{text}");
        }
        assert!(!stops(json!({"name": "approve", "label": "Cancel the order"})));
        assert_eq!(Outcomes::of(&json!([{"name": "hold", "label": "Reject"}, "pay"])).approval().unwrap(), "pay");
    }

    #[test]
    fn a_document_is_refused_if_a_choice_has_no_effect() {
        let errors = |outcomes: &str, expression: &str| {
            let with = format!("{{prompt: Pay, outcomes: {outcomes}}}");
            let value = format!("{{value: '${{ {expression} }}'}}");
            let dsl = format!(
                "document: {{dsl: 1.0.0, name: a}}\ndo: [ask: {{call: human, with: {with}}}, next: {{set: {value}}}]"
            );
            let ask = format!("{{name: ask, kind: human_input, task_config: {with}}}");
            let next = format!("{{name: next, kind: set_vars, task_config: {{variables: {value}}}}}");
            let stigmer = format!("kind: Workflow\nmetadata: {{name: a}}\nspec: {{tasks: [{ask}, {next}]}}");
            [dsl, stigmer].map(|text| read("a.yaml", text.as_bytes()).errors.len())
        };
        for outcomes in ["[pay, hold]", "[zahlen, ablehnen]", "[approve, reject, {name: later}]"] {
            for unread in [".amount", ".outcomes", ".last_outcome", "{outcome: 1}", r#""the outcome""#] {
                assert_eq!(errors(outcomes, unread), [1, 1], "{outcomes} {unread}");
            }
        }
        for reading in
            [".outcome", "$context.ask.outcome == 1", r#".["outcome"]"#, "{outcome}", ". as {outcome: $a} | $a"]
        {
            assert_eq!(errors("[pay, hold]", reading), [0, 0], "{reading}");
        }
        for outcomes in ["[]", "[seen]", "[pay, reject, cancel]", "[pay, {name: hold, then: end}]"] {
            assert_eq!(errors(outcomes, ".amount"), [0, 0], "{outcomes}");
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
        for unclear in ["[pay, {name: hold, then: end}]", "[reject, deny]", "[keep, cancel]"] {
            assert_eq!(errors(unclear, "deny"), [1, 1], "{unclear}");
        }
        assert_eq!(errors("[reject]", "approve"), [1, 1]);
    }
}
