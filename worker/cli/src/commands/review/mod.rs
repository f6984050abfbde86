//! `abide review`.

mod outcome;
mod selection;

use std::{
    collections::BTreeMap,
    io::{IsTerminal, Write},
};

use abide_api::{DecideReviewRequest, GetPatchRequest};
use abide_proto::{
    review::{ChangeSet, FileDecision, ReviewState},
    run::RunState,
    wording::{count, file_name},
};
use anyhow::Result;
use clap::Args;

use self::{
    outcome::{UNFINISHED, note_saved_files, wait_for_outcome},
    selection::select_files,
};
use crate::{
    connection::Api,
    exit::{Exit, UsageError},
    file_review::{ask_file_by_file, decide_request},
    globals::Globals,
    output,
    output::short,
    prompt::Prompt,
    queries::{fetch_change_set, fetch_run},
    render,
    render::diff,
    run_ref::RunRef,
};

#[derive(Args)]
#[command(group = clap::ArgGroup::new("decision").multiple(true))]
pub struct ReviewArgs {
    #[command(flatten)]
    pub run: RunRef,
    /// Keep the agent's version of these files or folders
    #[arg(long, value_name = "PATH", num_args = 1.., group = "decision")]
    pub approve: Vec<String>,
    /// Return these to how they were before the run
    #[arg(long, value_name = "PATH", num_args = 1.., group = "decision")]
    pub reject: Vec<String>,
    /// After a conflict: leave these as they are now
    #[arg(long, value_name = "PATH", num_args = 1.., group = "decision")]
    pub keep: Vec<String>,
    /// After a conflict: take these back all the same. Your version is saved first
    #[arg(long, value_name = "PATH", num_args = 1.., group = "decision")]
    pub overwrite: Vec<String>,
    /// Approve all that has no other decision
    #[arg(long, group = "decision", conflicts_with = "reject_all")]
    pub approve_all: bool,
    /// Reject all that has no other decision
    #[arg(long, group = "decision")]
    pub reject_all: bool,
    /// What to tell the model about the rejected files, with the session's next message
    #[arg(short, long, value_name = "TEXT", requires = "decision")]
    pub message: Option<String>,
    /// Also approve changes that cannot be shown: binary, over 1 MiB, or holding a secret
    #[arg(long, requires = "decision")]
    pub acknowledge: bool,
    /// Decide only if the change set has this digest, as `--json` gave it
    #[arg(long, value_name = "SHA256", requires = "decision")]
    pub digest: Option<String>,
    /// Print all of the changes for `git apply`
    #[arg(long, conflicts_with = "decision")]
    pub patch: bool,
    /// Print the patch that takes them back
    #[arg(long, requires = "patch")]
    pub reverse: bool,
}

pub async fn review(globals: &Globals, args: ReviewArgs) -> Result<Exit> {
    let endpoint = globals.endpoint()?;
    let mut api = endpoint.open().await?.api;
    let run = run_to_review(globals, &mut api, args.run.run).await?;
    if args.patch {
        return patch(globals, &mut api, run, args.reverse).await;
    }
    let named = [
        (&args.approve, FileDecision::Approved),
        (&args.reject, FileDecision::Rejected),
        (&args.keep, FileDecision::Kept),
        (&args.overwrite, FileDecision::Overwritten),
    ];
    let rest = args.approve_all.then_some(FileDecision::Approved).or(args.reject_all.then_some(FileDecision::Rejected));
    let decides = rest.is_some() || named.iter().any(|(paths, _)| !paths.is_empty());
    let set = fetch_change_set(globals, &mut api, &run, decides).await?;
    if decides {
        let request = DecideReviewRequest {
            files: select_files(&set, named)?,
            rest: rest.map(|rest| rest.to_string()),
            digest: args.digest.unwrap_or(set.digest.to_string()),
            comment: args.message,
            acknowledge: args.acknowledge,
            ..decide_request(globals, &set)
        };
        api.decide_review(request).await?;
        note_earlier_decisions(&set);
    } else if set.is_open() && Prompt::is_possible() && std::io::stdout().is_terminal() && !globals.json {
        ask_file_by_file(globals, &mut Prompt::new(), &mut api, &set).await?;
    } else {
        return Ok(show(globals, &set));
    }
    wait_for_outcome(globals, &endpoint, &mut api, &set).await
}

