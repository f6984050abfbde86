//! The way to the API: an address from the environment, or the local worker, which is started if need be.

use std::time::Duration;

pub use abide_api::is_lost_connection;
use abide_api::{
    Bearer, GetStatusRequest, GetStatusResponse, MAX_MESSAGE_BYTES, abide_service_client::AbideServiceClient,
};
use abide_proto::{failure::root_cause, placeholders::Values};
use anyhow::{Context, Result, anyhow, bail};
use tokio::time::{Instant, sleep, timeout};
use tonic::{
    Code, Status,
    service::interceptor::InterceptedService,
    transport::{Channel, Endpoint},
};

use super::{Misuse, output};
use crate::{
    dial::{ANSWER_LIMIT, authority, bearer, endpoints},
    env,
    local::{
        daemon::{self, Inheritance, Starting},
        home::Home,
    },
};

const START_LIMIT: Duration = Duration::from_secs(90);
const POLL: Duration = Duration::from_millis(20);

pub type Api = AbideServiceClient<InterceptedService<Channel, Bearer>>;

#[derive(Clone)]
pub enum ApiEndpoint {
    Remote { address: String, token: String },
    Local { home: Home, autostart: Option<Inheritance> },
}

pub struct Opened {
    pub api: Api,
    pub status: GetStatusResponse,
}

/// The worker itself has said to try again, and why.
pub fn is_outage(status: &Status) -> bool {
    status.code() == Code::Unavailable && std::error::Error::source(status).is_none()
}

impl ApiEndpoint {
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
        Ok(Self::Remote { address, token })
    }

    /// This process's values of these variables. The local worker outlives the shell that started it, and any other has
    /// settings of its own.
    pub fn ambient(&self, names: Vec<String>) -> Values {
        let names = names.into_iter().filter(|_| matches!(self, Self::Local { .. }));
        names.filter_map(|name| env(&name).map(|value| (name, value))).collect()
    }

    /// For a command with one thing to ask.
    pub async fn api() -> Result<Api> {
        Ok(Self::from_env()?.open().await?.api)
    }

    pub async fn open(&self) -> Result<Opened> {
        let (home, autostart) = match self {
            Self::Local { home, autostart } => (home, autostart),
            Self::Remote { address, .. } => {
                let silence =
                    || anyhow!("no worker answers at {address}; check ABIDE_ADDRESS, and whether it needs https://");
                return self.ask().await?.map_err(|outage| outage.map_or_else(silence, Into::into));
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

    /// None if nothing listens, or can answer.
    pub async fn knock(&self) -> Result<Option<Opened>> {
        Ok(self.ask().await?.ok())
    }

    async fn ask(&self) -> Result<Greeting> {
        let mut outage = None;
        let (address, endpoints, token) = match self {
            Self::Remote { address, token } => {
                (address.clone(), endpoints(address, authority()?.as_deref())?, token.clone())
            }
            Self::Local { home, .. } => {
                let Ok(token) = std::fs::read_to_string(home.token_file()) else { return Ok(Err(None)) };
                let address = format!("unix:{}", home.socket()?.display());
                let endpoint = Endpoint::from_shared(address.clone())?
                    .http2_keep_alive_interval(ANSWER_LIMIT)
                    .keep_alive_timeout(ANSWER_LIMIT * 4);
                (address, vec![endpoint], token)
            }
        };
        for endpoint in endpoints {
            let answer = timeout(ANSWER_LIMIT * 3, greet(endpoint, bearer(&token)?)).await.ok();
            match answer
                .with_context(|| format!("the worker at {address} does not answer; if it is suspended, resume it"))??
            {
                Ok(opened) => return Ok(Ok(opened)),
                Err(why) => outage = why.or(outage),
            }
        }
        Ok(Err(outage))
    }
}

/// The error is what a worker has said of an outage, if one listens.
type Greeting = Result<Opened, Option<Status>>;

async fn greet(endpoint: Endpoint, bearer: Bearer) -> Result<Greeting> {
    let channel = match endpoint.connect().await.map_err(|error| root_cause(&error)) {
        Ok(channel) => channel,
        Err(why) if why.contains("certificate") => bail!(
            "the worker at {} is not trusted ({why}); set ABIDE_CA to the certificate of its authority",
            endpoint.uri()
        ),
        Err(_) => return Ok(Err(None)),
    };
    let mut api = AbideServiceClient::with_interceptor(channel, bearer).max_decoding_message_size(MAX_MESSAGE_BYTES);
    match api.get_status(GetStatusRequest::default()).await {
        Ok(status) => Ok(Ok(Opened { api, status: status.into_inner() })),
        Err(status) if is_lost_connection(&status) => Ok(Err(Some(status).filter(is_outage))),
        Err(status) => Err(status.into()),
    }
}
