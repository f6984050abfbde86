//! Formats values the same way for every front end. Untrusted text is escaped, so that it can hide nothing.

use std::fmt::Display;

pub use crate::plain_text::{count, file_name, line, text};
use crate::{channel::SendOutcome, review::ShownChange, run::PolicySource};

/// The start of the text, on one line.
pub fn excerpt(untrusted: &str, chars: usize) -> String {
    let mut words = untrusted.split_whitespace().flat_map(|word| word.chars().chain([' ']));
    let start: String = words.by_ref().take(chars).collect();
    line(start.trim_end()) + if words.nth(1).is_some() { "…" } else { "" }
}

/// The start of an id, which is enough to type.
pub fn short(id: impl Display) -> String {
    id.to_string().chars().take(8).collect()
}

pub fn model(name: &str) -> String {
    if name.starts_with("script/") { format!("{} (scripted)", line(name)) } else { line(name) }
}

pub fn number(number: u64) -> String {
    let digits = number.to_string();
    let groups = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy);
    groups.collect::<Vec<_>>().join(",")
}

pub fn dollars(micros: Option<u64>) -> String {
    match micros {
        None => "unknown".into(),
        Some(tiny @ 1..50) => format!("${:.6}", tiny as f64 / 1e6),
        Some(small @ 50..100_000) => format!("${:.4}", small as f64 / 1e6),
        Some(micros) => {
            let cents = (micros + 5_000) / 10_000;
            format!("${}.{:02}", number(cents / 100), cents % 100)
        }
    }
}

pub fn tool_name(server: &str, tool: &str) -> String {
    if server.is_empty() { excerpt(tool, 64) } else { format!("{server}/{}", line(tool)) }
}

/// A session's id is shortened.
pub fn peer(address: &str) -> String {
    address.parse::<crate::id::SessionId>().map_or_else(|_| line(address), short)
}

pub fn asker(server: &str) -> String {
    if server.is_empty() { "the agent".into() } else { line(server) }
}

pub fn length(millis: u64) -> String {
    format!(
        "{:#}",
        jiff::SignedDuration::from_millis(if millis < 1000 { millis } else { (millis + 500) / 1000 * 1000 } as i64)
    )
}

pub fn approval_reason(source: PolicySource) -> &'static str {
    match source {
        PolicySource::Unclassified => "the classifier has given no verdict on this tool",
        PolicySource::Classifier => "the classifier found that this tool changes something",
        PolicySource::Annotation => "its server marks this tool as writing",
        PolicySource::Toolset => "a toolset asks for all but an API's GET and HEAD",
        PolicySource::Builtin => "this built-in tool needs approval for such a call",
        PolicySource::Workflow => "the workflow has this call",
        PolicySource::Access => "the command asks for more than its confinement allows",
        PolicySource::Drift => "this tool has changed during the run",
        PolicySource::Pinned => "the server's file pins this tool",
        PolicySource::Approvers => "a rule says who may approve this call",
        PolicySource::Override => "the agent's file asks for it",
        PolicySource::UnknownOutcome => "an earlier call of this tool may have happened",
        PolicySource::BlanketApproval | PolicySource::ApproveAll => "all calls are approved",
    }
}

/// Notes on what the change's diff does not show.
pub fn change_notes(ShownChange { mode, old_mode, diff, hidden, protected, shared, .. }: &ShownChange) -> Vec<String> {
    let file_mode = |git_mode: &str| match git_mode {
        "120000" => "a link".into(),
        _ => format!("mode {}", git_mode[2..].trim_start_matches('0')),
    };
    let mut remarks = Vec::from_iter(match (old_mode.as_deref(), mode.as_deref()) {
        (Some(old), Some(new)) if old != new => Some(format!("{} → {}", file_mode(old), file_mode(new))),
        (None, Some(new)) if new != "100644" && new != "100664" => Some(file_mode(new)),
        (Some("120000"), _) => Some("a link".into()),
        _ => None,
    });
    remarks.extend(hidden.map(|why| format!("not shown, since {why}")));
    remarks.extend(protected.then(|| "not shown, since it is ignored or secret".into()));
    remarks.extend(shared.map(|why| why.to_string()));
    remarks.extend((diff.as_deref() == Some("")).then(|| "empty".into()));
    remarks
}

/// The lines of a diff. Carriage returns are shown only if the lines differ in them.
pub fn diff_rows(diff: &str) -> impl Iterator<Item = String> {
    let rows = diff.split_terminator('\n');
    let is_all_crlf = rows.clone().all(|row| row.starts_with(['@', '\\']) || row.ends_with('\r'));
    rows.map(move |row| {
        row.strip_suffix('\r').map_or(text(row), |row| text(row) + if is_all_crlf { "" } else { "␍" })
    })
}

pub fn delivery(channel: &str, recipient: &str, outcome: SendOutcome, reason: Option<&str>) -> String {
    let result = match outcome {
        SendOutcome::Accepted => "was accepted",
        SendOutcome::Queued => "is queued",
        SendOutcome::Refused => "was not delivered",
        SendOutcome::Unknown => "may or may not have been sent, and is not sent again",
    };
    let reason = reason.map(|why| format!(": {why}")).unwrap_or_default();
    line(&format!("the message to {recipient} on {channel} {result}{reason}"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_small_sum_keeps_its_fractions_of_a_cent() {
        let shown = [None, Some(0), Some(1_260), Some(995_000), Some(1_234_567_890)].map(super::dollars);
        assert_eq!(shown, ["unknown", "$0.00", "$0.0013", "$1.00", "$1,234.57"]);
    }
}
