//! What one command asks for beyond its confinement. Only a person, or `--approve-all`, grants that.

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// These are arguments of `execute`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct AccessRequest {
    /// The machine's whole network, in place of the run's private one.
    pub network: bool,
    pub read_paths: Vec<String>,
    pub write_paths: Vec<String>,
}

impl AccessRequest {
    /// The gate and the tool both read a call by this function, so a command gets exactly what was asked about.
    pub fn in_arguments(arguments: &Value) -> Self {
        Self::deserialize(arguments).unwrap_or_default()
    }

    /// The start of the approval's question, with placeholders for the paths. None if nothing is asked for.
    pub fn question(&self) -> Option<String> {
        let mut requests = Vec::new();
        if self.network {
            requests.push("the whole network");
        }
        if !self.read_paths.is_empty() {
            requests.push("permission to read {{args.read_paths}}");
        }
        if !self.write_paths.is_empty() {
            requests.push("permission to write {{args.write_paths}}");
        }
        if requests.is_empty() {
            return None;
        }
        Some(format!("With {}: ", requests.join(" and ")))
    }
}
