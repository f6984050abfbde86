//! The file behind `model: script/<file>`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// Replies that stand in for a model's. The n-th model call of a session gets the n-th reply.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Script {
    pub replies: Vec<ScriptedReply>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(extend("x-shorthand" = "text"))]
pub struct ScriptedReply {
    pub text: String,
    pub calls: Vec<ScriptedCall>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ScriptedCall {
    /// `refund`, or `shop__refund` where two servers have such a tool.
    pub tool: String,
    #[serde(default)]
    pub arguments: Map<String, Value>,
}
