//! The worker's side of `sandbox.proto`.

use std::{
    collections::BTreeSet,
    io::{Seek, Write},
    sync::Arc,
};

use abide_api::{dial_response::News, sandbox_service_server::SandboxService, *};
use abide_proto::id::{Digest, RunId};
use abide_rules::sandboxes::AdmittedInstance;
use abide_store::{Error, FencedWorkspaceStore};
use abide_workspace_storage::{Command, WorkspaceRequest, WorkspaceStore};
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio_stream::wrappers::{ReceiverStream, UnboundedReceiverStream};
use tokio_util::io::ReaderStream;
use tonic::{Request, Response, Status, Streaming};

use crate::{
    SandboxRegistry,
    link::{JobStream, Link},
    wire::{CHUNK_BYTES, StoreRequest, encode, version_mismatch},
};

/// This is the limit for an artifact, which is the largest thing that a workspace stores.
const LARGEST_FILE: u64 = 1 << 30;

type Reply<T> = Result<Response<T>, Status>;

/// The sandbox tries again after `UNAVAILABLE`.
fn status(error: impl Into<Error>) -> Status {
    match error.into() {
        Error::Corrupt(what) => Status::data_loss(what),
        Error::Refused(why) => Status::failed_precondition(why),
        other => Status::unavailable(other.to_string()),
    }
}

impl SandboxRegistry {
    /// Returns the name of the sandbox whose token the request has, and the request's message.
    async fn authenticate<T>(&self, request: Request<T>) -> Result<(String, T), Status> {
        let (metadata, _, message) = request.into_parts();
        let secret = metadata.get("authorization").and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
        let name = self.0.store.sandbox_of_token(secret.unwrap_or_default()).await.map_err(status)?;
        Ok((name.ok_or(Status::unauthenticated("this is not the token of a sandbox"))?, message))
    }

    async fn put_blobs(&self, name: &str, blobs: Vec<Vec<u8>>) -> Result<(), Error> {
        let digests = blobs.iter().map(|blob| Digest::of_bytes(blob)).collect();
        self.0.store.holding_for(abide_store::ContentHolder::Sandbox(name)).put_blobs(blobs).await?;
        self.content_access(name).grant(&digests).await
    }

    async fn answer_workspace_request(
        &self,
        name: &str,
        workspace_store: FencedWorkspaceStore,
        run: RunId,
        request: WorkspaceRequest,
    ) -> Result<Value, Error> {
        let access = self.content_access(name);
        access.check_workspace_request(&request).await?;
        let asks_for_command = matches!(request, WorkspaceRequest::Command(_));
        let answer = workspace_store.handle(run, request).await?;
        if asks_for_command && let Ok(command) = serde_json::from_value::<Command>(answer.clone()) {
            access.grant(&BTreeSet::from_iter(command.output)).await?;
        }
        Ok(answer)
    }
}

#[tonic::async_trait]
impl SandboxService for SandboxRegistry {
    type DialStream = BoxStream<'static, Result<DialResponse, Status>>;
    type WorkStream = ReceiverStream<Result<WorkResponse, Status>>;
    type GetBlobStream = BoxStream<'static, Result<GetBlobResponse, Status>>;

    async fn list_closed_addresses(
        &self,
        request: Request<ListClosedAddressesRequest>,
    ) -> Reply<ListClosedAddressesResponse> {
        let dialled = request.local_addr();
        self.authenticate(request).await?;
        let addresses = match &self.0.settings.network_check {
            Some(check) => check.closed_addresses(dialled).await.map_err(Status::failed_precondition)?,
            None => Vec::new(),
        };
        Ok(ListClosedAddressesResponse { addresses: addresses.iter().map(ToString::to_string).collect() }.into())
    }

    async fn dial(&self, request: Request<DialRequest>) -> Reply<Self::DialStream> {
        let (name, DialRequest { instance, confinement_gap, has_checked_network }) = self.authenticate(request).await?;
        if self.0.settings.network_check.is_some() && !has_checked_network {
            return Err(Status::failed_precondition(
                "it has not checked that the inner network is closed to it; give `sandbox.image` the worker's version",
            ));
        }
        if self.0.draining.is_cancelled() {
            return Err(Status::unavailable("this worker is stopping"));
        }
        let (news, stream) = mpsc::unbounded_channel();
        let (connected, outcome) = tokio::sync::oneshot::channel();
        let sandboxes = self.0.clone();
        // This call is dropped if the sandbox hangs up. The task outlives it, and records the disconnection.
        tokio::spawn(async move {
            let admitted = match sandboxes.store.connect_sandbox(&name, &instance, sandboxes.host).await {
                Ok(admitted) => admitted,
                Err(error) => return drop(connected.send(Err(status(error)))),
            };
            let (pending_jobs, lost, requested_at, in_use) = Default::default();
            let link = Arc::new(Link { instance, confinement_gap, news, pending_jobs, lost, requested_at, in_use });
            let _ =
                link.news.send(Ok(DialResponse { news: Some(News::Resumed(admitted == AdmittedInstance::Resumed)) }));
            let _ = connected.send(Ok(link.lost.clone()));
            sandboxes.links.lock().insert(name.clone(), link.clone()).inspect(|earlier| earlier.lost.cancel());
            if let Some(authority) = &sandboxes.settings.authority {
                tokio::spawn(link.clone().keep_authority_current(name.clone(), authority.clone()));
            }
            link.lost.run_until_cancelled(link.news.closed()).await;
            link.lost.cancel();
            let is_latest = || sandboxes.links.lock().get(&name).is_some_and(|latest| Arc::ptr_eq(latest, &link));
            while is_latest()
                && sandboxes.store.disconnect_sandbox(&name, &link.instance, sandboxes.host).await.is_err()
            {
                tokio::time::sleep(abide_rules::lease::RENEW_EVERY).await;
            }
            sandboxes.links.lock().retain(|_, known| !Arc::ptr_eq(known, &link));
        });
        let lost = outcome.await.map_err(|_| Status::unavailable("this worker is stopping"))??;
        Ok(UnboundedReceiverStream::new(stream).take_until(lost.cancelled_owned()).boxed().into())
    }

