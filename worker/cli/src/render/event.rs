//! How events and approvals read.

use std::io::IsTerminal;

pub use abide_proto::wording::{count, dollars, model, tool_name};
use abide_proto::{
    event::{CallName, Delta, Event, EventKind},
    id::RunId,
    operation::{Operation, Resolution},
    question::{Action, Question, Request},
    run::{Approval, CallOutcome, Decision, Usage, Waiting},
    wording::{asker, peer, why_it_asks},
};

use super::{
    Globals, diff, form,
    output::{self, BAD, BOLD, DIM, GOOD, NOTABLE, excerpt, line, short, text},
    tasks,
};

const EXCERPT: usize = 160;

/// Tells a run as it happens. The model's text goes to stdout on a terminal; all else goes to stderr.
pub struct Narrator {
    live: bool,
    /// What has been printed of the reply that is on its way.
    streamed: String,
    finished_step: u32,
}

impl Narrator {
    pub fn new() -> Self {
        Self { live: std::io::stdout().is_terminal(), streamed: String::new(), finished_step: 0 }
    }

    /// Whether the answer has been printed with the other events.
    pub fn is_live(&self) -> bool {
        self.live
    }

    pub fn quiet_stdout(self) -> Self {
        Self { live: false, ..self }
    }

    pub fn delta(&mut self, delta: Delta) {
        match delta {
            Delta::Text { step, text: piece } if self.live && step > self.finished_step => {
                output::out_piece(&text(&piece));
                self.streamed += &piece;
            }
            Delta::Text { .. } => {}
            Delta::Reset { .. } => self.interrupt(),
        }
    }

    pub fn interrupt(&mut self) {
        if self.end_line() {
            output::note(format_args!("{DIM}(that reply broke off, and does not count){DIM:#}"));
        }
    }

    pub fn event(&mut self, event: &Event) {
        let said = event.text.as_deref().unwrap_or_default();
        match &event.kind {
            EventKind::AssistantMessage { step, calls, .. } => {
                self.finished_step = *step;
                self.say(said, *calls == 0);
            }
            EventKind::Remark => self.say(said, false),
            EventKind::UserMessage | EventKind::Phase { .. } | EventKind::Captured { .. } => {}
            EventKind::OperationAwaited { .. }
            | EventKind::ApprovalRequested { .. }
            | EventKind::QuestionAsked { .. }
            | EventKind::ReviewConflict { .. }
            | EventKind::CommandEnded { .. }
            | EventKind::Ended { .. } => {}
            other if !other.is_news() => {}
            _ => {
                self.end_line();
                output::note(describe(event, false));
            }
        }
    }

    fn say(&mut self, said: &str, is_answer: bool) {
        if self.live {
            // A follower that joined in mid-reply has missed its start.
            let rest =
                said.strip_prefix(self.streamed.as_str()).map(text).unwrap_or_else(|| format!("\n{}", text(said)));
            output::out_piece(&rest);
            self.streamed = said.to_owned();
            self.end_line();
        } else if !is_answer && !said.trim().is_empty() {
            output::note(text(said.trim()));
        }
    }

    /// False if no line was open.
    pub fn end_line(&mut self) -> bool {
        let streamed = std::mem::take(&mut self.streamed);
        if !streamed.is_empty() && !streamed.ends_with('\n') {
            output::out_piece("\n");
        }
        !streamed.is_empty()
    }
}

