//! Implements `abide sandbox`, which dials a worker, runs its jobs, and dials another worker when that one is gone.

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use abide_api::{dial_response::News, sandbox_service_client::SandboxServiceClient, work_request::Part, *};
use abide_executor::{Executor, Launch, LocalExecutor, Process};
use abide_mask::Mask;
use abide_proto::{failure::chain, store_error::StoreError};
use abide_workspace::{Error, JobRunner, Workspace, WorkspaceDeps, WorkspaceRoot, WorkspaceRunInfo};
use abide_workspace_storage::BlobStore;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt},
    sync::{Mutex, mpsc, watch},
    time::{Instant, sleep},
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{
    Code, Status, Streaming,
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint},
};

use crate::{
    network_check::reachable,
    uplink::{Client, Uplink},
    wire::{CHUNK_BYTES, Incarnation, JobRequest, encode, version_mismatch},
};

const REDIAL_AFTER: Duration = Duration::from_millis(250);
/// A sandbox exits after this long without a worker, so that an abandoned one does not run for ever.
const MAX_TIME_WITHOUT_WORKER: Duration = Duration::from_secs(3600);

struct Sandbox {
    uplink: Uplink,
    executor: Arc<LocalExecutor>,
    workspace_root: WorkspaceRoot,
    /// A session has one run at a time.
    workspace: Mutex<Option<(Incarnation, Arc<Workspace>)>>,
    /// The authority that a worker has last named, which replaces the one in ABIDE_CA.
    authority: Mutex<Option<Certificate>>,
}

/// Tries the workers in turn, and returns the reason why it gave up. `home` must be canonical.
pub async fn run(workers: Vec<Endpoint>, bearer: Bearer, home: PathBuf, own_binary: PathBuf) -> String {
    let (dialled, client) = watch::channel(None);
    let uplink = Uplink { instance: uuid::Uuid::new_v4().to_string(), client };
    let sandbox = Arc::new(Sandbox {
        uplink,
        executor: Arc::new(LocalExecutor::new(own_binary)),
        workspace_root: WorkspaceRoot::new(home),
        workspace: Mutex::default(),
        authority: Mutex::default(),
    });
    let mut served_at = Instant::now();
    let mut last_printed = String::new();
    let mut has_checked_network = false;
    for worker in workers.iter().cycle() {
        let why = match sandbox.connect(worker).await {
            Err(error) => format!("cannot reach a worker at {}: {}", worker.uri(), chain(&error)),
            Ok(channel) => {
                let client = SandboxServiceClient::with_interceptor(channel, bearer.clone())
                    .max_decoding_message_size(MAX_MESSAGE_BYTES);
                let check = if has_checked_network { Ok(None) } else { find_open_address(client.clone()).await };
                let ended = match check {
                    Err(status) => Err(status),
                    Ok(Some(address)) => {
                        return format!(
                            "this sandbox reaches {address} on the inner network, so it refuses to serve in cloud mode; close \
                             that network to sandboxes with a firewall, or with a network policy that is enforced"
                        );
                    }
                    Ok(None) => {
                        has_checked_network = true;
                        sandbox.serve(client, &dialled).await
                    }
                };
                if dialled.send_replace(None).is_some() {
                    served_at = Instant::now();
                }
                match ended {
                    Err(status) if status.code() == Code::Unauthenticated => {
                        return "the worker has refused this sandbox's token".into();
                    }
                    Err(status) if !is_lost_connection(&status) => {
                        format!("the worker has refused this sandbox: {}", status.message())
                    }
                    _ => "the worker is gone".into(),
                }
            }
        };
        if served_at.elapsed() > MAX_TIME_WITHOUT_WORKER {
            return why;
        } else if why != last_printed {
            eprintln!("{why}");
            last_printed = why;
        }
        sleep(REDIAL_AFTER).await;
    }
    "ABIDE_ADDRESS names no worker".into()
}

