//! Why a peer's request was refused.

use serde_json::{Value, json};

/// The reason for a refusal. The caller gets it as the result of the tool.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct PeerError {
    pub code: PeerErrorCode,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum PeerErrorCode {
    InvalidArguments,
    NotFound,
    Refused,
    /// The worker or its store cannot be reached.
    Unavailable,
    NoSigner,
    BadSignature,
    Replayed,
    HopLimit,
    InboxFull,
    /// Somebody else has appended to the journal first.
    Stale,
    Settled,
    JournalAltered,
}

impl PeerErrorCode {
    pub fn because(self, message: impl Into<String>) -> PeerError {
        PeerError { code: self, message: message.into() }
    }
}

impl PeerError {
    pub fn shown(&self) -> Value {
        let retryable =
            matches!(self.code, PeerErrorCode::Unavailable | PeerErrorCode::InboxFull | PeerErrorCode::Stale);
        json!({"code": self.code.to_string(), "message": self.message, "retryable": retryable})
    }
}
