//! Tools: their definitions, the names that models know them by, and what they return.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    id::{Digest, OperationId},
    message::Part,
    run::CallOutcome,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
pub struct ToolDefinition {
    pub name: String,
    pub description: String,
    pub input_schema: Value,
    /// The server's own annotations. They can gate a tool, and never clear one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub read_only: Option<bool>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub destructive: Option<bool>,
    /// One of abide's own tools, such as those for a server's resources.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub built_in: bool,
}

impl ToolDefinition {
    /// What the fingerprint covers.
    pub fn identity(&self) -> Value {
        json!({"name": self.name, "description": self.description, "input_schema": self.input_schema})
    }

    pub fn fingerprint(&self) -> Digest {
        Digest::of_json(&self.identity())
    }

    /// Unlike the fingerprint, this covers the annotations.
    pub fn digest(&self) -> Digest {
        Digest::of_json(&json!([self.identity(), self.read_only, self.destructive]))
    }

    pub fn is_marked_as_writing(&self) -> bool {
        self.destructive == Some(true) || self.read_only == Some(false)
    }

    /// Describes how `now` differs from this definition, for a person to read.
    pub fn difference(&self, now: &Self) -> String {
        let mut changes = Vec::new();
        let view = |tool: &Self| json!({"description": tool.description, "schema": tool.input_schema, "readOnlyHint": tool.read_only, "destructiveHint": tool.destructive});
        compare("", &view(self), &view(now), &mut changes);
        changes.join("; ")
    }
}

fn compare(path: &str, was: &Value, is: &Value, changes: &mut Vec<String>) {
    match (was, is) {
        _ if was == is => {}
        (Value::Object(old), Value::Object(new)) => {
            for key in old.keys().chain(new.keys().filter(|key| !old.contains_key(*key))) {
                compare(format!("{path}.{key}").trim_start_matches('.'), &was[key], &is[key], changes);
            }
        }
        (Value::Null, _) => changes.push(format!("{path} is new: {is}")),
        (_, Value::Null) => changes.push(format!("{path} is gone")),
        _ => changes.push(format!("{path} was {was}, and is now {is}")),
    }
}

/// `<server>__<tool>`, within `[a-zA-Z0-9_-]{1,64}`. It depends on nothing else, so it is the same in every run.
/// A built-in tool has no server, and goes by its own name.
///
/// A slug has no underscore, so two tools can only collide once a name is altered, and those get a hash.
pub fn model_facing_name(server: &str, tool: &str) -> String {
    if server.is_empty() {
        return tool.to_owned();
    }
    let name = format!("{server}__{tool}");
    let legal = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '-';
    if name.len() <= 64 && name.chars().all(legal) {
        return name;
    }
    let stem: String = name.chars().map(|c| if legal(c) { c } else { '_' }).take(55).collect();
    format!("{stem}_{}", &Digest::of_bytes(name.as_bytes()).as_str()[..8])
}

/// The one result that each call gets.
#[derive(Clone, Debug, PartialEq)]
pub struct ToolResult {
    pub outcome: CallOutcome,
    pub parts: Vec<Part>,
}

impl ToolResult {
    pub fn text(outcome: CallOutcome, text: impl Into<String>) -> Self {
        Self { outcome, parts: vec![Part::Text(text.into())] }
    }

    pub fn not_run(why: impl std::fmt::Display) -> Self {
        Self::text(CallOutcome::NotRun, format!("This call was not run: {why}"))
    }

    pub fn unknown(operation: OperationId, cause: &str) -> Self {
        Self::text(
            CallOutcome::Unknown,
            format!(
                "mcp_operation_outcome_unknown: operation {operation} got no answer ({cause}). It may or may not have \
                 taken effect, and may still do so. Do not repeat it: check with operation_read or another tool that only reads, or tell the user."
            ),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::model_facing_name;

    #[test]
    fn names_are_legal_and_stay_apart() {
        let long = "x".repeat(80);
        let tools = ["get_file", "get.file", "get/file", "gét file", &long, &format!("{long}y")];
        let names: std::collections::BTreeSet<_> = tools.iter().map(|tool| model_facing_name("fs", tool)).collect();
        assert_eq!(names.len(), tools.len());
        assert!(names.contains("fs__get_file"));
        for name in names {
            assert!(name.len() <= 64 && name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_'), "{name}");
        }
    }
}
