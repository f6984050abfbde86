//! `abide trigger`.

use std::{
    collections::BTreeMap,
    io::Read,
    path::{Path, PathBuf},
};

use abide_api::{Convert, ListTriggersRequest, TestTriggerRequest, convert_all, list_all};
use abide_documents::trigger_status::{DeliveryOutcome, TriggerDelivery, TriggerPreview, TriggerStatus};
use anyhow::Result;
use clap::Subcommand;
use serde_json::Value;

use crate::{
    exit::{Exit, UsageError},
    globals::Globals,
    output,
    output::{BOLD, line, short},
    render::local_time,
    values::pairs,
};

/// This is more than a delivery may have, and the worker says so.
const MAX_PAYLOAD_BYTES: u64 = 4 << 20;
/// The list of all triggers shows this many deliveries of each outcome.
const SHOWN_PER_OUTCOME: usize = 5;

#[derive(Subcommand)]
pub enum TriggerCommand {
    /// List the triggers, with their last deliveries and why any was refused
    List {
        /// Show only this trigger, with all the deliveries that are kept
        name: Option<String>,
    },
    /// Show what a payload would start, without a signature and without starting it
    Test {
        name: String,
        /// The body of a delivery, or - for stdin
        file: PathBuf,
        /// A header for the trigger's expressions
        #[arg(long = "header", value_name = "KEY=VALUE")]
        headers: Vec<String>,
    },
}

pub async fn trigger(globals: &Globals, command: Option<TriggerCommand>) -> Result<Exit> {
    match command {
        None => list(globals, None).await,
        Some(TriggerCommand::List { name }) => list(globals, name).await,
        Some(TriggerCommand::Test { name, file, headers }) => test(globals, name, &file, &headers).await,
    }
}

async fn list(globals: &Globals, name: Option<String>) -> Result<Exit> {
    let shown_per_outcome = if name.is_some() { usize::MAX } else { SHOWN_PER_OUTCOME };
    let request = ListTriggersRequest { org: globals.org.clone(), name, ..Default::default() };
    let api = globals.api().await?;
    let triggers: Vec<TriggerStatus> = convert_all(list_all!(api.list_triggers(request).triggers)?)?;
    if globals.json {
        output::json(&triggers);
    } else if triggers.is_empty() {
        output::note("There is no trigger yet. Apply a Trigger.");
    } else {
        for (index, trigger) in triggers.iter().enumerate() {
            if index > 0 {
                output::out("");
            }
            print_trigger(trigger, shown_per_outcome);
        }
    }
    Ok(Exit::Done)
}

fn print_trigger(trigger: &TriggerStatus, shown_per_outcome: usize) {
    let TriggerStatus { name, path, scheme, target, sends_event, deliveries } = trigger;
    let effect = if *sends_event { "sends events to" } else { "starts" };
    output::out(format_args!("{BOLD}{name}{BOLD:#} {effect} {}, at {} ({scheme})", line(target), line(path)));
    if deliveries.is_empty() {
        output::out("It has had no delivery yet.");
        return;
    }
    let mut counts = BTreeMap::<String, usize>::new();
    let mut rows = Vec::new();
    for TriggerDelivery { at, id, outcome, run, reason, .. } in deliveries {
        let count = counts.entry(outcome.to_string()).or_default();
        *count += 1;
        if *count <= shown_per_outcome {
            let cell = |text: &Option<String>| text.as_deref().map(line).unwrap_or_default();
            rows.push([
                local_time(*at),
                cell(id),
                outcome.to_string(),
                run.map(short).unwrap_or_default(),
                cell(reason),
            ]);
        }
    }
    output::table(["RECEIVED", "DELIVERY", "OUTCOME", "RUN", "WHY"], rows);
}

async fn test(globals: &Globals, name: String, file: &Path, headers: &[String]) -> Result<Exit> {
    let headers = pairs("--header", headers)?;
    let payload = read_payload(file).map_err(|error| UsageError(format!("cannot read {}: {error}", file.display())))?;
    let request = TestTriggerRequest { org: globals.org.clone(), name, payload, headers };
    let preview = TriggerPreview::from_api(globals.api().await?.test_trigger(request).await?.into_inner().preview)?;
    if globals.json {
        output::json(&preview);
    } else {
        print_preview(&preview);
    }
    Ok(if preview.outcome == DeliveryOutcome::Refused { Exit::Failed } else { Exit::Done })
}

fn read_payload(file: &Path) -> std::io::Result<Vec<u8>> {
    let source: Box<dyn Read> =
        if file == Path::new("-") { Box::new(std::io::stdin()) } else { Box::new(std::fs::File::open(file)?) };
    let mut payload = Vec::new();
    source.take(MAX_PAYLOAD_BYTES).read_to_end(&mut payload)?;
    Ok(payload)
}

fn print_preview(preview: &TriggerPreview) {
    let TriggerPreview { outcome, reason, kind, target, input, run, session_key, metadata } = preview;
    let target = line(target);
    output::out(match (outcome, kind, run) {
        (DeliveryOutcome::Started, Some(kind), _) => format!("It would start the {kind} `{target}`."),
        (DeliveryOutcome::Sent, _, Some(run)) => format!("It would send an event to run {} of `{target}`.", short(run)),
        _ => format!("It would be {outcome}: {}.", line(reason.as_deref().unwrap_or_default())),
    });
    output::fields([("session", session_key.as_deref().map(line))]);
    for (key, value) in metadata {
        output::fields([("metadata", Some(line(&format!("{key}={value}"))))]);
    }
    match input {
        Some(Value::String(message)) => output::out(format_args!("\n{}", output::text(message))),
        Some(value) => output::out(format_args!("\n{}", output::text(&format!("{value:#}")))),
        None => {}
    }
}