    async fn work(&self, request: Request<Streaming<WorkRequest>>) -> Reply<Self::WorkStream> {
        let (name, mut from) = self.authenticate(request).await?;
        let unknown = || Status::not_found("this worker has no such job");
        let Some(WorkRequest { part: Some(work_request::Part::Job(job)) }) = from.message().await? else {
            return Err(unknown());
        };
        let link = self.0.links.lock().get(&name).cloned().ok_or_else(unknown)?;
        let (to, stream) = mpsc::channel(4);
        let taken = link.pending_jobs.lock().remove(&job).ok_or_else(unknown)?;
        taken.send(JobStream { to, from, _in_use: link.in_use.clone() }).map_err(|_| unknown())?;
        Ok(ReceiverStream::new(stream).into())
    }

    async fn keep(&self, request: Request<KeepRequest>) -> Reply<KeepResponse> {
        let (name, KeepRequest { instance, request_json, blobs }) = self.authenticate(request).await?;
        let store = &self.0.store;
        let answer = match serde_json::from_str(&request_json)
            .map_err(|_| Status::invalid_argument(version_mismatch().to_string()))?
        {
            StoreRequest::Known(digests) => self.content_access(&name).known(digests).await.map(|known| json!(known)),
            StoreRequest::Put => self.put_blobs(&name, blobs).await.map(|()| json!(())),
            StoreRequest::Workspace(run, request) => match store.sandbox_epoch(&name, &instance, run).await {
                Err(error) => Err(error),
                Ok((session, epoch)) => {
                    match self
                        .answer_workspace_request(
                            &name,
                            FencedWorkspaceStore { store: store.clone(), session, epoch },
                            run,
                            request,
                        )
                        .await
                    {
                        // The run has moved just now, and the sandbox with it.
                        Err(Error::Fenced) => return Err(status(Error::Fenced)),
                        answer => answer,
                    }
                }
            },
        };
        match answer {
            Err(error) if error.is_transient() => Err(status(error)),
            answer => Ok(KeepResponse { result_json: encode(answer) }.into()),
        }
    }

    async fn put_file(&self, request: Request<Streaming<PutFileRequest>>) -> Reply<PutFileResponse> {
        let (name, mut pieces) = self.authenticate(request).await?;
        let mut file = tempfile::tempfile().map_err(status)?;
        while let Some(PutFileRequest { piece }) = pieces.message().await? {
            if file.write_all(&piece).and_then(|()| file.stream_position()).map_err(status)? > LARGEST_FILE {
                return Err(Status::failed_precondition("a sandbox can store files of up to 1 GiB"));
            }
        }
        file.rewind().map_err(status)?;
        let store = self.0.store.holding_for(abide_store::ContentHolder::Sandbox(&name));
        let (digest, size) = store.put_file(file).await.map_err(status)?;
        self.content_access(&name).grant(&BTreeSet::from([digest.clone()])).await.map_err(status)?;
        Ok(PutFileResponse { digest: digest.to_string(), size }.into())
    }

    async fn get_blob(&self, request: Request<GetBlobRequest>) -> Reply<Self::GetBlobStream> {
        let (name, GetBlobRequest { digest, size }) = self.authenticate(request).await?;
        let store = &self.0.store;
        let digest: Digest = digest.parse().map_err(|_| Status::invalid_argument("this is no digest"))?;
        self.content_access(&name).check(&BTreeSet::from([digest.clone()])).await.map_err(status)?;
        let bytes: Box<dyn tokio::io::AsyncRead + Send + Unpin> = match size {
            None => Box::new(std::io::Cursor::new(store.blob(&digest).await.map_err(status)?)),
            Some(size) => {
                let mut file = store
                    .copy_blob(&digest, size.min(LARGEST_FILE), tempfile::tempfile().map_err(status)?)
                    .await
                    .map_err(status)?;
                file.rewind().map_err(status)?;
                Box::new(tokio::fs::File::from_std(file))
            }
        };
        let pieces =
            ReaderStream::with_capacity(bytes, CHUNK_BYTES).map_ok(|piece| GetBlobResponse { piece: piece.into() });
        Ok(pieces.map_err(status).boxed().into())
    }
}
