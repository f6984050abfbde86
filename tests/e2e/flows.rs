//! The setting of the tests of workflows: the shop, a web service, and the workflow `flow`.

use std::ops::Deref;

use abide_tests::{Model, Web, eventually};
use serde_json::{Value, json};

use crate::shop::Shop;

pub struct Flows {
    pub shop: Shop,
    pub web: Web,
}

impl Flows {
    pub async fn new() -> Self {
        Self::with(Model::playing([]).await).await
    }

    /// `/fails/N` answers 503 to its first N requests, `/status/N` with N, and `/whoami` with the credential. Any other path is echoed.
    pub async fn with(model: Model) -> Self {
        let web =
            Web::start(|visit| match visit.path.strip_prefix("/fails/").map(|count| count.parse::<usize>().unwrap()) {
                Some(count) if visit.earlier < count => (503, json!("busy")),
                _ if visit.path == "/oauth2/token" => (200, json!({"access_token": "issued"})),
                _ if visit.path == "/whoami" => (200, json!(visit.headers["authorization"].to_str().unwrap())),
                _ if let Some(status) = visit.path.strip_prefix("/status/") => (status.parse().unwrap(), Value::Null),
                _ => (200, json!({"path": visit.path, "body": visit.body.parse::<Value>().ok()})),
            });
        Self { shop: Shop::with(model).await, web: web.await }
    }

    /// All that follows `document`, in which `WEB` is the service's address.
    pub fn document(&self, name: &str, rest: &str) -> String {
        format!(
            "document: {{dsl: 1.0.0, namespace: test, name: {name}, version: 1.0.0}}\n{}\n",
            rest.replace("WEB", &self.web.url)
        )
    }

    pub async fn define(&self, name: &str, rest: &str) {
        self.apply(&self.document(name, rest)).await;
    }

    pub async fn begin(&self, rest: &str, flags: &[&str]) -> String {
        self.write("flow.yaml", self.document("flow", rest));
        self.start(&[&["flow.yaml"], flags].concat()).await
    }

    pub async fn output(&self, rest: &str, flags: &[&str]) -> Value {
        self.completed(&self.begin(rest, flags).await).await["output"].take()
    }

    /// The error that has failed the run.
    pub async fn error(&self, run: &str) -> Value {
        assert_eq!(self.json(1, &["wait", run]).await["state"], "failed");
        self.logged(run, "task_failed", "error").await.pop().unwrap()
    }

    pub async fn fault(&self, rest: &str) -> Value {
        self.error(&self.begin(rest, &[]).await).await
    }

    /// The names in the run's events of one type.
    pub async fn tasks(&self, run: &str, kind: &str) -> Vec<String> {
        self.logged(run, kind, "task").await.iter().map(|task| task["name"].as_str().unwrap().into()).collect()
    }

    pub async fn reaches(&self, run: &str, task: &str) {
        eventually(task, async || self.tasks(run, "task_started").await.iter().any(|name| name == task)).await;
    }

    /// Waits until the run waits for exactly these paths, and gives its `waiting`.
    pub async fn waits_for(&self, run: &str, approvals: &[&str], reviews: &[&str]) -> Value {
        let mut waiting = Value::Null;
        eventually(&format!("a wait for {approvals:?} and {reviews:?}"), async || {
            let mut shown = self.json(0, &["show", run]).await;
            assert!(shown["ended_at"].is_null(), "{shown:#}");
            waiting = shown["waiting"].take();
            ["approvals", "reviews"]
                .iter()
                .for_each(|list| waiting[list].as_array_mut().unwrap().sort_by_key(|entry| entry["path"].to_string()));
            let paths = |list: &str| {
                waiting[list].as_array().unwrap().iter().map(|entry| entry["path"].clone()).collect::<Vec<_>>()
            };
            paths("approvals") == approvals && paths("reviews") == reviews
        })
        .await;
        waiting
    }
}

impl Deref for Flows {
    type Target = Shop;

    fn deref(&self) -> &Shop {
        &self.shop
    }
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is no text"))
}

/// The last word of an error's type.
pub fn kind(error: &Value) -> &str {
    text(&error["type"]).rsplit(['/', ':']).next().unwrap()
}
