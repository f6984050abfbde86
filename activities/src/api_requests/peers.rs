//! The requests of an MCP client that acts as a peer.

use std::time::Duration;

use abide_peers::PeerRequest;
use abide_tools::peers::{self, PeerClient};
use serde_json::Value;

use crate::Activities;

impl Activities {
    pub async fn answer_client(
        &self,
        client: PeerClient,
        request: PeerRequest,
        wait: Duration,
    ) -> abide_store::Result<Value> {
        peers::answer_client(&self.0.store, &self.0.settings.providers, client, request, wait).await
    }
}
