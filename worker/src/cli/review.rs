//! `abide review`.

use std::{
    collections::BTreeMap,
    io::{IsTerminal, Write},
};

use abide_proto::{
    api::{DecideReviewRequest, GetPatchRequest, GetReviewRequest, GetReviewResponse, decide_review_request::File},
    document::did_you_mean,
    event::{EventKind, View},
    review::{ChangeSet, FileDecision, ReviewState, ShownChange},
    run::RunState,
};
use anyhow::{Context, Result};

use super::{
    Exit, Globals, Misuse,
    args::ReviewArgs,
    diff,
    door::{Api, Door},
    feed::{Feed, Update},
    follow,
    output::{self, short},
    prompt::Prompt,
    render,
};

pub async fn review(globals: &Globals, args: ReviewArgs) -> Result<Exit> {
    let door = Door::from_env()?;
    let mut api = door.open().await?.api;
    let run = whose(globals, &mut api, args.run.run).await?;
    if args.patch {
        return patch(globals, &mut api, run, args.reverse).await;
    }
    let named = [
        (&args.approve, FileDecision::Approved),
        (&args.reject, FileDecision::Rejected),
        (&args.keep, FileDecision::Kept),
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
    } else if set.state == ReviewState::AwaitingReview
        && Prompt::is_possible()
        && std::io::stdout().is_terminal()
        && !globals.json
    {
        in_place(globals, &mut Prompt::new(), &mut api, &set).await?;
    } else {
        return Ok(show(globals, &set));
    }
    outcome(globals, &door, &mut api, &set.run.to_string()).await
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

/// Shows each open file and asks. Each answer is recorded at once. False if the person has left some for later.
pub async fn in_place(globals: &Globals, prompt: &mut Prompt, api: &mut Api, set: &ChangeSet) -> Result<bool> {
    diff::aside(set).for_each(output::note);
    let open: Vec<_> = set.changes.iter().filter(|change| change.is_open()).collect();
    let mut index = 0;
    while let Some(change) = open.get(index) {
        let Some(choice) = prompt.review(change, index + 1, open.len()).await else { return Ok(false) };
        // "All" passes over what cannot be shown, which has to be asked about by itself.
        let is_covered = |next: &&&ShownChange| {
            choice.for_rest && !next.conflict && (next.hidden.is_none() || choice.decision == FileDecision::Rejected)
        };
        let covered: Vec<_> = [change].into_iter().chain(open[index + 1..].iter().take_while(is_covered)).collect();
        index += covered.len();
        let files = covered.into_iter().map(|change| file(change, choice.decision)).collect();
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
    File { path: change.path.clone(), decision: decision.to_string(), digest: change.digest.to_string() }
}

/// A folder stands for the open files in it. Of two paths that cover a file, the longer wins.
fn chosen(set: &ChangeSet, named: [(&Vec<String>, FileDecision); 3]) -> Result<Vec<File>, Misuse> {
    let mut chosen = BTreeMap::new();
    for (given, decision) in
        named.into_iter().flat_map(|(paths, decision)| paths.iter().map(move |path| (path, decision)))
    {
        let path = given.trim_start_matches("./").trim_end_matches('/');
        let is_itself = |change: &ShownChange| change.path == path || change.old_path.as_deref() == Some(path);
        let is_inside = |change: &ShownChange| path == "." || change.path.starts_with(&format!("{path}/"));
        if !set.changes.iter().any(|change| is_itself(change) || is_inside(change)) {
            let hint = match set.secrets.iter().any(|secret| secret == path) {
                true => Some("; a secret file is not reviewed".into()),
                false => did_you_mean(path, set.changes.iter().map(|change| change.path.as_str())),
            };
            return Err(Misuse(format!(
                "`{given}` is not among the changes{}",
                hint.unwrap_or("; give its path from the top of the workspace".into())
            )));
        }
        let is_due =
            |change: &ShownChange| if decision == FileDecision::Kept { change.conflict } else { change.is_open() };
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
    Ok(chosen.into_values().map(|(_, decision, change)| file(change, decision)).collect())
}

fn show(globals: &Globals, set: &ChangeSet) -> Exit {
    if globals.json {
        output::json(set);
        return Exit::Done;
    }
    set.changes.iter().map(diff::change).chain(diff::aside(set)).for_each(|entry| output::out(entry + "\n"));
    let command = |flags: &str| globals.suggest(format_args!("review {} {flags}", short(set.run)));
    output::note(match set.state {
        _ if set.changes.is_empty() && set.secrets.is_empty() => "The run has changed no file.".into(),
        ReviewState::Capturing => "The agent is still at work. These are its edits so far.".into(),
        ReviewState::AwaitingReview if set.changes.iter().any(|change| change.conflict) => {
            render::after_conflict(globals, set.run) + "."
        }
        ReviewState::AwaitingReview => format!(
            "Decide with `{}`, or with --approve-all or --reject-all.",
            command("--approve PATH… --reject PATH…")
        ),
        ReviewState::Decided => "All are decided, and the worker is carrying that out.".into(),
        ReviewState::Reconciled => "This review is over.".into(),
        ReviewState::Failed => format!(
            "The run ended first, so these edits are still in its workspace. `abide recover` goes on with a run that has failed. At the top of a local folder, `{} | git --work-tree=. apply` takes them back.",
            command("--patch --reverse")
        ),
    });
    Exit::Done
}

/// Waits until the decisions are carried out, unless some are missing.
async fn outcome(globals: &Globals, door: &Door, api: &mut Api, run: &str) -> Result<Exit> {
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
    if globals.json {
        output::json(&fetch(globals, api, run, true).await?);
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
    response
        .left_out
        .iter()
        .for_each(|path| output::warning(&format!("`{}` is left out, since it holds a secret", output::line(path))));
    Ok(Exit::Done)
}
