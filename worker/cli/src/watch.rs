//! Streams a run's updates without a gap or a repeat, even if the worker restarts.

use std::time::Duration;

use abide_api::{WatchRunRequest, WatchRunResponse, watch_run_response};
use abide_proto::{
    event::{Delta, Event, View},
    run::Run,
};
use anyhow::{Context, Result, bail};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tonic::{Code, Streaming};

use crate::{
    connection::{Api, is_lost_connection},
    endpoint::ApiEndpoint,
    globals::Globals,
    output,
};

/// How long a follower waits out an outage of Temporal, or for a stopped worker's successor.
const OUTAGE_LIMIT: Duration = Duration::from_secs(15);

pub enum Update {
    Event(Box<Event>),
    Run(Box<Run>),
    Delta(Delta),
    /// The worker is gone, and with it any text that was on its way.
    Interrupted,
}

/// A stream of a run's updates, which reconnects and resumes after the last event that it gave.
pub struct RunWatch {
    endpoint: ApiEndpoint,
    pub api: Api,
    request: WatchRunRequest,
    reattach_hint: String,
    state: State,
    outage: Option<(String, Instant)>,
}

enum State {
    Open(Box<Streaming<WatchRunResponse>>),
    Lost,
    /// Somebody stopped the worker on purpose, so only they may bring one back.
    Stopped,
}

impl RunWatch {
    pub async fn open(
        globals: &Globals,
        endpoint: &ApiEndpoint,
        run: String,
        view: Option<View>,
        follow: bool,
    ) -> Result<Self> {
        let mut api = endpoint.open().await?.api;
        let reattach_hint = format!(
            "The run is kept; come back with `{}`",
            globals.suggest(format_args!("attach {}", output::short(&run)))
        );
        let request = WatchRunRequest {
            org: globals.org.clone(),
            run,
            follow,
            view: view.map(|view| view.to_string()),
            ..Default::default()
        };
        let state = match api.watch_run(request.clone()).await {
            Ok(stream) => State::Open(Box::new(stream.into_inner())),
            Err(status) if is_lost_connection(&status) => State::Lost,
            Err(status) => return Err(status.into()),
        };
        Ok(Self { endpoint: endpoint.clone(), api, request, reattach_hint, state, outage: None })
    }

    /// Gives `None` after the last update. It is safe to drop the future and call again.
    pub async fn next(&mut self) -> Result<Option<Update>> {
        loop {
            let State::Open(stream) = &mut self.state else {
                self.reconnect().await?;
                continue;
            };
            let message = match &self.outage {
                None => stream.message().await,
                Some((why, since)) => match timeout_at(*since + OUTAGE_LIMIT, stream.message()).await {
                    Ok(message) => message,
                    Err(_) => bail!("the worker {why}. {}", self.reattach_hint),
                },
            };
            let update = match message {
                Ok(Some(response)) => response.update,
                Ok(None) => return Ok(None),
                Err(status) => {
                    self.state = match status.code() {
                        Code::Aborted => State::Stopped,
                        _ if is_lost_connection(&status) => State::Lost,
                        _ => return Err(status.into()),
                    };
                    return Ok(Some(Update::Interrupted));
                }
            };
            match update {
                Some(watch_run_response::Update::Event(event)) => {
                    let event = Event::try_from(event)?;
                    self.request.after = event.seq;
                    return Ok(Some(Update::Event(Box::new(event))));
                }
                Some(watch_run_response::Update::Run(run)) => {
                    // The prefix that the user gave might not stay unique.
                    self.request.run = run.id.clone();
                    return Ok(Some(Update::Run(Box::new(run.try_into()?))));
                }
                Some(watch_run_response::Update::Delta(delta)) => return Ok(Some(Update::Delta(delta.into()))),
                Some(watch_run_response::Update::Outage(why)) => {
                    if !why.is_empty() && self.outage.as_ref().is_none_or(|(known, _)| *known != why) {
                        output::warning(&format!("the worker {why}"));
                    }
                    self.outage = (!why.is_empty()).then(|| (why, Instant::now()))
                }
                None => {}
            }
        }
    }

    /// Waits for the first state of the run that passes the test.
    pub async fn until(&mut self, wanted: impl Fn(&Run) -> bool) -> Result<Run> {
        while let Some(update) = self.next().await? {
            if let Update::Run(run) = update
                && wanted(&run)
            {
                return Ok(*run);
            }
        }
        bail!("the worker ended the stream early. {}", self.reattach_hint)
    }

    async fn reconnect(&mut self) -> Result<()> {
        let connection = match (&self.state, &self.endpoint) {
            (State::Stopped, ApiEndpoint::Local { stack, autostart: true }) => {
                let endpoint = ApiEndpoint::Local { stack: stack.clone(), autostart: false };
                timeout(OUTAGE_LIMIT, endpoint.await_worker())
                    .await
                    .ok()
                    .with_context(|| format!("the worker was stopped. {}", self.reattach_hint))??
            }
            _ => self.endpoint.await_worker().await?,
        };
        self.api = connection.api;
        match self.api.watch_run(self.request.clone()).await {
            Ok(stream) => self.state = State::Open(Box::new(stream.into_inner())),
            // The worker that answered is the one that is shutting down.
            Err(status) if is_lost_connection(&status) || status.code() == Code::Aborted => {
                sleep(Duration::from_millis(100)).await
            }
            Err(status) => return Err(status.into()),
        }
        Ok(())
    }
}
