//! The connection from an active identity to the worker.

use std::{sync::Arc, time::Duration};

use abide_api::{AskAsPeerRequest, Convert, KeepPresenceRequest, is_lost_connection};
use abide_peers::{HEARTBEAT, PeerError, PeerErrorCode, PeerIdentity, PeerRequest, PeerSnapshot, PeerTransport};
use serde_json::Value;
use tokio::time::{Instant, sleep};

use crate::{Api, ClientEnvironment};

const RECONNECT_PAUSE: Duration = Duration::from_millis(250);

pub struct Connection {
    pub environment: Arc<dyn ClientEnvironment>,
    pub party: PeerIdentity,
    pub presence: KeepPresenceRequest,
}

/// Sends the requests of one tool call to the worker, under that call's deadline.
pub struct CallExchange<'a> {
    connection: &'a Connection,
    deadline: Instant,
}

impl Connection {
    pub async fn api(&self) -> Result<Api, PeerError> {
        self.environment.reach().await.map_err(|why| PeerErrorCode::Unavailable.because(why))
    }

    pub fn exchange(&self, wait: Duration) -> CallExchange<'_> {
        CallExchange { connection: self, deadline: Instant::now() + wait }
    }

    /// Keeps the presence alive. Like `news`, it starts no worker, because the user may have stopped the worker on
    /// purpose.
    pub async fn send_heartbeats(&self) -> ! {
        loop {
            sleep(HEARTBEAT).await;
            if let Some(mut api) = self.environment.connect_if_running().await {
                let _ = api.keep_presence(self.presence.clone()).await;
            }
        }
    }

    pub async fn peer_snapshot(&self) -> Option<PeerSnapshot> {
        let answer = self
            .environment
            .connect_if_running()
            .await?
            .ask_as_peer(self.request(&PeerRequest::News, Duration::ZERO))
            .await;
        serde_json::from_value(answer.ok()?.into_inner().into_value().ok()?).ok()
    }

    fn request(&self, ask: &PeerRequest, wait: Duration) -> AskAsPeerRequest {
        let org = self.party.org.clone();
        let name = self.presence.name.clone();
        AskAsPeerRequest { org, name, ask: ask.clone().into_api(), wait_ms: wait.as_millis() as u32 }
    }
}

impl PeerTransport for CallExchange<'_> {
    type Error = PeerError;

    /// A wait continues after the worker has crashed. It ends when the worker is stopped on purpose, because
    /// reconnecting would start the worker again.
    async fn ask(&self, ask: PeerRequest) -> Result<Result<Value, PeerError>, PeerError> {
        let mut was_interrupted = false;
        let answer = loop {
            let mut api = self.connection.api().await?;
            match api
                .ask_as_peer(self.connection.request(&ask, self.deadline.saturating_duration_since(Instant::now())))
                .await
            {
                Ok(answer) => break answer.into_inner(),
                Err(status) if is_lost_connection(&status) && Instant::now() < self.deadline => was_interrupted = true,
                Err(status) => return Ok(Err(abide_api::peer_error(status))),
            }
            sleep(RECONNECT_PAUSE).await;
        };
        let mut answer = answer.into_value().map_err(|error| PeerErrorCode::Refused.because(error.to_string()))?;
        if was_interrupted && matches!(ask, PeerRequest::InboxRead { again: false }) {
            answer["interrupted"] =
                "The worker was away meanwhile. Should it have lost an answer, `again` has those messages.".into();
        }
        Ok(Ok(answer))
    }
}
