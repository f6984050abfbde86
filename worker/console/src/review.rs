//! The review page. It shows a run's changes as diffs, which are decided file by file.

use std::ops::Range;

use abide_api::{DecideReviewRequest, GetReviewRequest, GetReviewResponse, decide_review_request::File};
use abide_proto::{
    access::Permission,
    review::{ChangeSet, ReviewEntry, ReviewState, ShownChange, verb},
    run::RunKind,
    wording::{change_notes, count, diff_rows, file_name, line, short},
};
use axum::{
    Form,
    extract::{Path, Query},
};
use maud::{Markup, html};
use serde::Deserialize;
use tonic::Status;

use crate::{
    Result,
    components::{self, Icon, Paging, number},
    layout::Section,
    run,
    user::{Api, FormClient, User},
};

/// The most rows of a diff on a page with several files. A file's own page shows all rows.
const MAX_DIFF_ROWS: usize = 600;

#[derive(Deserialize)]
pub struct FileQuery {
    /// The index of the only entry to show.
    file: Option<u32>,
}

pub async fn page(
    mut user: User,
    Path(id): Path<String>,
    Query(paging): Query<Paging>,
    Query(query): Query<FileQuery>,
) -> Result<Markup> {
    let run = run::fetch(&mut user.api, id).await?;
    let mut set = fetch(&mut user.api, run.id.to_string(), 0..0).await?;
    let entry_count = set.entries().len();
    let paging = paging.within(entry_count as u64);
    let indices = query.file.map_or(paging.indices(), |index| index..index.saturating_add(1));
    if run.kind == RunKind::Workflow && set.changes.is_empty() && set.state == ReviewState::Capturing {
        return Err(Status::not_found("this workflow has no changes to review").into());
    }
    if query.file.is_some_and(|index| index as usize >= entry_count) {
        return Err(Status::not_found("the changes have no such file").into());
    }
    if !user.has_cached(set.digest.as_str()) {
        set = fetch(&mut user.api, run.id.to_string(), indices.clone()).await?;
    }
    let may_decide = user.may(Permission::Approve) && set.is_open();
    let final_secrets: Vec<String> = set.secrets.iter().filter(|path| !set.can_revert(path)).cloned().collect();
    let open = set.changes.iter().filter(|change| change.is_open()).count();
    let entries = set.entries();
    let caches = set.folders.describe_caches(&set.lost);
    let partly_checked = set.folders.describe_partly_checked();
    let body = html! {
        header.heading { div {
            p.crumbs { a href="/runs" { "Runs" } " / " a href={ "/runs/" (run.id) } { (line(&run.agent)) " " span.id { (short(run.id)) } } }
            div.title { h1 { "Changes" } (components::badge(set.state)) }
            p.muted { (count(set.changes.len(), "file")) @if set.is_open() { ", " (open) " to decide. A file that you reject is taken back." } }
        } }
        div.stack #changes {
            (conflicts(&entries, "conflicts"))
            @if !final_secrets.is_empty() { p.notice.warn #secrets { "Secret files have changed. They are never shown, and cannot be taken back: " (listed(&final_secrets)) } }
            @if !set.lost.is_empty() { p.notice.bad #lost { "Ignored, and deleted or changed. There is no copy to take back: " (set.folders.describe_lost(&set.lost).join(", ")) } }
            @if !caches.is_empty() { p.notice #caches { "Deleted or changed in a build cache. There is no copy to take back: " (caches) } }
            @if !partly_checked.is_empty() { p.notice #unchecked { "Ignored, and too large to check every file. A command may have changed some: " (partly_checked) } }
            @if !set.own_edits.is_empty() { p.notice #own-edits { "Edited while the agent ran nothing, so those edits stay: " (listed(&set.own_edits)) } }
            @if set.overwritten > 0 { p.notice #overwritten {
                "What was overwritten is kept. " code { "abide download " (short(set.run)) " --overwritten -o FOLDER" } " saves " (count(set.overwritten as usize, "file")) "."
            } }
            @if !set.ignored.is_empty() { p.notice #ignored { "New and ignored, so neither reviewed nor taken back: " (listed(&set.ignored)) } }
            @if set.changes.is_empty() { (components::empty(Icon::FILE, "No files have changed", html! { "What the run writes in its workspace shows up here." })) }
            @for (index, entry) in (0..).zip(&entries).filter(|(index, _)| indices.contains(index)) {
                (file(&set, index, &entry.shown, may_decide, query.file.is_some()))
            }
            @if query.file.is_some() { nav.pager aria-label="Pages" { a.button href="review" { "All files" } } }
            @else { (paging.links(entry_count as u64)) @if may_decide { (remaining_files_form(&set, &entries, &indices)) } }
            @if query.file.is_none() && entry_count > 2 { (conflicts(&entries, "conflicts-below")) }
        }
    };
    user.page(Section::Runs, &format!("Changes of {}", line(&run.agent)), body).await
}

async fn fetch(api: &mut Api, run: String, with_diffs: Range<u32>) -> Result<ChangeSet> {
    let diffs_from = with_diffs.start;
    let most_diffs = Some(with_diffs.len() as u32);
    let parts = api.get_review(GetReviewRequest { run, diffs_from, most_diffs, ..Default::default() }).await?;
    Ok(GetReviewResponse::collect(parts.into_inner()).await?)
}

fn listed(paths: &[String]) -> String {
    paths.iter().map(|path| file_name(path)).collect::<Vec<_>>().join(", ")
}

/// Lists the conflicts. They appear only once all files are decided, when the reader may be at either end of the page.
fn conflicts(entries: &[ReviewEntry<'_>], id: &str) -> Markup {
    html! { @if entries.iter().any(|entry| entry.shown.conflict) {
        p.notice.bad #(id) {
            "Nothing has been taken back yet. You rejected these, and somebody else has changed them too:"
            @for (index, entry) in entries.iter().enumerate().filter(|(_, entry)| entry.shown.conflict) {
                " " a href={ "?file=" (index) } { (file_name(&entry.shown.path)) }
            }
        }
    } }
}

fn file(set: &ChangeSet, index: u32, change: &ShownChange, may_decide: bool, whole: bool) -> Markup {
    let rows = change.diff.as_deref().map_or(0, |diff| diff.lines().count());
    let limit = if whole { rows } else { MAX_DIFF_ROWS };
    // A decision can regroup the protected files, so another entry may move to this index.
    let version = if change.protected { &change.digest } else { &set.digest };
    html! { article.card.file #{ "file-" (index) } tabindex="-1" aria-labelledby={ "name-" (index) } {
        header {
            span.kind { (verb(change)) }
            h2.mono #{ "name-" (index) } { @if let Some(old) = &change.old_path { (file_name(old)) " → " } (file_name(&change.path)) }
            @if change.conflict { (components::badge("conflict")) } @else if let Some(decision) = change.decision { (components::badge(decision)) }
        }
        div #{ "diff-" (index) } data-keep=(version) {
            @if let Some(summary) = &change.summary { p.remark { (summary) } }
            @for remark in change_notes(change) { p.remark.muted { (components::sentence(&remark)) } }
            @if let Some(diff) = change.diff.as_deref() { @if rows > 0 { (table(diff, limit)) } }
            @if rows > limit { p.remark { a href={ "?file=" (index) } { "Show the other " (number((rows - limit) as u64)) " lines" } } }
        }
        @if may_decide && change.is_open() {
            form #{ "decide-" (index) } method="post" autocomplete="off" action={ "/runs/" (set.run) "/review" } data-keep={ (change.digest) " " (change.conflict) } {
                input type="hidden" name="file" value=(change.digest);
                @if change.conflict {
                    p.muted { "Somebody else has changed it too. Keep it as it is, or overwrite it, which saves a copy first. If that edit has been undone, reject it again." }
                    button.primary name="decision" value="kept" { "Keep" }
                    button name="decision" value="overwritten" { "Overwrite" }
                } @else {
                    textarea name="comment" rows="1" aria-label="Comment" placeholder="If you reject it, tell the model why" {}
                    button.primary name="decision" value="approved" { "Approve" @if change.hidden.is_some() { " unseen" } }
                }
                button name="decision" value="rejected" { "Reject" }
            }
        }
    } }
}

fn table(diff: &str, limit: usize) -> Markup {
    let mut old = 0;
    let mut new = 0;
    let rows = diff_rows(diff).take(limit).map(|row| {
        let next = |line: &mut u64| Some(std::mem::replace(line, *line + 1));
        let (class, numbers) = match row.bytes().next() {
            Some(b'+') => ("added", [None, next(&mut new)]),
            Some(b'-') => ("removed", [next(&mut old), None]),
            Some(b' ') => ("same", [next(&mut old), next(&mut new)]),
            _ => {
                let start = |sign: char| row.split_once(sign)?.1.split([',', ' ']).next()?.parse().ok();
                (old, new) = start('-').zip(start('+')).unwrap_or((old, new));
                ("hunk", [None, None])
            }
        };
        html! { tr.(class) { @for number in numbers { td { @if let Some(number) = number { (number) } } } td { (row) } } }
    });
    let rows: Vec<_> = rows.collect();
    html! { table.diff { tbody { @for row in rows { (row) } } } }
}

/// Renders the form that decides all undecided files at once.
fn remaining_files_form(set: &ChangeSet, entries: &[ReviewEntry<'_>], shown: &Range<u32>) -> Markup {
    let undecided = || set.changes.iter().filter(|change| change.decision.is_none());
    let unseen = undecided().filter(|change| change.hidden.is_some()).count();
    let on_other_pages = (0..).zip(entries).filter(|(index, _)| !shown.contains(index));
    let elsewhere = on_other_pages.flat_map(|(_, entry)| &entry.files).filter(|file| file.decision.is_none()).count();
    let is_clipped =
        undecided().any(|change| change.diff.as_ref().is_some_and(|diff| diff.lines().count() > MAX_DIFF_ROWS));
    html! { @if undecided().count() > 1 {
        form.panel.stack #the-rest method="post" autocomplete="off" action={ "/runs/" (set.run) "/review" } {
            h2 { "The " (count(undecided().count(), "file")) " with no decision" }
            @if elsewhere > 0 { p.notice.warn #elsewhere { "That includes " (count(elsewhere, "file")) " on other pages." } }
            p.notice.warn #clipped data-keep=(set.digest) hidden[!is_clipped] { "It includes the lines that are left out above." }
            input type="hidden" name="set" value=(set.digest);
            input type="hidden" name="decided" value=(set.changes.len() - undecided().count());
            textarea #why name="comment" rows="1" aria-label="Comment" placeholder="If you reject them, tell the model why" {}
            @if unseen > 0 { label.choice #unseen { input type="checkbox" name="acknowledge" value="true" required; "Approve " (count(unseen, "file")) " that cannot be shown" } }
            div.actions {
                button.primary name="decision" value="approved" { "Approve all" }
                button name="decision" value="rejected" formnovalidate { "Reject all" }
            }
        }
    } }
}

#[derive(Deserialize)]
pub struct ReviewForm {
    decision: String,
    /// The digest of one entry as it was shown. Without it, the decision is for all undecided files of `set`.
    file: Option<String>,
    #[serde(default)]
    set: String,
    /// How many files the page showed with a decision.
    #[serde(default)]
    decided: u32,
    comment: Option<String>,
    #[serde(default)]
    acknowledge: bool,
}

pub async fn decide(
    FormClient(mut api): FormClient,
    Path(run): Path<String>,
    Form(form): Form<ReviewForm>,
) -> Result<String> {
    let ReviewForm { decision, file, set, decided, comment, acknowledge } = form;
    let mut request = DecideReviewRequest { run: run.clone(), comment, digest: set, acknowledge, ..Default::default() };
    let what = match file {
        Some(digest) => {
            let current = fetch(&mut api, run.clone(), 0..0).await?;
            let entry = current
                .entries()
                .into_iter()
                .find(|entry| entry.shown.digest.as_str() == digest)
                .ok_or(Status::failed_precondition("the changes are not those that you saw; look at them again"))?;
            // The file's own button already says that the file is approved unseen.
            request.acknowledge = true;
            request.files.extend(entry.files.iter().map(|change| File {
                path: change.path.clone(),
                decision: decision.clone(),
                digest: change.digest.to_string(),
                through_folder: false,
            }));
            file_name(&entry.shown.path)
        }
        None => {
            request.rest = Some(decision.clone());
            request.decisions_seen = Some(decided);
            "The rest".into()
        }
    };
    api.decide_review(request).await?;
    if fetch(&mut api, run, 0..0).await?.changes.iter().any(|change| change.conflict) {
        return Ok(format!("{what} is {decision}, but nothing is taken back while a file is in conflict."));
    }
    Ok(format!("{what} is {decision}."))
}

#[cfg(test)]
mod tests {
    #[test]
    fn lines_are_numbered_from_each_hunk() {
        let table = super::table("@@ -7,2 +9 @@\n a\n-b\n\\ No newline at end of file\n+c\n", 9).0;
        let cells: Vec<_> = table.split("<td>").skip(1).map(|cell| cell.split('<').next().unwrap()).collect();
        assert_eq!(cells[3..9], ["7", "9", " a", "8", "", "-b"]);
        assert_eq!(cells[12..], ["", "10", "+c"]);
    }
}
