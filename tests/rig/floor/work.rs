//! The least that a step with a journal of its own does: two requests, and a wait for the disk after each and before a write.
//!
//! abide's design asks for more: a SQL store, a streamed reply, a setup that opens the run's own MCP session and pins its
//! tools, and a stored end. Neither kind of work has a policy, events or a client.

use std::{collections::HashMap, env::var, path::Path, sync::Arc};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::journal::Journal;

pub struct Work {
    pub as_designed: bool,
    http: reqwest::Client,
    model_url: String,
    tools_url: String,
    conversations: Mutex<HashMap<String, Vec<Value>>>,
    journal: Arc<Journal>,
}

impl Work {
    pub fn new(as_designed: bool) -> Result<Self> {
        let path = Path::new(&var("RIG_STORE")?).join("journal");
        Ok(Self {
            as_designed,
            http: reqwest::Client::new(),
            model_url: format!("{}/chat/completions", var("OPENAI_BASE_URL")?),
            tools_url: var("RIG_MCP_URL")?,
            conversations: Mutex::default(),
            journal: if as_designed { Journal::sqlite(&path)? } else { Journal::file(&path)? }.into(),
        })
    }

    pub async fn begin(&self, run: &str, prompt: &str) -> Result<()> {
        self.append(run, json!({"role": "user", "content": prompt})).await
    }

    pub async fn set_up(&self) -> Result<()> {
        self.ask_tools("server/discover", json!({})).await?;
        self.journal.store(&self.ask_tools("tools/list", json!({})).await?).await
    }

    pub async fn ask_model(&self, run: &str) -> Result<()> {
        let tools = ["lookup", "charge"].map(|name| json!({"type": "function", "function": {"name": name}}));
        let (tools, messages) = (json!(tools), serde_json::to_string(&self.conversations.lock()[run])?);
        let streams = self.as_designed;
        let request =
            format!(r#"{{"model": "stand-in", "stream": {streams}, "tools": {tools}, "messages": {messages}}}"#);
        let reply = self.post(&self.model_url, request).await?;
        let message = if streams { joined(&reply)? } else { reply.parse::<Value>()?["choices"][0]["message"].take() };
        self.append(run, message).await
    }

    pub async fn call_tool(&self, run: &str) -> Result<()> {
        let call = self.conversations.lock()[run].last().context("no reply")?["tool_calls"][0].clone();
        let arguments: Value = serde_json::from_str(call["function"]["arguments"].as_str().context("no call")?)?;
        let params = json!({"name": call["function"]["name"], "arguments": arguments});
        if params["name"] != "lookup" {
            self.journal.store(&params).await?;
        }
        let result = self.ask_tools("tools/call", params).await?;
        let text = result["content"][0]["text"].as_str().context("no result")?;
        self.append(run, json!({"role": "tool", "tool_call_id": call["id"], "content": text})).await
    }

    pub async fn finish(&self, run: &str) -> Result<()> {
        self.journal.store(&json!({"ended": run})).await
    }

    async fn ask_tools(&self, method: &str, params: Value) -> Result<Value> {
        let request = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params});
        let mut reply: Value = self.post(&self.tools_url, request.to_string()).await?.parse()?;
        reply.get_mut("result").map(Value::take).context("no result")
    }

    async fn post(&self, url: &str, body: String) -> Result<String> {
        Ok(self.http.post(url).body(body).send().await?.error_for_status()?.text().await?)
    }

    async fn append(&self, run: &str, message: Value) -> Result<()> {
        self.journal.store(&message).await?;
        self.conversations.lock().entry(run.into()).or_default().push(message);
        Ok(())
    }
}

/// The message in a stream of the stand-in, which has at most one call.
fn joined(events: &str) -> Result<Value> {
    let (mut text, mut arguments, mut call) = (String::new(), String::new(), None);
    for data in events.lines().filter_map(|line| line.strip_prefix("data: ")).filter(|data| *data != "[DONE]") {
        let delta = data.parse::<Value>()?["choices"][0]["delta"].take();
        text += delta["content"].as_str().unwrap_or_default();
        if let Some(piece) = delta["tool_calls"].get(0) {
            arguments += piece["function"]["arguments"].as_str().unwrap_or_default();
            call.get_or_insert_with(|| piece.clone());
        }
    }
    call.iter_mut().for_each(|call| call["function"]["arguments"] = arguments.as_str().into());
    Ok(json!({"role": "assistant", "content": text, "tool_calls": Vec::from_iter(call)}))
}
