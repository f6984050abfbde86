//! abide's activities. This crate heartbeats, finds the run's host and maps errors, and it has the steps themselves: setup, a model
//! call with its guards, the built-in tools, and a workflow's tasks. The crates below it do not know Temporal.
//!
//! Every activity looks in the store's journal first, and writes its result there before it returns. So a retry, or a
//! reset, finds what was done and does not do it again.

mod classification;
mod context;
mod definitions;
mod discovery;
mod dsl;
mod evaluator;
mod file_review;
mod harness;
mod hosting;
mod keyed_mutex;
mod llm_call;
mod plugin_push;
mod restored_store;
mod set_up;
mod tool_call;

use std::{sync::Arc, time::Duration};

use abide_contract::ActivityOutcome;
use abide_executor::Executor;
use abide_proto::{
    failure::{Code, Failure},
    id::{CallId, ConnectId, HostId, PushId, RunId, TaskId},
    placeholders::Values,
};
use abide_runs::Runs;
use abide_sandbox::SandboxRegistry;
use abide_store::Store;
use abide_telemetry::Span;
use futures::future::BoxFuture;
use temporalio_common::error::ApplicationFailure;
use temporalio_sdk::activities::{ActivityContext, ActivityError};
use tokio::sync::{Semaphore, watch};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use uuid::Uuid;

use crate::{context::Contexts, hosting::Host, keyed_mutex::KeyedMutex, restored_store::CheckedRuns};
pub use crate::dsl::jq;
pub use crate::harness::HarnessSettings;
pub use abide_tools::peers::Client;
pub use crate::api_requests::agent_test::Rehearsal;
pub use crate::restored_store::WORKER_IDENTITY;
pub use crate::restored_store::milestones_in_history;

const HEARTBEAT_EVERY: Duration = Duration::from_millis(500);
/// A local activity holds up its workflow, so after this long a regular one takes over.
const LOCAL_LIMIT: Duration = Duration::from_millis(250);
const STORE_RETRY: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Activities(Arc<Services>);

/// What a worker's operator has chosen.
pub struct Settings {
    /// The worker's own keys and addresses.
    pub providers: Values,
    pub registry: abide_llm::Registry,
    pub classifier_model: Option<String>,
    /// Whether it may run programs, and work in its machine's folders.
    pub allow_stdio: bool,
    pub workspace_root: abide_workspace::WorkspaceRoot,
    /// If this is set, programs run in sandboxes, whatever `allow_stdio` says.
    pub sandboxes: Option<abide_sandbox::Settings>,
    /// Whether a sandbox sees the worker's folders.
    pub shares_folders: bool,
    /// The organisations that `abide.Run` may serve.
    pub callable_orgs: Vec<String>,
    pub harness: HarnessSettings,
}

/// Whose record keeps the message of a failure.
#[derive(Clone, Copy)]
enum Owner {
    Run(RunId),
    Connect(ConnectId),
    Schedule(Uuid),
    Push(PushId),
    /// No record keeps it, and only the caller is told.
    Caller,
}

/// What the activities of one worker share.
struct Services {
    store: Store,
    runs: Runs,
    settings: Settings,
    executor: Arc<dyn Executor>,
    host: Host,
    sandboxes: Option<SandboxRegistry>,
    contexts: Contexts,
    checked_runs: CheckedRuns,
    models: abide_llm::Client,
    /// Tool calls under way, which outlive the attempts that began them.
    calls: TaskTracker,
    call_locks: KeyedMutex<CallId>,
    task_locks: KeyedMutex<TaskId>,
    store_outage: watch::Sender<Option<String>>,
    /// It gains a permit for each attempt that begins.
    attempts: Semaphore,
    quitting: CancellationToken,
    jq: Arc<jq::Pool>,
    templates: channels::Templates,
}

/// Why an activity ends without its result.
enum Interruption {
    Elsewhere(HostId),
    Failed(Failure),
    Stopped,
    /// The store cannot be used, as when the disk is full. The activity is tried until that is over.
    StoreDown(String),
    /// Temporal is to try again. The label goes into history, so it is fixed text.
    Retry {
        label: &'static str,
        after: Duration,
    },
}

type Result<T, E = Interruption> = std::result::Result<T, E>;

