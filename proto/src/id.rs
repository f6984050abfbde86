//! The id types, the rules by which some ids are derived from others, and SHA-256 digests.

use std::{fmt, io, str::FromStr};

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};
use uuid::Uuid;

macro_rules! uuid_ids {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(Uuid);

        impl From<Uuid> for $name {
            fn from(uuid: Uuid) -> Self {
                Self(uuid)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }

        impl FromStr for $name {
            type Err = uuid::Error;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                text.parse().map(Self)
            }
        }
    )*};
}

uuid_ids! {
    /// A run, and the id of its Temporal workflow.
    RunId,
    /// A conversation.
    SessionId,
    /// One question to a person about one call.
    ApprovalId,
    /// Any other question to a person.
    QuestionId,
    /// One execution of one task of a workflow.
    TaskId,
    /// All that one run has changed in its workspace.
    ChangeSetId,
    /// What a workflow waits for: an approval, a question, a change set, a write of unknown outcome, a pause, a child
    /// or a listener. The workflow only has to know when it is over.
    WaitId,
    /// One discovery of a server, and the id of its Temporal workflow.
    ConnectId,
    /// One push of a plugin.
    PushId,
    /// A message that has yet to go out through a channel, and the id of its Temporal workflow.
    DeliveryId,
    /// One worker process, from its start to its exit.
    HostId,
    /// A write in the ledger.
    OperationId,
}

impl From<OperationId> for DeliveryId {
    fn from(operation: OperationId) -> Self {
        Self(operation.0)
    }
}

/// One model call of a run. Ordinals start at 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StepId {
    pub run: RunId,
    pub ordinal: u32,
}

/// One tool call in a model's reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CallId {
    pub run: RunId,
    pub step: u32,
    pub index: u32,
}

macro_rules! waits {
    ($($id:ident),*) => {$(
        impl From<$id> for WaitId {
            fn from(id: $id) -> Self {
                Self(id.0)
            }
        }
    )*};
}

waits!(ApprovalId, QuestionId, OperationId, ChangeSetId, RunId, TaskId);

impl RunId {
    pub fn is_nil(self) -> bool {
        self.0.is_nil()
    }

    /// The task that is the whole workflow.
    pub fn root_task(self) -> TaskId {
        TaskId(self.0)
    }
}

impl SessionId {
    /// Returns the session that a person's own key names. Nobody else's key gives the same one.
    pub fn of_key(org: &str, owner: &str, agent: &str, key: &str) -> Self {
        let hash = Sha256::digest(serde_json::json!(["session key", org, owner, agent, key]).to_string());
        Self(Uuid::from_slice(&hash[..16]).expect("a UUID has 16 bytes"))
    }
}

impl TaskId {
    /// The id depends only on the task's position, so that a retry, a recovery and a reset all find what it has done.
    pub fn child(self, round: u32, lane: u32, ordinal: u32) -> Self {
        Self(Uuid::new_v5(&self.0, format!("{round}/{lane}/{ordinal}").as_bytes()))
    }
}

impl StepId {
    pub fn call(self, index: u32) -> CallId {
        CallId { run: self.run, step: self.ordinal, index }
    }
}

impl CallId {
    /// Returns the key under which the store keeps the child run that this call has started.
    pub fn child_key(self) -> String {
        format!("{}/{:04}", self.step, self.index)
    }

    /// The id depends only on the call's position, so that every retry, continuation and reset finds the same row.
    pub fn operation(self) -> OperationId {
        OperationId(Uuid::new_v5(&self.run.0, format!("{}/{}", self.step, self.index).as_bytes()))
    }
}

/// SHA-256, in lowercase hex.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Digest(String);

impl Digest {
    pub fn of_bytes(bytes: &[u8]) -> Self {
        Self::from_hash(&Sha256::digest(bytes))
    }

    /// The digest of the value's canonical form (RFC 8785, with no number rounded).
    pub fn of_json(value: &serde_json::Value) -> Self {
        Self::of_bytes(&abide_json::canonical(value))
    }

    pub fn from_hash(hash: &[u8]) -> Self {
        Self(hex::encode(hash))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// A writer that hashes and counts the bytes that pass through it.
pub struct HashingWriter<W> {
    pub inner: W,
    hash: Sha256,
    pub size: u64,
}

impl<W> HashingWriter<W> {
    pub fn new(inner: W) -> Self {
        Self { inner, hash: Sha256::new(), size: 0 }
    }

    pub fn digest(&self) -> Digest {
        Digest::from_hash(&self.hash.clone().finalize())
    }
}

impl<W: io::Write> io::Write for HashingWriter<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.inner.write(bytes)?;
        self.hash.update(&bytes[..written]);
        self.size += written as u64;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for Digest {
    type Err = hex::FromHexError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut hash = [0; 32];
        hex::decode_to_slice(text, &mut hash)?;
        Ok(Self::from_hash(&hash))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_digests_follow_rfc_8785() {
        let digest = |json| Digest::of_json(&serde_json::from_str(json).unwrap()).to_string();
        assert_eq!(digest("{}"), "44136fa355b3678a1146ad16f7e8649e94fb4fc21fe77e8310c060f61caaff8a");
        assert_eq!(
            digest(r#"{"to":"acct-7","amount":12.50,"tags":["b","a"],"meta":{"z":null,"n":1.0}}"#),
            "cb722173c9a0dee99a1aa58586cd39b4635af4fe88fe76e9dc9cd085d33e72f2"
        );
    }

    /// The id is not stored with its key, so a build that derived another would lose every chat.
    #[test]
    fn the_session_of_a_key_never_changes() {
        let session = SessionId::of_key("acme", "end-user:ann", "support", "chat-1");
        assert_eq!(session.to_string(), "534c9665-fe69-da8d-ec51-3be56c4b6da8");
    }

    /// A build that derived other ids would not find the ledger rows of runs in flight, and would send them again.
    #[test]
    fn operation_ids_never_change() {
        let run = "6ba7b810-9dad-11d1-80b4-00c04fd430c8".parse().unwrap();
        assert_eq!(CallId { run, step: 12, index: 3 }.operation().to_string(), "40ad5a41-0e7e-598d-b784-81a5eb856568");
    }
}
