//! Reports what has come of the decisions on a run's files.

use abide_proto::{
    event::{EventKind, View},
    review::{ChangeSet, FileDecision, ReviewState},
    run::RunState,
    wording::{count, file_name},
};
use anyhow::{Context, Result};

use crate::{
    connection::Api,
    endpoint::ApiEndpoint,
    exit::Exit,
    globals::Globals,
    output,
    output::short,
    queries::fetch_change_set,
    render,
    run_report::report_with_next_steps,
    watch::{RunWatch, Update},
};

const MAX_LISTED_CONFLICTS: usize = 20;
pub const UNFINISHED: &str = "All files are decided, but the run ended before all of that was carried out. `abide recover` goes on with a \
                          run that has failed, and pushes what is due. For any other run, repeat the decision on one file.";

/// Waits until the decisions are carried out, unless some are missing.
pub async fn wait_for_outcome(
    globals: &Globals,
    endpoint: &ApiEndpoint,
    api: &mut Api,
    before: &ChangeSet,
) -> Result<Exit> {
    let run = before.run.to_string();
    let run = run.as_str();
    let had_ended = matches!(before.state, ReviewState::Failed | ReviewState::Reconciled);
    let mut watch = RunWatch::open(globals, endpoint, run.into(), Some(View::Results), true).await?;
    let final_run = loop {
        match watch.next().await?.context("the worker ended the stream early")? {
            Update::Event(event) if matches!(event.kind, EventKind::Reconciled { .. } | EventKind::Pushed { .. }) => {
                output::note(render::describe(&event, true));
            }
            Update::Run(run) if run.is_ended_or_blocked() => break run,
            _ => {}
        }
    };
    *api = watch.api;
    let set = fetch_change_set(globals, api, run, true).await?;
    if globals.json {
        output::json(&set);
    }
    if set.state == ReviewState::Reconciled {
        note_saved_files(globals, &set);
    }
    let failed_meanwhile = final_run.state == RunState::Failed && !had_ended;
    if final_run.state.is_final() && final_run.state != RunState::Completed && !failed_meanwhile {
        return Ok(report_for_ended_run(globals, &set));
    }
    match final_run.waiting.reviews.first() {
        Some(review) if review.conflicts.is_empty() => {
            let again = globals.suggest(format_args!("review {}", short(run)));
            output::note(format_args!(
                "{} of {} left to decide, with `{again}`. Until then no file is taken back.",
                review.undecided, review.files
            ));
            Ok(Exit::Done)
        }
        _ if final_run.state == RunState::Completed && globals.json => Ok(Exit::Done),
        _ => Ok(report_with_next_steps(&Globals { json: false, ..globals.clone() }, &final_run, true)),
    }
}

/// The log of a run that was cancelled or has failed is closed, so only the change set says what has happened.
fn report_for_ended_run(globals: &Globals, set: &ChangeSet) -> Exit {
    let conflicts: Vec<_> = set.changes.iter().filter(|change| change.conflict).collect();
    let undecided = set.changes.iter().filter(|change| change.decision.is_none()).count();
    let again = globals.suggest(format_args!("review {}", short(set.run)));
    if set.state == ReviewState::Reconciled {
        let approved = set.changes.iter().filter(|change| change.decision == Some(FileDecision::Approved)).count();
        let taken_back = set.changes.iter().filter(|change| change.decision.is_some_and(FileDecision::reverts)).count();
        output::note(format_args!("{} approved, {taken_back} taken back", count(approved, "file")));
        Exit::Done
    } else if !conflicts.is_empty() {
        output::note("Conflict: rejected files have been changed by somebody else too, so nothing was taken back");
        for change in conflicts.iter().take(MAX_LISTED_CONFLICTS) {
            output::note(format_args!("  file  {}", file_name(&change.path)));
        }
        output::note(render::after_conflict(globals, set.run) + ".");
        Exit::Waiting
    } else if undecided > 0 {
        let files = set.changes.len();
        output::note(format_args!(
            "{undecided} of {files} left to decide, with `{again}`. Until then no file is taken back."
        ));
        Exit::Done
    } else {
        output::error(UNFINISHED);
        Exit::Failed
    }
}

pub fn note_saved_files(globals: &Globals, set: &ChangeSet) {
    if set.overwritten > 0 {
        let download = globals.suggest(format_args!("download {} --overwritten -o FOLDER", short(set.run)));
        output::note(format_args!(
            "What was overwritten is kept: `{download}` saves {}.",
            count(set.overwritten as usize, "file")
        ));
    }
}
