//! Checks a call's arguments before the gate, so that nobody is asked to approve what cannot run.

use abide_proto::{message::ToolCall, tool::ToolDefinition};
use serde_json::Value;

use crate::Evaluator;

/// Returns the arguments, or what to tell the model about them.
pub async fn check_arguments(
    evaluator: &dyn Evaluator,
    definition: &ToolDefinition,
    call: &ToolCall,
) -> Result<Value, String> {
    let arguments =
        call.parsed_arguments().map_err(|error| format!("its arguments are not a JSON object ({error})."))?;
    let arguments = Value::Object(arguments);
    match evaluator.violations(&definition.input_schema, &arguments, "arguments").await {
        None => Ok(arguments),
        Some(why) => Err(format!("its arguments do not match the tool's schema. {why}.")),
    }
}
