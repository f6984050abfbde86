//! Keeps an agent's command from what is not its own.

#[cfg(target_os = "linux")]
mod linux;

use std::path::{Path, PathBuf};

#[cfg(target_os = "linux")]
pub use linux::main;
use serde::{Deserialize, Serialize};
use tokio::process::Command;

/// The first argument with which abide's binary is to call [`main`], before it starts any thread.
pub const HELPER: &str = "__confine";

/// A command may read all that is not hidden, and write only where this says. Paths are canonical.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Confinement {
    pub hidden: Vec<PathBuf>,
    /// Inside what is hidden.
    pub readable: Vec<PathBuf>,
    pub writable: Vec<PathBuf>,
    /// Inside what is writable.
    pub read_only: Vec<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Means {
    /// Landlock, in namespaces of its own for mounts and processes.
    Namespaces,
    Landlock,
    Seatbelt,
    None,
}

impl Means {
    pub const CANDIDATES: &[Self] =
        if cfg!(target_os = "linux") { &[Self::Namespaces, Self::Landlock] } else { &[Self::Seatbelt] };

    pub fn gap(self) -> Option<&'static str> {
        match self {
            Self::Namespaces | Self::Seatbelt => None,
            Self::Landlock => Some(
                "this system allows no user namespaces, so the command can write to .git, and leave a daemon behind",
            ),
            Self::None => {
                Some("this system cannot confine the command, so it can do all that the worker's account can")
            }
        }
    }

    /// The program's arguments are still to be added.
    pub fn command(self, own_binary: &Path, confinement: &Confinement, program: PathBuf) -> Command {
        let mut command = Command::new(match self {
            Self::Namespaces | Self::Landlock => own_binary,
            Self::Seatbelt => Path::new("/usr/bin/sandbox-exec"),
            Self::None => return Command::new(program),
        });
        // Rules that cannot be written down are refused by the helper, so nothing runs.
        let rules = serde_json::to_string(confinement).unwrap_or_default();
        match self {
            Self::Seatbelt => command.args(seatbelt(confinement)),
            Self::Namespaces => command.args([HELPER, "unshare", &rules]),
            Self::Landlock | Self::None => command.args([HELPER, "restrict", &rules]),
        };
        command.arg(program);
        command
    }
}

/// Later rules win. Paths go in as parameters, so that none is read as part of the profile.
fn seatbelt(confinement: &Confinement) -> Vec<std::ffi::OsString> {
    let mut profile = String::from(
        "(version 1) (allow default) (deny file-write*) (allow file-write-data (literal \"/dev/null\") (subpath \"/dev/fd\")) \
         (deny signal process-info* mach-task-name) (allow signal process-info* (target same-sandbox)) \
         (deny sysctl-read (sysctl-name-prefix \"kern.procargs\"))",
    );
    let mut arguments = Vec::new();
    for (rule, paths) in [
        ("deny file-read-data", &confinement.hidden),
        ("allow file-read-data", &confinement.readable),
        ("allow file-read-data file-write*", &confinement.writable),
        ("deny file-write*", &confinement.read_only),
    ] {
        for path in paths {
            let mut parameter = std::ffi::OsString::from(format!("-DP{}=", arguments.len()));
            parameter.push(path);
            profile += &format!(" ({rule} (subpath (param \"P{}\")))", arguments.len());
            arguments.push(parameter);
        }
    }
    arguments.extend(["-p".into(), profile.into()]);
    arguments
}
