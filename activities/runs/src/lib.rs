//! The use cases, one to a file. The API calls them for a person, and the activities call them for a run or a schedule.
//!
//! Every run that begins from a document goes through `prepare.rs`, which freezes the documents (`documents.rs`), resolves
//! the variables (`variables.rs`) and completes the inputs (`inputs.rs`). The use case then hands the result to the store.
//!
//! This crate knows neither gRPC nor Temporal. Its callers check who may do what.

mod answer;
mod apply;
mod approver_rules;
mod carry_over;
mod changes;
mod channel_message;
mod children;
mod control;
mod decide;
mod decide_files;
mod documents;
mod error;
mod forget;
mod fork;
mod inputs;
mod limits;
mod login_user;
mod prepare;
mod recording;
mod recover;
mod schedule;
mod send_event;
mod signing_secret;
mod slack_approvals;
mod start;
mod start_from_temporal;
pub mod toolsets;
mod triggers;
mod variables;

use abide_documents::{Notify, variables::Providers};
use abide_mask::Mask;
use abide_proto::id::RunId;
use abide_rules::task_queues::TaskQueuePolicy;
use abide_store::Store;
use abide_workspace::WorkspaceRoot;

pub use crate::{
    answer::Reply,
    apply::{ApplyOutcome, DocumentBatch, RuleFinding, check_approver_rules},
    children::{ParentRun, WorkflowCall, available_sub_agents},
    control::RunCommand,
    decide::DecisionRequest,
    decide_files::{FileReview, ReviewedFile},
    error::{Error, Result},
    forget::{ErasureReport, ErasureRequest},
    inputs::{Attachment, RequestedEntry, RequestedInputs, RequestedSource, check_attachments},
    limits::{MAX_INPUT_BYTES, MAX_METADATA_BYTES, check_message},
    prepare::LimitOverrides,
    schedule::ScheduledStart,
    start::{Conversation, StartRequest},
    triggers::{DeliveryRefusal, DeliveryReport, ExpressionRunner, MAX_WEBHOOK_BYTES, WebhookRequest},
    variables::GivenValues,
};

/// The store, and those of the worker's settings that the use cases need.
#[derive(Clone)]
pub struct Runs {
    pub store: Store,
    pub providers: Providers,
    /// The worker's own notification target, which is told in addition to each agent's.
    pub notify: Option<Notify>,
    /// Whether runs may use this machine's folders and programs.
    pub allows_local_access: bool,
    pub task_queues: TaskQueuePolicy,
    pub workspace_root: WorkspaceRoot,
}

impl Runs {
    /// Returns the mask for a run's secrets. A run that has ended has none, since its variables are deleted.
    async fn mask_of(&self, run: RunId) -> Result<Option<Mask>> {
        match self.store.run_context(run).await {
            Err(abide_store::Error::Stopped) => Ok(None),
            context => Ok(Some(context?.variables.mask(&self.providers.values))),
        }
    }
}
