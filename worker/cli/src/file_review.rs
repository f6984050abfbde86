//! Asks a person about a run's changed files, and sends the decisions to the worker.

use abide_api::{DecideReviewRequest, decide_review_request::File};
use abide_proto::review::{ChangeSet, FileDecision, ReviewEntry, ShownChange};
use anyhow::Result;

use crate::{connection::Api, globals::Globals, output, prompt::Prompt, render::diff};

/// Shows each open entry and asks. Each answer is recorded at once. It gives false if the person leaves some for later.
pub async fn ask_file_by_file(globals: &Globals, prompt: &mut Prompt, api: &mut Api, set: &ChangeSet) -> Result<bool> {
    diff::describe_unreviewed(set).for_each(output::note);
    let open: Vec<_> = set.entries().into_iter().filter(|entry| entry.shown.is_open()).collect();
    let mut index = 0;
    while let Some(entry) = open.get(index) {
        let Some(choice) = prompt.review(&entry.shown, index + 1, open.len()).await else { return Ok(false) };
        // "All" does not cover what cannot be shown, which has to be asked about by itself.
        let is_covered = |next: &&ReviewEntry<'_>| {
            let ShownChange { conflict, hidden, .. } = &*next.shown;
            choice.for_rest && !conflict && (hidden.is_none() || choice.decision == FileDecision::Rejected)
        };
        let covered: Vec<_> = [entry].into_iter().chain(open[index + 1..].iter().take_while(is_covered)).collect();
        index += covered.len();
        let changes = covered.into_iter().flat_map(|entry| &entry.files);
        let files = changes.map(|change| file_decision(change, choice.decision)).collect();
        api.decide_review(DecideReviewRequest {
            files,
            comment: choice.comment,
            acknowledge: true,
            ..decide_request(globals, set)
        })
        .await?;
    }
    Ok(true)
}

pub fn decide_request(globals: &Globals, set: &ChangeSet) -> DecideReviewRequest {
    DecideReviewRequest { org: globals.org.clone(), run: set.run.to_string(), ..Default::default() }
}

pub fn file_decision(change: &ShownChange, decision: FileDecision) -> File {
    File {
        path: change.path.clone(),
        decision: decision.to_string(),
        digest: change.digest.to_string(),
        through_folder: false,
    }
}
