//! `abide review`.

use std::{
    collections::BTreeMap,
    io::{IsTerminal, Write},
};

use abide_api::{
    DecideReviewRequest, GetPatchRequest, GetReviewRequest, GetReviewResponse, decide_review_request::File,
};
use abide_proto::{
    event::{EventKind, View},
    names::did_you_mean,
    review::{ChangeSet, FileDecision, ReviewEntry, ReviewState, ShownChange},
    run::RunState,
    wording::{count, file_name},
};
use anyhow::{Context, Result};

use super::{
    Exit, Globals, Misuse,
    args::ReviewArgs,
    diff,
    door::{Api, ApiEndpoint},
    feed::{Feed, Update},
    follow,
    output::{self, short},
    prompt::Prompt,
    render,
};

const MOST_NAMED: usize = 20;
const UNFINISHED: &str = "All files are decided, but the run ended before all of that was carried out. `abide recover` goes on with a \
                          run that has failed, and pushes what is due. For any other run, repeat the decision on one file.";

pub async fn review(globals: &Globals, args: ReviewArgs) -> Result<Exit> {
    let door = ApiEndpoint::from_env()?;
    let mut api = door.open().await?.api;
    let run = whose(globals, &mut api, args.run.run).await?;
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
    let set = fetch(globals, &mut api, &run, decides).await?;
    if decides {
        let request = DecideReviewRequest {
            files: chosen(&set, named)?,
            rest: rest.map(|rest| rest.to_string()),
            digest: args.digest.unwrap_or(set.digest.to_string()),
            comment: args.message,
            acknowledge: args.acknowledge,
            ..request(globals, &set)
        };
        api.decide_review(request).await?;
        note_earlier_decisions(&set);
    } else if set.is_open() && Prompt::is_possible() && std::io::stdout().is_terminal() && !globals.json {
        in_place(globals, &mut Prompt::new(), &mut api, &set).await?;
    } else {
        return Ok(show(globals, &set));
    }
    outcome(globals, &door, &mut api, &set).await
}

/// "All" and a folder leave out the files that the person has decided before, which they may have forgotten.
fn note_earlier_decisions(set: &ChangeSet) {
    let mut earlier = BTreeMap::<_, Vec<&str>>::new();
    for change in &set.changes {
        if let (Some(decision), false) = (change.decision, change.conflict) {
            earlier.entry(decision).or_default().push(&change.path);
        }
    }
    for (decision, paths) in earlier {
        let which = if paths.len() > 3 { count(paths.len(), "file") } else { file_name(&paths.join(", ")) };
        output::note(format_args!("Already {decision}, which stands: {which}"));
    }
}

/// The run itself, unless it is a descendant whose files wait.
async fn whose(globals: &Globals, api: &mut Api, run: String) -> Result<String> {
    let run = super::runs::fetch(api, globals, run).await?;
    match &run.waiting.reviews[..] {
        reviews if run.state == RunState::Pending || reviews.iter().all(|review| review.run == run.id) => {
            Ok(run.id.to_string())
        }
        [only] => Ok(only.run.to_string()),
        several => {
            let ids: Vec<_> = several.iter().map(|review| format!("{} ({})", short(review.run), review.path)).collect();
            Err(Misuse(format!("several of its children wait for a review; give one of {}", ids.join(", "))).into())
        }
    }
}

pub async fn fetch(globals: &Globals, api: &mut Api, run: &str, without_diffs: bool) -> Result<ChangeSet> {
    let request = GetReviewRequest { org: globals.org.clone(), run: run.into(), without_diffs, ..Default::default() };
    Ok(GetReviewResponse::collect(api.get_review(request).await?.into_inner()).await?)
}

/// Shows each open entry and asks. Each answer is recorded at once. False if the person has left some for later.
pub async fn in_place(globals: &Globals, prompt: &mut Prompt, api: &mut Api, set: &ChangeSet) -> Result<bool> {
    diff::aside(set).for_each(output::note);
    let open: Vec<_> = set.entries().into_iter().filter(|entry| entry.shown.is_open()).collect();
    let mut index = 0;
    while let Some(entry) = open.get(index) {
        let Some(choice) = prompt.review(&entry.shown, index + 1, open.len()).await else { return Ok(false) };
        // "All" passes over what cannot be shown, which has to be asked about by itself.
        let is_covered = |next: &&ReviewEntry<'_>| {
            let ShownChange { conflict, hidden, .. } = &*next.shown;
            choice.for_rest && !conflict && (hidden.is_none() || choice.decision == FileDecision::Rejected)
        };
        let covered: Vec<_> = [entry].into_iter().chain(open[index + 1..].iter().take_while(is_covered)).collect();
        index += covered.len();
        let changes = covered.into_iter().flat_map(|entry| &entry.files);
        let files = changes.map(|change| file(change, choice.decision)).collect();
        api.decide_review(DecideReviewRequest {
            files,
            comment: choice.comment,
            acknowledge: true,
            ..request(globals, set)
        })
        .await?;
    }
    Ok(true)
}

fn request(globals: &Globals, set: &ChangeSet) -> DecideReviewRequest {
    DecideReviewRequest { org: globals.org.clone(), run: set.run.to_string(), ..Default::default() }
}

fn file(change: &ShownChange, decision: FileDecision) -> File {
    File {
        path: change.path.clone(),
        decision: decision.to_string(),
        digest: change.digest.to_string(),
        through_folder: false,
    }
}