/// Returns an address that should be closed to this sandbox and is not.
async fn find_open_address(mut client: Client) -> Result<Option<SocketAddr>, Status> {
    let listed = client.list_closed_addresses(ListClosedAddressesRequest {}).await?.into_inner().addresses;
    let addresses: Result<Vec<SocketAddr>, _> = listed.iter().map(|address| address.parse()).collect();
    let addresses = addresses.map_err(|_| Status::invalid_argument(version_mismatch().to_string()))?;
    Ok(reachable(&addresses).await.first().copied())
}

impl Sandbox {
    async fn connect(&self, worker: &Endpoint) -> Result<Channel, tonic::transport::Error> {
        let authority = self.authority.lock().await.clone();
        match authority {
            Some(authority) if worker.uri().scheme_str() == Some("https") => {
                worker.clone().tls_config(ClientTlsConfig::new().ca_certificate(authority))?.connect().await
            }
            _ => worker.connect().await,
        }
    }

    async fn serve(
        self: &Arc<Self>,
        mut client: Client,
        dialled: &watch::Sender<Option<Client>>,
    ) -> Result<(), Status> {
        let request = DialRequest {
            instance: self.uplink.instance.clone(),
            confinement_gap: self.executor.confinement_gap().await,
            has_checked_network: true,
        };
        let mut stream = client.dial(request).await?.into_inner();
        while let Some(DialResponse { news: Some(news) }) = stream.message().await? {
            match news {
                News::Resumed(resumed) => {
                    dialled.send_replace(Some(client.clone()));
                    if !resumed && let Some((_, stale)) = self.workspace.lock().await.take() {
                        stale.abandon();
                    }
                }
                News::Job(job) => drop(tokio::spawn(self.clone().work(client.clone(), job))),
            }
        }
        Ok(())
    }

    /// Runs one job. Returns None if the worker has gone.
    async fn work(self: Arc<Self>, mut client: Client, job: String) -> Option<()> {
        let (to, parts) = mpsc::channel(4);
        send(&to, Part::Job(job)).await?;
        let mut from = client.work(ReceiverStream::new(parts)).await.ok()?.into_inner();
        let work_response::Part::OrderJson(order) = from.message().await.ok()??.part? else { return None };
        let result = match serde_json::from_str(&order) {
            Err(_) => encode(Err::<(), _>(version_mismatch())),
            Ok(JobRequest::Open { incarnation, run_info, secrets }) => {
                encode(self.open(incarnation, &run_info, secrets).await)
            }
            Ok(JobRequest::Job(incarnation, job)) => match self.workspace_of(incarnation).await {
                None => encode(Err::<(), _>(StoreError::Stopped)),
                Some(workspace) if job.can_be_dropped() => tokio::select! {
                    result = workspace.perform(job) => encode(result),
                    _ = from.message() => return None,
                },
                Some(workspace) => encode(workspace.perform(job).await),
            },
            Ok(JobRequest::Spawn(launch)) => match self.spawn(launch).await {
                Ok(process) => return relay(process, &to, from).await,
                Err(error) => encode(Err::<(), _>(error)),
            },
            Ok(JobRequest::Trust(pem)) => {
                *self.authority.lock().await = Some(Certificate::from_pem(pem));
                encode(Ok::<(), Error>(()))
            }
        };
        send(&to, Part::ResultJson(result)).await?;
        // Returning now would reset the stream, which could lose the result.
        from.message().await.ok().map(drop)
    }

    async fn workspace_of(&self, incarnation: Incarnation) -> Option<Arc<Workspace>> {
        self.workspace.lock().await.clone().filter(|(open, _)| *open == incarnation).map(|(_, workspace)| workspace)
    }

