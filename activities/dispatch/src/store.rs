//! What dispatch needs of a store, and of time. The simulator keeps such books in memory.

use std::time::Duration;

use abide_proto::{
    id::{ApprovalId, CallId, Digest, QuestionId, RunId, SessionId},
    question::Answer,
    tool::ToolResult,
};
use abide_store::{
    Call, Capture, Gating, Hold, HostEpoch, InputNeeded, LoginNeeded, LoginWait, RENEW_EVERY, Result, Settlement,
    Standing, Store, UnknownOperation,
};
use tokio_util::task::AbortOnDropHandle;

macro_rules! books {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) -> $output:ty;)*) => {
        /// [`Store`] says what each method does.
        pub trait DispatchStore: Sync {
            $(fn $name(&self, $($argument: $kind),*) -> impl Future<Output = $output> + Send;)*

            /// Renews the hold's lease until the value is dropped.
            fn keep(&self, hold: &Hold) -> impl Send;

            fn sleep(&self, time: Duration) -> impl Future<Output = ()> + Send;
        }

        impl DispatchStore for Store {
            $(fn $name(&self, $($argument: $kind),*) -> impl Future<Output = $output> + Send {
                Store::$name(self, $($argument),*)
            })*

            fn keep(&self, hold: &Hold) -> impl Send {
                // A task of its own. Polled beside the sending, a renewal could be left holding the database.
                AbortOnDropHandle::new(tokio::spawn(renew(self.clone(), hold.clone())))
            }

            fn sleep(&self, time: Duration) -> impl Future<Output = ()> + Send {
                tokio::time::sleep(time)
            }
        }
    };
}

books! {
    fn call_at_rest(id: CallId) -> Result<Call>;
    fn settle(call: CallId, result: &ToolResult) -> Result<bool>;
    fn stopped(run: RunId) -> ();

    fn standing(run: RunId, scope: &str, definition: &Digest) -> Result<Standing>;
    fn unknown_operations(session: SessionId, tool: &str) -> Result<Vec<UnknownOperation>>;
    fn ask(call: CallId, gating: &Gating) -> Result<Option<ApprovalId>>;

    fn answer_to(question: QuestionId) -> Result<Option<Answer>>;
    fn await_input(call: CallId, needed: &InputNeeded, round: u32) -> Result<()>;
    fn await_login(run: RunId, server: &str, needed: &LoginNeeded) -> Result<LoginWait>;

    fn capture(call: CallId, capture: &Capture, tenure: HostEpoch) -> Result<Option<Hold>>;
    fn may_send(hold: &Hold) -> Result<bool>;
    fn release(hold: &Hold, settlement: &Settlement) -> Result<()>;
    fn confirm(call: CallId, result: &ToolResult) -> Result<()>;
    fn await_resolution(call: CallId, cause: &str) -> Result<bool>;
}

async fn renew(store: Store, hold: Hold) {
    loop {
        tokio::time::sleep(RENEW_EVERY).await;
        if let Err(error) = store.renew_hold(&hold).await {
            tracing::warn!(%error, "cannot renew the lease on a write");
        }
    }
}
