//! The settings that apply to every command.

use anyhow::Result;

use crate::{connection::Api, endpoint::ApiEndpoint, local_stack::OpenLocalStack, output};

/// The global flags, and the way to the local worker.
#[derive(Clone)]
pub struct Globals {
    pub json: bool,
    /// The organisation to act in. It is empty for the token's own.
    pub org: String,
    pub open_local_stack: OpenLocalStack,
}

impl Globals {
    pub fn endpoint(&self) -> Result<ApiEndpoint> {
        ApiEndpoint::from_env(self.open_local_stack)
    }

    /// Connects, for a command that will not need to reconnect.
    pub async fn api(&self) -> Result<Api> {
        Ok(self.endpoint()?.open().await?.api)
    }

    pub fn is_in(&self, org: &str) -> bool {
        self.org == org || (self.org.is_empty() && org == abide_documents::DEFAULT_ORG)
    }

    /// Formats a command to suggest to the user, which acts in the same organisation.
    pub fn suggest(&self, command: impl std::fmt::Display) -> String {
        if self.is_in(abide_documents::DEFAULT_ORG) {
            format!("abide {command}")
        } else {
            format!("abide {command} --org {}", output::line(&self.org))
        }
    }
}
