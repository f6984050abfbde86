//! The conversions of a peer's requests and their answers. What is signed crosses unchanged, so its signature holds.

use abide_peers::{
    BlockedNotice, Envelope, Paging, Peer, PeerRequest, PeerSnapshot,
    negotiation::{Journal, NegotiationAction, NegotiationEntry},
    signing::Signed,
};
use serde_json::{Value, json};

use super::{Convert, Result, UnknownApiValue};
use crate::{self as api, ask_as_peer_response::Answer};

oneof!(PeerRequest => ask_as_peer_request::Ask {
    PeersList {},
    Address { name },
    News {},
    Send { message },
    InboxRead { again },
    BlockageRaise { notice },
    BlockageResolve {},
    Journal { negotiation },
    Append { entry },
    NegotiationRead { negotiation, after },
    SessionSteer { session, message },
    SessionPause { session },
    SessionResume { session },
    SessionRename { session, name },
    SessionWait { session, until_ended },
    SessionEvents { session, page },
    RunRead { run, until_ended, page },
});
oneof!(NegotiationAction => negotiation_entry::Act { Open { topic, signers }, Offer { terms }, Sign { offer } });

message!(Paging => api::LogPage { view, cursor });
message!(Envelope => api::Envelope { org, id, from, to, in_reply_to, text });
message!(Signed<Envelope> => api::SignedEnvelope { content, signature });
message!(NegotiationEntry => api::NegotiationEntry { org, negotiation, seq, previous, author, act });
message!(Signed<NegotiationEntry> => api::SignedNegotiationEntry { content, signature });
message!(Journal => api::NegotiationJournal { org, id, entries, head, keys });
message!(BlockedNotice => api::BlockedNotice { scope, reason, needs });
message!(Peer => api::Peer { peer, agent, name, can_sign });
message!(PeerSnapshot => api::PeerSnapshot { peers, blockages, unread, negotiations });

/// A tool's arguments may write a whole number as `5.0`.
impl Convert<u32> for f64 {
    fn into_api(self) -> u32 {
        self as u32
    }

    fn from_api(api: u32) -> Result<Self> {
        Ok(api.into())
    }
}

impl Convert<api::UnreadMessage> for (String, String) {
    fn into_api(self) -> api::UnreadMessage {
        api::UnreadMessage { from: self.0, id: self.1 }
    }

    fn from_api(unread: api::UnreadMessage) -> Result<Self> {
        Ok((unread.from, unread.id))
    }
}

impl api::AskAsPeerResponse {
    /// Agents and clients share the code that answers, which gives JSON, as a tool's result is.
    pub fn answering(request: &PeerRequest, answer: Value) -> serde_json::Result<Self> {
        let answer = match request {
            PeerRequest::Address { .. } => Answer::Address(serde_json::from_value(answer)?),
            PeerRequest::News => Answer::News(serde_json::from_value::<PeerSnapshot>(answer)?.into()),
            PeerRequest::Journal { .. } => Answer::Journal(serde_json::from_value::<Journal>(answer)?.into()),
            _ => Answer::Result(api::Json::from(&answer)),
        };
        Ok(Self { answer: Some(answer) })
    }

    pub fn into_value(self) -> Result<Value> {
        Ok(match self.answer.ok_or_else(|| UnknownApiValue::new(""))? {
            Answer::Address(address) => address.into(),
            Answer::News(snapshot) => json!(PeerSnapshot::try_from(snapshot)?),
            Answer::Journal(journal) => json!(Journal::try_from(journal)?),
            Answer::Result(result) => result.try_into()?,
        })
    }
}
