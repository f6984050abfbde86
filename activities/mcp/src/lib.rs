//! An MCP client over stdio and streamable HTTP. It sends only what dispatch has ticketed, and never twice.

mod delivery;
mod output;
mod session;
mod transport;

use std::{path::Path, time::Duration};

use abide_proto::{
    document::McpServerSpec,
    variables::{Values, expand},
};
use serde_json::{Value, json};
pub use session::Session;

const DEFAULT_CALL_TIMEOUT: Duration = Duration::from_secs(300);

/// A server's settings, with its variables filled in.
pub struct Server {
    pub slug: String,
    endpoint: Endpoint,
    call_timeout: Duration,
}

enum Endpoint {
    Stdio(abide_executor::Launch),
    Http { url: String, headers: Values, query: Values },
}

impl Server {
    /// `origin` is the folder that the spec's relative paths start from.
    pub fn new(slug: &str, spec: &McpServerSpec, origin: &Path, values: &Values) -> Self {
        let fill =
            |templates: &Values| templates.iter().map(|(name, text)| (name.clone(), expand(text, values))).collect();
        let (endpoint, seconds) = match (&spec.stdio, &spec.http) {
            (Some(stdio), _) => {
                let launch = abide_executor::Launch {
                    program: stdio.command.clone(),
                    args: stdio.args.iter().map(|arg| expand(arg, values)).collect(),
                    folder: stdio.working_dir.as_ref().map_or(origin.to_owned(), |folder| origin.join(folder)),
                    env: values.clone(),
                };
                (Endpoint::Stdio(launch), stdio.timeout_seconds)
            }
            (None, Some(http)) => {
                let (url, headers, query) = (expand(&http.url, values), fill(&http.headers), fill(&http.query_params));
                (Endpoint::Http { url, headers, query }, http.timeout_seconds)
            }
            (None, None) => unreachable!("a server without a transport does not pass validation"),
        };
        let call_timeout = if seconds == 0 { DEFAULT_CALL_TIMEOUT } else { Duration::from_secs(seconds.into()) };
        Self { slug: slug.to_owned(), endpoint, call_timeout }
    }

    /// Where calls go. It may hold secrets, so it is only fit to be digested with a key.
    pub fn destination(&self) -> Value {
        match &self.endpoint {
            Endpoint::Stdio(launch) => json!([launch.program, launch.args, launch.folder.to_string_lossy()]),
            Endpoint::Http { url, query, .. } => json!([url, query]),
        }
    }

    /// What the server is given to know the caller by. Like [`Self::destination`], it may hold secrets.
    pub fn authority(&self) -> Value {
        match &self.endpoint {
            Endpoint::Stdio(launch) => json!(launch.env),
            Endpoint::Http { headers, .. } => json!(headers),
        }
    }

    pub fn handshake_limit(&self) -> Duration {
        // `npx` or `uvx` may have to download the server first.
        Duration::from_secs(if matches!(self.endpoint, Endpoint::Stdio(_)) { 270 } else { 30 })
    }
}
