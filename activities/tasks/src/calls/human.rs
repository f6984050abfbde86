//! `call: human`: a question in the inbox, whose answer has an outcome.

use abide_dsl::{
    FlowDirective,
    approver_rule::ApproverRule,
    duration,
    outcomes::Outcomes,
    problem::{Problem, ProblemType},
};
use abide_proto::question::{Action, Question, Request};
use abide_rules::{approval::tally::ACTIONS_KEY, tasks::TaskState};
use serde_json::{Value, json};

use super::{CallResult, items, plain};
use crate::{Task, TaskError, TaskResult, now, values::date_time};

const ESCALATE: &str = "escalate";

/// How a question ended.
struct Response {
    /// It is `None` if the question was declined or denied, and it is unclear which outcome means that.
    outcome: Option<String>,
    form_data: Value,
    /// It is `None` if no person decided.
    reviewer: Option<String>,
    at: Value,
}

impl Task<'_> {
    pub(super) async fn human(&mut self, with: &Value, routes: &[(String, FlowDirective)]) -> TaskResult<CallResult> {
        let outcomes = Outcomes::of(&with["outcomes"]);
        let store = &self.services.store;
        let asker = Question::asker_for(&self.node.name);
        let rule = match ApproverRule::of_task(with) {
            Ok(rule) => rule,
            // A question that has been asked keeps the rule that it got then.
            Err(_) if self.row.question_id.is_some() => ApproverRule::default(),
            Err(faults) => return Err(ProblemType::Configuration.because(&faults[0].message).into()),
        };
        let question = store
            .ask_for_task(&self.step, &asker, &form(with, outcomes.names(), &rule, self.context), &rule)
            .await?
            .ok_or(TaskError::Unwanted)?;
        if let Some(answer) = store.answer_to(question).await? {
            let (by, at) = store.answerer(question).await?;
            let mut form_data = answer.content.unwrap_or(json!({}));
            let chosen = form_data.as_object_mut().and_then(|fields| fields.shift_remove("outcome"));
            let outcome = match chosen {
                Some(chosen) if answer.action == Action::Accept => Some(plain(&chosen)),
                _ => outcomes.refusal().cloned(),
            };
            let reviewer = if self.context.run_spec.unattended { None } else { Some(by) };
            return Ok(conclude(Response { outcome, form_data, reviewer, at: json!(at) }, &outcomes, routes)?);
        }

        let timeout =
            with.get("timeout").filter(|timeout| !timeout.is_null() && self.checkpoint.memo["escalated"] != true);
        let until = timeout
            .map(|timeout| duration::end(timeout, self.checkpoint.began))
            .transpose()
            .map_err(|why| ProblemType::Expression.because(why))?;
        if until.is_none_or(|until| now() < until) {
            return Ok(CallResult::Waiting(question.into(), until));
        }
        let outcome = match with["on_timeout"].as_str() {
            Some("approve") => outcomes.approval().cloned(),
            Some("deny") => outcomes.refusal().cloned(),
            // Without a `then`, the next task would run as if somebody had approved.
            Some(ESCALATE) if has_route(routes, ESCALATE) => Some(ESCALATE.to_owned()),
            Some(ESCALATE) => {
                store.remind(self.step.run).await?;
                self.checkpoint.memo = json!({"escalated": true});
                return self.save(TaskState::Open).await.map(|()| CallResult::Waiting(question.into(), None));
            }
            _ => return Err(ProblemType::Timeout.because("nobody answered in time").into()),
        };
        let at = date_time(now())["iso8601"].take();
        Ok(conclude(Response { outcome, form_data: json!({}), reviewer: None, at }, &outcomes, routes)?)
    }
}

fn has_route(routes: &[(String, FlowDirective)], outcome: &str) -> bool {
    routes.iter().any(|(name, _)| name == outcome)
}

/// A refusal is an error unless its outcome has a `then`. The error carries what the output would have had.
fn conclude(
    response: Response,
    outcomes: &Outcomes,
    routes: &[(String, FlowDirective)],
) -> Result<CallResult, Problem> {
    let Response { outcome, form_data, reviewer, at } = response;
    let output = json!({
        "outcome": outcome, "form_data": form_data, "reviewer": reviewer, "responded_at": at, "auto_resolved": reviewer.is_none(),
    });
    let detail = match (outcome, reviewer) {
        (Some(outcome), _) if has_route(routes, &outcome) || !outcomes.stops_the_workflow(&outcome) => {
            return Ok(CallResult::Routed(output, outcome));
        }
        (Some(outcome), Some(reviewer)) => format!("{reviewer} answered `{outcome}`, and that outcome has no `then`"),
        (Some(outcome), None) => format!("nobody answered, which means `{outcome}`, and that outcome has no `then`"),
        (None, Some(reviewer)) => format!("the question was declined by {reviewer}"),
        (None, None) => "the question was declined, because nobody answered it".to_owned(),
    };
    let mut refusal = ProblemType::Refused.because(detail);
    refusal.0["response"] = output;
    Err(refusal)
}

/// Builds the question's form. The outcome comes first, followed by the fields of `form_schema`.
fn form(
    with: &Value,
    outcomes: &[String],
    rule: &ApproverRule,
    context: &abide_runtime::context::RunContext,
) -> Request {
    let label = |name: &String| items(&with["outcomes"]).find(|outcome| outcome["name"] == *name)?["label"].as_str();
    let labels: Vec<_> = outcomes.iter().map(|name| label(name).unwrap_or(name)).collect();
    let mut outcome = json!({"type": "string", "enum": outcomes});
    if labels != outcomes {
        outcome["enumNames"] = json!(labels);
    }
    let mut schema = json!({"type": "object", "properties": {"outcome": outcome}, "required": ["outcome"]});
    let own = &with["form_schema"];
    for (name, field) in own["properties"].as_object().into_iter().flatten() {
        if name != "outcome" {
            schema["properties"][name] = field.clone();
        }
    }
    schema["required"] =
        items(&schema["required"]).chain(items(&own["required"]).filter(|name| *name != "outcome")).cloned().collect();
    if items(&with["approvers"]).next().is_some() {
        schema["x-approvers"] = with["approvers"].clone();
    }
    let actions = Outcomes::actions_that_read_as_refusals(&with["outcomes"]);
    if rule.is_set() && !actions.is_empty() {
        schema[ACTIONS_KEY] = json!(actions);
    }
    let payload = with
        .get("payload")
        .filter(|payload| !payload.is_null())
        .map(|payload| format!("\n{payload:#}"))
        .unwrap_or_default();
    Request::Form { message: context.mask.text(&format!("{}{payload}", plain(&with["prompt"]).trim())), schema }
}
