//! `abide audit`, `gc` and `reseal`.

use std::time::Duration;

use abide_api::*;
use abide_proto::{
    access::{AuditEntry, GarbageReport},
    wording::count,
};
use anyhow::Result;
use clap::Args;
use serde_json::json;

use crate::{
    connection::Api, endpoint::ApiEndpoint, exit::Exit, globals::Globals, output, output::line, render::local_time,
};

#[derive(Args)]
pub struct AuditArgs {
    #[arg(long, default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..))]
    limit: u32,
    /// Only entries before this one
    #[arg(long, value_name = "SEQ")]
    before: Option<u64>,
}

#[derive(Args)]
pub struct GcArgs {
    /// Also remove the runs that ended longer ago, such as 30d: those of --org, or without it of every organisation
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    keep: Option<Duration>,
    /// How long content is set aside before a later gc deletes it; 0s is safe only while nothing runs or is applied
    #[arg(long, value_name = "DURATION", value_parser = duration, default_value = "1h")]
    grace: Duration,
    /// Count the runs that would go, and change nothing
    #[arg(long)]
    dry_run: bool,
}

pub(super) fn duration(text: &str) -> Result<Duration, &'static str> {
    abide_dsl::duration::of_text(text).ok_or("give a time such as 90s, 12h or 30d")
}

/// Warns before it starts a local worker, since an operator may have meant the worker of a system service.
pub(super) async fn api(globals: &Globals) -> Result<Api> {
    let endpoint = globals.endpoint()?;
    if let ApiEndpoint::Local { stack, autostart: true } = &endpoint
        && endpoint.try_connect().await?.is_none()
    {
        output::warning(&format!(
            "no worker runs in {}, so one is started. If you mean a service's, set ABIDE_HOME to its home",
            stack.home().display()
        ));
    }
    Ok(endpoint.open().await?.api)
}

pub async fn audit(globals: &Globals, args: AuditArgs) -> Result<Exit> {
    let AuditArgs { limit, before } = args;
    let mut api = api(globals).await?;
    let mut cursor = before.map(|seq| cursor_after("audit", &seq));
    let mut entries = Vec::new();
    while let left @ 1.. = limit.saturating_sub(entries.len() as u32) {
        let request = ListAuditRequest { org: globals.org.clone(), limit: left.min(MAX_PAGE_SIZE), cursor };
        let page = api.list_audit(request).await?.into_inner();
        entries.extend(page.entries);
        cursor = page.next_cursor;
        if cursor.is_none() {
            break;
        }
    }
    let row = |entry: &AuditEntry| {
        let outcome = entry.outcome.clone().unwrap_or("unknown".into());
        [
            entry.seq.to_string(),
            local_time(entry.at),
            line(&entry.who),
            entry.action.clone(),
            outcome,
            output::excerpt(&entry.subject, 200),
        ]
    };
    match &convert_all::<AuditEntry, _>(entries)?[..] {
        entries if globals.json => output::json(&entries),
        [] => output::note("The audit log has no such entry."),
        entries => output::table(["SEQ", "AT", "WHO", "ACTION", "OUTCOME", "SUBJECT"], entries.iter().map(row)),
    }
    Ok(Exit::Done)
}

pub async fn gc(globals: &Globals, GcArgs { keep, grace, dry_run }: GcArgs) -> Result<Exit> {
    let request = CollectGarbageRequest {
        org: globals.org.clone(),
        keep_seconds: keep.map(|keep| keep.as_secs()),
        grace_seconds: grace.as_secs(),
        dry_run,
        all_orgs: globals.org.is_empty(),
    };
    let report = GarbageReport::from_api(api(globals).await?.collect_garbage(request).await?.into_inner().report)?;
    let runs = count(report.runs as usize, "run");
    let contents = count(report.contents as usize, "blob");
    if globals.json {
        output::json(&report);
    } else if dry_run {
        output::out(format_args!("Would remove {runs}, and {contents} that nothing needs already."));
    } else {
        output::out(format_args!("Removed {runs}, and {contents} of {:.1} MB.", report.bytes as f64 / 1e6));
    }
    if report.awaited > 0 && !globals.json {
        let runs = count(report.awaited as usize, "old run");
        output::note(match &report.temporal_error {
            None => format!("Kept {runs} for an `abide.Run` that is still open."),
            Some(error) => format!(
                "Kept {runs} that an `abide.Run` may still need, since Temporal does not answer ({}). Run `abide gc` again once it does.",
                output::line(error)
            ),
        });
    }
    if report.set_aside > 0 && !globals.json && !dry_run {
        let grace = jiff::SignedDuration::from_secs(grace.as_secs() as i64);
        output::note(format_args!(
            "Set aside {} that nothing needs. Run `abide gc` again in {grace:#} to free their space.",
            count(report.set_aside as usize, "blob")
        ));
    }
    Ok(Exit::Done)
}

pub async fn reseal(globals: &Globals) -> Result<Exit> {
    let resealed = api(globals).await?.reseal(ResealRequest { org: globals.org.clone() }).await?.into_inner().resealed;
    match globals.json {
        true => output::json(&json!({"resealed": resealed})),
        false => output::out(format_args!(
            "Encrypted {} anew. All now have this worker's first key.",
            count(resealed as usize, "secret")
        )),
    }
    Ok(Exit::Done)
}
