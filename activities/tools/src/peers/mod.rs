//! The worker's side of the tools of peers: for an agent's calls, and for MCP clients through the API.

mod agent;
mod client;
mod pages;
mod request_handler;

use std::time::Duration;

use abide_peers::PeerRequest;
use abide_proto::placeholders::Values;
use abide_store::{PeerActor, Result, Store};
pub use agent::call;
pub use client::PeerClient;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use crate::peers::request_handler::{PeerAccess, PeerRequestHandler};

/// How often a client's wait looks at the store.
const POLL: Duration = Duration::from_millis(100);

/// Answers a client's request. If the answer is not final, this waits up to `wait` for one that is.
pub async fn answer_client(
    store: &Store,
    provider_settings: &Values,
    client: PeerClient,
    request: PeerRequest,
    wait: Duration,
) -> Result<Value> {
    let PeerClient { org, address, .. } = &client;
    let handler = PeerRequestHandler {
        store,
        provider_settings,
        actor: PeerActor { org, peer: address, by: address, call: None },
        access: PeerAccess::Client(&client),
    };
    let deadline = Instant::now() + wait;
    // Only a new message ends the wait. Otherwise a client that leaves one unread could never wait.
    let unread = store.unread_count(org, address).await?;
    loop {
        let is_over = Instant::now() >= deadline || store.unread_count(org, address).await? > unread;
        let (answer, awaited) = handler.answer(request.clone()).await?;
        if is_over || awaited.is_none() {
            return Ok(answer);
        }
        sleep(POLL).await;
    }
}
