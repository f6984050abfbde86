//! Sends a write at most once: capture it durably, send it, and record what came of it.

use std::{borrow::Cow, collections::BTreeMap, time::Duration};

use abide_dsl::idempotency::{Idempotency, KeyPlace, key_of};
use abide_proto::{
    id::{Digest, OperationId},
    message::{Part, clip, text_of},
    question::Answer,
    run::CallOutcome,
    store_error::StoreResult as Result,
    tool::ToolResult,
};
use abide_rules::{
    hosting::HostEpoch,
    keyed_writes::{AfterError, ErrorDetails, SendHistory, after_error, wait_before_resend},
};
use serde_json::Value;

use crate::{
    Call, Capture, DispatchStore, KeyedRequest, SendLease, SendReport, Settlement, ToolConnection, gate::Permit,
    telemetry::traced,
};

/// A person's answers, keyed by the names that the server gave its questions.
pub type Answers = BTreeMap<String, Answer>;

/// How long a write in flight may still take once its run is cancelled. An answer is worth more than an unknown.
const CANCEL_GRACE: Duration = Duration::from_millis(1500);

/// How often an answer is offered to a store that does not take it.
const STORE_RETRY: Duration = Duration::from_secs(1);

/// How much of a server's error the cause of an unknown outcome quotes.
const MAX_QUOTED_CHARS: usize = 2000;

/// Permission to send one call, once.
pub struct Ticket<'a> {
    call: &'a Call,
    answers: &'a Answers,
    arguments: &'a Value,
    operation: Option<(OperationId, Digest)>,
    idempotency: Option<&'a Idempotency>,
    is_resend: bool,
}

impl<'a> Ticket<'a> {
    /// The call's row has to be handed over, and its runner has to have taken it.
    pub(crate) fn of_taken_call(call: &'a Call, answers: &'a Answers) -> Self {
        let operation = Some((call.id.operation(), Digest::of_json(&call.arguments)));
        Self { call, answers, arguments: &call.arguments, operation, idempotency: None, is_resend: false }
    }

    pub fn tool(&self) -> &str {
        &self.call.tool
    }

    /// The arguments to send. An idempotency key that is an argument is among them.
    pub fn arguments(&self) -> &Value {
        self.arguments
    }

    /// The idempotency key of a write that has one, and where it goes.
    pub fn key(&self) -> Option<(&Idempotency, String)> {
        Some((self.idempotency?, key_of(self.call.id.operation())))
    }

    /// The name and the value of the header that has to carry the key.
    pub fn key_header(&self) -> Option<(&str, String)> {
        let (idempotency, key) = self.key()?;
        idempotency.header(&key)
    }

    /// The key, if it has to go into the request's metadata.
    pub fn key_for_meta(&self) -> Option<String> {
        let (idempotency, key) = self.key()?;
        if idempotency.place == KeyPlace::Meta { Some(key) } else { None }
    }

    /// The call's id as an operation. A repeatable call has one too.
    pub fn operation_id(&self) -> OperationId {
        self.call.id.operation()
    }

    /// Whether an earlier send of this write may have arrived.
    pub fn is_resend(&self) -> bool {
        self.is_resend
    }

    /// Returns the state of a server that has asked for input, and the answers.
    pub fn continuation(&self) -> (Option<&str>, &Answers) {
        (self.call.continuation.state.as_deref(), self.answers)
    }

    /// The id of a write, and the digest of its arguments.
    pub fn operation(&self) -> Option<&(OperationId, Digest)> {
        self.operation.as_ref()
    }
}

/// What one try came to.
pub(crate) enum Attempt {
    /// The store says what became of the call.
    Recorded,
    Result(ToolResult),
    /// Another try is safe. This is the result if there is none.
    Failed(ToolResult),
}

/// A write whose ledger row this attempt holds.
pub(crate) struct Captured<'a, S> {
    store: &'a S,
    call: &'a Call,
    idempotency: Option<Idempotency>,
    lease: SendLease,
    is_resend: bool,
}

pub(crate) async fn send_repeatable(
    store: &impl DispatchStore,
    permit: Permit<'_>,
    answers: &Answers,
    link: &impl ToolConnection,
) -> Result<Attempt> {
    assert!(permit.context().tool.is_repeatable(), "only a repeatable call may bypass the ledger");
    let call = permit.call();
    let report = send_without_capture(call, answers, link, store.stopped(call.id.run)).await;
    outcome_of_repeatable(store, call, report).await
}

