//! Evaluates a trigger's expressions on a payload, and checks what they give.

use abide_dispatch::Evaluation;
use abide_documents::{HEADERS_VARIABLE, TriggerSpec, trigger_expression_code};
use abide_dsl::{Expr, expression::GLOBALS};
use abide_proto::{json, placeholders::Values};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{
    payload::Payload,
    refusal::{DeliveryRefusal, DeliveryResult},
};
use crate::MAX_METADATA_BYTES;

const MAX_NAME_BYTES: usize = 1000;

/// Runs jq within the limits on time and memory that a workflow's expressions have.
pub trait ExpressionRunner: Send + Sync {
    /// `arguments` are `[input, values]`, with the values of the DSL's globals and then of the `variables`.
    fn evaluate<'a>(
        &'a self,
        code: String,
        variables: Vec<String>,
        arguments: &'a Value,
    ) -> Evaluation<'a, Result<Value, String>>;
}

pub(super) struct Expressions<'a> {
    pub spec: &'a TriggerSpec,
    pub payload: &'a Payload,
    pub jq: &'a dyn ExpressionRunner,
}

impl Expressions<'_> {
    /// `field` names the expression in an error.
    pub async fn value(&self, field: &str, expression: &str) -> DeliveryResult<Value> {
        let now = json!(Timestamp::now().as_millisecond() as f64 / 1000.0);
        let mut values = Vec::from(GLOBALS.map(|name| if name == "__now" { now.clone() } else { Value::Null }));
        values.push(json!(self.payload.headers));
        let arguments = Value::Array(vec![self.payload.json.clone(), Value::Array(values)]);
        let code = Expr::of(trigger_expression_code(expression)).code();
        let failed = |why: String| DeliveryRefusal::Unusable(format!("`{field}` failed: {why}"));
        let value = self.jq.evaluate(code, vec![HEADERS_VARIABLE.into()], &arguments).await.map_err(failed)?;
        json::check_limits(&value).map_err(failed)?;
        Ok(value)
    }

    /// Evaluates an expression that has to give a short text or a number.
    pub async fn name(&self, field: &str, expression: &str) -> DeliveryResult<String> {
        let value = self.value(field, expression).await?;
        refuse_inserted_null(field, expression, &value)?;
        let name = json::plain(&value);
        if !(value.is_string() || value.is_number()) || name.trim().is_empty() || name.len() > MAX_NAME_BYTES {
            return Err(wrong_value(field, "a number, or a text of 1 to 1,000 bytes", &value));
        }
        Ok(name)
    }

    pub async fn reason_to_ignore(&self) -> DeliveryResult<Option<String>> {
        if self.payload.is_github_ping() {
            return Ok(Some("it is GitHub's ping".into()));
        }
        let Some(filter) = &self.spec.filter else { return Ok(None) };
        match self.value("filter", filter).await? {
            Value::Bool(true) => Ok(None),
            value @ (Value::Bool(false) | Value::Null) => Ok(Some(format!("`filter` gave {value}"))),
            // Several results come as a list, which must not pass for true.
            other => Err(wrong_value("filter", "one `true` or `false`", &other)),
        }
    }

    pub async fn delivery_id(&self) -> DeliveryResult<Option<Value>> {
        let Some(expression) = &self.spec.delivery_id else { return Ok(None) };
        let id = self.value("delivery_id", expression).await?;
        refuse_inserted_null("delivery_id", expression, &id)?;
        if !can_identify(&id) {
            return Err(wrong_value("delivery_id", "a value that only this delivery has", &id));
        }
        Ok(Some(id))
    }

    /// A key whose expression gives null is left out.
    pub async fn metadata(&self) -> DeliveryResult<Values> {
        let mut metadata = Values::new();
        let mut bytes = 0;
        for (key, expression) in &self.spec.metadata {
            let value = self.value(&format!("metadata.{key}"), expression).await?;
            if value.is_null() {
                continue;
            }
            let value = json::plain(&value);
            bytes += key.len() + value.len();
            if bytes > MAX_METADATA_BYTES {
                return Err(DeliveryRefusal::Unusable("`metadata` gave over 16 KiB".into()));
            }
            metadata.insert(key.clone(), value);
        }
        Ok(metadata)
    }
}

/// An expression such as `[.shop, .id]` gives the same value for each payload that lacks those fields. All of them but
/// the first would pass for redeliveries.
fn can_identify(id: &Value) -> bool {
    match id {
        Value::Array(items) => items.iter().any(can_identify),
        Value::Object(fields) => fields.values().any(can_identify),
        Value::Bool(_) => false,
        _ => !is_blank(id),
    }
}

/// jq writes a missing field into a text as `null`, so all payloads that lack the field would share that text.
fn refuse_inserted_null(field: &str, expression: &str, value: &Value) -> DeliveryResult<()> {
    let builds_text = ["\\(", "tostring", "tojson"].iter().any(|syntax| expression.contains(syntax));
    let mut words = value.as_str().unwrap_or_default().split(|character: char| !character.is_alphanumeric());
    if builds_text && words.any(|word| word == "null") {
        return Err(wrong_value(field, "a text in which no field is missing", value));
    }
    Ok(())
}

pub(super) fn is_blank(value: &Value) -> bool {
    value.is_null() || value.as_str().is_some_and(|text| text.trim().is_empty())
}

pub(super) fn wrong_value(field: &str, wanted: &str, value: &Value) -> DeliveryRefusal {
    let shown = abide_proto::message::clip(value.to_string(), 100);
    DeliveryRefusal::Unusable(format!("`{field}` has to give {wanted}, and gave {shown}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_text_that_is_built_from_a_missing_field_names_nothing() {
        let check = |expression: &str, text: &str| refuse_inserted_null("delivery_id", expression, &json!(text));
        assert!(check(r#""order-\(.id)""#, "order-null").is_err());
        assert!(check(".id | tostring", "null").is_err());
        assert!(check(r#""order-\(.id)""#, "order-annulled").is_ok());
        assert!(check(".id", "null-7").is_ok());
    }
}
