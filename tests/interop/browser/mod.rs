//! One tab of a real Chromium. Selectors are Playwright's.

use std::process::Command;

use abide_tests::{Stack, services::installed};
use serde_json::{Value, json};

use crate::bridge::Bridge;

/// Its methods block, so the stand-ins need a runtime with threads of its own.
pub struct Browser {
    bridge: Bridge,
    pub address: String,
}

impl Browser {
    /// On the inbox, or on this run's page.
    pub async fn signed_in(stack: &Stack, run: Option<&str>) -> Self {
        let link = stack.json(0, &[&["console"], run.as_slice()].concat()).await;
        let link = link["url"].as_str().unwrap();
        let mut browser = Self::at(link);
        browser.address = link.split("/sign-in").next().unwrap().into();
        browser.sees("#live", "Sign out");
        browser
    }

    pub fn at(address: &str) -> Self {
        let mut node = Command::new(installed("node/bin/node"));
        node.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/interop/browser/bridge.cjs"))
            .env("NODE_PATH", installed("browser/node_modules"))
            .env("CHROMIUM", installed("chromium"));
        let mut browser = Self { bridge: Bridge::start(&mut node), address: address.into() };
        browser.ask(json!(["open", address]));
        browser
    }

    #[track_caller]
    pub fn ask(&mut self, command: Value) -> Value {
        self.bridge.ask(command)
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
        assert!(incidents.as_ref().is_none_or(|incidents| *incidents == json!([])), "{incidents:#?}");
    }
}
