//! `abide plugin`.

mod git;
mod source;

use abide_api::{
    AwaitPushRequest, Convert, DeletePluginRequest, GetPluginsRequest, PushPluginRequest, convert_all, list_all,
    push_plugin_request::Source,
};
use abide_documents::{
    Kind,
    plugin::{MemberSummary, Options, Report, State},
};
use abide_plugin::{Package, refusal_message};
use abide_proto::wording::count;
use anyhow::Result;
use clap::Subcommand;
use tonic::Status;

use crate::{
    connection::is_lost_connection,
    exit::Exit,
    globals::Globals,
    output,
    output::{BOLD, DIM, line, short},
    render::local_time,
};

#[derive(Subcommand)]
pub enum PluginCommand {
    /// Install or upgrade a plugin; nothing from it is run
    Push {
        /// A folder, a zip, a git address (URL#BRANCH), or with --marketplace a plugin's name
        source: String,
        /// The folder, zip or git address of a marketplace
        #[arg(long, value_name = "SOURCE")]
        marketplace: Option<String>,
        /// Put the plugin's name before the slug of each skill, server and workflow; upgrades keep it
        #[arg(long)]
        prefix: bool,
        /// Install it under this name, and not its own
        #[arg(long)]
        name: Option<String>,
        /// Print what would be done, and change nothing
        #[arg(long)]
        dry_run: bool,
    },
    /// List the plugins
    List,
    /// Show a plugin's members, warnings and versions
    Show { name: String },
    /// Return to an earlier version
    Rollback {
        name: String,
        /// Its version, or 8 characters of its digest; by default the one that was installed before
        version: Option<String>,
        /// Print what would be done, and change nothing
        #[arg(long)]
        dry_run: bool,
    },
    /// Delete a plugin with its members; runs that use it go on
    Delete { name: String },
}

pub async fn plugin(globals: &Globals, command: PluginCommand) -> Result<Exit> {
    let org = globals.org.clone();
    match command {
        PluginCommand::Push { source, marketplace, prefix, name, dry_run } => {
            let (zip, entry) = source::fetch(&source, marketplace.as_deref())?;
            // The plugin is read here too, so that no worker is started for an invalid one.
            let options = Options { prefix, name, entry };
            let read = Package::open(zip[..].into()).and_then(|package| abide_plugin::read(&package, &options));
            read.map_err(|causes| Status::failed_precondition(refusal_message(&causes)))?;
            let name = options.name;
            let entry = options.entry.into_api();
            push(globals, PushPluginRequest { org, source: Some(Source::Zip(zip)), name, entry, prefix, dry_run })
                .await?;
        }
        PluginCommand::Rollback { name, version, dry_run } => {
            let source = Some(Source::Earlier(version.unwrap_or_default()));
            push(globals, PushPluginRequest { org, source, name: Some(name), dry_run, ..Default::default() }).await?;
        }
        PluginCommand::List => list(globals, &get(globals, None).await?),
        PluginCommand::Show { name } => get(globals, Some(name)).await?.iter().for_each(|report| show(globals, report)),
        PluginCommand::Delete { name } => {
            let report = Report::from_api(
                globals.api().await?.delete_plugin(DeletePluginRequest { org, name }).await?.into_inner().report,
            )?;
            match globals.json {
                true => output::json(&report),
                false => output::out(format_args!(
                    "Plugin {} deleted, with {}",
                    report.name,
                    count(report.dropped.len(), "member")
                )),
            }
        }
    }
    Ok(Exit::Done)
}

async fn get(globals: &Globals, name: Option<String>) -> Result<Vec<Report>> {
    let api = globals.api().await?;
    let request = GetPluginsRequest { org: globals.org.clone(), name, ..Default::default() };
    Ok(convert_all(list_all!(api.get_plugins(request).reports)?)?)
}

