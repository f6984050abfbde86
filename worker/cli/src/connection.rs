//! Connects to a worker's API once, without starting a worker or waiting for one.

pub use abide_api::is_lost_connection;
use abide_api::{
    Bearer, GetStatusRequest, GetStatusResponse, MAX_MESSAGE_BYTES, abide_service_client::AbideServiceClient,
};
use abide_proto::failure::root_cause;
use anyhow::{Result, bail};
use tokio::time::timeout;
use tonic::{
    Code, Status,
    service::interceptor::InterceptedService,
    transport::{Channel, Endpoint},
};

use crate::address::{ANSWER_LIMIT, bearer};

pub type Api = AbideServiceClient<InterceptedService<Channel, Bearer>>;

/// A client of a worker that has answered, with the status that the worker gave.
pub struct Connection {
    pub api: Api,
    pub status: GetStatusResponse,
}

/// The result of one attempt to reach a worker.
pub enum Probe {
    Connected(Box<Connection>),
    /// A worker listens, and says why it cannot serve now.
    Outage(Status),
    NoWorker,
}

impl Probe {
    pub fn connection(self) -> Option<Connection> {
        match self {
            Self::Connected(connection) => Some(*connection),
            Self::Outage(_) | Self::NoWorker => None,
        }
    }
}

/// Whether the worker itself has said to try again, and why.
pub fn is_outage(status: &Status) -> bool {
    status.code() == Code::Unavailable && std::error::Error::source(status).is_none()
}

/// Tries the endpoints in order, until a worker answers. `address` names them in an error.
pub async fn probe(address: &str, endpoints: Vec<Endpoint>, token: &str) -> Result<Probe> {
    let mut result = Probe::NoWorker;
    for endpoint in endpoints {
        let Ok(answer) = timeout(ANSWER_LIMIT * 3, probe_one(endpoint, bearer(token)?)).await else {
            bail!("the worker at {address} does not answer; if it is suspended, resume it");
        };
        match answer? {
            connected @ Probe::Connected(_) => return Ok(connected),
            outage @ Probe::Outage(_) => result = outage,
            Probe::NoWorker => {}
        }
    }
    Ok(result)
}

async fn probe_one(endpoint: Endpoint, bearer: Bearer) -> Result<Probe> {
    let channel = match endpoint.connect().await.map_err(|error| root_cause(&error)) {
        Ok(channel) => channel,
        Err(why) if why.contains("certificate") => bail!(
            "the worker at {} is not trusted ({why}); set ABIDE_CA to the certificate of its authority",
            endpoint.uri()
        ),
        Err(_) => return Ok(Probe::NoWorker),
    };
    let mut api = AbideServiceClient::with_interceptor(channel, bearer).max_decoding_message_size(MAX_MESSAGE_BYTES);
    match api.get_status(GetStatusRequest::default()).await {
        Ok(status) => Ok(Probe::Connected(Box::new(Connection { api, status: status.into_inner() }))),
        Err(status) if is_lost_connection(&status) && is_outage(&status) => Ok(Probe::Outage(status)),
        Err(status) if is_lost_connection(&status) => Ok(Probe::NoWorker),
        Err(status) => Err(status.into()),
    }
}
