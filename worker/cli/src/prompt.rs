//! Asks the person at the terminal for a decision or an answer.

use std::io::{IsTerminal, Write};

use abide_documents::builtin::blanket_approval_scope;
use abide_proto::{
    operation::Operation,
    question::{Question, Request},
    review::{FileDecision, ShownChange},
    run::{Approval, Decision},
};
use rustix::termios::{QueueSelector, tcflush};
use serde_json::{Map, Value};
use tokio::sync::mpsc;

use crate::{
    decision::ApprovalDecision,
    output, render,
    render::{diff, form},
};

/// A person's decision on one changed file. With `for_rest` it also covers the files that follow.
pub struct FileChoice {
    pub decision: FileDecision,
    pub for_rest: bool,
    pub comment: Option<String>,
}

/// Reads lines from stdin on a thread of its own, so that waiting for one can be cancelled.
#[derive(Default)]
pub struct Prompt {
    /// Nothing is read until something is asked.
    lines: Option<mpsc::UnboundedReceiver<String>>,
}

impl Prompt {
    /// Whether a person is there to be asked.
    pub fn is_possible() -> bool {
        std::io::stdin().is_terminal() && std::io::stderr().is_terminal()
    }

    pub fn new() -> Self {
        Self::default()
    }

    /// Reads the next line that is not blank. It gives `None` at the end of input, and on Ctrl-C.
    pub async fn message(&mut self) -> Option<String> {
        loop {
            if Self::is_possible() {
                let _ = write!(std::io::stderr(), "> ");
            }
            let line = tokio::select! {
                line = self.line() => line?,
                _ = tokio::signal::ctrl_c() => return None,
            };
            if !line.trim().is_empty() {
                return Some(line);
            }
        }
    }

    /// Asks whether the write took effect. It gives `None` if the person chooses "later".
    pub async fn resolve(&mut self, operation: &Operation) -> Option<bool> {
        self.show(render::operation(operation));
        loop {
            match self.ask("Did it take effect? y = yes, n = no, l = later").await?.to_lowercase().as_str() {
                "y" | "yes" => return Some(true),
                "n" | "no" => return Some(false),
                "l" | "later" => return None,
                _ => {}
            }
        }
    }

    /// Gives `None` if the person chooses "later".
    pub async fn decide(&mut self, approval: &Approval) -> Option<ApprovalDecision> {
        self.show(render::approval(approval));
        let scope =
            if approval.server.is_empty() { blanket_approval_scope("", &approval.tool) } else { "for this server" };
        loop {
            let line = self
                .ask(&format!("Approve? y = yes, a = all {scope}, e JSON = edit, n [reason] = no, s = skip, l = later"))
                .await?;
            let (word, rest) = first_word(&line);
            return Some(match (word.as_str(), rest) {
                ("y" | "yes", "") => Decision::Approved.into(),
                ("a" | "all", "") => ApprovalDecision { all: true, ..Decision::Approved.into() },
                ("e" | "edit", json) if !json.is_empty() => {
                    ApprovalDecision { arguments_json: Some(json.into()), ..Decision::Approved.into() }
                }
                ("n" | "no", reason) => ApprovalDecision { comment: Some(reason.into()), ..Decision::Rejected.into() },
                ("s" | "skip", "") => Decision::Skipped.into(),
                ("l" | "later", "") => return None,
                _ => {
                    output::note("That is none of the choices.");
                    continue;
                }
            });
        }
    }

    /// Gives `None` if the person chooses "later".
    pub async fn review(&mut self, change: &ShownChange, number: usize, of: usize) -> Option<FileChoice> {
        self.show(format!("\n{}", diff::change(change)));
        let choices = match change.conflict {
            true => "Somebody else has changed it too. k = keep it, o = overwrite it, r = try again, l = later",
            false if change.hidden.is_some() => {
                "Approve it unseen? y = yes, n [reason] = no, r [reason] = reject the rest, l = later"
            }
            false => "Approve? y = yes, n [reason] = no, a = approve the rest, r [reason] = reject the rest, l = later",
        };
        loop {
            let line = self.ask(&format!("({number}/{of}) {choices}")).await?;
            let (word, rest) = first_word(&line);
            let (decision, for_rest) = match (word.as_str(), change.conflict) {
                ("l" | "later", _) => return None,
                ("k" | "keep", true) => (FileDecision::Kept, false),
                ("o" | "overwrite", true) => (FileDecision::Overwritten, false),
                ("r", true) | ("n" | "no", false) => (FileDecision::Rejected, false),
                ("r", false) => (FileDecision::Rejected, true),
                ("y" | "yes", false) if rest.is_empty() => (FileDecision::Approved, false),
                ("a" | "all", false) if rest.is_empty() && change.hidden.is_none() => (FileDecision::Approved, true),
                _ => {
                    output::note("That is none of the choices.");
                    continue;
                }
            };
            return Some(FileChoice { decision, for_rest, comment: (!rest.is_empty()).then(|| rest.into()) });
        }
    }

    /// Gives the form's values, `Some(None)` if the person declines, or `None` if they choose "later".
    pub async fn answer(&mut self, question: &Question) -> Option<Option<Value>> {
        self.show(render::question(question));
        let choices = match question.request {
            Request::Form { .. } => "Answer? y = yes, n = decline, l = later",
            Request::Url { .. } => "Have you been there? y = yes, n = decline, l = later",
            Request::Login { .. } => "Log in from another terminal, or: n = decline, l = later",
        };
        loop {
            match (self.ask(choices).await?.to_lowercase().as_str(), &question.request) {
                ("y" | "yes", Request::Url { .. }) => return Some(Some(Map::new().into())),
                ("y" | "yes", Request::Form { schema, .. }) => {
                    let mut content = Map::new();
                    for (name, field) in form::fields(schema) {
                        loop {
                            let typed = self.ask(&format!("  {}", output::line(name))).await?;
                            let value = (!typed.is_empty()).then(|| form::value(field, &typed));
                            if form::is_valid(schema, name, value.as_ref()) {
                                content.extend(value.map(|value| (name.clone(), value)));
                                break;
                            }
                            output::note(format_args!("  It takes {}", form::describe(schema, name)));
                        }
                    }
                    return Some(Some(content.into()));
                }
                ("n" | "no", _) => return Some(None),
                ("l" | "later", _) => return None,
                _ => {}
            }
        }
    }

    /// Gives `None` at the end of input.
    pub async fn line(&mut self) -> Option<String> {
        let start = || {
            let (sender, lines) = mpsc::unbounded_channel();
            std::thread::spawn(move || {
                std::io::stdin().lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
            });
            lines
        };
        self.lines.get_or_insert_with(start).recv().await
    }

    fn show(&mut self, text: String) {
        // What was typed before the question is no answer to it.
        discard_typing();
        while self.lines.as_mut().is_some_and(|lines| lines.try_recv().is_ok()) {}
        output::note(text);
    }

    async fn ask(&mut self, label: &str) -> Option<String> {
        let _ = write!(std::io::stderr(), "{label}: ");
        Some(self.line().await?.trim().to_owned())
    }
}

/// Gives the first word in lower case, and the rest of the line.
fn first_word(line: &str) -> (String, &str) {
    let (word, rest) = line.split_at(line.find(|c: char| !c.is_alphabetic()).unwrap_or(line.len()));
    (word.to_lowercase(), rest.trim_start_matches([',', ':']).trim())
}

fn discard_typing() {
    let _ = tcflush(std::io::stdin(), QueueSelector::IFlush);
}
