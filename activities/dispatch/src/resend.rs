//! Sends a keyed write again, with the same key, until it has a result.
//!
//! The gate is not asked again. The first capture had its permit, and a resend goes out only if the arguments, the tool's
//! definition, the destination and the login are those of that capture.

use std::time::Duration;

use abide_contract::CallProgress;
use abide_proto::{run::CallOutcome, store_error::StoreResult as Result, tool::ToolResult};
use abide_rules::{
    hosting::HostEpoch,
    keyed_writes::{ErrorDetails, SendHistory, wait_before_resend},
};

use crate::{
    Call, CallContext, CallTarget, ConnectError, DispatchOutcome, DispatchStore, LoginWait, PendingResend, SendReport,
    Settlement, ToolConnection,
    ledger::{Captured, settlement_of_keyed_error},
    unless_stopped,
};

/// Makes one resend if it is due. Returns None if the call has to be read again.
pub(crate) async fn resend(
    store: &impl DispatchStore,
    call: &Call,
    pending: &PendingResend,
    context: &CallContext<'_>,
    epoch: HostEpoch,
    target: &impl CallTarget,
) -> Result<Option<DispatchOutcome>> {
    if !pending.remaining_wait.is_zero() {
        return Ok(Some(DispatchOutcome::ResendLater(pending.remaining_wait)));
    }
    let Some((lease, resends)) = store.reclaim(call.id, epoch).await? else { return Ok(None) };
    let _renewals = store.keep_renewing(&lease);
    let captured = Captured::new(store, call, Some(pending.request.idempotency.clone()), lease.clone(), true);
    let again = |why: String| Settlement::Resend(why, wait_before_resend(resends, None));
    let give_up = |why: &str| Settlement::Unknown(format!("{}; it was not sent again, since {why}", pending.cause));

    let mut outcome = None;
    let settlement = match unless_stopped(store, call.id, target.connect(false)).await {
        Err(_) => give_up("the run was stopped"),
        Ok(Err(ConnectError::Down(why))) => again(why),
        Ok(Err(ConnectError::Login(needed))) => match store.await_login(call.id.run, &call.server, &needed).await {
            Ok(LoginWait::Open(question)) => {
                outcome = Some(DispatchOutcome::Progress(CallProgress::Gated(question.into())));
                Settlement::Resend(needed.message, Duration::ZERO)
            }
            Ok(LoginWait::Declined) => give_up("its server needs a login, and nobody gave one"),
            Ok(LoginWait::Over) | Err(_) => again(needed.message),
        },
        Ok(Ok(link)) if context.destination != pending.destination || *link.authority() != pending.authority => {
            give_up("its address or its login has changed")
        }
        Ok(Ok(link))
            if link.definition(&call.tool).map(|live| live.digest()).as_ref() != Some(&pending.request.definition)
                || captured.arguments_digest() != pending.arguments =>
        {
            give_up("its tool has changed")
        }
        Ok(Ok(link)) => match crate::answers(store, call).await? {
            Ok(answers) => {
                let history = SendHistory { resends, counted_errors: pending.counted_errors };
                settlement_of_resend(&captured, captured.deliver(&answers, &link).await, history)
            }
            Err(_) => give_up("an answer that it was sent with is gone"),
        },
    };
    captured.release(&settlement).await?;
    Ok(outcome)
}

/// An earlier send may have arrived, so no report proves that the write has not run.
fn settlement_of_resend<S: DispatchStore>(
    captured: &Captured<'_, S>,
    report: SendReport,
    history: SendHistory,
) -> Settlement {
    let again = |why: String, retry_after| Settlement::Resend(why, wait_before_resend(history.resends, retry_after));
    let answered = |details| ErrorDetails { server_replays_errors: captured.server_replays_errors(), ..details };
    let (result, details) = match report {
        SendReport::Answered(result) if result.outcome == CallOutcome::Ok => return captured.completed(result),
        SendReport::Answered(result) => (result, answered(ErrorDetails::default())),
        SendReport::AnsweredWithError(result, details) => (result, answered(details)),
        // A refusal has not reached the tool, so it is never a stored answer.
        SendReport::Refused(why) => (ToolResult::text(CallOutcome::Error, why), ErrorDetails::default()),
        SendReport::NotSent(why) | SendReport::Lost(why) => return again(why, None),
        SendReport::Throttled { retry_after } => return again("the server limits its rate".into(), retry_after),
        SendReport::NeedsInput(_) => {
            return Settlement::Unknown("when it was sent again, the server asked for input".into());
        }
    };
    settlement_of_keyed_error(&result, details, history).unwrap_or_else(|| captured.completed(result))
}
