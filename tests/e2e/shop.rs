//! The setting that most tests share: the agent `clerk`, and its server `shop`.

use std::{cell::Cell, ops::Deref};

use abide_tests::{Model, Play, Stack, Tools, Wire};
use serde_json::json;

/// In every message, prompt and argument of these tests, so that a leak into a history shows.
pub const PRIVATE: &str = "private-words";

thread_local! {
    static USES_OWN_TEMPORAL: Cell<bool> = const { Cell::new(false) };
}

/// While it is kept, each stack that this test makes starts its own dev server, as a user's home does.
pub struct OwnTemporal;

/// For a test that stops Temporal, or is about how a worker finds it.
pub fn own_temporal() -> OwnTemporal {
    USES_OWN_TEMPORAL.set(true);
    OwnTemporal
}

impl Drop for OwnTemporal {
    fn drop(&mut self) {
        USES_OWN_TEMPORAL.set(false);
    }
}

pub async fn stack() -> Stack {
    let binary = env!("CARGO_BIN_EXE_abide-under-test");
    if USES_OWN_TEMPORAL.get() { Stack::new(binary).await } else { Stack::on_shared_temporal(binary).await }
}

pub fn charge(n: u64) -> (&'static str, serde_json::Value) {
    ("charge", json!({"n": n, "note": PRIVATE}))
}

pub fn lookup(n: u64) -> (&'static str, serde_json::Value) {
    ("lookup", json!({"n": n, "note": PRIVATE}))
}

pub fn calls<const N: usize>(calls: [(&'static str, serde_json::Value); N]) -> Play {
    Play::Call(calls.into())
}

pub struct Shop {
    pub stack: Stack,
    pub model: Model,
    pub tools: Tools,
}

#[derive(Clone, Copy, Debug)]
pub enum Transport {
    Http,
    Stdio,
}

impl Shop {
    pub async fn playing(plays: impl Into<Vec<Play>>) -> Self {
        Self::with(Model::playing(plays).await).await
    }

    pub async fn with(model: Model) -> Self {
        Self::on(stack().await, model).await
    }

    pub async fn on(mut stack: Stack, model: Model) -> Self {
        stack.use_model(&model);
        let shop = Self { stack, model, tools: Tools::start().await };
        shop.apply(&shop.yaml(Transport::Http)).await;
        shop
    }

    /// `lookup` and `whoami` are free and repeatable. `charge` is a write that needs approval.
    pub fn yaml(&self, transport: Transport) -> String {
        let (url, model) = (&self.tools.url, Wire::Chat.model());
        let transport = match transport {
            Transport::Http => {
                format!("http: {{url: '{url}', headers: {{Authorization: 'Bearer ${{SHOP_KEY:-none}}'}}}}")
            }
            Transport::Stdio => format!("stdio: {{command: '{}', args: ['{url}']}}", env!("CARGO_BIN_EXE_stdio-tools")),
        };
        format!(
            "kind: McpServer
metadata: {{name: shop}}
spec:
  {transport}
  env: {{SHOP_KEY: {{is_secret: true, optional: true}}}}
  repeatable_tools: [lookup, whoami]
  pinned_tool_approvals: [{{tool_name: charge, message: 'Charge {{{{args.n}}}}'}}]
---
kind: Agent
metadata: {{name: clerk}}
spec:
  model: {model}
  instructions: Mind the shop, {PRIVATE}.
  mcp_server_usages:
    - mcp_server_ref: shop
      tool_approval_overrides:
        - {{tool_name: lookup, requires_approval: false}}
        - {{tool_name: whoami, requires_approval: false}}
"
        )
    }

    pub async fn configure(&self, execution_config: &str) {
        self.apply(&format!("{}  execution_config: {execution_config}\n", self.yaml(Transport::Http))).await;
    }

    /// The same, with no rule about any tool.
    pub fn bare_yaml(&self) -> String {
        let yaml = self.yaml(Transport::Http);
        let is_rule =
            |line: &&str| ["repeatable_tools", "approval", "tool_name"].iter().any(|word| line.contains(word));
        yaml.lines().filter(|line| !is_rule(line)).map(|line| format!("{line}\n")).collect()
    }

    /// Writes `config.toml`, for the next worker.
    pub async fn reconfigure_worker(&self, config: &str) {
        self.abide(&["down"]).await.exits(0);
        std::fs::write(self.home().join("config.toml"), config).unwrap();
    }

    pub async fn run(&self, flags: &[&str]) -> String {
        self.start(&[&["clerk", PRIVATE], flags].concat()).await
    }

    /// On how many workers the runs' sessions live.
    pub async fn hosts(&self) -> i64 {
        sqlx::query_scalar("SELECT count(DISTINCT host_id) FROM runs")
            .fetch_one(&mut self.database().await)
            .await
            .unwrap()
    }

    pub async fn outcomes(&self, run: &str) -> Vec<serde_json::Value> {
        self.logged(run, "result", "outcome").await
    }
}

impl Deref for Shop {
    type Target = Stack;

    fn deref(&self) -> &Stack {
        &self.stack
    }
}
