//! A server's form: how it reads, and how typed text becomes its values.

use serde_json::Value;

use super::output::line;

pub fn fields(schema: &Value) -> impl Iterator<Item = (&String, &Value)> {
    schema["properties"].as_object().into_iter().flatten()
}

/// Such as `seat (one of window, aisle; required): Where to sit`.
pub fn describe(schema: &Value, name: &str) -> String {
    let field = &schema["properties"][name];
    let item = if field["type"] == "array" { &field["items"] } else { field };
    let titled = ["oneOf", "anyOf"].into_iter().flat_map(|keyword| list(&item[keyword])).map(|choice| &choice["const"]);
    let choices: Vec<_> = list(&item["enum"]).chain(titled).map(plain).collect();
    let mut notes = vec![match field["type"].as_str() {
        Some("array") => format!("any of {}, with commas", choices.join(", ")),
        _ if !choices.is_empty() => format!("one of {}", choices.join(", ")),
        Some("boolean") => "yes or no".into(),
        kind => field["format"].as_str().or(kind).unwrap_or("text").into(),
    }];
    notes.extend(field.get("default").map(|default| format!("default {}", plain(default))));
    notes.extend(list(&schema["required"]).any(|required| required == name).then(|| "required".into()));
    let about =
        field["description"].as_str().or(field["title"].as_str()).map(|text| format!(" {text}")).unwrap_or_default();
    line(&format!("{name} ({}){about}", notes.join("; ")))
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

/// None is a field that was left empty.
pub fn fits(schema: &Value, name: &str, value: Option<&Value>) -> bool {
    let field = &schema["properties"][name];
    match value {
        Some(value) => jsonschema::validator_for(field).map_or(true, |validator| validator.is_valid(value)),
        None => field.get("default").is_some() || list(&schema["required"]).all(|required| required != name),
    }
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn plain(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}
