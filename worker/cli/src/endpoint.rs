//! Chooses the worker that a command talks to: the one at `ABIDE_ADDRESS`, or else the local one.

use std::sync::Arc;

use abide_api::GetStatusResponse;
use abide_proto::placeholders::Values;
use anyhow::{Context, Result, bail};
use tokio::time::{sleep, timeout};

use crate::{
    address::{authority, endpoints},
    connection::{Connection, Probe, probe},
    environment::env,
    exit::UsageError,
    local_stack::{LocalStack, OpenLocalStack, POLL_INTERVAL, START_LIMIT, WaitNotice},
};

#[derive(Clone)]
pub enum ApiEndpoint {
    Remote {
        address: String,
        token: String,
    },
    /// With `autostart`, a worker is started if none runs.
    Local {
        stack: Arc<dyn LocalStack>,
        autostart: bool,
    },
}

impl ApiEndpoint {
    pub fn from_env(open_local_stack: OpenLocalStack) -> Result<Self> {
        let Some(address) = env("ABIDE_ADDRESS") else {
            let autostart = !matches!(env("ABIDE_AUTOSTART").as_deref(), Some("0" | "false"));
            return Ok(Self::Local { stack: open_local_stack()?, autostart });
        };
        let token =
            env("ABIDE_TOKEN").ok_or(UsageError("ABIDE_ADDRESS is set, so set ABIDE_TOKEN too, or unset it".into()))?;
        Ok(Self::Remote { address, token })
    }

    pub fn local_stack(&self) -> Option<&dyn LocalStack> {
        match self {
            Self::Local { stack, .. } => Some(stack.as_ref()),
            Self::Remote { .. } => None,
        }
    }

    /// Gives this process's values of these variables, since the local worker outlives the shell that started it.
    /// A remote worker has settings of its own, and gets none.
    pub fn ambient(&self, names: Vec<String>) -> Values {
        match self {
            Self::Local { .. } => names.into_iter().filter_map(|name| env(&name).map(|value| (name, value))).collect(),
            Self::Remote { .. } => Values::default(),
        }
    }

    /// Connects at the start of a command. A remote worker has to answer at once, and a local one is waited for.
    pub async fn open(&self) -> Result<Connection> {
        match self {
            Self::Remote { address, token } => match probe_remote(address, token).await? {
                Probe::Connected(connection) => Ok(*connection),
                Probe::Outage(status) => Err(status.into()),
                Probe::NoWorker => {
                    bail!("no worker answers at {address}; check ABIDE_ADDRESS, and whether it needs https://")
                }
            },
            Self::Local { stack, autostart: true } => stack.connect_to_this_build().await,
            Self::Local { stack, autostart: false } => {
                if let Some(connection) = stack.try_connect().await? {
                    return Ok(connection);
                }
                timeout(START_LIMIT, self.await_worker()).await.ok().context(
                    "no worker has come, and ABIDE_AUTOSTART=0 forbids starting one; run `abide up` or `abide worker`",
                )?
            }
        }
    }

    /// Starts a worker if that is allowed, and waits until one answers, of whichever build.
    pub async fn await_worker(&self) -> Result<Connection> {
        if let Self::Local { stack, autostart: true } = self {
            return stack.start_and_wait().await;
        }
        let mut notice = WaitNotice::start();
        loop {
            if let Some(connection) = self.try_connect().await? {
                return Ok(connection);
            }
            notice.print_if_due();
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Gives `None` if no worker listens, or if none can serve now.
    pub async fn try_connect(&self) -> Result<Option<Connection>> {
        match self {
            Self::Remote { address, token } => Ok(probe_remote(address, token).await?.connection()),
            Self::Local { stack, .. } => stack.try_connect().await,
        }
    }

    /// Fails if this shell's TEMPORAL_ADDRESS is not the running worker's, since the run would go somewhere else.
    pub fn check_same_temporal(&self, status: &GetStatusResponse) -> Result<()> {
        if let Self::Local { .. } = self
            && let Some(wanted) = env("TEMPORAL_ADDRESS")
            && !wanted
                .replace("localhost", "127.0.0.1")
                .contains(&status.temporal_address.replace("localhost", "127.0.0.1"))
        {
            bail!(
                "TEMPORAL_ADDRESS is {wanted}, but the worker that runs uses {}; stop it first with `abide down`",
                status.temporal_address
            );
        }
        Ok(())
    }
}

async fn probe_remote(address: &str, token: &str) -> Result<Probe> {
    probe(address, endpoints(address, authority()?.as_deref())?, token).await
}
