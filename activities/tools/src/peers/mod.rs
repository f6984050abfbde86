//! The worker's side of the tools of peers: for an agent's calls, and for MCP clients through the API.

mod agent;
mod pages;
mod request_handler;

use std::time::Duration;

use abide_peers::PeerRequest;
use abide_store::PeerActor;
pub(crate) use agent::{call, plan};
use serde_json::Value;
use tokio::time::{Instant, sleep};

use abide_activities::Activities;
use crate::peers::request_handler::PeerAccess;
use crate::peers::request_handler::PeerRequestHandler;

/// How often a client's wait looks at the store.
const POLL: Duration = Duration::from_millis(100);

pub struct Client {
    pub org: String,
    pub address: String,
    pub person: String,
    /// Also the runs that act for somebody else.
    pub steers_any: bool,
}

impl Activities {
    pub async fn answer_client(&self, client: Client, ask: PeerRequest, wait: Duration) -> abide_store::Result<Value> {
        let Client { org, address, person, steers_any } = &client;
        let doer = PeerActor { org, peer: address, by: address, call: None };
        let desk = PeerRequestHandler {
            services: &self.0,
            actor: doer,
            reach: PeerAccess::Client { person, steers_any: *steers_any },
        };
        // A message that was there before is no news, or a client that leaves one unread could never wait.
        let (deadline, unread) = (Instant::now() + wait, self.0.store.unread_count(org, address).await?);
        loop {
            let is_over = Instant::now() >= deadline || self.0.store.unread_count(org, address).await? > unread;
            let (answer, awaited) = desk.answer(ask.clone()).await?;
            if is_over || awaited.is_none() {
                return Ok(answer);
            }
            sleep(POLL).await;
        }
    }
}