    async fn open(
        &self,
        incarnation: Incarnation,
        run_info: &WorkspaceRunInfo,
        secrets: Vec<(String, String)>,
    ) -> Result<(), Error> {
        let mut open_workspace = self.workspace.lock().await;
        if let Some((_, earlier)) = open_workspace.take_if(|(open, _)| *open != incarnation) {
            earlier.stop_commands().await;
        }
        if open_workspace.is_none() {
            let uplink = Arc::new(self.uplink.clone());
            let mask = Mask::new(secrets.iter().map(|(name, value)| (&**name, &**value)));
            let deps = WorkspaceDeps {
                blob_store: uplink.clone(),
                workspace_store: uplink,
                executor: self.executor.clone(),
                workspace_root: self.workspace_root.clone(),
                mask,
            };
            *open_workspace = Some((incarnation, Arc::new(Workspace::open(run_info, deps).await?)));
        }
        Ok(())
    }

    /// Replaces the paths of the worker's machine with the sandbox's own, and starts the process.
    async fn spawn(&self, mut launch: Launch) -> Result<Process, Error> {
        if let Some(package) = launch.package.take() {
            let own = |theirs: &Path| {
                self.workspace_root
                    .home
                    .join("plugins")
                    .join(theirs.strip_prefix(package.root.ancestors().nth(2).unwrap_or(theirs)).unwrap_or(theirs))
            };
            let digest = package.digest.parse().map_err(|_| version_mismatch())?;
            (&self.uplink as &dyn BlobStore).unpack(&digest, &own(&package.root)).await?;
            std::fs::create_dir_all(own(&package.data))?;
            for theirs in [&package.root, &package.data] {
                let moved = |text: &str| text.replace(&*theirs.to_string_lossy(), &own(theirs).to_string_lossy());
                launch.folder = moved(&launch.folder.to_string_lossy()).into();
                [&mut launch.program]
                    .into_iter()
                    .chain(&mut launch.args)
                    .chain(launch.env.values_mut())
                    .for_each(|text| *text = moved(text));
            }
        }
        if !launch.folder.is_dir() {
            launch.folder = std::env::temp_dir();
        }
        self.executor.spawn(launch).await.map_err(|error| Error::Refused(format!("in its sandbox, {error}")))
    }
}

async fn send(to: &mpsc::Sender<WorkRequest>, part: Part) -> Option<()> {
    to.send(WorkRequest { part: Some(part) }).await.ok()
}

/// The process ends with its stream, since the other half of an MCP session is in the worker.
async fn relay(process: Process, to: &mpsc::Sender<WorkRequest>, mut from: Streaming<WorkResponse>) -> Option<()> {
    let Process { stdin, stdout, stderr, status, guard: _leash } = process;
    send(to, Part::ResultJson(encode(Ok::<_, Error>(())))).await?;
    let (pieces, mut backlog) = mpsc::unbounded_channel::<Vec<u8>>();
    let forward_input = async {
        let mut stdin = stdin;
        while let Some(piece) = backlog.recv().await.filter(|piece| !piece.is_empty()) {
            stdin.write_all(&piece).await.ok()?;
        }
        Some(())
    };
    let exit = async { send(to, Part::Status(status.await.unwrap_or(-1))).await };
    let outward = async {
        tokio::join!(
            forward_input,
            forward_output(stdout, to, Part::Stdout),
            forward_output(stderr, to, Part::Stderr),
            exit
        );
        std::future::pending().await
    };
    // The stream is read even while the process reads nothing. Otherwise the stream's end would go unnoticed.
    let inward = async {
        while let Ok(Some(WorkResponse { part: Some(work_response::Part::Stdin(piece)) })) = from.message().await {
            let _ = pieces.send(piece);
        }
    };
    tokio::select! {
        () = inward => None,
        never = outward => never,
    }
}

async fn forward_output(
    mut stream: impl AsyncRead + Unpin,
    to: &mpsc::Sender<WorkRequest>,
    part: fn(Vec<u8>) -> Part,
) -> Option<()> {
    loop {
        let mut piece = Vec::with_capacity(CHUNK_BYTES);
        let has_ended = stream.read_buf(&mut piece).await.unwrap_or(0) == 0;
        send(to, part(piece)).await?;
        if has_ended {
            return None;
        }
    }
}
