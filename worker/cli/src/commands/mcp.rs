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

use abide_mcp_server::{Api, Options, Surroundings};
use abide_peers::check_name;
use abide_proto::{failure::chain, placeholders::Values};
use anyhow::{Context, Result};
use clap::Args;
use tokio::time::timeout;

use super::{Exit, Globals, door::ApiEndpoint};
use crate::{local::home::Home, serve::on_stop_signals};

/// For a worker that somebody else is to start.
const PATIENCE: Duration = Duration::from_secs(2);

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
    check_name("a name", text).map(|()| text.into()).map_err(|rebuff| rebuff.message)
}

pub async fn serve(globals: &Globals, McpArgs { name, keyless, allow_approvals, ready_file }: McpArgs) -> Result<Exit> {
    let (org, signs) = (globals.org.clone(), keyless.is_none());
    let options = Options { org, name: keyless.unwrap_or(name), signs, allow_approvals, ready_file };
    abide_mcp_server::serve(options, Arc::new(ThisMachine::default()), on_stop_signals()?.cancelled()).await;
    Ok(Exit::Done)
}

#[derive(Default)]
struct ThisMachine {
    /// From then on it takes a worker of any build. It lives long, and would otherwise undo an upgrade.
    has_reached: AtomicBool,
}

impl ThisMachine {
    async fn open(&self) -> Result<Api> {
        let opened = match ApiEndpoint::from_env()? {
            door @ ApiEndpoint::Local { autostart: None, .. } => timeout(PATIENCE, door.await_worker())
                .await
                .ok()
                .context("no worker runs, and ABIDE_AUTOSTART=0 forbids starting one; run `abide up`")?,
            door @ ApiEndpoint::Local { .. } if self.has_reached.load(Relaxed) => door.await_worker().await,
            door => door.open().await,
        }?;
        self.has_reached.store(true, Relaxed);
        Ok(opened.api)
    }
}

#[tonic::async_trait]
impl Surroundings for ThisMachine {
    fn home(&self) -> io::Result<PathBuf> {
        Home::from_env().map(|home| home.path().into()).map_err(|error| {
            io::Error::new(error.downcast_ref().map_or(io::ErrorKind::Other, io::Error::kind), chain(error.as_ref()))
        })
    }

    async fn reach(&self) -> Result<Api, String> {
        self.open().await.map_err(|error| match error.downcast_ref::<tonic::Status>() {
            Some(status) => status.message().into(),
            None => chain(error.as_ref()),
        })
    }

    async fn knock(&self) -> Option<Api> {
        Some(ApiEndpoint::from_env().ok()?.knock().await.ok()??.api)
    }

    fn ambient(&self, names: Vec<String>) -> Values {
        ApiEndpoint::from_env().map(|door| door.ambient(names)).unwrap_or_default()
    }
}
