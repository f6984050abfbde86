//! Formats a change set.

use abide_proto::{
    review::{ChangeSet, Review, ShownChange, verb},
    wording::{change_notes, count, diff_rows, file_name as name},
};
use anstyle::{AnsiColor, Style};

use crate::output::{BOLD, DIM, GOOD, NOTABLE, line, short};

const REMOVED: Style = AnsiColor::Red.on_default();
const HUNK: Style = AnsiColor::Cyan.on_default();

pub fn change(change: &ShownChange) -> String {
    let ShownChange { path, old_path, diff, decision, conflict, .. } = change;
    let verb = verb(change);
    let mut notes = change_notes(change);
    if let Some(summary) = &change.summary {
        notes.insert(0, summary.clone());
    }
    let from = old_path.as_ref().map(|old| format!("{} → ", name(old))).unwrap_or_default();
    notes.extend(
        decision.map(|decision| if *conflict { "rejected, and in conflict".into() } else { decision.to_string() }),
    );
    let notes = if notes.is_empty() { String::new() } else { format!(" {DIM}({}){DIM:#}", notes.join("; ")) };

    let mut shown = format!("{NOTABLE}{verb}{NOTABLE:#} {BOLD}{from}{}{BOLD:#}{notes}", name(path));
    for row in diff.iter().flat_map(|diff| diff_rows(diff)) {
        let style = match row.bytes().next() {
            Some(b'+') => GOOD,
            Some(b'-') => REMOVED,
            Some(b'@') => HUNK,
            _ => Style::new(),
        };
        shown += &format!("\n{style}{row}{style:#}");
    }
    shown
}

/// Describes what has changed too, but is not part of the review.
pub fn describe_unreviewed(set: &ChangeSet) -> impl Iterator<Item = String> {
    let entry = |label: &str, paths: String, note: &str| {
        format!("{NOTABLE}{label}{NOTABLE:#} {BOLD}{paths}{BOLD:#} {DIM}({note}){DIM:#}")
    };
    let mut entries = Vec::new();
    for path in &set.secrets {
        let note = if set.can_revert(path) {
            "changed; never shown"
        } else {
            "changed; never shown, and cannot be taken back"
        };
        entries.push(entry("secret", name(path), note));
    }
    let names = |paths: &[String]| paths.iter().map(|path| name(path)).collect::<Vec<_>>().join(", ");
    for (label, paths, note) in [
        (
            "lost",
            set.folders.describe_lost(&set.lost).join(", "),
            "ignored, and deleted or changed; there is no copy to take back",
        ),
        (
            "cache",
            set.folders.describe_caches(&set.lost),
            "deleted or changed in a build cache; there is no copy to take back",
        ),
        (
            "unchecked",
            set.folders.describe_partly_checked(),
            "ignored, and too large to check every file; a command may have changed some",
        ),
        ("ignored", names(&set.ignored), "new; not reviewed, and not taken back"),
        ("yours", names(&set.own_edits), "edited while the agent ran nothing; those edits stay"),
    ] {
        if !paths.is_empty() {
            entries.push(entry(label, paths, note));
        }
    }
    entries.into_iter()
}

/// Summarises a review for the inbox.
pub fn review(Review { run, path, files, undecided, conflicts, .. }: &Review) -> String {
    let title = match conflicts.is_empty() {
        true => format!("{} changed, {undecided} to decide", count(*files as usize, "file")),
        false => "Conflict: rejected files have been changed by somebody else too, so nothing was taken back".into(),
    };
    let paths: String = conflicts.iter().map(|path| format!("\n  file  {}", name(path))).collect();
    format!("{NOTABLE}Review {0}{NOTABLE:#}  {BOLD}{title}{BOLD:#}{paths}\n  run   {0} of {1}", short(run), line(path))
}
