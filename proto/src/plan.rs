//! What a run fixes at its start, so that later edits touch only new runs.

use std::{collections::BTreeMap, path::PathBuf};

use serde::{Deserialize, Serialize};

use crate::{
    document::{AgentSpec, McpServerSpec, ToolApprovalOverride, ToolPin},
    script::Script,
    tool::ToolDefinition,
};

/// The documents, as they stood when the run was asked for. It holds no secret.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pin {
    pub agent: Pinned<AgentSpec>,
    /// By slug. A server that the agent names and that did not exist is absent.
    pub servers: BTreeMap<String, Pinned<McpServerSpec>>,
    /// The caller's choice, else the agent's.
    pub model: Option<String>,
    pub approve_all: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pinned<Spec> {
    pub slug: String,
    pub version: u32,
    /// The folder of the file that it came from, where its relative paths start.
    pub origin: PathBuf,
    pub spec: Spec,
}

/// What setup made of the pin. Every model call of the run uses it as it is, so providers' caches hit.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    /// `provider/name`.
    pub model: String,
    pub script: Option<Script>,
    pub system: String,
    pub tools: Vec<PlannedTool>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PlannedTool {
    /// The name that the model sees.
    pub name: String,
    pub server: String,
    pub definition: ToolDefinition,
    pub repeatable: bool,
    pub pin: Option<ToolPin>,
    pub approval_override: Option<ToolApprovalOverride>,
}

impl Plan {
    pub fn tool(&self, name: &str) -> Option<&PlannedTool> {
        self.tools.iter().find(|tool| tool.name == name)
    }
}
