//! Asks for a decision or an answer in place.

use std::io::{IsTerminal, Write};

use abide_proto::{
    question::{Question, Request},
    run::{Approval, Decision},
};
use rustix::termios::{QueueSelector, tcflush};
use serde_json::{Map, Value};
use tokio::sync::mpsc;

use super::{form, inbox::Ruling, output, render};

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

    /// None for "later".
    pub async fn decide(&mut self, approval: &Approval) -> Option<Ruling> {
        self.show(render::approval(approval));
        loop {
            let line = self
                .ask("Approve? y = yes, a = all for this server, e JSON = edit, n [reason] = no, s = skip, l = later")
                .await?;
            let (word, rest) = line.split_once([' ', ',', ':']).unwrap_or((&line, ""));
            return Some(match (word.to_lowercase().as_str(), rest.trim()) {
                ("y" | "yes", "") => Decision::Approved.into(),
                ("a" | "all", "") => Ruling { all: true, ..Decision::Approved.into() },
                ("e" | "edit", json) if !json.is_empty() => {
                    Ruling { arguments_json: Some(json.into()), ..Decision::Approved.into() }
                }
                ("n" | "no", reason) => Ruling { comment: Some(reason.into()), ..Decision::Rejected.into() },
                ("s" | "skip", "") => Decision::Skipped.into(),
                ("l" | "later", "") => return None,
                _ => continue,
            });
        }
    }

    /// The form's values, or nothing if the person declines. None for "later".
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
                        let typed = self.ask(&format!("  {}", output::line(name))).await?;
                        content.extend((!typed.is_empty()).then(|| (name.clone(), form::value(field, &typed))));
                    }
                    return Some(Some(content.into()));
                }
                ("n" | "no", _) => return Some(None),
                ("l" | "later", _) => return None,
                _ => {}
            }
        }
    }

    /// None at the end of input.
    pub async fn line(&mut self) -> Option<String> {
        self.lines.recv().await
    }

    fn show(&mut self, text: String) {
        // What was typed before the question is no answer to it.
        discard_typing();
        while self.lines.try_recv().is_ok() {}
        output::note(text);
    }

    async fn ask(&mut self, label: &str) -> Option<String> {
        let _ = write!(std::io::stderr(), "{label}: ");
        Some(self.line().await?.trim().to_owned())
    }
}

fn discard_typing() {
    let _ = tcflush(std::io::stdin(), QueueSelector::IFlush);
}
