//! `call: human`: a question in the inbox, whose answer has an outcome.

use abide_proto::{
    flow::{duration, problem::Trouble},
    question::{Action, Question, Request},
};
use abide_store::TaskState;
use serde_json::{Value, json};

use super::{Called, items, plain};
use crate::flow::{Flowing, Stop, Task, now, values::moment};

const REFUSALS: [&str; 4] = ["reject", "deny", "decline", "refuse"];

impl Task<'_> {
    pub(super) async fn human(&mut self, with: &Value) -> Flowing<Called> {
        let mut outcomes: Vec<_> =
            items(&with["outcomes"]).map(|outcome| plain(outcome.get("name").unwrap_or(outcome))).collect();
        if outcomes.is_empty() {
            outcomes = vec!["approve".into(), "reject".into()];
        }
        let (store, asker) = (&self.services.store, Question::asker_for(&self.node.name));
        let question = store
            .pose_for_task(&self.step, &asker, &form(with, &outcomes, self.context))
            .await?
            .ok_or(Stop::Unwanted)?;
        let (first, last) = (&outcomes[0], &outcomes[outcomes.len() - 1]);
        let result = |outcome: &String, form_data: Value, reviewer: Option<String>, at: Value| {
            let output = json!({"outcome": outcome, "form_data": form_data, "reviewer": reviewer, "responded_at": at, "auto_resolved": reviewer.is_none()});
            Ok(Called::Routed(output, outcome.clone()))
        };
        if let Some(answer) = store.answer_to(question).await? {
            let ((by, at), mut fields) = (store.answerer(question).await?, answer.content.unwrap_or(json!({})));
            let chosen = fields
                .as_object_mut()
                .and_then(|fields| fields.shift_remove("outcome"))
                .filter(|_| answer.action == Action::Accept);
            // Any other outcome might be the one that goes ahead.
            let refusal = outcomes.iter().find(|outcome| REFUSALS.contains(&outcome.to_lowercase().as_str())).cloned();
            let declined = Trouble::Runtime.because(format!(
                "the question was declined by {by}, and no outcome is called one of {}",
                REFUSALS.join(", ")
            ));
            let outcome = chosen.map(|chosen| plain(&chosen)).or(refusal).ok_or(declined)?;
            return result(&outcome, fields, Some(by).filter(|_| !self.context.pin.unattended), json!(at));
        }

        let timeout = with.get("timeout").filter(|timeout| !timeout.is_null() && self.record.memo["escalated"] != true);
        let until = timeout
            .map(|timeout| duration::end(timeout, self.record.began))
            .transpose()
            .map_err(|why| Trouble::Expression.because(why))?;
        if until.is_none_or(|until| now() < until) {
            return Ok(Called::Waiting(question.into(), until));
        }
        let outcome = match with["on_timeout"].as_str() {
            Some("approve") => Some(first),
            Some("deny") => Some(last),
            Some("escalate") if let Some(named) = outcomes.iter().find(|outcome| *outcome == "escalate") => Some(named),
            Some("escalate") => {
                store.remind(self.step.run).await?;
                self.record.memo = json!({"escalated": true});
                return self.save(TaskState::Open).await.map(|()| Called::Waiting(question.into(), None));
            }
            _ => None,
        };
        match outcome {
            Some(outcome) => result(outcome, json!({}), None, moment(now())["iso8601"].take()),
            None => Err(Trouble::Timeout.because("nobody answered in time").into()),
        }
    }
}

/// The author's fields, after the outcome.
fn form(with: &Value, outcomes: &[String], context: &crate::context::RunContext) -> Request {
    let label = |name: &String| items(&with["outcomes"]).find(|outcome| outcome["name"] == *name)?["label"].as_str();
    let labels: Vec<_> = outcomes.iter().map(|name| label(name).unwrap_or(name)).collect();
    let mut outcome = json!({"type": "string", "enum": outcomes});
    if labels != outcomes {
        outcome["enumNames"] = json!(labels);
    }
    let mut schema = json!({"type": "object", "properties": {"outcome": outcome}, "required": ["outcome"]});
    let own = &with["form_schema"];
    own["properties"]
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(name, _)| *name != "outcome")
        .for_each(|(name, field)| schema["properties"][name] = field.clone());
    schema["required"] =
        items(&schema["required"]).chain(items(&own["required"]).filter(|name| *name != "outcome")).cloned().collect();
    if items(&with["approvers"]).next().is_some() {
        schema["x-approvers"] = with["approvers"].clone();
    }
    let payload = with
        .get("payload")
        .filter(|payload| !payload.is_null())
        .map(|payload| format!("\n{payload:#}"))
        .unwrap_or_default();
    Request::Form { message: context.mask.text(&format!("{}{payload}", plain(&with["prompt"]).trim())), schema }
}