/// "All" and a folder leave out the files that the person has decided before, which they may have forgotten.
fn note_earlier_decisions(set: &ChangeSet) {
    let mut earlier = BTreeMap::<_, Vec<&str>>::new();
    for change in &set.changes {
        if let Some(decision) = change.decision
            && !change.conflict
        {
            earlier.entry(decision).or_default().push(&change.path);
        }
    }
    for (decision, paths) in earlier {
        let which = if paths.len() > 3 { count(paths.len(), "file") } else { file_name(&paths.join(", ")) };
        output::note(format_args!("Already {decision}, which stands: {which}"));
    }
}

/// Gives the run itself, or its descendant if it is that one's files that wait for a review.
async fn run_to_review(globals: &Globals, api: &mut Api, run: String) -> Result<String> {
    let run = fetch_run(api, globals, run).await?;
    match &run.waiting.reviews[..] {
        reviews if run.state == RunState::Pending || reviews.iter().all(|review| review.run == run.id) => {
            Ok(run.id.to_string())
        }
        [only] => Ok(only.run.to_string()),
        several => {
            let ids: Vec<_> = several.iter().map(|review| format!("{} ({})", short(review.run), review.path)).collect();
            Err(UsageError(format!("several of its children wait for a review; give one of {}", ids.join(", "))).into())
        }
    }
}

fn show(globals: &Globals, set: &ChangeSet) -> Exit {
    if globals.json {
        output::json(set);
        return Exit::Done;
    }
    let entries = set.entries().into_iter().map(|entry| diff::change(&entry.shown));
    entries.chain(diff::describe_unreviewed(set)).for_each(|entry| output::out(entry + "\n"));
    let command = |flags: &str| globals.suggest(format_args!("review {} {flags}", short(set.run)));
    output::note(match set.state {
        _ if set.changes.is_empty() && set.secrets.is_empty() && set.lost.is_empty() && set.folders.is_empty() => {
            "The run has changed no file.".into()
        }
        ReviewState::Capturing => "The agent is still at work. These are its edits so far.".into(),
        ReviewState::AwaitingReview | ReviewState::Failed if set.changes.iter().any(|change| change.conflict) => {
            render::after_conflict(globals, set.run) + "."
        }
        ReviewState::AwaitingReview => format!(
            "Decide with `{}`, or with --approve-all or --reject-all.",
            command("--approve PATH… --reject PATH…")
        ),
        ReviewState::Decided => "All are decided, and the worker is carrying that out.".into(),
        ReviewState::Reconciled => "This review is over.".into(),
        ReviewState::Failed if set.changes.is_empty() => "The run has ended, with no file to decide.".into(),
        ReviewState::Failed if set.is_open() => format!(
            "The run ended first, so these edits are still in its workspace. Take them back with `{}`, or decide file by file.",
            command("--reject-all")
        ),
        ReviewState::Failed => UNFINISHED.into(),
    });
    note_saved_files(globals, set);
    Exit::Done
}

async fn patch(globals: &Globals, api: &mut Api, run: String, reverse: bool) -> Result<Exit> {
    let response = api.get_patch(GetPatchRequest { org: globals.org.clone(), run, reverse }).await?.into_inner();
    let text = || String::from_utf8_lossy(&response.patch);
    if globals.json {
        output::json(&serde_json::json!({"patch": text(), "left_out": response.left_out}));
    } else if std::io::stdout().is_terminal() {
        output::out_piece(&output::text(&text()));
    } else {
        output::stdout_written(std::io::stdout().write_all(&response.patch));
    }
    response.left_out.iter().for_each(|path| {
        output::warning(&format!("`{}` is left out, since it is ignored or holds a secret", output::line(path)))
    });
    Ok(Exit::Done)
}
