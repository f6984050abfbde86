//! Asks for a decision in place.

use std::io::{IsTerminal, Write};

use abide_proto::run::{Approval, Decision};
use rustix::termios::{QueueSelector, tcflush};
use tokio::sync::mpsc;

use super::{output, render};

pub enum Answer {
    Decided(Decision, Option<String>),
    Later,
}

pub struct Prompt {
    lines: mpsc::UnboundedReceiver<String>,
}

impl Prompt {
    /// Whether a person is there to be asked.
    pub fn is_possible() -> bool {
        std::io::stdin().is_terminal() && std::io::stderr().is_terminal()
    }

    pub fn new() -> Self {
        discard_typing();
        let (sender, lines) = mpsc::unbounded_channel();
        std::thread::spawn(move || {
            std::io::stdin().lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        Self { lines }
    }

    pub fn ask(&mut self, approval: &Approval) {
        // What was typed before the question is no answer to it.
        discard_typing();
        while self.lines.try_recv().is_ok() {}
        output::note(render::approval(approval));
        Self::offer_choices();
    }

    pub fn offer_choices() {
        let _ = write!(std::io::stderr(), "Approve? y = yes, n [reason] = no, s = skip, l = later: ");
    }

    /// It is safe to drop the future and call again.
    pub async fn answer(&mut self) -> Answer {
        while let Some(line) = self.lines.recv().await {
            let (word, rest) = line.trim().split_once([' ', ',', ':']).unwrap_or((line.trim(), ""));
            match (word.to_lowercase().as_str(), rest.trim()) {
                ("y" | "yes", "") => return Answer::Decided(Decision::Approved, None),
                ("n" | "no", reason) => return Answer::Decided(Decision::Rejected, Some(reason.to_owned())),
                ("s" | "skip", "") => return Answer::Decided(Decision::Skipped, None),
                ("l" | "later", "") => break,
                _ => Self::offer_choices(),
            }
        }
        Answer::Later
    }
}

fn discard_typing() {
    let _ = tcflush(std::io::stdin(), QueueSelector::IFlush);
}
