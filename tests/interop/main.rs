//! abide against real programs and other people's files. `tests/interop/run` installs them, and runs this.

mod bridge;
mod browser;
mod chat;
mod cluster;
mod conformance;
mod console;
mod data;
mod deploy;
mod harnesses;
mod http_clients;
mod jq;
mod local_model;
mod mcp_server;
mod mcp_servers;
mod npm;
mod openapi;
mod plugins;
mod postgres;
mod python;
mod qwen;
mod resend;
mod temporal_tools;
mod tool_search;
mod webhooks;
mod workflow_schema;
mod workflows;

use std::path::PathBuf;

use abide_tests::{Stack, services::installed, within};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Child,
};

fn folder(variable: &str) -> PathBuf {
    std::env::var_os(variable).unwrap_or_else(|| panic!("{variable} is not set; use tests/interop/run")).into()
}

/// For servers that have no setting for the interface: it has Node listen on loopback only, and say on which port.
const ON_LOOPBACK: &str = "data:text/javascript,import net from 'node:net'; const listen = net.Server.prototype.listen;
    net.Server.prototype.listen = function (port, ...rest) {
        listen.call(this, net._createServerHandle('127.0.0.1', Number(port), 4), ...rest.filter(last => typeof last == 'function'));
        console.error('bound to', this.address().port);
        return this;
    };";

async fn stack() -> Stack {
    Stack::new(env!("CARGO_BIN_EXE_abide-under-test")).await
}

/// Waits for a server to say, on stderr, where it listens. Gives what follows the words.
async fn announced(server: &mut Child, words: &str) -> String {
    let mut lines = BufReader::new(server.stderr.take().unwrap()).lines();
    loop {
        let line = within(words, lines.next_line()).await.unwrap().expect("the server has exited");
        if let Some((_, rest)) = line.split_once(words) {
            tokio::spawn(async move { while let Ok(Some(_)) = lines.next_line().await {} });
            return rest.trim().to_owned();
        }
    }
}
