//! How a change set reads.

use abide_proto::{
    review::{ChangeKind, ChangeSet, Review, ShownChange},
    workspace::escaped_byte,
};
use anstyle::{AnsiColor, Style};

use super::{
    output::{BOLD, DIM, GOOD, NOTABLE, line, short, text},
    render::count,
};

const REMOVED: Style = AnsiColor::Red.on_default();
const HUNK: Style = AnsiColor::Cyan.on_default();

pub fn change(change: &ShownChange) -> String {
    let ShownChange { kind, path, old_path, mode, old_mode, diff, hidden, decision, conflict, .. } = change;
    let verb = match (kind, old_mode, mode) {
        (ChangeKind::Rename | ChangeKind::Mode, ..) => *kind,
        (_, None, _) => ChangeKind::Add,
        (_, _, None) if change.sha256.is_none() && *kind != ChangeKind::Modify => ChangeKind::Delete,
        _ => ChangeKind::Modify,
    };
    let from = old_path.as_ref().map(|old| format!("{} → ", name(old))).unwrap_or_default();
    let mut notes = Vec::from_iter(match (old_mode.as_deref(), mode.as_deref()) {
        (Some(old), Some(new)) if old != new => Some(format!("{} → {}", file_mode(old), file_mode(new))),
        (None, Some(new)) if new != "100644" && new != "100664" => Some(file_mode(new)),
        (Some("120000"), _) => Some("a link".into()),
        _ => None,
    });
    notes.extend(hidden.map(|why| format!("not shown, since {why}")));
    notes.extend((diff.as_deref() == Some("")).then(|| "empty".into()));
    notes.extend(
        decision.map(|decision| if *conflict { "rejected, and in conflict".into() } else { decision.to_string() }),
    );
    let notes = if notes.is_empty() { String::new() } else { format!(" {DIM}({}){DIM:#}", notes.join("; ")) };

    let mut shown = format!("{NOTABLE}{verb}{NOTABLE:#} {BOLD}{from}{}{BOLD:#}{notes}", name(path));
    let rows = || diff.iter().flat_map(|diff| diff.split_terminator('\n'));
    // Line ends are noise where they are all the same, and may be the whole change where they are not.
    let is_all_crlf = rows().all(|row| row.starts_with(['@', '\\']) || row.ends_with('\r'));
    for row in rows() {
        let style = match row.bytes().next() {
            Some(b'+') => GOOD,
            Some(b'-') => REMOVED,
            Some(b'@') => HUNK,
            _ => Style::new(),
        };
        let row = row.strip_suffix('\r').map_or(text(row), |row| text(row) + if is_all_crlf { "" } else { "␍" });
        shown += &format!("\n{style}{row}{style:#}");
    }
    shown
}

fn name(path: &str) -> String {
    line(&path.chars().map(|c| escaped_byte(c).map_or(c.into(), |byte| format!("\\x{byte:02x}"))).collect::<String>())
}

fn file_mode(git_mode: &str) -> String {
    if git_mode == "120000" { "a link".into() } else { format!("mode {}", git_mode[2..].trim_start_matches('0')) }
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