/// Pushes the plugin and waits for the result, even if the worker restarts.
async fn push(globals: &Globals, request: PushPluginRequest) -> Result<()> {
    let endpoint = globals.endpoint()?;
    let mut api = endpoint.open().await?.api;
    let awaited =
        AwaitPushRequest { org: globals.org.clone(), push: api.push_plugin(request).await?.into_inner().push };
    let report: Report = loop {
        match api.await_push(awaited.clone()).await {
            Err(status) if is_lost_connection(&status) => api = endpoint.await_worker().await?.api,
            reply => break Report::from_api(reply?.into_inner().report)?,
        }
    };
    if globals.json {
        output::json(&report);
        return Ok(());
    }
    let summary = match (report.state, report.changed) {
        (_, false) => "is unchanged",
        (State::Planned, _) => "would be installed",
        _ => "is installed",
    };
    let replaced = report.replaces.as_ref().map(|old| format!(" in place of {}", line(old))).unwrap_or_default();
    describe(&report, &format!("{summary}{replaced}"));
    if let Some(agent) = report.members.iter().find(|member| member.kind == Kind::Agent)
        && report.state == State::Ready
    {
        output::note(format_args!(
            "{DIM}Run it with `{}`.{DIM:#}",
            globals.suggest(format_args!("run {} \"…\"", agent.slug))
        ));
    }
    Ok(())
}

fn describe(report: &Report, summary: &str) {
    let Report { name, version, digest, members, dropped, needs, warnings, .. } = report;
    warnings.iter().for_each(|warning| {
        output::warning(&line(&format!("{}: {} ({})", warning.path, warning.message, warning.kind)))
    });
    let version = version.as_ref().map(|version| format!(" {}", line(version))).unwrap_or_default();
    output::out(format_args!("Plugin {BOLD}{name}{BOLD:#}{version} ({}) {summary}", short(digest)));
    for MemberSummary { kind, slug, endpoint: reaches } in members {
        let reaches = reaches.as_ref().map(|reaches| format!("  {DIM}{}{DIM:#}", line(reaches))).unwrap_or_default();
        output::out(format_args!("  {kind:9} {slug}{reaches}"));
    }
    dropped
        .iter()
        .for_each(|MemberSummary { kind, slug, .. }| output::out(format_args!("  {kind:9} {slug} is dropped")));
    if !needs.is_empty() {
        output::out(format_args!(
            "It needs {}: from the shell, `--env` or `--environment`.",
            Vec::from_iter(needs.clone()).join(", ")
        ));
    }
}

fn show(globals: &Globals, report: &Report) {
    if globals.json {
        return output::json(report);
    }
    report.failure.iter().for_each(|why| output::warning(why));
    describe(
        report,
        &if report.state == State::Failed { "has failed its last push".into() } else { format!("is {}", report.state) },
    );
    let rows = report.versions.iter().map(|version| {
        let tag = format!(
            "{}{}",
            line(version.version.as_deref().unwrap_or("-")),
            if version.current { " (current)" } else { "" }
        );
        [tag, short(&version.digest), local_time(version.pushed_at), line(&version.pushed_by)]
    });
    output::out("");
    output::table(["VERSION", "DIGEST", "PUSHED", "BY"], rows);
}

fn list(globals: &Globals, reports: &[Report]) {
    let row = |report: &Report| {
        let of = |kind| report.members.iter().filter(|member| member.kind == kind).count().to_string();
        let version = line(&report.label());
        [
            report.name.clone(),
            version,
            report.state.to_string(),
            of(Kind::Skill),
            of(Kind::McpServer),
            output::excerpt(&report.description, 60),
        ]
    };
    match reports {
        _ if globals.json => output::json(&reports),
        [] => output::note("There is no plugin yet. Install one with `abide plugin push SOURCE`."),
        _ => output::table(["NAME", "VERSION", "STATE", "SKILLS", "SERVERS", "DESCRIPTION"], reports.iter().map(row)),
    }
}
