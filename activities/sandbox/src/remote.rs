//! Lets a worker spawn processes and run workspace jobs in a sandbox. Both restart the sandbox if it is gone.

use std::sync::{Arc, Weak};

use abide_api::{WorkRequest, WorkResponse, work_request::Part, work_response};
use abide_executor::{Executor, Launch, Process};
use abide_proto::review::Changes;
use abide_workspace::{Job, JobRunner, Result, WorkspaceHandle, WorkspaceRunInfo};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, duplex},
    sync::{Mutex, oneshot},
};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    SandboxLocation, SandboxRegistry, SandboxScope,
    content_access::{ContentAccess, files_named_in},
    link::{JobStream, Link},
    wire::{CHUNK_BYTES, Incarnation, JobRequest, version_mismatch},
};

/// One sandbox, as its worker uses it.
#[derive(Clone)]
pub struct RemoteSandbox {
    pub sandboxes: SandboxRegistry,
    pub scope: SandboxScope,
}

struct RemoteWorkspace {
    remote: RemoteSandbox,
    incarnation: Incarnation,
    secrets: Vec<(String, String)>,
    /// The link is the one on which the workspace was last opened.
    opened: Mutex<(WorkspaceRunInfo, Weak<Link>)>,
}

impl RemoteSandbox {
    /// Opens the run's workspace in the sandbox, which masks the `secrets` in all that it returns.
    pub async fn workspace(
        self,
        run_info: WorkspaceRunInfo,
        incarnation: u32,
        secrets: Vec<(String, String)>,
    ) -> Result<WorkspaceHandle> {
        let workspace = RemoteWorkspace {
            remote: self,
            incarnation: (run_info.run, incarnation),
            secrets,
            opened: Mutex::new((run_info, Weak::new())),
        };
        workspace.link().await?;
        Ok(WorkspaceHandle(Arc::new(workspace)))
    }

    fn content_access(&self) -> ContentAccess<'_> {
        self.sandboxes.content_access(&self.scope.name)
    }

    async fn link(&self) -> Result<Arc<Link>> {
        match self.sandboxes.link(&self.scope).await? {
            SandboxLocation::Here(link) => Ok(link),
            SandboxLocation::Elsewhere(_) => Err(abide_store::Error::Fenced.into()),
        }
    }
}

impl RemoteWorkspace {
    async fn link(&self) -> Result<Arc<Link>> {
        let link = self.remote.link().await?;
        let (run_info, opened_on) = &mut *self.opened.lock().await;
        if !opened_on.ptr_eq(&Arc::downgrade(&link)) {
            self.remote.content_access().grant_workspace(run_info).await?;
            link.send_job::<()>(&JobRequest::Open {
                incarnation: self.incarnation,
                run_info: run_info.clone().into(),
                secrets: self.secrets.clone(),
            })
            .await?;
            run_info.begins = false;
            *opened_on = Arc::downgrade(&link);
        }
        Ok(link)
    }
}

#[async_trait::async_trait]
impl JobRunner for RemoteWorkspace {
    async fn perform(&self, job: Job) -> Result<Value> {
        let link = self.link().await?;
        let access = self.remote.content_access();
        if matches!(job, Job::TakeBack { .. }) {
            access.grant(&files_named_in(&json!(job))).await?;
        }
        let gives_changes = matches!(job, Job::FinalChanges { .. });
        let mut answer: Value = link.send_job(&JobRequest::Job(self.incarnation, job)).await?.0;
        if gives_changes {
            // Serde also reads a struct from an array, in which no file would be found.
            answer = json!(serde_json::from_value::<Changes>(answer).map_err(|_| version_mismatch())?);
        }
        access.check(&files_named_in(&answer)).await?;
        Ok(answer)
    }

    async fn prepare(&self) -> Result<()> {
        self.link().await.map(drop)
    }
}

#[async_trait::async_trait]
impl Executor for RemoteSandbox {
    async fn confinement_gap(&self) -> Option<String> {
        self.link().await.map_or(Some("its sandbox has not said whether it can confine the command".into()), |link| {
            link.confinement_gap.clone()
        })
    }

    async fn spawn(&self, launch: Launch) -> Result<Process, abide_executor::Error> {
        let started = async {
            let link = self.link().await?;
            if let Some(package) = launch.package.as_ref().and_then(|package| package.digest.parse().ok()) {
                self.content_access().grant_package(&package).await?;
            }
            link.send_job::<()>(&JobRequest::Spawn(launch)).await
        };
        let ((), JobStream { to, mut from, _in_use }) =
            started.await.map_err(|error| abide_executor::Error::InSandbox(error.to_string()))?;
        let [(stdin, mut input), (stdout, mut output), (stderr, mut errors)] = [(); 3].map(|()| duplex(CHUNK_BYTES));
        let (exit, status) = oneshot::channel();
        let forward_input = async move {
            loop {
                let mut piece = Vec::with_capacity(CHUNK_BYTES);
                let has_ended = input.read_buf(&mut piece).await.unwrap_or(0) == 0;
                if to.send(Ok(WorkResponse { part: Some(work_response::Part::Stdin(piece)) })).await.is_err()
                    || has_ended
                {
                    // The stream has to stay open, or the sandbox would end the process.
                    return std::future::pending().await;
                }
            }
        };
        let drain = async move {
            let mut exit = Some(exit);
            while let Ok(Some(WorkRequest { part: Some(part) })) = from.message().await {
                let _ = match part {
                    Part::Stdout(piece) if piece.is_empty() => output.shutdown().await,
                    Part::Stderr(piece) if piece.is_empty() => errors.shutdown().await,
                    Part::Stdout(piece) => output.write_all(&piece).await,
                    Part::Stderr(piece) => errors.write_all(&piece).await,
                    Part::Status(code) => exit
                        .take()
                        .map_or(Ok(()), |exit| exit.send(code).map_err(|_| std::io::ErrorKind::BrokenPipe.into())),
                    Part::Job(_) | Part::ResultJson(_) => break,
                };
            }
        };
        let forwarding = tokio::spawn(async move {
            let _in_use = _in_use;
            tokio::select! {
                () = forward_input => {}
                () = drain => {}
            }
        });
        let leash = Box::new(AbortOnDropHandle::new(forwarding));
        Ok(Process { stdin: Box::new(stdin), stdout: Box::new(stdout), stderr: Box::new(stderr), status, guard: leash })
    }
}
