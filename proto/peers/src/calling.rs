//! The sender's side of a peer tool: it resolves addresses, verifies journals, and signs. Agents and clients share it.

use std::collections::BTreeSet;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{
    Ask, Envelope, PeerError, PeerErrorCode, PeerTool,
    negotiation::{Act, Journal, Negotiation},
    signing::Signer,
};

/// How often an entry is drafted anew because another came first.
const MAX_DRAFTS: usize = 8;

/// Carries a peer's requests to the worker.
pub trait Exchange: Sync {
    type Error: From<PeerError> + Send;

    /// The inner error is the worker's own answer.
    fn ask(&self, ask: Ask) -> impl Future<Output = Result<Result<Value, PeerError>, Self::Error>> + Send;
}

/// The peer that calls a tool.
pub struct Party {
    pub org: String,
    pub address: String,
    pub signer: Option<Signer>,
}

/// Calls any tool except `session_create`. The arguments have to fit its schema. `fresh_id` becomes the id of a new
/// message or negotiation.
pub async fn call<E: Exchange>(
    exchange: &E,
    me: &Party,
    (tool, arguments): (PeerTool, &Value),
    fresh_id: String,
) -> Result<Value, E::Error> {
    let given = |key: &str| arguments[key].as_str().map(str::to_owned);
    let text = |key: &str| given(key).unwrap_or_default();
    match tool {
        PeerTool::MessageSend => {
            let signer = me.signer()?;
            let to = read::<String, _>(exchange, Ask::Address { name: text("to") }).await?;
            let org = me.org.clone();
            let id = given("id").unwrap_or(fresh_id);
            let from = me.address.clone();
            let duplicate = json!({"id": id, "to": to, "duplicate": true});
            let message =
                signer.sign(Envelope { org, id, from, to, in_reply_to: given("in_reply_to"), text: text("text") });
            match exchange.ask(Ask::Send { message }).await? {
                Err(PeerError { why: PeerErrorCode::Replayed, .. }) => Ok(duplicate),
                answer => Ok(answer?),
            }
        }
        PeerTool::NegotiationOpen => {
            let signer = me.signer()?;
            let mut signers = BTreeSet::new();
            for name in arguments["signers"].as_array().into_iter().flatten().filter_map(Value::as_str) {
                signers.insert(read(exchange, Ask::Address { name: name.into() }).await?);
            }
            let empty = Journal { org: me.org.clone(), id: fresh_id, ..Default::default() }.verify()?;
            let entry = signer.sign(empty.draft(&me.address, Act::Open { topic: text("topic"), signers }));
            Ok(exchange.ask(Ask::Append { entry }).await??)
        }
        PeerTool::NegotiationOffer => {
            append(exchange, me, text("negotiation"), |_| Ok(Act::Offer { terms: text("terms") })).await
        }
        PeerTool::NegotiationSign => {
            let sign = |negotiation: &Negotiation| Ok(Act::Sign { offer: negotiation.offer(&text("offer"))? });
            append(exchange, me, text("negotiation"), sign).await
        }
        _ => Ok(exchange.ask(Ask::of_tool(&tool.to_string(), arguments)?).await??),
    }
}

async fn append<E: Exchange>(
    exchange: &E,
    me: &Party,
    id: String,
    act: impl Fn(&Negotiation) -> Result<Act, PeerError>,
) -> Result<Value, E::Error> {
    let signer = me.signer()?;
    let mut drafts = 1..MAX_DRAFTS;
    loop {
        let negotiation = read::<Journal, _>(exchange, Ask::Journal { negotiation: id.clone() }).await?.verify()?;
        let entry = signer.sign(negotiation.draft(&me.address, act(&negotiation)?));
        match exchange.ask(Ask::Append { entry }).await? {
            Err(PeerError { why: PeerErrorCode::Stale, .. }) if drafts.next().is_some() => {}
            answer => return Ok(answer?),
        }
    }
}

async fn read<T: DeserializeOwned, E: Exchange>(exchange: &E, ask: Ask) -> Result<T, E::Error> {
    let unknown = |_| PeerErrorCode::Refused.because("the worker is of another version than this program").into();
    serde_json::from_value(exchange.ask(ask).await??).map_err(unknown)
}

impl Party {
    fn signer(&self) -> Result<&Signer, PeerError> {
        let why = "an identity from `--as` has no key to sign with; start `abide mcp` with `--name` instead";
        self.signer.as_ref().ok_or_else(|| PeerErrorCode::NoSigner.because(why))
    }
}
