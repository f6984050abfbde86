//! `abide schedule`.

use abide_api::{ControlScheduleRequest, ListSchedulesRequest, convert_all, list_all};
use abide_proto::run::ScheduleStatus;
use anyhow::Result;
use clap::Subcommand;
use serde_json::json;

use crate::{
    exit::Exit,
    globals::Globals,
    output,
    output::{line, short},
    render::local_time,
};

#[derive(Subcommand)]
pub enum ScheduleCommand {
    /// List the schedules, with their next times
    List,
    /// Have it start no run until it is resumed
    Pause { name: String },
    /// Let a paused schedule go on
    Resume { name: String },
    /// Start its run now, and print the id
    Trigger { name: String },
}

pub async fn schedule(globals: &Globals, command: Option<ScheduleCommand>) -> Result<Exit> {
    let (command, name, summary) = match command {
        None | Some(ScheduleCommand::List) => return list(globals).await,
        Some(ScheduleCommand::Pause { name }) => ("pause", name, "is paused. A run that it has started goes on"),
        Some(ScheduleCommand::Resume { name }) => ("resume", name, "goes on"),
        Some(ScheduleCommand::Trigger { name }) => ("trigger", name, ""),
    };
    let request = ControlScheduleRequest { org: globals.org.clone(), name: name.clone(), command: command.into() };
    match globals.api().await?.control_schedule(request).await?.into_inner().run {
        run if globals.json => output::json(&json!({"name": name, "command": command, "run": run})),
        Some(run) => output::out(run),
        None => output::out(format_args!("The schedule {} {summary}.", line(&name))),
    }
    Ok(Exit::Done)
}

async fn list(globals: &Globals) -> Result<Exit> {
    let api = globals.api().await?;
    let request = ListSchedulesRequest { org: globals.org.clone(), ..Default::default() };
    let schedules: Vec<ScheduleStatus> = convert_all(list_all!(api.list_schedules(request).schedules)?)?;
    if globals.json {
        output::json(&schedules);
    } else if schedules.is_empty() {
        output::note("There is no schedule yet. Apply a Schedule, or a workflow that has a `schedule`.");
    } else {
        let row = |ScheduleStatus { name, target, when, paused, next_at, last_run, .. }: &ScheduleStatus| {
            let next = if *paused { "paused".into() } else { next_at.map(local_time).unwrap_or_default() };
            [name.clone(), line(target), line(when), next, last_run.map(short).unwrap_or_default()]
        };
        output::table(["NAME", "RUNS", "WHEN", "NEXT", "LAST RUN"], schedules.iter().map(row));
        for ScheduleStatus { name, last_error, .. } in &schedules {
            last_error.iter().for_each(|why| output::warning(&format!("{name} could not start a run: {why}")));
        }
    }
    Ok(Exit::Done)
}
