//! How a change set reads.

use abide_proto::{
    review::{ChangeSet, Review, ShownChange},
    wording::{diff_rows, file_name as name, remarks, verb},
};
use anstyle::{AnsiColor, Style};

use super::{
    output::{BOLD, DIM, GOOD, NOTABLE, line, short},
    render::count,
};

const REMOVED: Style = AnsiColor::Red.on_default();
const HUNK: Style = AnsiColor::Cyan.on_default();

pub fn change(change: &ShownChange) -> String {
    let ShownChange { path, old_path, diff, decision, conflict, .. } = change;
    let (verb, mut notes) = (verb(change), remarks(change));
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

/// What has changed too, and is not for deciding.
pub fn aside(set: &ChangeSet) -> impl Iterator<Item = String> {
    let entry = |label: &str, paths: String, note: &str| {
        format!("{NOTABLE}{label}{NOTABLE:#} {BOLD}{paths}{BOLD:#} {DIM}({note}){DIM:#}")
    };
    let ignored = set.ignored.iter().map(|path| name(path)).reduce(|all, path| format!("{all}, {path}"));
    let ignored = ignored.map(|paths| entry("ignored", paths, "new; not reviewed, and not taken back"));
    set.secrets
        .iter()
        .map(move |path| entry("secret", name(path), "changed; never shown, and cannot be taken back"))
        .chain(ignored)
}

/// For the inbox.
pub fn review(Review { run, path, files, undecided, conflicts, .. }: &Review) -> String {
    let title = match conflicts.is_empty() {
        true => format!("{} changed, {undecided} to decide", count(*files as usize, "file")),
        false => "Conflict: rejected files have been changed meanwhile, so nothing was taken back".into(),
    };
    let paths: String = conflicts.iter().map(|path| format!("\n  file  {}", name(path))).collect();
    format!("{NOTABLE}Review {0}{NOTABLE:#}  {BOLD}{title}{BOLD:#}{paths}\n  run   {0} of {1}", short(run), line(path))
}
