//! A tool call as the store has it, and what a call can wait for.

use std::{collections::BTreeMap, time::Duration};

use abide_dsl::idempotency::Idempotency;
use abide_proto::{
    id::{CallId, Digest, QuestionId, WaitId},
    question::Request,
    run::CallOutcome,
    tool::ToolResult,
};
use abide_rules::{approval::StoredApproval, ledger::Transition, throttling::Throttling, tool_kind::ToolKind};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// A tool call, as the store has it.
#[derive(Clone, Debug)]
pub struct Call {
    pub id: CallId,
    pub server: String,
    pub tool: String,
    pub arguments: Value,
    /// Whether a person put these arguments in place of the model's.
    pub edited: bool,
    pub continuation: Continuation,
    /// Whether the call has its result.
    pub settled: bool,
    /// The latest approval that was asked for.
    pub approval: Option<StoredApproval>,
    /// This is set if the call was sent, and no answer came.
    pub unknown_outcome: Option<UnknownOutcome>,
    /// This is set if the call has a key, may have arrived, and is to be sent again.
    pub resend: Option<PendingResend>,
    /// The pause that its run is in.
    pub pause: Option<WaitId>,
    /// How much the call has been made to wait by its server's rate limit.
    pub throttling: Throttling,
    /// What is left of the last of those waits. The call is not sent before that has passed.
    pub remaining_wait: Duration,
}

impl Call {
    pub fn kind(&self) -> ToolKind {
        ToolKind::of(&self.server, &self.tool)
    }
}

/// What is known of a write that was sent and got no answer.
#[derive(Clone, Debug)]
pub struct UnknownOutcome {
    pub cause: String,
    pub captured: Capture,
    /// How long ago the outcome became unknown.
    pub since: Duration,
    /// Whether the run waits for a person to resolve it.
    pub awaited: bool,
}

/// A keyed write that waits to be sent again. The digests are those of its first send.
#[derive(Clone, Debug)]
pub struct PendingResend {
    /// Why the last send brought no result.
    pub cause: String,
    /// How many of its sends have got an error that may be lasting.
    pub counted_errors: u32,
    pub remaining_wait: Duration,
    pub arguments: Digest,
    pub destination: Digest,
    pub authority: Digest,
    pub request: KeyedRequest,
}

/// What the ledger keeps of a keyed write for as long as it may be sent again.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KeyedRequest {
    pub idempotency: Idempotency,
    /// The digest of the tool's definition, as its server has it.
    pub definition: Digest,
    /// What the connection needs to build the same request again. It may hold secrets.
    pub kept: Value,
}

/// A server's `input_required`.
#[derive(Clone, Debug, Default)]
pub struct InputNeeded {
    pub requests: BTreeMap<String, Request>,
    /// The server's own state, which is sent back unchanged.
    pub state: Option<String>,
}

/// How far a call has got with a server that needs input.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Continuation {
    pub round: u32,
    pub state: Option<String>,
    pub questions: BTreeMap<String, QuestionId>,
}

impl Continuation {
    /// Returns the result of a call that is given up because this round of it cannot be sent.
    pub fn unsent_result(&self, why: impl std::fmt::Display) -> ToolResult {
        if self.round == 0 {
            return ToolResult::not_run(why);
        }
        let text = format!(
            "This call has no result. Its tool asked for input and may have begun its work, so check before you repeat \
             the call. It could not be continued: {why}"
        );
        ToolResult::text(CallOutcome::Error, text)
    }
}

/// A server wants a login that is newer than this version.
#[derive(Clone, Debug)]
pub struct LoginNeeded {
    pub message: String,
    pub version: i64,
    pub owner: crate::mcp_store::LoginOwner,
}

/// What has come of asking a person for a login.
pub enum LoginWait {
    Open(QuestionId),
    Declined,
    /// There is a newer login already.
    Over,
}

/// What the ledger records of a write before it is sent.
#[derive(Clone, Debug)]
pub struct Capture {
    pub arguments: Digest,
    pub destination: Digest,
    pub authority: Digest,
    pub observer: Option<String>,
    pub keyed: Option<KeyedRequest>,
    /// The round of input that the attempt has read. An attempt that has missed a later round must not send.
    pub round: u32,
}

impl Capture {
    pub fn claim<'a>(&self, holder: &'a str) -> Transition<'a> {
        match &self.keyed {
            Some(request) => Transition::ClaimKeyed(holder, request.idempotency.resend_period_ms()),
            None => Transition::Claim(holder),
        }
    }
}

#[cfg(test)]
mod tests {
    use abide_proto::message::text_of;

    use super::*;

    #[test]
    fn a_call_that_has_asked_for_input_is_not_reported_as_not_run() {
        let result = |round| Continuation { round, ..Continuation::default() }.unsent_result("the server is down.");
        assert_eq!(result(0), ToolResult::not_run("the server is down."));
        assert_eq!(result(1).outcome, CallOutcome::Error);
        let text = text_of(&result(1).parts);
        assert!(text.contains("may have begun") && text.ends_with("the server is down."), "{text}");
    }
}