/// The call has to be repeatable, and to have passed the gate.
pub(crate) async fn send_without_capture(
    call: &Call,
    answers: &Answers,
    link: &impl ToolConnection,
    give_up: impl Future<Output = ()> + Send,
) -> SendReport {
    let ticket =
        Ticket { call, answers, arguments: &call.arguments, operation: None, idempotency: None, is_resend: false };
    traced(call, link.send(ticket, give_up)).await
}

/// Stores the questions or the wait that a report calls for, and otherwise returns its result.
pub(crate) async fn outcome_of_repeatable(
    store: &impl DispatchStore,
    call: &Call,
    report: SendReport,
) -> Result<Attempt> {
    Ok(match report {
        SendReport::Answered(result) | SendReport::AnsweredWithError(result, _) => {
            Attempt::Result(with_edit_notice(call, result))
        }
        SendReport::NeedsInput(needed) => {
            store.await_input(call.id, &needed, call.continuation.round + 1).await?;
            Attempt::Recorded
        }
        SendReport::NotSent(why) => Attempt::Failed(call.continuation.unsent_result(why)),
        SendReport::Refused(why) => Attempt::Result(call.continuation.unsent_result(why)),
        SendReport::Throttled { retry_after } => match call.throttling.next_wait(retry_after) {
            Some(wait) => {
                store.postpone(call.id, wait).await?;
                Attempt::Recorded
            }
            None => Attempt::Result(still_throttled(call, retry_after)),
        },
        SendReport::Lost(why) => {
            Attempt::Failed(ToolResult::text(CallOutcome::Error, format!("This call got no answer: {why}")))
        }
    })
}

fn still_throttled(call: &Call, retry_after: Option<Duration>) -> ToolResult {
    let advice = match retry_after {
        Some(wait) => format!("It asks to wait {} s.", wait.as_secs_f64().ceil()),
        None => "Try it later.".into(),
    };
    let why = format!("the server limits its rate (HTTP 429) for longer than a call waits. {advice}");
    call.continuation.unsent_result(why)
}

/// The transcript keeps the model's own arguments, so the result has to say what really ran.
pub(crate) fn with_edit_notice(call: &Call, mut result: ToolResult) -> ToolResult {
    if call.edited {
        result.parts.insert(0, Part::Text(format!("[A person changed the arguments to {}.]", call.arguments)));
    }
    result
}

/// Returns None if another attempt was first.
pub(crate) async fn capture<'a, S: DispatchStore>(
    store: &'a S,
    permit: Permit<'a>,
    epoch: HostEpoch,
    link: &impl ToolConnection,
) -> Result<Option<Captured<'a, S>>> {
    let call = permit.call();
    let context = permit.context();
    let idempotency = context.tool.idempotency.clone();
    let keyed_request = |idempotency| KeyedRequest {
        idempotency,
        definition: link.definition(&call.tool).unwrap_or_default().digest(),
        kept: link.request_to_keep(),
    };
    let capture = Capture {
        keyed: idempotency.clone().map(keyed_request),
        arguments: Digest::of_json(&arguments_with_key(call, idempotency.as_ref())),
        destination: context.destination.clone(),
        authority: context.authority.clone(),
        observer: context.tool.observer.clone(),
        round: call.continuation.round,
    };
    let lease = store.capture(call.id, &capture, epoch).await?;
    Ok(lease.map(|lease| Captured::new(store, call, idempotency, lease, false)))
}

pub(crate) fn arguments_with_key<'a>(call: &'a Call, idempotency: Option<&Idempotency>) -> Cow<'a, Value> {
    let mut arguments = Cow::Borrowed(&call.arguments);
    if let Some(idempotency) = idempotency {
        idempotency.fill(arguments.to_mut(), &key_of(call.id.operation()));
    }
    arguments
}

/// Returns None if the error is the write's result.
pub(crate) fn settlement_of_keyed_error(
    error: &ToolResult,
    details: ErrorDetails,
    history: SendHistory,
) -> Option<Settlement> {
    let text = text_of(&error.parts);
    let decision = after_error(details, &text, history);
    let cause = format!("an error came that does not say what became of it: {}", clip(text, MAX_QUOTED_CHARS));
    let wait = wait_before_resend(history.resends, details.retry_after);
    match decision {
        AfterError::Accept => None,
        AfterError::Resend => Some(Settlement::Resend(cause, wait)),
        AfterError::ResendAndCount => Some(Settlement::ResendAndCount(cause, wait)),
        AfterError::GiveUp => Some(Settlement::Unknown(cause)),
    }
}

