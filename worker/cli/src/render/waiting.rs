//! Formats what waits for a person, and the command that resolves it.

use abide_proto::{
    approvers::ApprovalProgress,
    id::RunId,
    operation::{Operation, Resolution},
    question::{Question, Request},
    run::{Approval, Waiting},
    wording::{approval_reason, asker, tool_name},
};

use super::{
    diff, form,
    units::{EXCERPT_CHARS, local_time},
};
use crate::{
    globals::Globals,
    output::{BOLD, NOTABLE, excerpt, line, short, text},
};

/// The arguments are always there in full, since they are what will run.
pub fn approval(approval: &Approval) -> String {
    let why = approval_reason(approval.source);
    let Approval { id, run, path, server, tool, arguments, source, message, .. } = approval;
    format!(
        "{NOTABLE}Approval {}{NOTABLE:#}  {BOLD}{}{BOLD:#}\n  call  {} {}\n  why   {why} ({source}){}\n  run   {} of {}",
        short(id),
        line(message),
        tool_name(server, tool),
        line(&arguments.to_string()),
        approvers(approval.progress.as_ref()),
        short(run),
        line(path),
    )
}

fn approvers(progress: Option<&ApprovalProgress>) -> String {
    let Some(progress) = progress else { return String::new() };
    let answer = progress.answer.as_ref().map(|answer| format!("\n  given {}", line(answer))).unwrap_or_default();
    format!("\n  who   {}{answer}", line(&progress.to_string()))
}

pub fn question(question: &Question) -> String {
    let Question { id, run, path, server, request, .. } = question;
    let details: String = match request {
        Request::Form { schema, .. } => {
            form::fields(schema).map(|(name, _)| format!("\n  field {}", form::describe(schema, name))).collect()
        }
        Request::Url { url, .. } => format!("\n  open  {}", line(url)),
        Request::Login { user, url, .. } => {
            let user = user.iter().map(|user| format!("\n  for   {}", line(user)));
            user.chain(url.iter().map(|url| format!("\n  open  {}", line(url)))).collect()
        }
    };
    // What a workflow shows a person may be a whole draft.
    let message = if question.is_from_task() {
        text(request.message()).replace('\n', "\n  │ ")
    } else {
        line(request.message())
    };
    format!(
        "{NOTABLE}Question {}{NOTABLE:#}  {BOLD}{message}{BOLD:#}\n  from  {}{details}{}\n  run   {} of {}",
        short(id),
        asker(server),
        approvers(question.progress.as_ref()),
        short(run),
        line(path)
    )
}

pub fn operation(operation: &Operation) -> String {
    let Operation { id, run, agent, server, tool, arguments, cause, .. } = operation;
    let title = match &operation.resolution {
        None => "The outcome of this write is unknown".into(),
        Some(Resolution { happened, by }) => {
            format!("It {}, according to {}", if *happened { "took effect" } else { "had no effect" }, line(by))
        }
    };
    let late = operation
        .late_reply
        .as_ref()
        .map(|reply| format!("\n  late  {}", excerpt(reply, EXCERPT_CHARS)))
        .unwrap_or_default();
    let paused = if operation.sender_missing { " (a worker that is only paused may send it yet)" } else { "" };
    format!(
        "{NOTABLE}Operation {}{NOTABLE:#}  {BOLD}{title}{BOLD:#}\n  call  {} {}\n  sent  {}\n  why   {}{paused}{late}\n  run   {} of {agent}",
        short(id),
        tool_name(server, tool),
        line(&arguments.to_string()),
        local_time(operation.captured_at),
        line(cause),
        short(run),
    )
}

pub fn waiting(waiting: &Waiting) -> impl Iterator<Item = String> {
    waiting
        .approvals
        .iter()
        .filter(|approval| !approval.for_staff)
        .map(approval)
        .chain(waiting.questions.iter().filter(|question| !question.for_staff).map(question))
        .chain(waiting.operations.iter().map(operation))
        .chain(waiting.reviews.iter().map(diff::review))
}

/// Says which command answers the first thing that waits.
pub fn next_step(globals: &Globals, waiting: &Waiting) -> String {
    let approval = waiting.approvals.iter().find(|approval| !approval.for_staff);
    let question = waiting.questions.iter().find(|question| !question.for_staff);
    let (verb, command, otherwise) = match (approval, question) {
        (None, None) if waiting.for_staff => return "It waits for a member of staff.".into(),
        (Some(approval), _) => ("Decide", format!("approve {}", short(approval.id)), " (or reject, or skip)"),
        (_, Some(Question { request: Request::Login { user: Some(user), .. }, id, .. }))
            if user.starts_with(abide_proto::actor::END_USER_PREFIX) =>
        {
            ("Wait for the end user to log in, or decline", format!("answer {} --decline", short(id)), "")
        }
        (_, Some(Question { request: Request::Login { .. }, server, .. })) => ("Log in", format!("login {server}"), ""),
        (_, Some(question @ Question { request, id, server, .. })) => {
            let fields = match request {
                Request::Form { .. } if server.is_empty() => " \"…\"",
                Request::Form { .. } if question.is_from_task() => " OUTCOME",
                Request::Form { .. } => " FIELD=VALUE",
                _ => "",
            };
            ("Answer", format!("answer {}{fields}", short(id)), " (or --decline)")
        }
        (None, None)
            if let Some(review) = waiting.reviews.first()
                && waiting.operations.is_empty() =>
        {
            if !review.conflicts.is_empty() {
                return after_conflict(globals, review.run);
            }
            ("Look at its edits", format!("review {}", short(review.run)), "")
        }
        (None, None) => {
            let id = waiting.operations.first().map(|operation| short(operation.id)).unwrap_or_default();
            (
                "Check with the server, and say what you found",
                format!("resolve {id} --happened"),
                " (or --did-not-happen)",
            )
        }
    };
    format!("{verb} with `{}`{otherwise}", globals.suggest(command))
}

pub fn after_conflict(globals: &Globals, run: RunId) -> String {
    let keep = globals.suggest(format_args!("review {} --keep PATH", short(run)));
    format!("Leave such a file as it is with `{keep}`, or take it back all the same with --overwrite PATH")
}
