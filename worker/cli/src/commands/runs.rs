//! `abide runs`, `show`, `logs`, and `wait`.

use std::time::Duration;

use abide_api::{Convert, GetTreeRequest, ListRunsRequest, ListRunsResponse};
use abide_proto::{
    event::View,
    run::{Run, RunKind, RunState, RunTreeNode},
};
use anyhow::Result;
use clap::{
    Args,
    builder::{PossibleValuesParser, TypedValueParser},
};
use jiff::{ZonedDateTime, tz::TimeZone};
use strum::VariantNames;
use tokio::time::timeout;

use crate::{
    exit::Exit,
    globals::Globals,
    output,
    output::{DIM, line, short},
    queries::fetch_run,
    render,
    render::{local_time, tasks},
    run_ref::RunRef,
    run_report::report_with_next_steps,
    time_span,
    values::metadata_pairs,
    watch::{RunWatch, Update},
};

#[derive(Args)]
pub struct RunsArgs {
    /// Only runs in this state
    #[arg(long, value_parser = one_of::<RunState>())]
    state: Option<RunState>,
    /// Only runs of this session
    #[arg(long, value_name = "ID")]
    session: Option<String>,
    /// Only runs whose session has this metadata, such as customer=7 or end_user=ann
    #[arg(long, value_name = "KEY=VALUE")]
    metadata: Vec<String>,
    /// Only runs of this agent or workflow, children too
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// Only runs that ended for this reason, such as BUDGET_EXCEEDED, children too
    #[arg(long, value_name = "CODE")]
    reason: Option<String>,
    /// Only runs that began at this time or later, such as 2027-01-31, 2027-01-31T09:30 or 12h
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
    /// Only runs that began before this time, or by the end of this day
    #[arg(long, value_name = "TIME")]
    until: Option<String>,
    /// Also those that another run has started
    #[arg(long)]
    all: bool,
    /// At most this many, up to 1000
    #[arg(long, default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..=1000))]
    limit: u32,
    /// Go on after an earlier page, which has printed this on stderr
    #[arg(long)]
    cursor: Option<String>,
}

#[derive(Args)]
pub struct LogsArgs {
    #[command(flatten)]
    run: RunRef,
    /// Go on until the run ends
    #[arg(short, long)]
    follow: bool,
    /// Which events to print
    #[arg(long, default_value = "conversation", value_parser = one_of::<View>())]
    view: View,
}

#[derive(Args)]
pub struct WaitArgs {
    #[command(flatten)]
    run: RunRef,
    /// Give up after this many seconds, with exit status 1
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
}

pub async fn list(globals: &Globals, args: RunsArgs) -> Result<Exit> {
    let now = ZonedDateTime::now();
    let time = |flag, text: Option<String>| text.map(|text| time_span::read(flag, &text, &now)).transpose();
    let request = ListRunsRequest {
        org: globals.org.clone(),
        state: args.state.map(|state| state.to_string()),
        session: args.session,
        agent: args.agent,
        reason: args.reason,
        metadata: metadata_pairs(&args.metadata)?,
        since: time("--since", args.since)?.map(|span| span.start).into_api(),
        until: time("--until", args.until)?.map(|span| span.end).into_api(),
        children: args.all,
        limit: args.limit,
        cursor: args.cursor,
    };
    let ListRunsResponse { runs, next_cursor } = globals.api().await?.list_runs(request).await?.into_inner();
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
                local_time(run.created_at),
                render::dollars(run.usage.cost_micros),
                short(run.session),
            ]
        };
        output::table(["RUN", "AGENT", "STATE", "STARTED", "COST", "SESSION"], runs.iter().map(row));
    }
    if let Some(cursor) = next_cursor {
        output::note(format_args!("For older runs, add --cursor {cursor}"));
    }
    Ok(Exit::Done)
}

pub async fn show(globals: &Globals, run: String) -> Result<Exit> {
    let mut api = globals.api().await?;
    let run = fetch_run(&mut api, globals, run).await?;
    let request = GetTreeRequest { org: globals.org.clone(), run: run.id.to_string() };
    let tree = RunTreeNode::try_from(api.get_tree(request).await?.into_inner().tree.unwrap_or_default())?;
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
        ("started", Some(local_time(run.created_at))),
        ("ended", run.ended_at.map(local_time)),
        ("usage", Some(render::usage(run.usage))),
        ("input", render::cache_use(run.usage)),
        ("request", run.last_request.map(render::request_parts)),
        ("warning", run.cache_warning.as_deref().map(line)),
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

pub async fn logs(globals: &Globals, args: LogsArgs) -> Result<Exit> {
    let LogsArgs { run: RunRef { run }, follow, view } = args;
    let mut watch = RunWatch::open(globals, &globals.endpoint()?, run, Some(view), follow).await?;
    while let Some(update) = watch.next().await? {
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

pub async fn wait(globals: &Globals, args: WaitArgs) -> Result<Exit> {
    let WaitArgs { run: RunRef { run }, timeout: limit } = args;
    let mut watch = RunWatch::open(globals, &globals.endpoint()?, run, None, true).await?;
    // The first state comes at once, whatever the limit.
    let mut run = watch.until(|_| true).await?;
    if !run.is_ended_or_blocked() {
        run = match timeout(limit.unwrap_or(Duration::MAX), watch.until(Run::is_ended_or_blocked)).await {
            Ok(final_run) => final_run?,
            Err(_) => fetch_run(&mut watch.api, globals, run.id.to_string()).await.unwrap_or(run),
        };
    }
    Ok(report_with_next_steps(globals, &run, false))
}

fn one_of<T>() -> impl TypedValueParser<Value = T>
where
    T: VariantNames + std::str::FromStr<Err = strum::ParseError> + Clone + Send + Sync + 'static,
{
    PossibleValuesParser::new(T::VARIANTS).try_map(|name| name.parse())
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).ok_or("give a number of seconds")
}
