//! The one way that a tool call goes: gate, ledger, send.
//!
//! The types hold the order. A [`Link`] sends only a [`Ticket`]. Only the ledger makes a ticket for a write, and only
//! from a permit, which only the gate makes.

mod arguments;
mod gate;
mod ledger;

use std::time::Duration;

use abide_proto::{
    contract::CallProgress,
    id::{CallId, Digest, SessionId},
    plan::PlannedTool,
    run::CallOutcome,
    tool::{ToolDefinition, ToolResult},
};
use abide_store::{Error, Result, Store, Tenure};
pub use arguments::check_arguments;
use gate::Passage;
pub use gate::assess;
use ledger::Attempt;
pub use ledger::Ticket;
use tokio::time::Instant;

/// The waits between the tries of a call that is repeatable, or was provably not sent.
const BACKOFF: [Duration; 4] =
    [Duration::from_millis(250), Duration::from_secs(1), Duration::from_secs(2), Duration::from_secs(4)];
/// No new try begins after this, so a call that times out does not do so five times.
const RETRY_WINDOW: Duration = Duration::from_secs(60);

/// A tool, in the setting of one run.
pub struct Subject<'a> {
    pub tool: &'a PlannedTool,
    pub session: SessionId,
    pub approve_all: bool,
    /// Of where calls go.
    pub destination: Digest,
    /// Of whose credentials they carry.
    pub authority: Digest,
}

/// Where a call is to go.
pub trait Target: Sync {
    type Link: Link;

    /// Does all that can fail ahead of sending. With `fresh`, definitions are asked for anew.
    fn connect(&self, fresh: bool) -> impl Future<Output = Result<Self::Link, String>> + Send;
}

pub trait Link: Send + Sync {
    fn definition(&self, tool: &str) -> Option<ToolDefinition>;

    /// Sends once, and never again of its own accord. It stops waiting for the answer when `give_up` resolves.
    fn send(
        &self,
        ticket: Ticket<'_>,
        give_up: impl Future<Output = ()> + Send,
    ) -> impl Future<Output = Delivery> + Send;
}

#[derive(Clone, Debug)]
pub enum Delivery {
    Answered(ToolResult),
    /// The server provably did not run the call.
    NotSent(String),
    /// Anything else.
    Lost(String),
}

/// Takes a call as far as it can go: to its result, or to a person. Any number of attempts may run, at any time.
pub async fn dispatch(
    store: &Store,
    id: CallId,
    subject: &Subject<'_>,
    tenure: Tenure,
    target: &impl Target,
) -> Result<CallProgress> {
    let (mut backoff, began) = (BACKOFF.into_iter(), Instant::now());
    loop {
        await_sender(store, id).await?;
        let call = store.call(id).await?;
        let permit = match gate::pass(store, subject, &call).await? {
            Passage::Settled => return Ok(CallProgress::Settled),
            Passage::Waiting(approval) => return Ok(CallProgress::Gated(approval)),
            Passage::Declined(result) if store.settle(id, &result).await? => return Ok(CallProgress::Settled),
            Passage::Declined(_) => continue,
            Passage::Permitted(permit) => permit,
        };

        // An approval may be days old, and was given for the tool as it was then.
        let attempt = match unless_stopped(store, id, target.connect(call.asked.is_some())).await? {
            Err(why) => Attempt::Failed(ToolResult::not_run(why)),
            Ok(link) if link.definition(&call.tool).as_ref() != Some(&subject.tool.definition) => {
                Attempt::Result(ToolResult::not_run(
                    "the server has changed or removed this tool since the run began. A new run can use it.",
                ))
            }
            Ok(link) if subject.tool.repeatable => match ledger::send_repeatable(store, permit, &link).await {
                Delivery::Answered(result) => Attempt::Result(result),
                Delivery::NotSent(why) => Attempt::Failed(ToolResult::not_run(why)),
                Delivery::Lost(why) => {
                    Attempt::Failed(ToolResult::text(CallOutcome::Error, format!("This call got no answer: {why}")))
                }
            },
            Ok(link) => match ledger::capture(store, permit, tenure).await? {
                Some(captured) => captured.send(&link).await?,
                None => continue,
            },
        };

        let result = match attempt {
            Attempt::Recorded => return Ok(CallProgress::Settled),
            Attempt::Failed(_) if let Some(wait) = backoff.next().filter(|_| began.elapsed() < RETRY_WINDOW) => {
                unless_stopped(store, id, tokio::time::sleep(wait)).await?;
                continue;
            }
            Attempt::Failed(result) | Attempt::Result(result) => result,
        };
        if store.settle(id, &result).await? {
            return Ok(CallProgress::Settled);
        }
    }
}

/// Waits while another attempt is sending the call and renews its lease. A slow call is not a lost one.
pub async fn await_sender(store: &Store, id: CallId) -> Result<()> {
    let mut watch = store.watch(id.run);
    while store.has_live_sender(id).await? {
        watch.changed().await;
    }
    Ok(())
}

async fn unless_stopped<T>(store: &Store, id: CallId, work: impl Future<Output = T>) -> Result<T> {
    tokio::select! {
        biased;
        done = work => Ok(done),
        () = store.stopped(id.run) => Err(Error::Stopped),
    }
}
