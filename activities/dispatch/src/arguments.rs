//! Checks a call's arguments before the gate, so that nobody is asked to approve what cannot run.

use abide_proto::{message::ToolCall, tool::ToolDefinition};
use serde_json::Value;

const MAX_VIOLATIONS: usize = 5;

/// The arguments, or what to tell the model about them.
pub fn check_arguments(definition: &ToolDefinition, call: &ToolCall) -> Result<Value, String> {
    let arguments =
        call.parsed_arguments().map_err(|error| format!("its arguments are not a JSON object ({error})."))?;
    let arguments = Value::Object(arguments);
    match violations(&definition.input_schema, &arguments, "arguments") {
        None => Ok(arguments),
        Some(why) => Err(format!("its arguments do not match the tool's schema. {why}.")),
    }
}

/// How a value breaks a schema, without quoting the value. A schema that does not compile is the server's to enforce.
pub fn violations(schema: &Value, value: &Value, name: &str) -> Option<String> {
    let validator = jsonschema::validator_for(schema).ok()?;
    let violations: Vec<_> = validator
        .iter_errors(value)
        .take(MAX_VIOLATIONS)
        .map(|violation| format!("{name}{}: {}", violation.instance_path(), violation.masked()))
        .collect();
    (!violations.is_empty()).then(|| violations.join("; "))
}
