//! Lets MCP clients act as peers. A client's address begins with its token's person, so nobody can speak for another's.

use std::time::Duration;

use abide_activities::PeerClient;
use abide_api::{AskAsPeerRequest, AskAsPeerResponse, Convert, KeepPresenceRequest, KeepPresenceResponse};
use abide_peers::{LONGEST_CLIENT_WAIT, PeerErrorCode, PeerRequest, PresenceProof, check_name, signing::Signed};
use abide_proto::access::Permission;
use tonic::Status;

use super::{Api, Result};

impl Api {
    pub(super) async fn keep_presence(&self, request: KeepPresenceRequest) -> Result<KeepPresenceResponse> {
        let KeepPresenceRequest { org, name, presence, public_key, signature, leaving } = request;
        let address = self.address(&name)?;
        check_name("a presence's id", &presence).map_err(abide_api::status_of_peer_error)?;
        let proof = Signed { content: PresenceProof { name, presence: presence.clone() }, signature };
        if public_key.as_ref().is_some_and(|key| !proof.is_by(key)) {
            return Err(abide_api::status_of_peer_error(
                PeerErrorCode::BadSignature.because("the client has not shown that it holds its key"),
            )
            .into());
        }
        match leaving {
            true => self.store.end_presence(&org, &address, &presence).await?,
            false => self.store.keep_presence(&org, &address, &presence, public_key.as_deref()).await?,
        }
        Ok(KeepPresenceResponse { org, address })
    }

    pub(super) async fn answer_peer(&self, request: AskAsPeerRequest) -> Result<AskAsPeerResponse> {
        let org = request.org;
        let address = self.address(&request.name)?;
        let ask = PeerRequest::from_api(request.ask).map_err(|error| error.in_request("ask"))?;
        let wait = Duration::from_millis(request.wait_ms.into());
        if ask.needs_run_permission() {
            self.bearer.require(Permission::Run, "this")?;
        }
        if matches!(ask, PeerRequest::SessionSteer { .. } | PeerRequest::Send { .. } | PeerRequest::Append { .. })
            && self.bearer.has_environment_limit()
        {
            return Err(Status::permission_denied(
                "a token that is limited to environments cannot speak to sessions as a peer",
            )
            .into());
        }
        if wait > LONGEST_CLIENT_WAIT {
            return Err(Status::invalid_argument("a wait may take at most 50 s").into());
        } else if !self.store.is_peer(&org, &address).await? {
            return Err(Status::failed_precondition(format!("`{address}` has never opened a presence")).into());
        }
        let person = self.actor(&org).await?;
        let controls_others = self.bearer.may(Permission::ControlOthers);
        let steers_any = self.bearer.may(Permission::Channel);
        let answer = self.activities.answer_client(
            PeerClient { org, address, person, controls_others, steers_any },
            ask.clone(),
            wait,
        );
        let answer =
            self.stopping.run_until_cancelled(answer).await.ok_or(Status::aborted("the worker is stopping"))?;
        Ok(AskAsPeerResponse::answering(&ask, answer?).map_err(|error| Status::internal(error.to_string()))?)
    }

    fn address(&self, name: &str) -> Result<String, Status> {
        check_name("a client's name", name).map_err(abide_api::status_of_peer_error)?;
        Ok(format!("{}/{name}", self.bearer.name))
    }
}
