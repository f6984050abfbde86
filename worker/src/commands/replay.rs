//! `abide replay`.

use std::{
    io::Read,
    path::{Path, PathBuf},
};

use abide_cli::{Exit, Globals, output, render};
use anyhow::{Context, Result};
use serde_json::json;

use crate::history;

pub async fn replay(globals: &Globals, files: &[PathBuf]) -> Result<Exit> {
    let mut exit = Exit::Done;
    let mut results = Vec::new();
    for file in files {
        let outcome = replay_file(file).await;
        match &outcome {
            Ok(_) if globals.json => {}
            Ok(events) => output::out(format_args!("{} replays ({})", file.display(), render::count(*events, "event"))),
            Err((status, error)) => {
                exit = if exit == Exit::Usage { exit } else { *status };
                output::error(&format!("{}: {error:#}", file.display()));
            }
        }
        results.push(json!({"file": file.to_string_lossy(), "ok": outcome.is_ok(), "error": outcome.err().map(|(_, error)| format!("{error:#}"))}));
    }
    if globals.json {
        output::json(&results);
    }
    Ok(exit)
}

/// Gives the number of events that were replayed.
async fn replay_file(file: &Path) -> Result<usize, (Exit, anyhow::Error)> {
    let mut piped = Vec::new();
    let bytes = if file == Path::new("-") {
        std::io::stdin().read_to_end(&mut piped).map(|_| piped)
    } else {
        std::fs::read(file)
    };
    // PowerShell's `>` writes UTF-16.
    let histories =
        bytes.context("cannot read it").and_then(|bytes| history::from_json(&encoding_rs::UTF_8.decode(&bytes).0));
    let mut events = 0;
    for history in histories.map_err(|error| (Exit::Usage, error))? {
        events += history.events.len();
        history::replay(history).await.map_err(|error| (Exit::Failed, error))?;
    }
    Ok(events)
}
