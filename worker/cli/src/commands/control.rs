//! `abide pause`, `resume`, `steer`, `send`, `cancel` and `terminate`.

use std::time::Duration;

use abide_api::{ControlRunRequest, SendEventRequest};
use abide_proto::run::{Run, RunState};
use anyhow::Result;
use clap::Args;
use serde_json::Value;
use tokio::time::timeout;

use crate::{
    exit::Exit,
    globals::Globals,
    output,
    output::short,
    run_ref::RunRef,
    values::{json_or_text, pairs},
    watch::RunWatch,
};

/// Cancelling takes about two seconds at most, unless the worker or Temporal is down.
const CANCEL_WAIT: Duration = Duration::from_secs(10);

#[derive(Args)]
pub struct SteerArgs {
    #[command(flatten)]
    run: RunRef,
    message: String,
}

#[derive(Args)]
pub struct SendArgs {
    #[command(flatten)]
    pub run: RunRef,
    /// The event's type
    #[arg(value_name = "TYPE")]
    pub kind: String,
    /// Its data: JSON, or else text
    pub data: Option<String>,
    /// Set another attribute, such as `subject` or `source`; an event with the same `id` counts once
    #[arg(long, value_name = "NAME=VALUE")]
    pub with: Vec<String>,
}

pub async fn steer(globals: &Globals, args: SteerArgs) -> Result<Exit> {
    control(globals, "steer", args.run.run, args.message).await
}

pub async fn control(globals: &Globals, command: &str, run: String, message: String) -> Result<Exit> {
    let endpoint = globals.endpoint()?;
    let request = ControlRunRequest { org: globals.org.clone(), run, command: command.into(), message };
    let mut run: Run =
        endpoint.open().await?.api.control_run(request).await?.into_inner().run.unwrap_or_default().try_into()?;
    let ended = async {
        RunWatch::open(globals, &endpoint, run.id.to_string(), None, true)
            .await?
            .until(|run| run.state.is_final())
            .await
    };
    if command == "cancel"
        && let Ok(Ok(ended)) = timeout(CANCEL_WAIT, ended).await
    {
        run = ended;
    }
    let summary = match (command, run.state) {
        ("steer", _) => "gets the message before its next model call".into(),
        ("pause", RunState::Paused) => "is paused. What is under way finishes, and nothing new begins".into(),
        ("resume", state) if !state.is_final() => "goes on".into(),
        ("cancel", RunState::Cancelled) | ("terminate", RunState::Terminated) => format!("is {}", run.state),
        (_, state) if state.is_final() => format!("ended as {state} first"),
        _ => "starts nothing more, and ends once Temporal has been told".into(),
    };
    if globals.json {
        output::json(&run)
    } else {
        output::out(format_args!("Run {} {summary}.", short(run.id)))
    }
    Ok(Exit::Done)
}

pub async fn send(globals: &Globals, SendArgs { run, kind, data, with }: SendArgs) -> Result<Exit> {
    let mut event = Value::from_iter(pairs("--with", &with)?);
    event["type"] = kind.into();
    event["data"] = data.map(json_or_text).unwrap_or_default();
    let request = SendEventRequest { org: globals.org.clone(), run: run.run.clone(), event: Some((&event).into()) };
    let event =
        Value::try_from(globals.api().await?.send_event(request).await?.into_inner().event.unwrap_or_default())?;
    if globals.json {
        output::json(&event)
    } else {
        output::out(format_args!("Run {} has the event, and keeps it until a `listen` takes it.", short(run.run)))
    }
    Ok(Exit::Done)
}
