//! Checks a call's arguments before the gate, so that nobody is asked to approve what cannot run.

use abide_proto::{message::ToolCall, tool::ToolDefinition};
use serde_json::Value;

const MAX_VIOLATIONS: usize = 5;

/// The arguments, or what to tell the model about them.
pub fn check_arguments(definition: &ToolDefinition, call: &ToolCall) -> Result<Value, String> {
    let arguments =
        call.parsed_arguments().map_err(|error| format!("its arguments are not a JSON object ({error})."))?;
    let arguments = Value::Object(arguments);
    // A schema that does not compile is the server's own to enforce.
    let Ok(validator) = jsonschema::validator_for(&definition.input_schema) else { return Ok(arguments) };
    let violations: Vec<_> = validator
        .iter_errors(&arguments)
        .take(MAX_VIOLATIONS)
        .map(|violation| format!("arguments{}: {}", violation.instance_path(), violation.masked()))
        .collect();
    if violations.is_empty() {
        Ok(arguments)
    } else {
        Err(format!("its arguments do not match the tool's schema. {}.", violations.join("; ")))
    }
}
