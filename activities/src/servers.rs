//! What keeps a server from being used, in a connect and in a run alike.

use abide_dispatch::Obstacle;
use abide_proto::{
    document::McpServerSpec,
    failure::{Code, Failure},
    plan::Pinned,
    variables::Values,
};

use crate::Settings;

pub(crate) fn check_posture(settings: &Settings, server: &Pinned<McpServerSpec>) -> Result<(), Failure> {
    if server.spec.stdio.is_none() || settings.allow_stdio {
        return Ok(());
    }
    Err(Code::McpStdioForbidden.because(format!(
        "the server `{}` would run a program on a worker in cloud mode; serve it over HTTP, or set `allow_stdio = true` in the \
         worker's config.toml",
        server.slug
    )))
}

pub(crate) fn lack(server: &Pinned<McpServerSpec>, values: &Values) -> Option<String> {
    let keys = server.spec.missing(values);
    (!keys.is_empty()).then(|| format!("the server `{}` needs {}", server.slug, keys.join(", ")))
}

pub(crate) fn missing_variables(lacks: &[String]) -> Failure {
    let fix = "export what is missing, or pass `--env KEY=VALUE` or `--environment NAME`";
    Code::MissingVariable.because(format!("{}; {fix}", lacks.join(", and ")))
}

pub(crate) fn failure(obstacle: Obstacle) -> Failure {
    match obstacle {
        Obstacle::Down(why) => Code::McpConnectFailed.because(why),
        Obstacle::Login(needed) => Code::McpLoginRequired.because(needed.message),
    }
}