/// An event in a line, or in `full`.
pub fn describe(event: &Event, full: bool) -> String {
    let said = event.text.as_deref().unwrap_or_default();
    let shown = |untrusted: &str| {
        if full { text(untrusted.trim_end()).replace('\n', "\n    ") } else { excerpt(untrusted, EXCERPT) }
    };
    let arguments = || shown(&event.arguments.as_ref().map(ToString::to_string).unwrap_or_default());
    match &event.kind {
        EventKind::UserMessage => format!("{BOLD}user:{BOLD:#} {}", shown(said)),
        EventKind::AssistantMessage { step, calls, .. } if said.is_empty() => {
            format!("{BOLD}assistant:{BOLD:#} (step {step}, {})", count(*calls as usize, "call"))
        }
        EventKind::AssistantMessage { .. } | EventKind::Remark => format!("{BOLD}assistant:{BOLD:#} {}", shown(said)),
        EventKind::Notice => format!("{DIM}{}{DIM:#}", shown(said)),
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
            format!("{GOOD}•{GOOD:#} {} {DIM}{}{DIM:#}", line(title), shown(said))
        }
        EventKind::HarnessCall { title, outcome, .. } => {
            format!("{BAD}•{BAD:#} {} ({outcome}) {}", line(title), shown(said))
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
            format!("{GOOD}←{GOOD:#} {} {DIM}{}{DIM:#}", name(call), shown(said))
        }
        EventKind::Result { call, outcome: CallOutcome::Unknown } if !full => {
            format!(
                "{NOTABLE}← {}: outcome unknown.{NOTABLE:#} No result came, so it may have happened. It is not sent again.",
                name(call)
            )
        }
        EventKind::Result { call, outcome } => {
            format!("{BAD}←{BAD:#} {} ({}) {}", name(call), outcome.to_string().replace('_', " "), shown(said))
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
        EventKind::LateReply { call, .. } => format!("  {} was answered late: {}", name(call), shown(said)),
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
            let lacking = format!(
                "\n{NOTABLE}warning:{NOTABLE:#} the commit lacks what is secret, or holds a secret: {}",
                line(&left_out.join(", "))
            );
            format!(
                "pushed {} to {branch} of {}{}",
                short(commit),
                line(url),
                if left_out.is_empty() { "" } else { &lacking }
            )
        }
        EventKind::Steered { by } => format!("{BOLD}{} steers:{BOLD:#} {}", line(by), shown(said)),
        EventKind::PeerMessage { from, .. } => format!("{BOLD}peer {}:{BOLD:#} {}", peer(from), shown(said)),
        EventKind::Compacted { messages, .. } => {
            format!("{DIM}the first {messages} messages are summarised for the model: {}{DIM:#}", shown(said))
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

/// The arguments are always there in full, since they are what will run.
pub fn approval(approval: &Approval) -> String {
    let why = why_it_asks(approval.source);
    let Approval { id, run, path, server, tool, arguments, source, message, .. } = approval;
    format!(
        "{NOTABLE}Approval {}{NOTABLE:#}  {BOLD}{}{BOLD:#}\n  call  {} {}\n  why   {why} ({source})\n  run   {} of {}",
        short(id),
        line(message),
        tool_name(server, tool),
        line(&arguments.to_string()),
        short(run),
        line(path),
    )
}

pub fn question(question: &Question) -> String {
    let Question { id, run, path, server, request, .. } = question;
    let details: String = match request {
        Request::Form { schema, .. } => {
            form::fields(schema).map(|(name, _)| format!("\n  field {}", form::describe(schema, name))).collect()
        }
        Request::Url { url, .. } => format!("\n  open  {}", line(url)),
        Request::Login { .. } => String::new(),
    };
    // What a workflow shows a person may be a whole draft.
    let message =
        if question.is_a_tasks() { text(request.message()).replace('\n', "\n  │ ") } else { line(request.message()) };
    format!(
        "{NOTABLE}Question {}{NOTABLE:#}  {BOLD}{message}{BOLD:#}\n  from  {}{details}\n  run   {} of {}",
        short(id),
        asker(server),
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
    let late =
        operation.late_reply.as_ref().map(|reply| format!("\n  late  {}", excerpt(reply, EXCERPT))).unwrap_or_default();
    let paused = if operation.sender_missing { " (a worker that is only paused may send it yet)" } else { "" };
    format!(
        "{NOTABLE}Operation {}{NOTABLE:#}  {BOLD}{title}{BOLD:#}\n  call  {} {}\n  sent  {}\n  why   {}{paused}{late}\n  run   {} of {agent}",
        short(id),
        tool_name(server, tool),
        line(&arguments.to_string()),
        super::runs::local(operation.captured_at),
        line(cause),
        short(run),
    )
}

pub fn waiting(waiting: &Waiting) -> impl Iterator<Item = String> {
    waiting
        .approvals
        .iter()
        .map(approval)
        .chain(waiting.questions.iter().map(question))
        .chain(waiting.operations.iter().map(operation))
        .chain(waiting.reviews.iter().map(diff::review))
}

/// How to settle the first thing that waits.
pub fn next_step(globals: &Globals, waiting: &Waiting) -> String {
    let (verb, command, otherwise) = match (waiting.approvals.first(), waiting.questions.first()) {
        (Some(approval), _) => ("Decide", format!("approve {}", short(approval.id)), " (or reject, or skip)"),
        (_, Some(Question { request: Request::Login { .. }, server, .. })) => ("Log in", format!("login {server}"), ""),
        (_, Some(question @ Question { request, id, server, .. })) => {
            let fields = match request {
                Request::Form { .. } if server.is_empty() => " \"…\"",
                Request::Form { .. } if question.is_a_tasks() => " OUTCOME",
                Request::Form { .. } => " FIELD=VALUE",
                _ => "",
            };
            ("Answer", format!("answer {}{fields}", short(id)), " (or --decline)")
        }
        (None, None) if let Some(review) = waiting.reviews.first().filter(|_| waiting.operations.is_empty()) => {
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

pub fn usage(usage: Usage) -> String {
    if (usage.input_tokens, usage.output_tokens, usage.cost_micros) == (0, 0, None) {
        return "tokens and cost unknown".into();
    }
    format!("{} tokens in, {} out, cost {}", usage.input_tokens, usage.output_tokens, dollars(usage.cost_micros))
}

fn name(call: &CallName) -> String {
    tool_name(&call.server, &call.tool)
}