/// A folder stands for the files in it, or for its conflicts if the decision is for those. Of two paths that cover a file, the longer wins.
fn chosen(set: &ChangeSet, named: [(&Vec<String>, FileDecision); 4]) -> Result<Vec<File>, Misuse> {
    let mut chosen = BTreeMap::new();
    for (given, decision) in
        named.into_iter().flat_map(|(paths, decision)| paths.iter().map(move |path| (path, decision)))
    {
        let path = given.trim_start_matches("./").trim_end_matches('/');
        let is_itself = |change: &ShownChange| change.path == path || change.old_path.as_deref() == Some(path);
        let is_inside = |change: &ShownChange| path == "." || change.path.starts_with(&format!("{path}/"));
        if !set.changes.iter().any(|change| is_itself(change) || is_inside(change)) {
            let hint = match set.secrets.iter().any(|secret| secret == path) {
                true => Some("; there is no copy of this secret file to go back to".into()),
                false => did_you_mean(path, set.changes.iter().map(|change| change.path.as_str())),
            };
            return Err(Misuse(format!(
                "`{given}` is not among the changes{}",
                hint.unwrap_or("; give its path from the top of the workspace".into())
            )));
        }
        let settles_conflicts = matches!(decision, FileDecision::Kept | FileDecision::Overwritten);
        let is_due = |change: &ShownChange| change.conflict || !settles_conflicts;
        if !set.changes.iter().any(|change| is_itself(change) || (is_inside(change) && is_due(change))) {
            return Err(Misuse(format!("no file in `{given}` is in conflict; `abide review` shows what was decided")));
        }
        for change in set.changes.iter().filter(|change| is_itself(change) || (is_inside(change) && is_due(change))) {
            let weight = if is_itself(change) { usize::MAX } else { path.trim_matches('.').len() };
            let known = chosen.entry(&change.path).or_insert((weight, decision, change));
            if known.0 == weight && known.1 != decision {
                return Err(Misuse(format!("`{given}` is named for two different decisions")));
            } else if known.0 < weight {
                *known = (weight, decision, change);
            }
        }
    }
    Ok(chosen
        .into_values()
        .map(|(weight, decision, change)| File { through_folder: weight != usize::MAX, ..file(change, decision) })
        .collect())
}

fn show(globals: &Globals, set: &ChangeSet) -> Exit {
    if globals.json {
        output::json(set);
        return Exit::Done;
    }
    let entries = set.entries().into_iter().map(|entry| diff::change(&entry.shown));
    entries.chain(diff::aside(set)).for_each(|entry| output::out(entry + "\n"));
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

/// Waits until the decisions are carried out, unless some are missing.
async fn outcome(globals: &Globals, door: &ApiEndpoint, api: &mut Api, before: &ChangeSet) -> Result<Exit> {
    let run = before.run.to_string();
    let run = run.as_str();
    let had_ended = matches!(before.state, ReviewState::Failed | ReviewState::Reconciled);
    let mut feed = Feed::open(globals, door, run.into(), Some(View::Results), true).await?;
    let rested = loop {
        match feed.next().await?.context("the worker ended the stream early")? {
            Update::Event(event) if matches!(event.kind, EventKind::Reconciled { .. } | EventKind::Pushed { .. }) => {
                output::note(render::describe(&event, true));
            }
            Update::Run(run) if run.is_at_rest() => break run,
            _ => {}
        }
    };
    *api = feed.api;
    let set = fetch(globals, api, run, true).await?;
    if globals.json {
        output::json(&set);
    }
    if set.state == ReviewState::Reconciled {
        note_saved_files(globals, &set);
    }
    let failed_meanwhile = rested.state == RunState::Failed && !had_ended;
    if rested.state.is_final() && rested.state != RunState::Completed && !failed_meanwhile {
        return Ok(late_outcome(globals, &set));
    }
    match rested.waiting.reviews.first() {
        Some(review) if review.conflicts.is_empty() => {
            let again = globals.suggest(format_args!("review {}", short(run)));
            output::note(format_args!(
                "{} of {} left to decide, with `{again}`. Until then no file is taken back.",
                review.undecided, review.files
            ));
            Ok(Exit::Done)
        }
        _ if rested.state == RunState::Completed && globals.json => Ok(Exit::Done),
        _ => Ok(follow::conclude(&Globals { json: false, org: globals.org.clone() }, &rested, true)),
    }
}

/// For a run that was cancelled or has failed. Its log is closed, so the set alone says what has happened.
fn late_outcome(globals: &Globals, set: &ChangeSet) -> Exit {
    let conflicts: Vec<_> = set.changes.iter().filter(|change| change.conflict).collect();
    let undecided = set.changes.iter().filter(|change| change.decision.is_none()).count();
    let again = globals.suggest(format_args!("review {}", short(set.run)));
    if set.state == ReviewState::Reconciled {
        let approved = set.changes.iter().filter(|change| change.decision == Some(FileDecision::Approved)).count();
        let taken_back =
            set.changes.iter().filter(|change| change.decision.is_some_and(FileDecision::takes_back)).count();
        output::note(format_args!("{} approved, {taken_back} taken back", count(approved, "file")));
        Exit::Done
    } else if !conflicts.is_empty() {
        output::note("Conflict: rejected files have been changed by somebody else too, so nothing was taken back");
        for change in conflicts.iter().take(MOST_NAMED) {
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

fn note_saved_files(globals: &Globals, set: &ChangeSet) {
    if set.overwritten > 0 {
        let download = globals.suggest(format_args!("download {} --overwritten -o FOLDER", short(set.run)));
        output::note(format_args!(
            "What was overwritten is kept: `{download}` saves {}.",
            count(set.overwritten as usize, "file")
        ));
    }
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
