//! All that a workspace writes about its run, or reads of it. Beside this, a sandbox can only put and get blobs.

use abide_proto::{
    event::EventKind,
    id::{RunId, SessionId},
    review::SavedFile,
    workspace::Artifact,
};
use abide_store::{Error, HostEpoch, Result, Snapshot, Store};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

/// Each may be made twice.
#[derive(Serialize, Deserialize)]
pub enum Entry {
    LatestSnapshot,
    Snapshot(Box<Snapshot>),
    /// A snapshot that only says what a scan has found. No write depends on it, so it may follow the run's end.
    Scan(Box<Snapshot>),
    Overwritten(Vec<SavedFile>),
    LoseCommands,
    BeginCommand(String),
    EndCommand {
        id: String,
        status: i32,
        output: Value,
    },
    Command(Option<String>),
    WithdrawNotice(String),
    /// Is answered once the run has been told to stop.
    Stopped,
    Progress(String),
    Warning(String),
    Publish(Artifact),
}

#[async_trait::async_trait]
pub trait Journal: Send + Sync {
    /// `run` is the workspace's own, or one of its sub-agents.
    async fn enter(&self, run: RunId, entry: Entry) -> Result<Value>;
}

impl dyn Journal {
    pub(crate) async fn note(&self, run: RunId, entry: Entry) -> Result<()> {
        self.enter(run, entry).await.map(drop)
    }

    pub(crate) async fn ask<T: DeserializeOwned>(&self, run: RunId, entry: Entry) -> Result<T> {
        serde_json::from_value(self.enter(run, entry).await?).map_err(|error| Error::Corrupt(error.to_string()))
    }
}

/// The store itself, for as long as a tenure lasts.
pub struct FencedJournal {
    pub store: Store,
    pub session: SessionId,
    pub tenure: HostEpoch,
}

#[async_trait::async_trait]
impl Journal for FencedJournal {
    async fn enter(&self, run: RunId, entry: Entry) -> Result<Value> {
        let Self { store, session, tenure } = self;
        match entry {
            Entry::LatestSnapshot => return Ok(json!(store.latest_snapshot(*session).await?)),
            Entry::Command(id) => return Ok(json!(store.command(run, id.as_deref()).await?)),
            Entry::Snapshot(snapshot) => store.record_snapshot(run, *tenure, &snapshot).await?,
            Entry::Scan(snapshot) => store.record_scan(run, Some(*tenure), &snapshot).await?,
            Entry::Overwritten(files) => store.record_overwritten(run, &files).await?,
            Entry::LoseCommands => store.lose_commands(run, *tenure).await?,
            Entry::BeginCommand(id) => store.begin_command(run, *tenure, &id).await?,
            Entry::EndCommand { id, status, output } => store.end_command(run, *tenure, &id, status, &output).await?,
            Entry::WithdrawNotice(id) => store.withdraw_notice(run, &id).await?,
            Entry::Stopped => store.stopped(run).await,
            Entry::Progress(message) => store.log(run, EventKind::Progress { message }).await?,
            Entry::Warning(message) => store.log(run, EventKind::Warning { message }).await?,
            Entry::Publish(artifact) => store.publish(run, artifact).await?,
        }
        Ok(Value::Null)
    }
}