impl From<Failure> for Interruption {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

impl From<abide_store::Error> for Interruption {
    fn from(error: abide_store::Error) -> Self {
        use abide_store::Error::*;
        match error {
            Stopped => Self::Stopped,
            Fenced => Self::Retry { label: "RUN_MOVED", after: Duration::from_millis(1) },
            // A worker with another store shares the namespace. The run's own will get the task in its turn.
            NotFound(_) => {
                tracing::warn!(%error, "an activity is left to another worker; give each home a namespace of its own");
                Self::Retry { label: "NOT_IN_THIS_STORE", after: Duration::from_millis(200) }
            }
            Corrupt(_) | WrongKey => {
                Self::Failed(Code::StoreDamaged.because(format!("{error}, and then run `abide recover`")))
            }
            Refused(_) | Peer(_) | Migration(_) => Self::Failed(Code::Internal.because(error.to_string())),
            Unreachable(_) => Self::Retry { label: "SANDBOX_LOST", after: Duration::from_millis(200) },
            Database(_) | Objects(_) | Copy(_) => Self::StoreDown(error.to_string()),
        }
    }
}

impl From<abide_workspace::Error> for Interruption {
    fn from(error: abide_workspace::Error) -> Self {
        match error {
            abide_workspace::Error::Store(error) => error.into(),
            abide_workspace::Error::Failed(failure) => failure.into(),
            abide_workspace::Error::Refused(why) => Code::WorkspaceUnavailable.because(why).into(),
        }
    }
}

impl Activities {
    pub async fn new(
        runs: Runs,
        executor: Arc<dyn Executor>,
        models: abide_llm::Client,
        mut settings: Settings,
    ) -> abide_store::Result<Self> {
        let store = runs.store.clone();
        let host = Host::new(store.clone()).await?;
        let quitting = CancellationToken::new();
        let docks = settings
            .sandboxes
            .take()
            .map(|sandboxes| SandboxRegistry::new(store.clone(), host.id, sandboxes, quitting.clone()));
        let jq = Arc::new(jq::Pool::new(executor.clone()));
        let contexts = Contexts::new(store.clone(), settings.providers.clone(), jq.clone());
        Ok(Self(Arc::new(Services {
            store,
            runs,
            settings,
            executor,
            host,
            sandboxes: docks,
            contexts,
            checked_runs: CheckedRuns::new(),
            models,
            calls: TaskTracker::new(),
            call_locks: KeyedMutex::new(),
            task_locks: KeyedMutex::new(),
            store_outage: watch::Sender::new(None),
            attempts: Semaphore::new(0),
            quitting,
            jq,
            templates: channels::Templates::default(),
        })))
    }

    pub fn host(&self) -> HostId {
        self.0.host.id
    }

    /// Renews this host's lease and closes sessions that are no longer needed, for as long as it is polled.
    pub async fn keep_hosting(&self) -> std::convert::Infallible {
        self.0.host.keep(&self.0.settings.workspace_root, self.sandboxes()).await
    }

    /// Returns None unless this worker uses sandboxes.
    pub fn sandboxes(&self) -> Option<&SandboxRegistry> {
        self.0.sandboxes.as_ref()
    }

    /// The value says why activities wait for the store, and is None while they do not.
    pub fn store_outages(&self) -> watch::Receiver<Option<String>> {
        self.0.store_outage.subscribe()
    }

    /// Returns once so many attempts have begun since it last returned. Its caller sleeps through those before.
    pub async fn wait_for_attempts(&self, attempts: u32) {
        self.0.attempts.acquire_many(attempts).await.expect("it is never closed").forget();
        self.0.attempts.forget_permits(usize::MAX);
    }

    /// Hands all attempts back to Temporal. Whatever one had begun is in the store, or can be done again.
    pub fn quit(&self) {
        self.0.quitting.cancel();
    }

    /// Returns once no tool call is under way.
    pub async fn drained(&self) {
        self.0.calls.close();
        self.0.calls.wait().await;
    }

    /// Closes all sessions, and lets their runs move at once.
    pub async fn retire(&self) -> abide_store::Result<()> {
        self.0.host.retire().await
    }

    /// Runs the work in a task of its own, so that a missed heartbeat does not turn a slow write into an unknown one. Only the store
    /// can stop it.
    fn detached<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> impl Future<Output = Result<T>> {
        let work = Box::pin(work);
        let panicked = |_| Err(Code::Internal.because("the worker panicked; its log has more").into());
        async move { self.0.calls.spawn(abide_telemetry::with_current_span(work)).await.unwrap_or_else(panicked) }
    }

