//! `abide runs`, `show`, `logs`, and `wait`.

use std::time::Duration;

use abide_api::{GetRunRequest, GetTreeRequest, ListRunsRequest, from_json};
use abide_proto::{
    event::View,
    run::{Branch, Run, RunKind, RunState},
};
use anyhow::Result;
use jiff::{Timestamp, tz::TimeZone};
use tokio::time::timeout;

use super::{
    Exit, Globals,
    door::{Api, ApiEndpoint},
    feed::{Feed, Update},
    follow::conclude,
    output::{self, DIM, line, short},
    render, tasks,
};

pub async fn list(
    globals: &Globals,
    state: Option<RunState>,
    session: Option<String>,
    children: bool,
    limit: u32,
) -> Result<Exit> {
    let request = ListRunsRequest {
        org: globals.org.clone(),
        state: state.map(|state| state.to_string()),
        session,
        children,
        before: None,
        limit,
    };
    let runs = ApiEndpoint::api().await?.list_runs(request).await?.into_inner().runs;
    let runs = runs.into_iter().map(Run::try_from).collect::<Result<Vec<_>, _>>()?;
    if globals.json {
        output::json(&runs);
    } else if runs.is_empty() {
        output::note("There are no such runs. Start one with `abide run`.");
    } else {
        let row = |run: &Run| {
            let scripted =
                if run.model.as_ref().is_some_and(|model| model.starts_with("script/")) { " (scripted)" } else { "" };
            [
                short(run.id),
                format!("{}{scripted}", line(&run.agent)),
                run.state.to_string(),
                local(run.created_at),
                render::dollars(run.usage.cost_micros),
                short(run.session),
            ]
        };
        output::table(["RUN", "AGENT", "STATE", "STARTED", "COST", "SESSION"], runs.iter().map(row));
    }
    Ok(Exit::Done)
}

pub async fn show(globals: &Globals, run: String) -> Result<Exit> {
    let mut api = ApiEndpoint::api().await?;
    let run = fetch(&mut api, globals, run).await?;
    let tree: Branch = from_json(
        api.get_tree(GetTreeRequest { org: globals.org.clone(), run: run.id.to_string() })
            .await?
            .into_inner()
            .tree_json,
    )?;
    if globals.json {
        output::json(&run.with_tree(&tree));
        return Ok(Exit::Done);
    }
    let fields = [
        ("run", Some(run.id.to_string())),
        ("session", Some(run.session.to_string())),
        (if run.kind == RunKind::Agent { "agent" } else { "workflow" }, Some(line(&run.agent))),
        ("parent", run.parent.map(|parent| parent.to_string())),
        ("model", run.model.as_deref().map(render::model)),
        ("state", Some(run.state.to_string())),
        ("reason", run.reason.as_ref().map(|reason| format!("{}: {}", reason.code, output::text(&reason.message)))),
        ("stuck", run.stuck.clone()),
        ("started", Some(local(run.created_at))),
        ("ended", run.ended_at.map(local)),
        ("usage", Some(render::usage(run.usage))),
        (
            "files",
            run.artifacts
                .iter()
                .map(|artifact| output::line(&artifact.name))
                .reduce(|all, name| format!("{all}, {name}")),
        ),
    ];
    output::fields(fields);
    if !tree.branches.is_empty() {
        output::out(format_args!("\n{}\n{}", line(&tree.name), tasks::tree(&tree, "").join("\n")));
    }
    render::waiting(&run.waiting).for_each(|entry| output::out(format_args!("\n{entry}")));
    run.output_text().iter().for_each(|answer| output::out(format_args!("\n{}", output::text(answer))));
    Ok(Exit::Done)
}

pub async fn logs(globals: &Globals, run: String, view: View, follow: bool) -> Result<Exit> {
    let mut feed = Feed::open(globals, &ApiEndpoint::from_env()?, run, Some(view), follow).await?;
    while let Some(update) = feed.next().await? {
        let Update::Event(event) = update else { continue };
        if globals.json {
            output::json_line(&event);
        } else if view == View::Debug {
            let at = event.at.to_zoned_datetime(TimeZone::system());
            output::out(format_args!(
                "{DIM}{:3} {}{DIM:#} {}",
                event.seq,
                at.strftime("%H:%M:%S%.3f"),
                render::describe(&event, true)
            ));
        } else {
            output::out(render::describe(&event, true));
        }
    }
    Ok(Exit::Done)
}

pub async fn wait(globals: &Globals, run: String, limit: Option<Duration>) -> Result<Exit> {
    let mut feed = Feed::open(globals, &ApiEndpoint::from_env()?, run, None, true).await?;
    // The first state comes at once, whatever the limit.
    let mut run = feed.until(|_| true).await?;
    if !run.is_at_rest() {
        run = match timeout(limit.unwrap_or(Duration::MAX), feed.until(Run::is_at_rest)).await {
            Ok(rested) => rested?,
            Err(_) => fetch(&mut feed.api, globals, run.id.to_string()).await.unwrap_or(run),
        };
    }
    Ok(conclude(globals, &run, false))
}

pub async fn fetch(api: &mut Api, globals: &Globals, run: String) -> Result<Run> {
    Ok(api
        .get_run(GetRunRequest { org: globals.org.clone(), run })
        .await?
        .into_inner()
        .run
        .unwrap_or_default()
        .try_into()?)
}

pub fn local(at: Timestamp) -> String {
    at.to_zoned_datetime(TimeZone::system()).strftime("%Y-%m-%d %H:%M:%S").to_string()
}
