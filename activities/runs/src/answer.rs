//! Stores a person's answer to a question that a run waits for.

use abide_dispatch::Evaluator;
use abide_proto::{
    actor::Actor,
    question::{Action, Answer, Question, Request},
};
use serde_json::{Map, Value};

use crate::{Error, Result, Runs, limits::parse_object};

/// What a person says to a question.
pub enum Reply<'a> {
    Decline,
    /// The JSON holds the fields of a form. It may be empty.
    Accept {
        content_json: &'a str,
    },
}

impl Runs {
    /// Returns the question as it is afterwards. If it has a pending `progress`, it still waits for others.
    pub async fn answer(
        &self,
        evaluator: &dyn Evaluator,
        org: &str,
        question: &Question,
        reply: Reply<'_>,
        by: &Actor,
    ) -> Result<Question> {
        let answer = match (reply, &question.request) {
            (Reply::Decline, _) => Action::Decline.into(),
            (_, Request::Login { message, .. }) => {
                return Err(Error::refused(format!("only a login answers this question: {message}")));
            }
            (_, Request::Url { .. }) => Action::Accept.into(),
            (Reply::Accept { content_json }, Request::Form { schema, .. }) => {
                Answer { action: Action::Accept, content: Some(fill_in(evaluator, schema, content_json).await?) }
            }
        };
        if question.is_from_task() {
            let content = answer.content.clone().unwrap_or_default();
            let shown = self.mask_of(question.run).await?.map(|mask| mask.json(&content)).unwrap_or_default();
            Box::pin(self.store.answer_as_approver(question, &answer, by, shown.to_string())).await?;
        } else {
            self.store.answer(question, &answer, &by.name()).await?;
        }
        Ok(self.store.find_question(org, &question.id.to_string()).await?)
    }
}

/// Adds the form's defaults to an answer, and checks it against the form's schema.
async fn fill_in(evaluator: &dyn Evaluator, schema: &Value, json: &str) -> Result<Value> {
    let mut content = if json.is_empty() { Map::new() } else { parse_object("the answer", json)? };
    let fields = schema["properties"].as_object().cloned().unwrap_or_default();
    if let Some(unknown) = content.keys().find(|name| !fields.contains_key(*name)) {
        let known = fields.keys().cloned().collect::<Vec<_>>().join(", ");
        return Err(Error::invalid(format!("the form has no field `{unknown}`; it has: {known}")));
    }
    for (name, field) in fields.into_iter().filter(|(_, field)| !field["default"].is_null()) {
        content.entry(name).or_insert(field["default"].clone());
    }
    let content = Value::Object(content);
    match evaluator.violations(schema, &content, "answer").await {
        Some(why) => Err(Error::invalid(format!("this does not fit the form, so the question stays open. {why}"))),
        None => Ok(content),
    }
}
