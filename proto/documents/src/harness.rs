//! `harness`: an outside coding agent, which takes the place of abide's own loop.

use abide_dsl::ValidationError;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::fields::is_default;

/// A plain name stands for a preset.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(extend("x-shorthand" = "preset"))]
pub struct HarnessSpec {
    /// `native` is abide's own loop.
    #[serde(skip_serializing_if = "is_default")]
    pub preset: Option<Preset>,
    /// Any program that speaks the Agent Client Protocol on stdio. Beside a preset, it adjusts that.
    #[serde(skip_serializing_if = "is_default")]
    pub acp: AcpSpec,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Preset {
    Native,
    Cursor,
    Claude,
    Codex,
    Gemini,
    Qwen,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct AcpSpec {
    /// On the worker's PATH, or a path from this file's folder.
    #[serde(skip_serializing_if = "is_default")]
    pub command: Option<String>,
    /// They follow the preset's.
    #[serde(skip_serializing_if = "is_default")]
    pub args: Vec<String>,
    /// The id of the session mode in which it asks for permission.
    #[serde(skip_serializing_if = "is_default")]
    pub mode: Option<String>,
}

impl HarnessSpec {
    /// The name of the preset, or else of the program.
    pub fn name(&self) -> String {
        let program = self.acp.command.as_deref().unwrap_or_default().rsplit('/').next().unwrap_or_default();
        self.preset.map_or(program.into(), |preset| preset.to_string())
    }

    pub(super) fn check(&self) -> Option<ValidationError> {
        match self.preset {
            None if self.name().is_empty() => Some(ValidationError::new(
                "/harness",
                "name a harness (cursor, claude, codex, gemini or qwen), or give `acp.command`",
            )),
            Some(Preset::Native) if !is_default(&self.acp) => {
                Some(ValidationError::new("/harness/acp", "`native` starts no program; keep one of the two"))
            }
            _ => None,
        }
    }
}
