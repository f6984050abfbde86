//! Where a run's work is done: on which worker, and in which sandbox.

use std::{sync::Arc, time::Duration};

use abide_documents::{
    builtin::Builtin,
    run_inputs::{EntrySource, WorkspaceEntry},
};
use abide_executor::Executor;
use abide_proto::failure::{Code, Failure};
use abide_rules::{hosting::HostEpoch, plan::RunSpec};
use abide_sandbox::{RemoteSandbox, SandboxLocation, SandboxPurpose, SandboxScope};
use abide_store::FencedWorkspaceStore;
use abide_workspace::{Workspace, WorkspaceDeps, WorkspaceHandle, WorkspaceRunInfo};

use crate::{Interruption, Result, Services, context::RunContext, hosting::hosted_run::HostedRun, unless_stopped};

impl Services {
    pub async fn host_run(&self, context: &RunContext) -> Result<Arc<HostedRun>> {
        let run_spec = &context.run_spec;
        self.admit_for(
            context,
            run_spec.inputs.entries.is_some() || run_spec.servers.values().any(|server| server.spec.stdio.is_some()),
        )
        .await
    }

    /// A run in a local folder is left to a worker on that folder's machine.
    /// A run with programs is left to the worker that its sandbox has connected to.
    pub async fn admit_for(&self, context: &RunContext, has_programs: bool) -> Result<Arc<HostedRun>> {
        let inputs = &context.run_spec.inputs;
        if self.has_folders()
            && inputs.folders().next().is_some()
            && inputs.machine != self.settings.workspace_root.machine
        {
            return Err(Interruption::Retry { label: "FOLDER_ON_ANOTHER_MACHINE", after: Duration::from_millis(200) });
        }
        let sandbox = if has_programs { self.sandbox(context) } else { None };
        let Some(RemoteSandbox { sandboxes, scope }) = sandbox else {
            return self.host.host_run(context.run, false).await;
        };
        match unless_stopped(&self.store, context.run, async { Ok(sandboxes.ensure_connected(&scope).await?) }).await? {
            SandboxLocation::Here(()) => self.host.host_run(context.run, true).await,
            SandboxLocation::Elsewhere(host) => Err(Interruption::Elsewhere(host)),
        }
    }

    /// Returns the run's workspace. A sub-agent uses the workspace of its root run, which has the same host.
    pub async fn workspace(&self, context: &RunContext, begins: bool) -> Result<WorkspaceHandle> {
        let root = self.contexts.get(context.family).await?;
        check_workspace_allowed(self, &root.run_spec)?;
        let workspace = {
            let hosted_run = self.admit_for(&root, true).await?;
            let open = || self.open_workspace(&root, hosted_run.epoch, begins && context.family == context.run);
            hosted_run.workspace.get_or_try_init(open).await?.clone()
        };
        workspace.0.prepare().await?;
        Ok(workspace)
    }

    /// Opens the workspace of a run that is new here, and restores it from its snapshot.
    /// Setup passes `begins`, so that the baseline is taken.
    async fn open_workspace(&self, context: &RunContext, epoch: HostEpoch, begins: bool) -> Result<WorkspaceHandle> {
        let store = &self.store;
        let RunContext { session, run, .. } = *context;
        let mark_key = store.secret_files_key(&context.org);
        let run_info = WorkspaceRunInfo {
            org: context.org.clone(),
            session,
            run,
            run_spec: context.run_spec.clone(),
            variables: context.variables.agent.clone(),
            mark_key,
            begins,
        };
        if let Some(sandbox) = self.sandbox(context) {
            return Ok(sandbox.workspace(run_info, context.incarnation, context.variables.command_secrets()).await?);
        }
        let deps = WorkspaceDeps {
            blob_store: Arc::new(store.holding_for(abide_store::ContentHolder::Session(session))),
            workspace_store: Arc::new(FencedWorkspaceStore { store: store.clone(), session, epoch }),
            executor: self.executor.clone(),
            workspace_root: self.settings.workspace_root.clone(),
            mask: context.mask.clone(),
        };
        Ok(WorkspaceHandle(Arc::new(Arc::new(Workspace::open(&run_info, deps).await?))))
    }

    /// Returns the executor for the run's own programs.
    pub fn executor_of(&self, context: &RunContext) -> Arc<dyn Executor> {
        self.sandbox(context).map_or(self.executor.clone(), |remote| Arc::new(remote))
    }

    pub fn sandbox(&self, context: &RunContext) -> Option<RemoteSandbox> {
        let sandboxes = self.sandboxes.clone()?;
        let session = context.family_session;
        let scope = match context.run_spec.workflow {
            Some(_) => SandboxScope::new(SandboxPurpose::Workflow, context.run, session),
            None => SandboxScope::new(SandboxPurpose::Session, session, session),
        };
        Some(RemoteSandbox { sandboxes, scope })
    }

    pub fn runs_programs(&self) -> bool {
        self.settings.allow_stdio || self.sandboxes.is_some()
    }

    /// Whether a run may work in a folder of this machine.
    pub fn has_folders(&self) -> bool {
        self.settings.allow_stdio && self.settings.shares_folders
    }
}

fn check_workspace_allowed(services: &Services, run_spec: &RunSpec) -> Result<(), Failure> {
    let is_remote = |entry: &WorkspaceEntry| match &entry.origin {
        EntrySource::Git(source) => source.url.starts_with("https://") || source.url.starts_with("http://"),
        EntrySource::Folder(_) => false,
        EntrySource::Copy => true,
    };
    let names_paths =
        !run_spec.workspace().readable_paths.is_empty() || !run_spec.workspace().writable_paths.is_empty();
    let why = if !services.has_folders() && names_paths {
        "a worker in cloud mode, or with sandboxes in containers, has no `writable_paths` and no `readable_paths`; remove them"
    } else if !services.has_folders() && !run_spec.inputs.entries().iter().all(is_remote) {
        "a worker in cloud mode, or with sandboxes in containers, works only in repositories that it clones over HTTP; give one of those, or attach the files"
    } else if !services.runs_programs() && run_spec.builtins().contains(&Builtin::Execute) {
        "a worker in cloud mode runs no command; leave `execute` out of `builtin_tools`, or set `sandbox.driver` or `allow_stdio = true` in the worker's config.toml"
    } else {
        return Ok(());
    };
    Err(Code::WorkspaceUnavailable.because(why))
}
