//! The `kind` of a document, and the spellings in which a person may write it.

use abide_proto::names::did_you_mean;
use serde::{Deserialize, Serialize};
use strum::VariantNames;

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::Display,
    strum::VariantArray,
    VariantNames,
)]
pub enum Kind {
    Agent,
    McpServer,
    Environment,
    Skill,
    Workflow,
    Schedule,
    Datastore,
    AgentChannel,
    Trigger,
    Toolset,
    Organization,
}

impl std::str::FromStr for Kind {
    type Err = String;

    /// Takes any spelling that a person might type: `mcp_server`, `mcp-servers`, `server`.
    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_lowercase().replace(['_', '-'], "").trim_end_matches('s') {
            "agent" => Ok(Self::Agent),
            "mcpserver" | "server" => Ok(Self::McpServer),
            "toolset" => Ok(Self::Toolset),
            "environment" | "env" => Ok(Self::Environment),
            "skill" => Ok(Self::Skill),
            "workflow" => Ok(Self::Workflow),
            "schedule" => Ok(Self::Schedule),
            "datastore" => Ok(Self::Datastore),
            "agentchannel" | "channel" => Ok(Self::AgentChannel),
            "trigger" => Ok(Self::Trigger),
            "organization" | "organisation" | "org" => Ok(Self::Organization),
            "plugin" => Err("a plugin is no document; use `abide plugin`".into()),
            _ => {
                let hint = did_you_mean(text, Self::VARIANTS.iter().copied());
                Err(format!(
                    "unknown kind `{text}`{}",
                    hint.unwrap_or(format!("; use one of {}", Self::VARIANTS.join(", ")))
                ))
            }
        }
    }
}
