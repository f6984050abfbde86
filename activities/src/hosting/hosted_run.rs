//! A run that is hosted here, with its MCP sessions, its workspace and its harness.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use abide_dispatch::ConnectError;
use abide_mcp::{Session, SessionOptions};
use abide_proto::id::Digest;
use abide_rules::hosting::HostEpoch;
use abide_store::FencedJournal;
use abide_workspace::{Workspace, WorkspaceDeps, WorkspaceHandle, WorkspaceRunInfo};
use parking_lot::Mutex;
use tokio::{
    sync::OnceCell,
    time::{Instant, sleep},
};
use tokio_util::task::AbortOnDropHandle;

use crate::Services;
use crate::context::RunContext;
use crate::discovery::drift;
use crate::hosting::running_harness::RunningHarness;

/// However often a server says that its tools have changed, it is not asked for them more often than this.
const NEWS_PAUSE: Duration = Duration::from_secs(1);
/// Each change may cost a model call, so later ones wait until a call needs the server.
const MOST_NEWS: usize = 5;

pub(crate) struct HostedRun {
    pub epoch: HostEpoch,
    pub last_used: Mutex<Instant>,
    /// By server. Calls that start together take turns at the slot, and so share one session.
    slots: Mutex<HashMap<String, Arc<Slot>>>,
    workspace: OnceCell<WorkspaceHandle>,
    pub harness: Arc<tokio::sync::Mutex<Option<RunningHarness>>>,
    /// A workflow's, by where they lead.
    pub sessions: tokio::sync::Mutex<HashMap<Digest, Session>>,
}

/// A session, and the task that heeds its news.
type Slot = tokio::sync::Mutex<Option<(Session, AbortOnDropHandle<()>)>>;

impl HostedRun {
    pub fn new(tenure: HostEpoch) -> Self {
        Self {
            epoch: tenure,
            last_used: Mutex::new(Instant::now()),
            slots: Mutex::default(),
            workspace: OnceCell::new(),
            harness: Arc::default(),
            sessions: Default::default(),
        }
    }

    /// Restored from its snapshot, if the run is new here. `begins` is for setup, which takes the baseline.
    pub async fn workspace(
        &self,
        services: &Services,
        context: &RunContext,
        begins: bool,
    ) -> crate::Result<WorkspaceHandle> {
        let open = async || {
            let (store, session, run) = (&services.store, context.session, context.run);
            let mark_key = store.mark_key(&context.org);
            let brief = WorkspaceRunInfo {
                org: context.org.clone(),
                session,
                run,
                run_spec: context.run_spec.clone(),
                variables: context.variables.agent.clone(),
                mark_key,
                begins,
            };
            if let Some(sandbox) = services.sandbox(context) {
                return sandbox.workspace(brief, context.life, context.variables.command_secrets()).await;
            }
            let means = WorkspaceDeps {
                blob_store: Arc::new(store.clone()),
                journal: Arc::new(FencedJournal { store: store.clone(), session, epoch: self.epoch }),
                executor: services.executor.clone(),
                workspace_root: services.settings.workspace_root.clone(),
                mask: context.mask.clone(),
            };
            Ok(WorkspaceHandle(Arc::new(Arc::new(Workspace::open(&brief, means).await?))))
        };
        Ok(self.workspace.get_or_try_init(open).await?.clone())
    }

    pub fn has_commands(&self) -> bool {
        self.workspace.get().is_some_and(|workspace| workspace.0.holds_commands())
    }

    /// The run's session with a server, opened anew if it was lost. The run's plan agrees with its tools.
    pub async fn session(
        &self,
        services: &Arc<Services>,
        context: &Arc<RunContext>,
        slug: &str,
        fresh: bool,
    ) -> Result<Session, ConnectError> {
        let slot = self.slot(slug);
        let mut held = slot.lock().await;
        let session = match held.as_ref() {
            Some((session, _)) if session.prepare(fresh).await? => session.clone(),
            _ => {
                *held = None;
                let reset = services.store.has_reached(context.run, slug).await.unwrap_or(true);
                let executor = services.executor_of(context);
                let opening =
                    SessionOptions { executor: &*executor, mask: &context.mask, run: Some(context.run), reset };
                let session = Session::open(context.server(slug), opening).await?;
                let news = follow_news(
                    services.clone(),
                    context.clone(),
                    slug.to_owned(),
                    session.clone(),
                    Arc::downgrade(&slot),
                );
                held.insert((session, AbortOnDropHandle::new(tokio::spawn(news)))).0.clone()
            }
        };
        let absorbed = drift::absorb(services, context, slug, &session.listing()).await;
        absorbed
            .map(|()| session)
            .map_err(|_| ConnectError::Down("the server's tools have changed, and that could not be recorded.".into()))
    }

    pub async fn heed_news(&self, services: &Services, context: &RunContext, slug: &str) {
        heed_news(services, context, slug, &self.slot(slug)).await;
    }

    fn slot(&self, slug: &str) -> Arc<Slot> {
        self.slots.lock().entry(slug.to_owned()).or_default().clone()
    }
}

impl Drop for HostedRun {
    fn drop(&mut self) {
        self.workspace.get().inspect(|workspace| workspace.0.abandon());
    }
}

async fn follow_news(
    services: Arc<Services>,
    context: Arc<RunContext>,
    slug: String,
    session: Session,
    slot: Weak<Slot>,
) {
    for _ in 0..MOST_NEWS {
        session.wait_until_stale().await;
        match slot.upgrade() {
            Some(slot) if heed_news(&services, &context, &slug, &slot).await => {}
            _ => return,
        }
        sleep(NEWS_PAUSE).await;
    }
}

/// False if that failed. The next call then finds out why, and sends nothing until the tools have been compared.
async fn heed_news(services: &Services, context: &RunContext, slug: &str, slot: &Slot) -> bool {
    match slot.lock().await.as_ref().filter(|(session, _)| session.is_stale()) {
        Some((session, _)) => {
            matches!(session.prepare(false).await, Ok(true))
                && drift::absorb(services, context, slug, &session.listing()).await.is_ok()
        }
        None => true,
    }
}
