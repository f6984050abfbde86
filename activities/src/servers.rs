//! What keeps a server or a workspace from being used.

use abide_dispatch::Obstacle;
use abide_proto::{
    builtin::Builtin,
    document::McpServerSpec,
    failure::{Code, Failure},
    plan::{Pin, Pinned},
    variables::Values,
    workspace::{Entry, Origin},
};

use crate::Services;

pub(crate) fn check_posture(services: &Services, server: &Pinned<McpServerSpec>) -> Result<(), Failure> {
    if server.spec.stdio.is_none() || services.runs_programs() {
        return Ok(());
    }
    Err(Code::McpStdioForbidden.because(format!(
        "the server `{}` would run a program on a worker in cloud mode; serve it over HTTP, or set `sandbox.driver` or \
         `allow_stdio = true` in the worker's config.toml",
        server.slug
    )))
}

pub(crate) fn check_workspace_posture(services: &Services, pin: &Pin) -> Result<(), Failure> {
    let is_remote = |entry: &Entry| match &entry.origin {
        Origin::Git(source) => source.url.starts_with("https://") || source.url.starts_with("http://"),
        Origin::Folder(_) => false,
        Origin::Copy => true,
    };
    let why = if !services.has_folders() && !pin.workspace().writable_paths.is_empty() {
        "a worker in cloud mode, or with sandboxes in containers, has no `writable_paths`; remove them"
    } else if !services.has_folders() && !pin.setting.entries().iter().all(is_remote) {
        "a worker in cloud mode, or with sandboxes in containers, works only in repositories that it clones over HTTP; give one of those, or attach the files"
    } else if !services.runs_programs() && pin.builtins().contains(&Builtin::Execute) {
        "a worker in cloud mode runs no command; leave `execute` out of `builtin_tools`, or set `sandbox.driver` or `allow_stdio = true` in the worker's config.toml"
    } else {
        return Ok(());
    };
    Err(Code::WorkspaceUnavailable.because(why))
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