/// Stores what became of a write, however long the store is unavailable. The answer is the only proof of what the write did.
pub async fn retry_store_write<F: Future<Output = Result<()>>>(
    store: &impl DispatchStore,
    save: impl Fn() -> F,
) -> Result<()> {
    let mut has_warned = false;
    loop {
        match save().await {
            Err(error) if error.is_unavailable() => {
                if !has_warned {
                    tracing::warn!(%error, "the answer to a write is kept in memory until the store takes it");
                    has_warned = true;
                }
                store.sleep(STORE_RETRY).await;
            }
            recorded => return recorded,
        }
    }
}

impl<'a, S: DispatchStore> Captured<'a, S> {
    pub fn new(
        store: &'a S,
        call: &'a Call,
        idempotency: Option<Idempotency>,
        lease: SendLease,
        is_resend: bool,
    ) -> Self {
        Self { store, call, idempotency, lease, is_resend }
    }

    pub fn arguments_digest(&self) -> Digest {
        Digest::of_json(&arguments_with_key(self.call, self.idempotency.as_ref()))
    }

    pub fn server_replays_errors(&self) -> bool {
        self.idempotency.as_ref().is_some_and(|idempotency| idempotency.replays_errors)
    }

    pub fn completed(&self, result: ToolResult) -> Settlement {
        Settlement::Completed(with_edit_notice(self.call, result))
    }

    /// Returns the settlement for an answer to the first send.
    fn answered(&self, result: ToolResult, details: ErrorDetails) -> Settlement {
        if self.idempotency.is_some()
            && result.outcome == CallOutcome::Error
            && let Some(settlement) = settlement_of_keyed_error(&result, details, SendHistory::default())
        {
            return settlement;
        }
        self.completed(result)
    }

    /// If this fails, nothing else is written: the lease runs out, and the write counts as one that got no answer.
    pub async fn release(&self, settlement: &Settlement) -> Result<()> {
        retry_store_write(self.store, || self.store.release(&self.lease, settlement)).await
    }

    /// Makes the first send.
    pub async fn send(self, answers: &Answers, link: &impl ToolConnection) -> Result<Attempt> {
        let _renewals = self.store.keep_renewing(&self.lease);
        let continuation = &self.call.continuation;
        let (settlement, attempt) = match self.deliver(answers, link).await {
            SendReport::Answered(result) => (self.answered(result, ErrorDetails::default()), Attempt::Recorded),
            SendReport::AnsweredWithError(result, details) => (self.answered(result, details), Attempt::Recorded),
            SendReport::Lost(why) if self.idempotency.is_some() => {
                (Settlement::Resend(why, wait_before_resend(0, None)), Attempt::Recorded)
            }
            SendReport::NeedsInput(needed) => {
                (Settlement::NeedsInput(needed, continuation.round + 1), Attempt::Recorded)
            }
            SendReport::Lost(why) => (Settlement::Unknown(why), Attempt::Recorded),
            SendReport::NotSent(why) => (Settlement::NotSent, Attempt::Failed(continuation.unsent_result(why))),
            SendReport::Refused(why) => (Settlement::NotSent, Attempt::Result(continuation.unsent_result(why))),
            SendReport::Throttled { retry_after } => match self.call.throttling.next_wait(retry_after) {
                Some(wait) => (Settlement::Postponed(wait), Attempt::Recorded),
                None => (Settlement::NotSent, Attempt::Result(still_throttled(self.call, retry_after))),
            },
        };
        self.release(&settlement).await.map(|()| attempt)
    }

    pub async fn deliver(&self, answers: &Answers, link: &impl ToolConnection) -> SendReport {
        // This process may have been suspended since the capture.
        if !self.store.may_send(&self.lease).await.unwrap_or(false) {
            return SendReport::NotSent("the worker lost its right to send it.".into());
        }
        let give_up = async {
            self.store.stopped(self.call.id.run).await;
            self.store.sleep(CANCEL_GRACE).await;
        };
        let arguments = arguments_with_key(self.call, self.idempotency.as_ref());
        let ticket = Ticket {
            call: self.call,
            answers,
            arguments: &arguments,
            operation: Some((self.call.id.operation(), Digest::of_json(&arguments))),
            idempotency: self.idempotency.as_ref(),
            is_resend: self.is_resend,
        };
        traced(self.call, link.send(ticket, give_up)).await
    }
}
