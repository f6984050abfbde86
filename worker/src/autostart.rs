//! Starts the local worker when a command needs it, and replaces one of another build.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use abide_cli::{
    address::ANSWER_LIMIT,
    connection::{Connection, probe},
    endpoint::ApiEndpoint,
    local_stack::{LocalStack, POLL_INTERVAL, START_LIMIT, WaitNotice},
    output,
};
use anyhow::{Result, bail};
use tokio::time::{Instant, sleep};
use tonic::transport::Endpoint;

use crate::local::{
    daemon,
    daemon::{InheritedSettings, StartingWorker},
    home::Home,
};

/// The worker of a home, with what it inherits from this shell if it has to be started.
pub struct Autostart {
    home: Home,
    inheritance: InheritedSettings,
}

/// Gives the stack for the commands that only need some worker.
pub fn from_env() -> Result<Arc<dyn LocalStack>> {
    Ok(Arc::new(Autostart { home: Home::from_env()?, inheritance: InheritedSettings::NoProviders }))
}

/// Gives an endpoint that starts this home's worker, whatever the environment says.
pub fn endpoint(home: Home, inheritance: InheritedSettings) -> ApiEndpoint {
    ApiEndpoint::Local { stack: Arc::new(Autostart { home, inheritance }), autostart: true }
}

#[async_trait::async_trait]
impl LocalStack for Autostart {
    fn home(&self) -> &Path {
        self.home.path()
    }

    fn worker_log(&self) -> PathBuf {
        self.home.log_path("worker")
    }

    async fn try_connect(&self) -> Result<Option<Connection>> {
        let Ok(token) = std::fs::read_to_string(self.home.token_file()) else { return Ok(None) };
        let address = format!("unix:{}", self.home.socket()?.display());
        let endpoint = Endpoint::from_shared(address.clone())?
            .http2_keep_alive_interval(ANSWER_LIMIT)
            .keep_alive_timeout(ANSWER_LIMIT * 4);
        Ok(probe(&address, vec![endpoint], &token).await?.connection())
    }

    async fn connect_to_this_build(&self) -> Result<Connection> {
        if let Some(connection) = self.try_connect().await? {
            let is_outdated = connection.status.background && connection.status.build != crate::build_id();
            if !is_outdated {
                return Ok(connection);
            }
            let _start_lock = self.home.lock("start").take().await?;
            if self.try_connect().await?.is_some_and(|current| current.status.pid == connection.status.pid) {
                output::note("Replacing the local worker, which is another build.");
                daemon::stop(&self.home).await?;
            }
        }
        self.start_and_wait().await
    }

    async fn start_and_wait(&self) -> Result<Connection> {
        let mut started: Option<(StartingWorker, Instant)> = None;
        // The lock is kept until the worker answers, so that commands which start together start only one worker.
        let mut start_lock = None;
        let mut notice = WaitNotice::start();
        loop {
            if let Some(connection) = self.try_connect().await? {
                if let Some((process, _)) = started {
                    process.reap_in_background();
                }
                return Ok(connection);
            }
            if let Some((process, started_at)) = &mut started {
                process.check()?;
                if started_at.elapsed() > START_LIMIT {
                    bail!(
                        "the worker has not come up in {} s; see {}",
                        START_LIMIT.as_secs(),
                        self.worker_log().display()
                    );
                }
            } else if daemon::worker_lock(&self.home).is_held()? {
                notice.print_if_due();
            } else {
                start_lock = start_lock.or(self.home.lock("start").try_take()?);
                if start_lock.is_some() {
                    started = Some((daemon::start(&self.home, self.inheritance).await?, Instant::now()));
                }
            }
            sleep(POLL_INTERVAL).await;
        }
    }
}
