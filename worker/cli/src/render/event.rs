//! Formats the events of a run's log.

use abide_proto::{
    event::{CallName, Event, EventKind},
    question::Action,
    run::{CallOutcome, Decision},
    wording::{asker, count, model, peer, tool_name},
};

use super::{tasks, units::EXCERPT_CHARS};
use crate::output::{BAD, BOLD, DIM, GOOD, NOTABLE, excerpt, line, short, text};

/// Formats an event. Without `full`, long text is cut to one line.
pub fn describe(event: &Event, full: bool) -> String {
    let event_text = event.text.as_deref().unwrap_or_default();
    let shown = |untrusted: &str| {
        if full { text(untrusted.trim_end()).replace('\n', "\n    ") } else { excerpt(untrusted, EXCERPT_CHARS) }
    };
    let arguments = || shown(&event.arguments.as_ref().map(ToString::to_string).unwrap_or_default());
    match &event.kind {
        EventKind::UserMessage => format!("{BOLD}user:{BOLD:#} {}", shown(event_text)),
        EventKind::AssistantMessage { step, calls, .. } if event_text.is_empty() => {
            format!("{BOLD}assistant:{BOLD:#} (step {step}, {})", count(*calls as usize, "call"))
        }
        EventKind::AssistantMessage { .. } | EventKind::Remark => {
            format!("{BOLD}assistant:{BOLD:#} {}", shown(event_text))
        }
        EventKind::Notice => format!("{DIM}{}{DIM:#}", shown(event_text)),
        EventKind::Phase { phase, duration_ms } => format!("{DIM}set up {phase} in {duration_ms} ms{DIM:#}"),
        EventKind::Started { model: name, tools } => {
            format!("{DIM}model {}, {}{DIM:#}", model(name), count(*tools as usize, "tool"))
        }
        EventKind::Warning { message } => format!("{NOTABLE}warning:{NOTABLE:#} {}", line(message)),
        EventKind::Progress { message } => format!("{DIM}  {}{DIM:#}", line(message)),
        EventKind::Retry { wait_ms, message, .. } => {
            format!("{NOTABLE}trying again in {} s:{NOTABLE:#} {}", wait_ms.div_ceil(1000), line(message))
        }
        EventKind::Call { call, source } => {
            let source = source.map(|source| format!(" {DIM}({source}){DIM:#}")).unwrap_or_default();
            format!("→ {BOLD}{}{BOLD:#} {}{source}", name(call), arguments())
        }
        EventKind::HarnessCall { title, outcome: CallOutcome::Ok, .. } => {
            format!("{GOOD}•{GOOD:#} {} {DIM}{}{DIM:#}", line(title), shown(event_text))
        }
        EventKind::HarnessCall { title, outcome, .. } => {
            format!("{BAD}•{BAD:#} {} ({outcome}) {}", line(title), shown(event_text))
        }
        EventKind::ApprovalRequested { call, approval, message, .. } => {
            format!("{NOTABLE}?{NOTABLE:#} {} waits for approval {}: {}", name(call), short(approval), line(message))
        }
        EventKind::ApprovalDecided { call, decision: Decision::Withdrawn, .. } => {
            format!("  the approval of {} was withdrawn", name(call))
        }
        EventKind::ApprovalDecided { call, decision, by, .. } => {
            let edit =
                event.arguments.as_ref().map(|_| format!(", with the arguments {}", arguments())).unwrap_or_default();
            format!("  {} was {decision} by {}{edit}", name(call), line(by))
        }
        EventKind::ApprovalUpdated { wait, change, by, comment, progress } => {
            let comment = comment.as_ref().map(|comment| format!(" ({})", line(comment))).unwrap_or_default();
            format!("  {}: {}{comment}", short(wait), line(&progress.describe(*change, by.as_deref())))
        }
        EventKind::QuestionAsked { server, question, message } => {
            format!("{NOTABLE}?{NOTABLE:#} {} waits on question {}: {}", asker(server), short(question), line(message))
        }
        EventKind::QuestionAnswered { server, action: Action::Cancel, .. } => {
            format!("  the question of {} was withdrawn", asker(server))
        }
        EventKind::QuestionAnswered { server, action, by, .. } => {
            format!(
                "  the question of {} was {} by {}",
                asker(server),
                if *action == Action::Accept { "answered" } else { "declined" },
                line(by)
            )
        }
        EventKind::Captured { call, operation } => {
            format!("{DIM}  {} is in the ledger as {operation}{DIM:#}", name(call))
        }
        EventKind::Result { call, outcome: CallOutcome::Ok } => {
            format!("{GOOD}←{GOOD:#} {} {DIM}{}{DIM:#}", name(call), shown(event_text))
        }
        EventKind::Result { call, outcome: CallOutcome::Unknown } if !full => {
            format!(
                "{NOTABLE}← {}: outcome unknown.{NOTABLE:#} No result came, so it may have happened. It is not sent again.",
                name(call)
            )
        }
        EventKind::Result { call, outcome } => {
            format!("{BAD}←{BAD:#} {} ({}) {}", name(call), outcome.to_string().replace('_', " "), shown(event_text))
        }
        EventKind::OperationAwaited { call, operation, cause } => {
            format!(
                "{NOTABLE}?{NOTABLE:#} {} waits for somebody to resolve operation {}: {}",
                name(call),
                short(operation),
                line(cause)
            )
        }
        EventKind::OperationResolved { call, happened, by, .. } => {
            format!(
                "  {} got no answer, {}, according to {}",
                name(call),
                if *happened { "but took effect" } else { "and had no effect" },
                line(by)
            )
        }
        EventKind::LateReply { call, .. } => format!("  {} was answered late: {}", name(call), shown(event_text)),
        EventKind::CommandEnded { command, status: Some(status) } => {
            format!("{DIM}  command {command} exited with status {status}{DIM:#}")
        }
        EventKind::CommandEnded { command, status: None } => {
            format!("  command {command} was lost with its worker, and is not started again")
        }
        EventKind::Published { artifact } => {
            format!("{DIM}  published {} ({} bytes){DIM:#}", line(&artifact.name), artifact.size)
        }
        EventKind::ChangesCaptured { files, .. } => {
            format!("{DIM}the run has changed {}{DIM:#}", count(*files as usize, "file"))
        }
        EventKind::ReviewDecided { decision, files, paths, by } => {
            let which = if *files > 3 { count(*files as usize, "file") } else { line(&paths.join(", ")) };
            format!("  {} {decision} {which}", line(by))
        }
        EventKind::ReviewConflict { paths } => {
            format!("{NOTABLE}conflict:{NOTABLE:#} changed by somebody else meanwhile: {}", line(&paths.join(", ")))
        }
        EventKind::Reconciled { approved, restored } => {
            format!("{} approved, {restored} taken back", count(*approved as usize, "file"))
        }
        EventKind::Pushed { url, branch, commit, left_out } => {
            let left_out_warning = format!(
                "\n{NOTABLE}warning:{NOTABLE:#} the commit lacks what is secret, or holds a secret: {}",
                line(&left_out.join(", "))
            );
            format!(
                "pushed {} to {branch} of {}{}",
                short(commit),
                line(url),
                if left_out.is_empty() { "" } else { &left_out_warning }
            )
        }
        EventKind::Steered { by } => format!("{BOLD}{} steers:{BOLD:#} {}", line(by), shown(event_text)),
        EventKind::PeerMessage { from, .. } => format!("{BOLD}peer {}:{BOLD:#} {}", peer(from), shown(event_text)),
        EventKind::ResultsCleared { results, tokens } => {
            format!("{DIM}old results are cleared for the model: {results}, of about {tokens} tokens{DIM:#}")
        }
        EventKind::Compacted { messages, .. } => {
            format!("{DIM}the first {messages} messages are summarised for the model: {}{DIM:#}", shown(event_text))
        }
        EventKind::Delivery { channel, recipient, outcome, reason } => {
            abide_proto::wording::delivery(channel, recipient, *outcome, reason.as_deref())
        }
        EventKind::Paused { by } => format!("{} paused the run", line(by)),
        EventKind::Resumed { by } => format!("{} resumed the run", line(by)),
        EventKind::Recovered { by } => format!("{} recovered the run", line(by)),
        EventKind::Forked { run, step } => format!("{DIM}forked from step {step} of run {}{DIM:#}", short(run)),
        EventKind::CancelRequested { by } => format!("{} asked to cancel the run", line(by)),
        EventKind::Ended { state, reason: None } => format!("{BOLD}{state}{BOLD:#}"),
        EventKind::Ended { state, reason: Some(reason) } => {
            format!("{BOLD}{state}{BOLD:#} ({}): {}", reason.code, shown(&reason.message))
        }
        other => tasks::describe(other).unwrap_or_default(),
    }
}

fn name(call: &CallName) -> String {
    tool_name(&call.server, &call.tool)
}
