//! The file that `abide record` writes and `abide test` reads.

use abide_proto::{
    run::{CallOutcome, Decision, PolicySource},
    tool::ToolDefinition,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Recording {
    pub agent: String,
    pub message: String,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub approve_all: bool,
    pub replies: Vec<RecordedReply>,
    /// For a test on a machine where their servers have never been connected.
    #[serde(default)]
    pub tools: Vec<RecordedTool>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct RecordedReply {
    /// What a person or abide told the model just before.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub told: Vec<String>,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub text: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub calls: Vec<RecordedCall>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RecordedCall {
    /// As the model knows it.
    pub tool: String,
    pub arguments: Value,
    /// Absent for a call that was refused before the gate.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<PolicySource>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub decision: Option<Decision>,
    pub outcome: CallOutcome,
    pub result: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RecordedTool {
    pub server: String,
    /// Absent if the classifier gave no verdict.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub classifier_gates: Option<bool>,
    pub definition: ToolDefinition,
}
