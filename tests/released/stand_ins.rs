//! The model and the tool server of a frozen home. They are the same when it is written and when it is opened again.
//!
//! The home must name no port or path that lasts only for one test. So the model's address is only in the worker's
//! environment, and the server is a program that the worker finds on its `PATH`.

use abide_tests::{Asked, Model, Play, Stack, Tools};
use serde_json::Value;

pub struct StandIns {
    pub model: Model,
    pub tools: Tools,
}

impl StandIns {
    /// Starts the stack's worker with them.
    pub async fn start(stack: &mut Stack) -> Self {
        let stand_ins = Self { model: Model::start(obey).await, tools: Tools::start().await };
        let bridge = env!("CARGO_BIN_EXE_stdio-tools");
        stack.script("shop-tools", &format!("exec '{bridge}' '{}'", stand_ins.tools.url));
        stack.set("PATH", format!("{}:{}", stack.folder().display(), stack.env["PATH"]));
        let without_model = stack.env.clone();
        stack.use_model(&stand_ins.model);
        stack.abide(&["up"]).await.exits(0);
        stack.env = without_model;
        stand_ins
    }
}

/// The latest message that is a list of `[tool, arguments]` gets those calls, one in each reply, and then the answer `done`.
fn obey(asked: &Asked) -> Play {
    if asked.wants_summary() {
        return Play::say("Much was looked up.");
    }
    let mut replies = 0;
    for message in asked.body["messages"].as_array().unwrap().iter().rev() {
        replies += usize::from(message["role"] == "assistant");
        let text = message["content"].as_str().unwrap_or_default();
        if let ("user", Ok(Value::Array(calls))) = (message["role"].as_str().unwrap(), text.parse()) {
            return match calls.get(replies) {
                Some(call) => Play::call(call[0].as_str().unwrap().to_owned().leak(), call[1].clone()),
                None => Play::say("done"),
            };
        }
    }
    Play::say("done")
}
