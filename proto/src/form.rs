//! The fields of a question's form, which is a JSON Schema, and how typed text becomes their values.

use serde_json::Value;

use crate::json::items;

pub fn fields(schema: &Value) -> impl Iterator<Item = (&String, &Value)> {
    schema["properties"].as_object().into_iter().flatten()
}

pub fn is_required(schema: &Value, name: &str) -> bool {
    items(&schema["required"]).any(|required| required == name)
}

/// The values that the field, or each of its items, may have. Each comes with its title.
pub fn choices(field: &Value) -> Vec<(&Value, Option<&str>)> {
    let item = if field["type"] == "array" { &field["items"] } else { field };
    let listed = items(&item["enum"]).enumerate().map(|(place, value)| (value, item["enumNames"][place].as_str()));
    let titled = ["oneOf", "anyOf"].into_iter().flat_map(|keyword| items(&item[keyword]));
    listed.chain(titled.filter_map(|choice| Some((choice.get("const")?, choice["title"].as_str())))).collect()
}

/// Text that does not fit its field stays text, for the worker to refuse with the reason.
pub fn value(field: &Value, typed: &str) -> Value {
    match (field["type"].as_str(), typed.to_lowercase().as_str()) {
        (Some("boolean"), "y" | "yes" | "true") => true.into(),
        (Some("boolean"), "n" | "no" | "false") => false.into(),
        (Some("number" | "integer"), _) => typed.parse().map_or_else(|_| typed.into(), Value::Number),
        (Some("array"), _) => typed.split(',').map(str::trim).filter(|item| !item.is_empty()).collect(),
        _ => typed.into(),
    }
}
