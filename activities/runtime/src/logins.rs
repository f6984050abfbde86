//! Connects to a server before a run has a call for it, and asks for a login if one is needed.

use abide_dispatch::{ConnectError, LoginWait, mcp_store::LoginOwner};
use abide_proto::id::{QuestionId, RunId, TaskId};
use abide_store::Store;

pub enum Connecting<T> {
    Connected(T),
    AwaitsLogin(QuestionId),
    Failed(ConnectError),
}

/// A user's own login is waited for, and so is a shared one that has expired. A server that never had its shared login
/// fails, since that is a mistake in setup.
pub async fn connect_or_ask<T, Attempt: Future<Output = Result<T, ConnectError>>>(
    store: &Store,
    run: RunId,
    task: Option<TaskId>,
    slug: &str,
    connect: impl Fn() -> Attempt,
) -> abide_store::Result<Connecting<T>> {
    loop {
        match connect().await {
            Ok(connected) => return Ok(Connecting::Connected(connected)),
            Err(ConnectError::Login(needed)) if needed.version > 0 || needed.owner != LoginOwner::Organisation => {
                match store.await_login_in_task(run, task, slug, &needed).await? {
                    LoginWait::Open(question) => return Ok(Connecting::AwaitsLogin(question)),
                    LoginWait::Declined => return Ok(Connecting::Failed(ConnectError::Login(needed))),
                    LoginWait::Over => {}
                }
            }
            Err(error) => return Ok(Connecting::Failed(error)),
        }
    }
}
