//! Prints a run's events as they happen.

use std::io::IsTerminal;

use abide_proto::event::{Delta, Event, EventKind};

use crate::{
    output,
    output::{DIM, text},
    render,
};

/// Prints a run's events. The model's text goes to stdout on a terminal; all else goes to stderr.
pub struct ProgressPrinter {
    streams_to_stdout: bool,
    /// What has been printed of the reply that is on its way.
    streamed: String,
    finished_step: u32,
}

impl ProgressPrinter {
    /// The model's text is streamed to stdout if that is a terminal.
    pub fn streaming() -> Self {
        Self { streams_to_stdout: std::io::stdout().is_terminal(), streamed: String::new(), finished_step: 0 }
    }

    /// Whether the answer has been printed with the other events.
    pub fn streams_to_stdout(&self) -> bool {
        self.streams_to_stdout
    }

    pub fn stderr_only() -> Self {
        Self { streams_to_stdout: false, ..Self::streaming() }
    }

    pub fn delta(&mut self, delta: Delta) {
        match delta {
            Delta::Text { step, text: piece, .. } if self.streams_to_stdout && step > self.finished_step => {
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
        let reply_text = event.text.as_deref().unwrap_or_default();
        match &event.kind {
            EventKind::AssistantMessage { step, calls, .. } => {
                self.finished_step = *step;
                self.print_reply(reply_text, *calls == 0);
            }
            EventKind::Remark => self.print_reply(reply_text, false),
            EventKind::UserMessage | EventKind::Phase { .. } | EventKind::Captured { .. } => {}
            EventKind::OperationAwaited { .. }
            | EventKind::ApprovalRequested { .. }
            | EventKind::QuestionAsked { .. }
            | EventKind::ReviewConflict { .. }
            | EventKind::CommandEnded { .. }
            | EventKind::Ended { .. } => {}
            other if !other.is_worth_showing() => {}
            _ => {
                self.end_line();
                output::note(render::describe(event, false));
            }
        }
    }

    fn print_reply(&mut self, reply_text: &str, is_answer: bool) {
        if self.streams_to_stdout {
            // A follower that joined in mid-reply has missed its start.
            let rest = reply_text
                .strip_prefix(self.streamed.as_str())
                .map(text)
                .unwrap_or_else(|| format!("\n{}", text(reply_text)));
            output::out_piece(&rest);
            self.streamed = reply_text.to_owned();
            self.end_line();
        } else if !is_answer && !reply_text.trim().is_empty() {
            output::note(text(reply_text.trim()));
        }
    }

    /// Ends the streamed line, and gives false if none was open.
    pub fn end_line(&mut self) -> bool {
        let streamed = std::mem::take(&mut self.streamed);
        if !streamed.is_empty() && !streamed.ends_with('\n') {
            output::out_piece("\n");
        }
        !streamed.is_empty()
    }
}
