//! `abide mcp`: abide as an MCP server on stdio. It is a client of the API, and a peer of agents.
//!
//! The protocol is served from the start. Meanwhile, the state machine in `identity` loads the key and connects to the
//! worker.

mod activation;
mod connection;
mod identity;
mod key;
mod notifications;
mod runs;
mod server;

use std::{
    io::{self, Write},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use abide_api::{Bearer, abide_service_client::AbideServiceClient};
use abide_proto::placeholders::Values;
use rmcp::{
    Peer, RoleServer, ServiceExt,
    model::{CustomNotification, ServerNotification},
};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};
use tonic::{service::interceptor::InterceptedService, transport::Channel};

use crate::{
    activation::Identity,
    connection::Connection,
    identity::Event,
    notifications::{Dispatcher, Push, Subscription},
    server::Server,
};

/// How often the worker is polled for changes to notify the host of.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// A push counts as refused if the host has not taken it off the pipe by then.
const PUSH_TIMEOUT: Duration = Duration::from_secs(2);

pub type Api = AbideServiceClient<InterceptedService<Channel, Bearer>>;

/// The options of `abide mcp`.
pub struct Options {
    /// The organisation. If it is empty, the token's own organisation is used.
    pub org: String,
    pub name: String,
    /// Whether the client has a signing key.
    pub signs: bool,
    pub allow_approvals: bool,
    pub ready_file: Option<PathBuf>,
}

/// What the server needs from the local machine. The command line implements it.
#[async_trait::async_trait]
pub trait ClientEnvironment: Send + Sync {
    /// Returns the canonical path of abide's home. It may block.
    fn home(&self) -> io::Result<PathBuf>;

    /// Connects to the worker, and starts a local one if none is running.
    async fn reach(&self) -> Result<Api, String>;

    /// Connects to the worker only if one is running.
    async fn connect_if_running(&self) -> Option<Api>;

    /// Returns the values that a run takes from this process's environment, for these variable names.
    fn ambient(&self, names: Vec<String>) -> Values;
}

/// Serves until the host closes stdin, or until `stopped` completes.
pub async fn serve(options: Options, environment: Arc<dyn ClientEnvironment>, stopped: impl Future<Output = ()>) {
    let options = Arc::new(options);
    let (identity, driver) = Identity::new(options.clone(), environment);
    let driver = tokio::spawn(driver);
    let (subscription, wanted) = watch::channel(Subscription::default());
    identity.send(Event::Begin).await;
    let session = async {
        let server = Server { options, identity: identity.clone(), subscription };
        let Ok(running) = server.serve(rmcp::transport::stdio()).await else { return };
        let host = running.peer().clone();
        tokio::select! {
            _ = running.waiting() => {}
            () = async { notify(&*active(&identity).await, &host, wanted).await } => {}
        }
    };
    tokio::select! {
        () = session => {}
        () = stopped => {}
        () = async { active(&identity).await.send_heartbeats().await } => {}
    }
    identity.send(Event::TransportClosed).await;
    let _ = driver.await;
}

async fn active(identity: &Identity) -> Arc<Connection> {
    let mut current = identity.current.clone();
    let connection =
        current.wait_for(|(_, connection)| connection.is_some()).await.ok().and_then(|current| current.1.clone());
    connection.expect("the driver outlives the transport")
}

async fn notify(connection: &Connection, host: &Peer<RoleServer>, mut wanted: watch::Receiver<Subscription>) {
    let push = |push: Push| async move {
        let notification = CustomNotification::new("notifications/abide", Some(serde_json::json!(push)));
        let sent = host.send_notification(ServerNotification::CustomNotification(notification));
        let is_accepted = matches!(timeout(PUSH_TIMEOUT, sent).await, Ok(Ok(())));
        if !is_accepted {
            let _ = writeln!(io::stderr(), "{}", serde_json::json!({"refused_push": push.topic}));
        }
        is_accepted
    };
    let began = Instant::now();
    loop {
        let subscription = wanted.borrow_and_update().clone();
        let is_wanted = !subscription.topics.is_empty();
        let mut dispatcher = Dispatcher::new(subscription);
        let rounds = async {
            loop {
                if let Some(news) = connection.peer_snapshot().await {
                    dispatcher.round(news, began.elapsed(), push).await;
                }
                sleep(POLL_INTERVAL).await;
            }
        };
        tokio::select! {
            changed = wanted.changed() => if changed.is_err() { return },
            () = rounds, if is_wanted => {}
        }
    }
}
