//! Who a run acts for, as MCP servers are told.

use crate::{actor::END_USER_KEY, channel::Provider, id::SessionId, placeholders::Values};

/// These variables have Stigmer's names, because existing server definitions use them.
pub const RESERVED_KEYS: [&str; 3] =
    ["STIGMER_CALLER_IDENTITY_KIND", "STIGMER_CALLER_IDENTITY_VALUE", "STIGMER_SESSION_ID"];

/// The kind of caller that an end user is.
pub const END_USER_KIND: &str = "end_user";

const SENDER_KIND: &str = "stigmer.ai/channel-sender-kind";
const SENDER_IDENTITY: &str = "stigmer.ai/channel-sender-identity";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Caller {
    kind: String,
    value: String,
    session: String,
    /// Every phone number and user id that a WhatsApp sender has had. Empty until the store has been asked.
    whatsapp_addresses: Vec<String>,
}

impl Caller {
    /// The caller of work that belongs to no session.
    pub fn anonymous() -> Self {
        Self { kind: "anonymous".into(), value: String::new(), session: String::new(), whatsapp_addresses: Vec::new() }
    }

    /// The caller is the end user, or else the channel's sender, or else the session's creator. A blank value counts as absent.
    pub fn of_session(session: SessionId, metadata: &Values, creator: &str) -> Self {
        let field = |key| metadata.get(key).map(|value| value.trim()).filter(|value| !value.is_empty());
        let (kind, value) = match (field(END_USER_KEY), field(SENDER_KIND), field(SENDER_IDENTITY), creator.trim()) {
            (Some(end_user), ..) => (END_USER_KIND, end_user),
            (_, Some(kind), Some(sender), _) => (kind, sender),
            (.., "") => ("anonymous", ""),
            (.., creator) => ("stigmer_user", creator),
        };
        Self { kind: kind.into(), value: value.into(), session: session.to_string(), whatsapp_addresses: Vec::new() }
    }

    pub fn with_whatsapp_addresses(self, whatsapp_addresses: Vec<String>) -> Self {
        Self { whatsapp_addresses, ..self }
    }

    /// The kind and the value of [`Self::identity`], and then of each other address that the same person has had.
    pub fn identities(&self) -> impl Iterator<Item = (&str, &str)> {
        let others = self.whatsapp_addresses.iter().filter(|address| **address != self.value);
        let others = others.map(|address| (Provider::WhatsApp.sender_kind(address), address.as_str()));
        self.identity().into_iter().chain(others)
    }

    /// Whether this metadata of a session claims a sender or an end user.
    pub fn is_claimed_in(metadata: &Values) -> bool {
        [SENDER_KIND, SENDER_IDENTITY, END_USER_KEY].into_iter().any(|key| metadata.contains_key(key))
    }

    /// The metadata of a session with this sender.
    pub fn claim(kind: &str, identity: &str) -> Values {
        [(SENDER_KIND.into(), kind.into()), (SENDER_IDENTITY.into(), identity.into())].into()
    }

    /// The kind and the value, unless the caller is anonymous.
    pub fn identity(&self) -> Option<(&str, &str)> {
        (self.kind != "anonymous").then_some((&self.kind, &self.value))
    }

    pub fn is_person(&self, name: &str) -> bool {
        self.sender().is_none() && self.value == name.trim()
    }

    pub fn end_user(&self) -> Option<&str> {
        (self.kind == END_USER_KIND).then_some(&self.value)
    }

    /// The kind and the identity, if the caller is somebody from outside: a channel's sender or an end user.
    pub fn sender(&self) -> Option<(&str, &str)> {
        (!["anonymous", "stigmer_user"].contains(&self.kind.as_str())).then_some((&self.kind, &self.value))
    }

    pub fn values(&self) -> impl Iterator<Item = (&'static str, &str)> {
        RESERVED_KEYS.into_iter().zip([&self.kind, &self.value, &self.session].map(String::as_str))
    }
}
