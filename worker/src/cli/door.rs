//! The way to the API: an address from the environment, or the local worker, which is started if need be.

use std::time::Duration;

use abide_proto::api::{
    GetStatusRequest, GetStatusResponse, MAX_MESSAGE_BYTES, abide_service_client::AbideServiceClient,
};
use anyhow::{Context, Result, bail};
use tokio::time::{Instant, sleep, timeout};
use tonic::{
    Code, Request, Status,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::{Channel, Endpoint},
};

use super::{Misuse, output};
use crate::{
    env,
    local::{
        daemon::{self, Inheritance, Starting},
        home::Home,
    },
};

const ANSWER_LIMIT: Duration = Duration::from_secs(5);
const START_LIMIT: Duration = Duration::from_secs(90);
const POLL: Duration = Duration::from_millis(20);

pub type Api = AbideServiceClient<InterceptedService<Channel, Bearer>>;

#[derive(Clone)]
pub struct Bearer(AsciiMetadataValue);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        request.metadata_mut().insert("authorization", self.0.clone());
        Ok(request)
    }
}

#[derive(Clone)]
pub enum Door {
    Remote { address: String, token: String },
    Local { home: Home, autostart: Option<Inheritance> },
}

pub struct Opened {
    pub api: Api,
    pub status: GetStatusResponse,
}

/// Whether the status came from the transport, and not from the worker.
pub fn is_lost_connection(status: &Status) -> bool {
    let from_transport = std::error::Error::source(status).is_some();
    from_transport || matches!(status.code(), Code::Unavailable | Code::Unknown | Code::Cancelled)
}

impl Door {
    pub fn from_env() -> Result<Self> {
        let Some(address) = env("ABIDE_ADDRESS") else {
            let autostart = !matches!(env("ABIDE_AUTOSTART").as_deref(), Some("0" | "false"));
            return Ok(Self::Local {
                home: Home::from_env()?,
                autostart: autostart.then_some(Inheritance::NoProviders),
            });
        };
        let token =
            env("ABIDE_TOKEN").ok_or(Misuse("ABIDE_ADDRESS is set, so set ABIDE_TOKEN too, or unset it".into()))?;
        let address = match address {
            path if path.starts_with('/') => format!("unix:{path}"),
            url if url.starts_with("unix:") || url.contains("://") => url,
            host => format!("http://{host}"),
        };
        Ok(Self::Remote { address, token })
    }

    /// For a command with one thing to ask.
    pub async fn api() -> Result<Api> {
        Ok(Self::from_env()?.open().await?.api)
    }

    pub async fn open(&self) -> Result<Opened> {
        let (home, autostart) = match self {
            Self::Local { home, autostart } => (home, autostart),
            Self::Remote { address, .. } => {
                return self
                    .knock()
                    .await?
                    .with_context(|| format!("no worker answers at {address}; check ABIDE_ADDRESS"));
            }
        };
        match self.knock().await? {
            Some(opened)
                if autostart.is_some() && opened.status.background && opened.status.build != crate::build_id() =>
            {
                let _only_starter = home.lock("start").take().await?;
                if self.knock().await?.is_some_and(|current| current.status.pid == opened.status.pid) {
                    output::note("Replacing the local worker, which is another build.");
                    daemon::stop(home).await?;
                }
            }
            Some(opened) => return Ok(opened),
            None => {}
        }
        let opened = timeout(if autostart.is_some() { Duration::MAX } else { START_LIMIT }, self.await_worker()).await;
        opened.ok().context(
            "no worker has come, and ABIDE_AUTOSTART=0 forbids starting one; run `abide up` or `abide worker`",
        )?
    }

    /// Starts a worker if that is allowed, and waits until one answers, of whichever build.
    pub async fn await_worker(&self) -> Result<Opened> {
        let (mut started, mut turn): (Option<(Starting, Instant)>, _) = (None, None);
        let mut mention_at = Some(Instant::now() + Duration::from_secs(3));
        loop {
            if let Some(opened) = self.knock().await? {
                started.into_iter().for_each(|(starting, _)| starting.let_go());
                return Ok(opened);
            }
            match (self, &mut started) {
                (Self::Local { home, .. }, Some((starting, at))) => {
                    starting.check()?;
                    if at.elapsed() > START_LIMIT {
                        bail!(
                            "the worker has not come up in {} s; see {}",
                            START_LIMIT.as_secs(),
                            home.log_path("worker").display()
                        );
                    }
                }
                (Self::Local { home, autostart: Some(settings) }, None) if !daemon::worker_lock(home).is_held()? => {
                    // The turn is kept until the worker answers, so that commands which start together start one.
                    turn = turn.or(home.lock("start").try_take()?);
                    if turn.is_some() {
                        started = Some((daemon::start(home, *settings).await?, Instant::now()));
                    }
                }
                _ if mention_at.take_if(|at| Instant::now() > *at).is_some() => output::note("Waiting for the worker…"),
                _ => {}
            }
            sleep(POLL).await;
        }
    }

    /// None if nothing listens.
    pub async fn knock(&self) -> Result<Option<Opened>> {
        let (address, token) = match self {
            Self::Remote { address, token } => (address.clone(), token.clone()),
            Self::Local { home, .. } => match std::fs::read_to_string(home.token_file()) {
                Ok(token) => (format!("unix:{}", home.socket()?.display()), token),
                Err(_) => return Ok(None),
            },
        };
        let endpoint = Endpoint::from_shared(address.clone())
            .map_err(|_| Misuse(format!("ABIDE_ADDRESS must be like unix:/path, not `{address}`")))?;
        let bearer = format!("Bearer {}", token.trim())
            .parse()
            .map_err(|_| Misuse("ABIDE_TOKEN holds characters that no token has".into()))?;
        let greet = async {
            let endpoint = endpoint.http2_keep_alive_interval(ANSWER_LIMIT).keep_alive_timeout(ANSWER_LIMIT * 4);
            let Ok(channel) = endpoint.connect().await else { return Ok(None) };
            let mut api = AbideServiceClient::with_interceptor(channel, Bearer(bearer))
                .max_decoding_message_size(MAX_MESSAGE_BYTES);
            match api.get_status(GetStatusRequest {}).await {
                Ok(status) => Ok(Some(Opened { api, status: status.into_inner() })),
                Err(status) if is_lost_connection(&status) => Ok(None),
                Err(status) => Err(status.into()),
            }
        };
        timeout(ANSWER_LIMIT * 3, greet)
            .await
            .ok()
            .with_context(|| format!("the worker at {address} does not answer; if it is suspended, resume it"))?
    }
}
