//! All that can be asked of a workspace, as data, so that it can be here or in a sandbox.

use std::{sync::Arc, time::Duration};

use abide_documents::{GitSource, builtin::access::AccessRequest};
use abide_executor::Launch;
use abide_proto::{
    failure::Code,
    id::{CallId, RunId},
    message::Part,
    review::{Author, Changes},
    workspace::Artifact,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{Edit, Error, Grep, Program, Ran, Rejection, Result, Sighting, Workspace};

#[async_trait::async_trait]
pub trait Place: Send + Sync {
    /// What comes back has none of the values in the workspace's secret files.
    async fn perform(&self, job: Job) -> Result<Value>;

    /// Does all that can fail ahead of a job, so that a write is captured only once its sandbox is there.
    async fn prepare(&self) -> Result<()> {
        Ok(())
    }

    /// Whether commands would end if this worker let go of it.
    fn holds_commands(&self) -> bool {
        false
    }

    /// For when its run has ended or moved.
    fn abandon(&self) {}
}

/// A workspace, wherever it is. Each method is as [`Workspace`]'s of that name.
#[derive(Clone)]
pub struct Handle(pub Arc<dyn Place>);

macro_rules! jobs {
    ($workspace:ident: $($job:ident = $method:ident($($name:ident: $type:ty),*) -> $output:ty $body:block)*) => {
        #[derive(Serialize, Deserialize)]
        pub enum Job {
            $($job { $($name: $type),* },)*
        }

        impl Handle {$(
            pub async fn $method(&self, $($name: $type),*) -> Result<$output> {
                let answer = self.0.perform(Job::$job { $($name),* }).await?;
                serde_json::from_value(answer).map_err(|error| Code::Internal.because(format!("a workspace's answer cannot be read: {error}")).into())
            }
        )*}

        async fn carry_out($workspace: &Arc<Workspace>, job: Job) -> Result<Value> {
            match job {$(
                Job::$job { $($name),* } => Box::pin(async move { $body }).await.map(|output: $output| json!(output)),
            )*}
        }
    };
}

jobs! { it:
    Read = read(path: String, first: usize, most: usize) -> Part { it.read(&path, first, most).await }
    TextOf = text_of(path: String) -> Option<String> { Ok(it.text_of(path).await) }
    List = list(path: String) -> String { Ok(it.mask().text(&it.list(&path).await?)) }
    Glob = glob(pattern: String, under: String) -> String { Ok(it.mask().text(&it.glob(&pattern, &under).await?)) }
    Grep = grep(search: Grep) -> String { Ok(it.mask().text(&it.grep(search).await?)) }
    Edit = edit(call: CallId, path: String, edit: Edit) -> String { Ok(it.mask().text(&it.edit(call, &path, edit).await?)) }
    TookEffect = took_effect(call: CallId) -> bool { it.took_effect(call).await }
    Publish = publish(path: String, name: Option<String>) -> Artifact { it.publish(&path, name.as_deref()).await }
    Snapshot = snapshot() -> () { it.snapshot().await }
    BeginActivity = begin_activity(name: String, author: Author) -> () { it.begin_activity(&name, author).await }
    ReportActivity = report_activity(name: String, author: Author) -> () { it.report_activity(&name, author).await }
    NoteBackgroundCommand = note_background_command() -> () { it.note_background_command().await }
    EndActivity = end_activity(name: String) -> () { it.end_activity(&name).await }
    WithdrawActivity = withdraw_activity(name: String) -> () { it.withdraw_activity(&name).await }

    Start = start(run: RunId, id: String, line: String, granted: AccessRequest) -> () { it.start(run, &id, &line, &granted).await }
    LookAt = look_at(run: RunId, id: Option<String>, cursor: i64, patience: Duration) -> Sighting { it.look_at(run, id.as_deref(), cursor, patience).await }
    Stop = stop(run: RunId, id: Option<String>) -> () { it.stop(run, id.as_deref()).await }
    Feed = feed(run: RunId, id: Option<String>, input: String, close: bool) -> () { it.feed(run, id.as_deref(), &input, close).await }
    Run = run(program: Program) -> Ran { it.run(program).await }

    Launch = launch(writes: bool) -> Launch { Ok(it.launch_for_harness(writes).await) }
    Veil = veil(value: Value) -> Value { Ok(it.mask().json(&value)) }
    AddSecrets = add_secrets(name: String, values: Vec<String>) -> () { it.disk.secrets.lock().add(&name, values); Ok(()) }
    FinalChanges = final_changes() -> Changes { it.final_changes().await }
    TakeBack = take_back(rejected: Vec<Rejection>) -> Vec<String> { it.take_back(rejected).await }
    Settle = settle() -> () { it.settle().await }
    Push = push(name: String, source: GitSource, branch: String, message: String, time: i64) -> Option<String> { it.push(&name, &source, &branch, &message, time).await }
}

impl Job {
    /// Whether it ends when nobody waits for it any longer. Any other is seen through.
    pub fn can_be_dropped(&self) -> bool {
        matches!(self, Self::LookAt { .. } | Self::Run { .. } | Self::Push { .. })
    }
}

#[async_trait::async_trait]
impl Place for Arc<Workspace> {
    async fn perform(&self, job: Job) -> Result<Value> {
        carry_out(self, job).await.map_err(|error| match error {
            Error::Refused(why) => Error::Refused(self.mask().text(&why)),
            other => other,
        })
    }

    fn holds_commands(&self) -> bool {
        self.commands.are_running()
    }

    fn abandon(&self) {
        self.close();
    }
}
