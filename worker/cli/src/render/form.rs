//! Formats and checks the fields of a form.

pub use abide_proto::form::{fields, value};
use abide_proto::{
    form::{choices, is_required},
    json::plain,
};
use abide_schema::{is_cheap_to_check, violations};
use serde_json::Value;

use crate::output::line;

/// Describes a field, as in `seat (one of window, aisle; required) Where to sit`.
pub fn describe(schema: &Value, name: &str) -> String {
    let field = &schema["properties"][name];
    let choice = |(value, title): (&Value, Option<&str>)| match title.filter(|title| value != title) {
        Some(title) => format!("{} \"{title}\"", plain(value)),
        None => plain(value),
    };
    let choices: Vec<_> = choices(field).into_iter().map(choice).collect();
    let mut notes = vec![match field["type"].as_str() {
        Some("array") => format!("any of {}, with commas", choices.join(", ")),
        _ if !choices.is_empty() => format!("one of {}", choices.join(", ")),
        Some("boolean") => "yes or no".into(),
        kind => field["format"].as_str().or(kind).unwrap_or("text").into(),
    }];
    notes.extend(field.get("default").map(|default| format!("default {}", plain(default))));
    notes.extend(is_required(schema, name).then(|| "required".into()));
    let about =
        field["description"].as_str().or(field["title"].as_str()).map(|text| format!(" {text}")).unwrap_or_default();
    line(&format!("{name} ({}){about}", notes.join("; ")))
}

/// `None` stands for a field that was left empty. A costly check is left to the worker, which checks every answer.
pub fn is_valid(schema: &Value, name: &str, value: Option<&Value>) -> bool {
    let field = &schema["properties"][name];
    match value {
        Some(value) => !is_cheap_to_check(field, value) || violations(field, value, name).is_none(),
        None => field.get("default").is_some() || !is_required(schema, name),
    }
}
