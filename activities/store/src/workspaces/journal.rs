//! Answers a workspace's journal requests from the store.

use abide_proto::{
    event::EventKind,
    id::{RunId, SessionId},
};
use abide_rules::hosting::HostEpoch;
use abide_workspace_storage::{Journal, JournalRequest};
use serde_json::{Value, json};

use crate::{Result, Store};

/// The journal of a run's host. Its snapshots and commands are refused once the run has moved to another worker.
pub struct FencedJournal {
    pub store: Store,
    pub session: SessionId,
    pub epoch: HostEpoch,
}

#[async_trait::async_trait]
impl Journal for FencedJournal {
    async fn handle(&self, run: RunId, request: JournalRequest) -> Result<Value> {
        let Self { store, session, epoch } = self;
        match request {
            JournalRequest::LatestSnapshot => return Ok(json!(store.latest_snapshot(*session).await?)),
            JournalRequest::Command(id) => return Ok(json!(store.command(run, id.as_deref()).await?)),
            JournalRequest::Snapshot(snapshot) => store.record_snapshot(run, *epoch, &snapshot).await?,
            JournalRequest::Scan(snapshot) => store.record_scan(run, Some(*epoch), &snapshot).await?,
            JournalRequest::Overwritten(files) => store.record_overwritten(run, &files).await?,
            JournalRequest::LoseCommands => store.lose_commands(run, *epoch).await?,
            JournalRequest::BeginCommand(id) => store.begin_command(run, *epoch, &id).await?,
            JournalRequest::EndCommand { id, status, output } => {
                store.end_command(run, *epoch, &id, status, &output).await?
            }
            JournalRequest::WithdrawNotice(id) => store.withdraw_notice(run, &id).await?,
            JournalRequest::WaitForStop => store.stopped(run).await,
            JournalRequest::Progress(message) => store.log(run, EventKind::Progress { message }).await?,
            JournalRequest::Warning(message) => store.log(run, EventKind::Warning { message }).await?,
            JournalRequest::Publish(artifact) => store.publish(run, artifact).await?,
        }
        Ok(Value::Null)
    }
}
