//! One tab of a real Chromium. Selectors are Playwright's.

use std::{
    io::{BufRead, BufReader, Write},
    process::{Child, ChildStdout, Command, Stdio},
};

use abide_tests::{Stack, services::installed};
use serde_json::{Value, json};

/// Its methods block, so the stand-ins need a runtime with threads of its own.
pub struct Browser {
    bridge: Child,
    answers: BufReader<ChildStdout>,
    pub address: String,
}

impl Browser {
    /// On the inbox, or on this run's page.
    pub async fn signed_in(stack: &Stack, run: Option<&str>) -> Self {
        let link = stack.json(0, &[&["console"], run.as_slice()].concat()).await;
        let link = link["url"].as_str().unwrap();
        let mut bridge = Command::new(installed("node/bin/node"))
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/interop/browser/bridge.cjs"))
            .env("NODE_PATH", installed("browser/node_modules"))
            .env("CHROMIUM", installed("chromium"))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let answers = BufReader::new(bridge.stdout.take().unwrap());
        let mut browser = Self { bridge, answers, address: link.split("/sign-in").next().unwrap().into() };
        browser.ask(json!(["open", link]));
        browser.sees("#live", "Sign out");
        browser
    }

    #[track_caller]
    pub fn ask(&mut self, command: Value) -> Value {
        writeln!(self.bridge.stdin.as_ref().unwrap(), "{command}").unwrap();
        let mut line = String::new();
        self.answers.read_line(&mut line).unwrap();
        let mut answer: Value = line.parse().expect("the bridge has ended");
        assert!(answer["error"].is_null(), "{command}: {}", answer["error"].as_str().unwrap());
        answer["value"].take()
    }

    #[track_caller]
    pub fn open(&mut self, path: &str) {
        assert_eq!(self.ask(json!(["open", format!("{}{path}", self.address)])), 200, "{path}");
    }

    /// Returns before a form has reached the worker. Wait with [`Self::sees`] before asking the worker about it.
    #[track_caller]
    pub fn click(&mut self, selector: &str) {
        self.ask(json!(["click", selector]));
    }

    #[track_caller]
    pub fn fill(&mut self, selector: &str, text: &str) {
        self.ask(json!(["fill", selector, text]));
    }

    /// Waits for a visible element with this text in it.
    #[track_caller]
    pub fn sees(&mut self, selector: &str, text: &str) {
        self.ask(json!(["sees", selector, text]));
    }

    #[track_caller]
    pub fn texts(&mut self, selector: &str) -> Vec<String> {
        serde_json::from_value(self.ask(json!(["texts", selector]))).unwrap()
    }

    #[track_caller]
    pub fn evaluate(&mut self, script: &str) -> Value {
        self.ask(json!(["evaluate", script]))
    }
}

impl Drop for Browser {
    /// Fails if a script has thrown, opened a dialog, or met the content security policy.
    fn drop(&mut self) {
        let incidents = (!std::thread::panicking()).then(|| self.ask(json!(["incidents"])));
        // This closes its stdin, at which it closes Chromium.
        self.bridge.wait().unwrap();
        assert!(incidents.as_ref().is_none_or(|incidents| *incidents == json!([])), "{incidents:#?}");
    }
}
