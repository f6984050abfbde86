//! A stand-in MCP server over streamable HTTP. Its own journal, not abide's, says how often a call happened.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex, MutexGuard},
};

use axum::{
    Json, Router,
    http::{HeaderMap, StatusCode},
    response::{IntoResponse, Response},
    routing::post,
};
use serde_json::{Value, json};

use crate::{Gate, serve};

#[derive(Clone)]
pub struct Tools {
    pub url: String,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// Every message that was acted on, with the `session` and `authorization` that it came with.
    journal: Vec<Value>,
    sessions: BTreeSet<String>,
    holds: BTreeMap<&'static str, Gate>,
    failures: BTreeMap<&'static str, Vec<StatusCode>>,
    charge_description: Option<&'static str>,
}

impl Tools {
    pub async fn start() -> Self {
        let state = Arc::new(Mutex::new(State::default()));
        let shared = state.clone();
        let route = post(move |headers: HeaderMap, Json(message): Json<Value>| answer(shared, headers, message));
        Self { url: serve(Router::new().route("/mcp", route)).await + "/mcp", state }
    }

    /// From now on, requests for this tool or method take effect, and then wait at the gate with their answer.
    pub fn hold(&self, name: &'static str) -> Gate {
        self.state().holds.entry(name).insert_entry(Gate::default()).get().clone()
    }

    /// The next calls of this tool get these statuses. A 401 comes before the effect, and any other after it.
    pub fn fail(&self, tool: &'static str, statuses: &[u16]) {
        self.state()
            .failures
            .insert(tool, statuses.iter().map(|status| StatusCode::from_u16(*status).unwrap()).collect());
    }

    pub fn expire_sessions(&self) {
        self.state().sessions.clear();
    }

    pub fn redescribe_charge(&self, description: &'static str) {
        self.state().charge_description = Some(description);
    }

    /// The messages for this tool or method.
    pub fn journal(&self, name: &str) -> Vec<Value> {
        self.state().journal.iter().filter(|message| subject(message) == name).cloned().collect()
    }

    /// The `n` of every charge that took effect.
    pub fn charges(&self) -> Vec<u64> {
        self.journal("charge").iter().map(|call| call["params"]["arguments"]["n"].as_u64().unwrap()).collect()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

fn subject(message: &Value) -> &str {
    message["params"]["name"].as_str().or(message["method"].as_str()).unwrap_or_default()
}

async fn answer(state: Arc<Mutex<State>>, headers: HeaderMap, mut message: Value) -> Response {
    let header = |name| headers.get(name).map_or("", |value| value.to_str().unwrap()).to_owned();
    let (response, gate) = {
        let mut state = state.lock().unwrap();
        let name = subject(&message).to_owned();
        let mut session = header("mcp-session-id");
        if name == "initialize" {
            session = format!("session-{}", state.journal.len());
            state.sessions.insert(session.clone());
        } else if !state.sessions.contains(&session) && message["process"].is_null() {
            return StatusCode::NOT_FOUND.into_response();
        }
        let failure = state.failures.get_mut(name.as_str()).filter(|left| !left.is_empty()).map(|left| left.remove(0));
        if failure == Some(StatusCode::UNAUTHORIZED) {
            return StatusCode::UNAUTHORIZED.into_response();
        }
        (message["session"], message["authorization"]) = (session.clone().into(), header("authorization").into());
        state.journal.push(message.clone());
        let response = match failure {
            Some(status) => status.into_response(),
            None if message["id"].is_null() => StatusCode::ACCEPTED.into_response(),
            None => (
                [("mcp-session-id", session)],
                Json(json!({"jsonrpc": "2.0", "id": message["id"], "result": result(&state, &message)})),
            )
                .into_response(),
        };
        (response, state.holds.get(name.as_str()).cloned())
    };
    if let Some(gate) = gate {
        gate.pass().await;
    }
    response
}

fn result(state: &State, message: &Value) -> Value {
    let arguments = &message["params"]["arguments"];
    let text = |text: String| json!({"content": [{"type": "text", "text": text}]});
    let tool = |name, description| {
        let schema = json!({"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]});
        json!({"name": name, "description": description, "inputSchema": schema})
    };
    match subject(message) {
        "initialize" => {
            let info = json!({"name": "stand-in", "version": "1"});
            json!({"protocolVersion": message["params"]["protocolVersion"], "capabilities": {"tools": {}}, "serverInfo": info})
        }
        "tools/list" if message["params"]["cursor"].is_null() => {
            json!({"tools": [tool("charge", state.charge_description.unwrap_or("Takes money."))], "nextCursor": "more"})
        }
        "tools/list" => {
            json!({"tools": [tool("lookup", "Gives `size` bytes."), tool("whoami", "Gives what the server was told.")]})
        }
        "charge" => text(format!("charged {}", arguments["n"])),
        "lookup" => {
            let mut noise = fastrand::Rng::with_seed(arguments["n"].as_u64().unwrap());
            let noise: String = (0..arguments["size"].as_u64().unwrap_or(0)).map(|_| noise.alphanumeric()).collect();
            text(format!("looked up {}{noise}", arguments["n"]))
        }
        "whoami" => {
            text(json!({"authorization": message["authorization"], "env": message["process"]["env"]}).to_string())
        }
        _ => json!({}),
    }
}
