//! The tools of peers, as a model is told of them. Agents and MCP clients get the same.

use std::time::Duration;

use abide_proto::{event::View, tool::ToolDefinition};
use serde_json::{Value, json};
use strum::VariantNames;

use super::{MAX_HOPS, negotiation::MAX_SIGNERS};

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString, strum::VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum PeerTool {
    SessionCreate,
    SessionSteer,
    SessionPause,
    SessionResume,
    SessionRename,
    SessionWait,
    SessionEvents,
    PeersList,
    MessageSend,
    InboxRead,
    BlockageRaise,
    BlockageResolve,
    NegotiationOpen,
    NegotiationOffer,
    NegotiationSign,
    NegotiationRead,
}

impl PeerTool {
    pub fn only_reads(self) -> bool {
        matches!(self, Self::SessionWait | Self::SessionEvents | Self::PeersList | Self::NegotiationRead)
    }

    pub fn wait(self, arguments: &Value, longest: Duration) -> Duration {
        wait_in(arguments).unwrap_or(if self == Self::SessionWait { longest } else { Duration::ZERO })
    }

    pub fn definition(self, longest_wait: Duration) -> ToolDefinition {
        use PeerTool::*;
        let text = |about: &str| json!({"type": "string", "minLength": 1, "description": about});
        let session = text("Its id, its name, or the id of one of its runs.");
        let wait = wait_property(longest_wait);
        let negotiation = text("Its id.");
        let (description, properties, required): (&str, Value, &[&str]) = match self {
            SessionCreate => (
                "Start an agent in a session of its own, and return at once. If you are an agent yourself, it shares \
                 your budget and is cancelled when you give your final answer, so use session_wait first.",
                json!({"agent": text("Its name."), "message": text("Its task."), "name": text("A name for the session.")}),
                &["agent", "message"],
            ),
            SessionSteer => (
                "Give a session's live run a further instruction, which enters before its next step.",
                json!({"session": session, "message": text("The instruction.")}),
                &["session", "message"],
            ),
            SessionPause => (
                "Hold a session's run, and all that it has started, at their next steps. If it has started you, you \
                 stop too, and cannot resume yourself.",
                json!({"session": session}),
                &["session"],
            ),
            SessionResume => ("Let a paused session go on.", json!({"session": session}), &["session"]),
            SessionRename => (
                "Name a session. Peers can then use the name in place of its id.",
                json!({"session": text("By default your own."), "name": text("At most 80 bytes.")}),
                &["name"],
            ),
            SessionWait => (
                "Wait until a session's run has ended, is paused or needs a person, and get its state and its answer. \
                 By default it waits as long as it may. A message for you ends the wait too.",
                json!({
                    "session": session,
                    "wait_seconds": wait,
                    "until_ended": {"type": "boolean", "description": "Go on waiting while it is paused or needs a person."},
                }),
                &["session"],
            ),
            SessionEvents => {
                let mut properties = page_properties();
                properties["session"] = session;
                ("Read a page of what has happened in a session. Reading changes nothing.", properties, &["session"])
            }
            PeersList => (
                "List the agents and clients that are present, and what blocks each. It gives your own address too.",
                json!({}),
                &[],
            ),
            MessageSend => (
                &format!(
                    "Send a peer a message, which is kept until it is read. A chain of replies ends at {MAX_HOPS}."
                ),
                json!({
                    "to": text("An address from peers_list, a session's name, or an agent's."),
                    "text": text("At most 64 KiB."),
                    "id": text("A message with the same id is delivered once. By default a new one."),
                    "in_reply_to": text("The id of a message that you have got."),
                }),
                &["to", "text"],
            ),
            InboxRead => (
                "Take your unread messages, or wait for one.",
                json!({"wait_seconds": wait, "again": {"type": "boolean", "description": "Give the latest that you have read, instead."}}),
                &[],
            ),
            BlockageRaise => (
                "Tell your peers that you cannot go on. It replaces your earlier blockage.",
                json!({"scope": text("One word that peers can subscribe to, such as `deploy`."), "reason": text("Why."), "needs": text("What would end it.")}),
                &["scope", "reason", "needs"],
            ),
            BlockageResolve => ("Take your blockage back.", json!({}), &[]),
            NegotiationOpen => (
                "Open a journal of offers. It is settled when all signers have signed the same offer. Send them its id.",
                json!({
                    "topic": text("What is to be agreed."),
                    "signers": {"type": "array", "items": {"type": "string"}, "minItems": 1, "maxItems": MAX_SIGNERS, "description": "All who have to sign, you too if you do."},
                }),
                &["topic", "signers"],
            ),
            NegotiationOffer => (
                "Make an offer, and get its hash. That does not sign it.",
                json!({"negotiation": negotiation, "terms": text("At most 16 KiB.")}),
                &["negotiation", "terms"],
            ),
            NegotiationSign => (
                "Agree to an offer. This cannot be taken back.",
                json!({"negotiation": negotiation, "offer": text("Its hash.")}),
                &["negotiation", "offer"],
            ),
            NegotiationRead => (
                "Read a negotiation's entries, or wait for the next. Without an id, list your negotiations.",
                json!({"negotiation": negotiation, "after": {"type": "integer", "minimum": 0, "description": "How many entries you know."}, "wait_seconds": wait}),
                &[],
            ),
        };
        definition(&self.to_string(), description, properties, required, self.only_reads())
    }
}

pub fn definition(name: &str, description: &str, properties: Value, required: &[&str], reads: bool) -> ToolDefinition {
    ToolDefinition {
        name: name.into(),
        description: description.into(),
        input_schema: json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false}),
        read_only: Some(reads),
        destructive: None,
        built_in: true,
    }
}

pub fn wait_property(longest: Duration) -> Value {
    json!({"type": "number", "minimum": 0, "maximum": longest.as_secs(), "description": "How long to wait at most."})
}

pub fn wait_in(arguments: &Value) -> Option<Duration> {
    Duration::try_from_secs_f64(arguments["wait_seconds"].as_f64()?).ok()
}

pub fn page_properties() -> Value {
    json!({
        "view": {"type": "string", "enum": View::VARIANTS, "description": "By default `conversation`."},
        "cursor": {"type": "string", "description": "That of the page before."},
    })
}
