//! Finds the session that a caller's own key names, such as the id of a chat in their browser.

use abide_api::FindSessionRequest;
use abide_proto::{id::SessionId, names::slugify};
use tonic::Status;

use super::{Api, Result};

const MAX_KEY_BYTES: usize = 256;

/// The session of a key. It does not exist until its first run is started.
#[derive(Clone, Copy)]
pub(super) struct KeyedSession {
    pub id: SessionId,
    pub exists: bool,
}

impl Api {
    pub(super) async fn keyed_session(&self, org: &str, agent: &str, key: &str) -> Result<KeyedSession> {
        if key.is_empty() || key.len() > MAX_KEY_BYTES {
            return Err(Status::invalid_argument("a session key, such as a chat's id, must have 1 to 256 bytes").into());
        }
        let id = SessionId::of_key(org, &self.bearer.name, &slugify(agent), key);
        match self.store.find_session(org, &id.to_string()).await {
            Ok(_) => Ok(KeyedSession { id, exists: true }),
            Err(abide_store::Error::NotFound(_)) => Ok(KeyedSession { id, exists: false }),
            Err(error) => Err(error.into()),
        }
    }

    pub(super) async fn find_keyed_session(&self, request: FindSessionRequest) -> Result<SessionId> {
        let session = self.keyed_session(&request.org, &request.name, &request.session_key).await?;
        if !session.exists {
            return Err(Status::not_found("you have no session with this agent under that key").into());
        }
        Ok(session.id)
    }
}
