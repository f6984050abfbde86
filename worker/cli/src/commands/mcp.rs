//! `abide mcp`, and what it needs of this machine.

use std::{
    io,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use abide_mcp_server::{Api, ClientEnvironment, Options};
use abide_peers::check_name;
use abide_proto::{failure::chain, placeholders::Values};
use anyhow::{Context, Result};
use clap::Args;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::{endpoint::ApiEndpoint, exit::Exit, globals::Globals, local_stack::OpenLocalStack};

/// How long to wait for a worker if this process may not start one.
const EXTERNAL_START_LIMIT: Duration = Duration::from_secs(2);

#[derive(Args)]
pub struct McpArgs {
    /// What peers call this client, after your own name; each name has a key of its own
    #[arg(long, default_value = "mcp", value_parser = name)]
    name: String,
    /// Be present under this name without a key, and so send and sign nothing
    #[arg(long = "as", value_name = "NAME", value_parser = name, conflicts_with = "name")]
    keyless: Option<String>,
    /// Offer `approval_decide`, with which the host's model decides approvals in your name
    #[arg(long)]
    allow_approvals: bool,
    /// Write this file once the client is present, and remove it when it leaves
    #[arg(long, value_name = "FILE")]
    ready_file: Option<PathBuf>,
}

fn name(text: &str) -> Result<String, String> {
    check_name("a name", text).map(|()| text.into()).map_err(|error| error.message)
}

pub async fn serve(globals: &Globals, args: McpArgs, stopping: CancellationToken) -> Result<Exit> {
    let McpArgs { name, keyless, allow_approvals, ready_file } = args;
    let org = globals.org.clone();
    let signs = keyless.is_none();
    let options = Options { org, name: keyless.unwrap_or(name), signs, allow_approvals, ready_file };
    let machine = ThisMachine { open_local_stack: globals.open_local_stack, has_reached: AtomicBool::new(false) };
    abide_mcp_server::serve(options, Arc::new(machine), stopping.cancelled()).await;
    Ok(Exit::Done)
}

struct ThisMachine {
    open_local_stack: OpenLocalStack,
    /// Once it has reached a worker, it accepts any build. This process lives long, and would otherwise undo an upgrade.
    has_reached: AtomicBool,
}

impl ThisMachine {
    fn endpoint(&self) -> Result<ApiEndpoint> {
        ApiEndpoint::from_env(self.open_local_stack)
    }

    async fn open(&self) -> Result<Api> {
        let connection = match self.endpoint()? {
            endpoint @ ApiEndpoint::Local { autostart: false, .. } => {
                timeout(EXTERNAL_START_LIMIT, endpoint.await_worker())
                    .await
                    .ok()
                    .context("no worker runs, and ABIDE_AUTOSTART=0 forbids starting one; run `abide up`")?
            }
            endpoint @ ApiEndpoint::Local { .. } if self.has_reached.load(Relaxed) => endpoint.await_worker().await,
            endpoint => endpoint.open().await,
        }?;
        self.has_reached.store(true, Relaxed);
        Ok(connection.api)
    }
}

#[async_trait::async_trait]
impl ClientEnvironment for ThisMachine {
    fn home(&self) -> io::Result<PathBuf> {
        (self.open_local_stack)().map(|stack| stack.home().into()).map_err(|error| {
            io::Error::new(error.downcast_ref().map_or(io::ErrorKind::Other, io::Error::kind), chain(error.as_ref()))
        })
    }

    async fn reach(&self) -> Result<Api, String> {
        self.open().await.map_err(|error| match error.downcast_ref::<tonic::Status>() {
            Some(status) => status.message().into(),
            None => chain(error.as_ref()),
        })
    }

    async fn connect_if_running(&self) -> Option<Api> {
        Some(self.endpoint().ok()?.try_connect().await.ok()??.api)
    }

    fn ambient(&self, names: Vec<String>) -> Values {
        self.endpoint().map(|endpoint| endpoint.ambient(names)).unwrap_or_default()
    }
}
