//! abide's store: one SQL database, with large content beside it in an object store.
//!
//! Each public method that writes is one transaction, holding the change, its events and its outbox rows. The queries
//! keep to what SQLite and PostgreSQL share; all that is either's own is in `sql` and `postgres_notify`. Where one says `org || ''`, that keeps
//! the planner off the indexes by organisation, which would have it read every run.

mod approval_posts;
mod approvals;
mod approvers;
mod audit;
mod blob_store;
mod budgets;
mod calls;
mod catalogs;
mod change_signals;
mod channels;
mod children;
mod closing;
mod commands;
mod connects;
mod content;
mod content_holds;
mod content_references;
mod control;
mod deliveries;
mod dispatch_store;
mod drafts;
mod erasure;
mod error;
mod events;
mod file_upload;
mod folder_waits;
mod fork;
mod hand_over;
mod harnesses;
mod health;
mod hosts;
mod inbox;
mod inspection;
mod late_decisions;
mod leases;
mod ledger;
mod live;
mod logins;
mod mcp_store;
mod metrics;
mod milestones;
mod model_calls;
mod notifications;
mod older_runs;
mod opening;
mod operations;
mod outbox;
mod outbox_turns;
mod ownership;
mod packages;
mod peers;
mod plugins;
mod postgres_notify;
mod presence;
mod pushes;
mod questions;
mod queue;
mod records;
mod recovery;
mod reseal;
mod resends;
mod resources;
mod results;
mod reviews;
mod runs;
mod s3;
mod sandbox_blobs;
mod sandboxes;
mod schedules;
mod seal;
mod session_removal;
mod sessions;
mod sign_ins;
mod signals;
mod spending;
mod sql;
mod step_inputs;
mod steps;
mod sweep;
mod tags;
mod tasks;
mod throttling;
mod tokens;
mod transaction;
mod transcript;
mod triggers;
mod unused_content;
mod update_queue;
mod usage;
mod value_origins;
mod votes;
mod waiting;
mod workspaces;

use std::{path::Path, sync::Arc};

use abide_proto::id::Digest;
pub use abide_proto::store_error::{StoreError as Error, StoreResult as Result};
pub use abide_rules::deliveries::DeliveryWorkflowEnding;
pub use approval_posts::{ApprovalPost, ApprovalToPost, PostOutcome};
pub use change_signals::Changes;
pub use channels::{Channel, InboundMessage, MAX_MESSAGE_AGE};
pub use children::Parent;
pub use connects::{ConnectRequest, Discovery};
pub use content_holds::ContentHolder;
pub use deliveries::{NextSend, PendingMessage};
pub use erasure::{CustomerRecord, CustomerSession};
pub use events::EVENTS_PER_PAGE;
pub use fork::Fork;
pub use inbox::{InboxPage, InboxQuery};
pub use inspection::StoreCondition;
pub use live::Watch;
pub use logins::{OwnLogin, PENDING_LOGIN_LIFETIME};
pub use metrics::StoreGauges;
pub use milestones::Writer;
pub use model_calls::{ModelCall, ModelCallClaim};
pub use notifications::{Notification, NotificationTarget, QueuedMessage};
pub use opening::StoreLocation;
pub use outbox::{OutboxMessage, OutboxRow};
pub use ownership::{Findable, Ownership, Reach};
pub use peers::{PeerAction, PeerActor, SessionInfo};
pub use presence::Presence;
pub use pushes::{Push, PushSource};
pub use queue::QueueRows;
pub use records::{Datastore, RecordChange};
pub use recovery::Recovery;
pub use resources::{Applied, Resource};
pub use runs::{NewRun, RunFilter, RunLinks, StoredRunContext};
pub use sandbox_blobs::BlobGrant;
pub use seal::Keys;
pub use sessions::{Session, SessionFilter};
pub use sign_ins::{SIGN_IN_LIFETIME, SignIn, SignInSecret};
pub use spending::{SpendingQuery, SpendingReport};
pub use step_inputs::StepInputs;
pub use steps::{NewCall, NewStep};
pub use sweep::SweepOptions;
pub use tasks::{AttemptTask, FailedAttempt, SaveOutcome, TaskChange, TaskRow, TaskSave};
pub use tokens::NewToken;
pub use transcript::TranscriptNews;
pub use triggers::{DeliveryReceipt, Trigger};
pub use update_queue::RunUpdate;
pub use usage::today;
pub use workspaces::FencedWorkspaceStore;

#[derive(Clone)]
pub struct Store {
    db: sql::Pools,
    objects: Arc<dyn object_store::ObjectStore>,
    /// Where this machine unpacks plugins.
    unpacked: Arc<Path>,
    /// The folder in which the workers of an SQLite store each lock a file.
    worker_locks: Arc<Path>,
    key: Arc<Keys>,
    /// Where this worker serves the pages on which users log in to servers.
    login_pages: Arc<std::sync::OnceLock<String>>,
    live: Arc<live::UpdateChannels>,
    content_holder: Option<Arc<str>>,
    /// An erasure has all digests in memory, so a process makes one at a time.
    erasure: Arc<tokio::sync::Mutex<()>>,
    last_stall: Arc<health::LastStall>,
    /// A worker's lease skips the queue of writes, so a long queue is no stall for it.
    last_lease_stall: Arc<health::LastStall>,
}

impl Store {
    /// Returns a digest that cannot be checked against guesses without the store's key.
    pub fn keyed_digest(&self, value: &serde_json::Value) -> Digest {
        self.key.digest(Digest::of_json(value).as_str().as_bytes())
    }

    pub async fn setting(&self, name: &str) -> Result<Option<String>> {
        sql::query_scalar("SELECT value FROM settings WHERE name = $1").bind(name).fetch_optional(&self.db.read).await
    }

    pub async fn set_setting(&self, name: &str, value: &str) -> Result<()> {
        let upsert = "INSERT INTO settings VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET value = $2";
        sql::query(upsert).bind(name).bind(value).execute(&self.db.write).await?;
        Ok(())
    }
}

fn mint<Id: From<uuid::Uuid>>() -> Id {
    uuid::Uuid::new_v4().into()
}

fn to_json(value: &impl serde::Serialize) -> String {
    serde_json::to_string(value).expect("stored types serialise to JSON")
}

fn from_json<T: serde::de::DeserializeOwned>(json: impl AsRef<[u8]>) -> Result<T> {
    serde_json::from_slice(json.as_ref()).map_err(|_| Error::Corrupt(format!("not a {}", std::any::type_name::<T>())))
}

fn timestamp(milliseconds: i64) -> jiff::Timestamp {
    jiff::Timestamp::from_millisecond(milliseconds).unwrap_or_default()
}

/// Returns the only id among those that a prefix matched.
fn only<Id: std::fmt::Display>(what: &str, prefix: &str, mut matches: Vec<sqlx::types::Text<Id>>) -> Result<Id> {
    match matches.len() {
        1 if !prefix.is_empty() => Ok(matches.remove(0).0),
        2.. if !prefix.is_empty() => {
            let (first, second) = (&matches[0].0, &matches[1].0);
            Err(Error::Refused(format!(
                "`{prefix}` fits more than one {what}, such as {first} and {second}; give more of the id"
            )))
        }
        _ => Err(Error::NotFound(format!("no {what} has an id that starts with `{prefix}`"))),
    }
}

/// Every id that starts with the prefix sorts from the first of these, and before the second.
fn prefix_range(prefix: &str) -> (String, String) {
    let prefix = prefix.to_lowercase();
    (prefix.clone(), prefix + "g")
}
