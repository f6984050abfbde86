//! The sender's side of a peer tool: it resolves addresses, verifies journals, and signs. Agents and clients share it.

use std::collections::BTreeSet;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{
    Envelope, PeerError, PeerErrorCode, PeerRequest, PeerTool,
    negotiation::{Journal, Negotiation, NegotiationAction},
    signing::Signer,
};

/// How often an entry is drafted anew because another came first.
const MAX_DRAFTS: usize = 8;

/// Carries a peer's requests to the worker.
pub trait PeerTransport: Sync {
    type Error: From<PeerError> + Send;

    /// The inner error is the worker's own answer.
    fn ask(&self, ask: PeerRequest) -> impl Future<Output = Result<Result<Value, PeerError>, Self::Error>> + Send;
}

/// The peer that calls a tool.
pub struct PeerIdentity {
    pub org: String,
    pub address: String,
    pub signer: Option<Signer>,
}

/// Calls any tool except `session_create`. The arguments have to fit its schema. `fresh_id` becomes the id of a new
/// message or negotiation.
pub async fn call<E: PeerTransport>(
    exchange: &E,
    me: &PeerIdentity,
    (tool, arguments): (PeerTool, &Value),
    fresh_id: String,
) -> Result<Value, E::Error> {
    let given = |key: &str| arguments[key].as_str().map(str::to_owned);
    let text = |key: &str| given(key).unwrap_or_default();
    match tool {
        PeerTool::MessageSend => {
            let signer = me.signer()?;
            let to = read::<String, _>(exchange, PeerRequest::Address { name: text("to") }).await?;
            let org = me.org.clone();
            let id = given("id").unwrap_or(fresh_id);
            let from = me.address.clone();
            let duplicate = json!({"id": id, "to": to, "duplicate": true});
            let message =
                signer.sign(Envelope { org, id, from, to, in_reply_to: given("in_reply_to"), text: text("text") });
            match exchange.ask(PeerRequest::Send { message }).await? {
                Err(PeerError { code: PeerErrorCode::Replayed, .. }) => Ok(duplicate),
                answer => Ok(answer?),
            }
        }
        PeerTool::NegotiationOpen => {
            let signer = me.signer()?;
            let mut signers = BTreeSet::new();
            for name in arguments["signers"].as_array().into_iter().flatten().filter_map(Value::as_str) {
                signers.insert(read(exchange, PeerRequest::Address { name: name.into() }).await?);
            }
            let empty = Journal { org: me.org.clone(), id: fresh_id, ..Default::default() }.verify()?;
            let entry =
                signer.sign(empty.draft(&me.address, NegotiationAction::Open { topic: text("topic"), signers }));
            Ok(exchange.ask(PeerRequest::Append { entry }).await??)
        }
        PeerTool::NegotiationOffer => {
            append(exchange, me, text("negotiation"), |_| Ok(NegotiationAction::Offer { terms: text("terms") })).await
        }
        PeerTool::NegotiationSign => {
            let sign =
                |negotiation: &Negotiation| Ok(NegotiationAction::Sign { offer: negotiation.offer(&text("offer"))? });
            append(exchange, me, text("negotiation"), sign).await
        }
        _ => Ok(exchange.ask(PeerRequest::of_tool(&tool.to_string(), arguments)?).await??),
    }
}

async fn append<E: PeerTransport>(
    exchange: &E,
    me: &PeerIdentity,
    id: String,
    act: impl Fn(&Negotiation) -> Result<NegotiationAction, PeerError>,
) -> Result<Value, E::Error> {
    let signer = me.signer()?;
    let mut drafts = 1..MAX_DRAFTS;
    loop {
        let negotiation =
            read::<Journal, _>(exchange, PeerRequest::Journal { negotiation: id.clone() }).await?.verify()?;
        let entry = signer.sign(negotiation.draft(&me.address, act(&negotiation)?));
        match exchange.ask(PeerRequest::Append { entry }).await? {
            Err(PeerError { code: PeerErrorCode::Stale, .. }) if drafts.next().is_some() => {}
            answer => return Ok(answer?),
        }
    }
}

async fn read<T: DeserializeOwned, E: PeerTransport>(exchange: &E, ask: PeerRequest) -> Result<T, E::Error> {
    let unknown = |_| PeerErrorCode::Refused.because("the worker is of another version than this program").into();
    serde_json::from_value(exchange.ask(ask).await??).map_err(unknown)
}

impl PeerIdentity {
    fn signer(&self) -> Result<&Signer, PeerError> {
        let why = "an identity from `--as` has no key to sign with; start `abide mcp` with `--name` instead";
        self.signer.as_ref().ok_or_else(|| PeerErrorCode::NoSigner.because(why))
    }
}