    async fn span(&self, ctx: &ActivityContext, owner: Owner) -> Result<Span> {
        let name = &ctx.info().activity_type;
        let span = match owner {
            _ if !abide_telemetry::is_tracing() => return Ok(Span::default()),
            Owner::Run(run) => {
                self.0.store.trace_ancestry(run).await?.map(|descent| Span::in_run(&descent, name)).unwrap_or_default()
            }
            _ => Span::serving(None, name),
        };
        span.set("temporal.activity.attempt", i64::from(ctx.info().attempt));
        Ok(span)
    }

    /// Runs an activity's work until it is done or Temporal has given up on this attempt.
    fn attempt<'a, T: Send + 'a>(
        &'a self,
        ctx: &'a ActivityContext,
        owner: Owner,
        work: impl Future<Output = Result<T>> + Send + 'a,
    ) -> impl Future<Output = Result<ActivityOutcome<T>, ActivityError>> + 'a {
        // It is large, and each future around it would hold a copy.
        self.supervise(ctx, owner, Box::pin(work))
    }

    async fn supervise<T>(
        &self,
        ctx: &ActivityContext,
        owner: Owner,
        work: BoxFuture<'_, Result<T>>,
    ) -> Result<ActivityOutcome<T>, ActivityError> {
        self.0.attempts.add_permits(1);
        let is_local = ctx.info().is_local;
        let heartbeats = async {
            // The length of the run's log lets the next attempt notice a store that was restored during this one.
            let mut logged = restored_store::logged_in_earlier_attempt(ctx);
            loop {
                tokio::time::sleep(HEARTBEAT_EVERY).await;
                if let Owner::Run(run) = owner
                    && let Ok(Ok(events)) = tokio::time::timeout(HEARTBEAT_EVERY, self.0.store.event_count(run)).await
                {
                    logged = logged.max(events);
                }
                let _ = ctx.record_heartbeat(logged).await;
            }
        };
        let work = async {
            let span = self.span(ctx, owner).await?;
            match span.over(work).await {
                Err(Interruption::Failed(failure)) => {
                    span.fail(failure.code.to_string());
                    match owner {
                        Owner::Run(run) => self.0.store.note_failure(run, &failure).await?,
                        Owner::Connect(id) => self.0.store.note_connect_failure(id, &failure).await?,
                        Owner::Push(id) => self.0.store.settle_push(id, &Err(failure.message.clone())).await?,
                        Owner::Caller => {}
                        Owner::Schedule(id) => {
                            self.0.store.note_schedule_error(&id.to_string(), Some(&failure.message)).await?
                        }
                    }
                    Err(Interruption::Failed(failure))
                }
                other => other,
            }
        };
        let stopping = Interruption::Retry { label: "WORKER_STOPPING", after: Duration::from_millis(200) };
        let result = tokio::select! {
            result = work => result,
            () = ctx.cancelled() => return Err(ActivityError::cancelled()),
            () = self.0.quitting.cancelled() => Err(stopping),
            () = tokio::time::sleep(LOCAL_LIMIT), if is_local => return Ok(ActivityOutcome::Unfinished),
            never = heartbeats => never,
        };
        let outage =
            if let Err(Interruption::StoreDown(why)) = &result { Some(format!("waits, since {why}")) } else { None };
        if self.0.store_outage.send_if_modified(|known| std::mem::replace(known, outage.clone()) != outage) {
            tracing::warn!("the worker {}", outage.as_deref().unwrap_or("can use its store again"));
        }
        let retry = |label: &'static str, after| {
            Err(ActivityError::application(
                ApplicationFailure::builder(label).type_name(label.to_owned()).next_retry_delay(after).build(),
            ))
        };
        match result {
            Ok(value) => Ok(ActivityOutcome::Done(value)),
            Err(Interruption::Elsewhere(host)) => Ok(ActivityOutcome::Elsewhere(host)),
            Err(Interruption::Failed(failure)) => Ok(ActivityOutcome::Failed(failure.code)),
            Err(Interruption::Stopped) => Ok(ActivityOutcome::Stopped),
            Err(_) if is_local => Ok(ActivityOutcome::Unfinished),
            Err(Interruption::StoreDown(_)) => retry("STORE_UNAVAILABLE", STORE_RETRY),
            Err(Interruption::Retry { label, after }) => retry(label, after),
        }
    }
}

/// Gives up on the work when the run is told to stop.
async fn unless_stopped<T>(store: &Store, run: RunId, work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::select! {
        biased;
        () = store.stopped(run) => Err(Interruption::Stopped),
        result = work => result,
    }
}
