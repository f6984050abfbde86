//! Fetches a plugin's repository with git.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};

use crate::{output, output::DIM};

/// Uses the user's own git and its logins. Nothing of the repository runs: it brings no hook, and no submodule is
/// fetched.
pub fn clone(url: &str, revision: Option<&str>, folder: &Path, may_be_local: bool) -> Result<PathBuf> {
    let shown = url.rsplit('@').next().unwrap_or(url);
    output::note(format_args!("{DIM}Fetching {}…{DIM:#}", output::line(shown)));
    fs::create_dir_all(folder)?;
    let revision = revision.unwrap_or("HEAD");
    let is_short_id = (4..40).contains(&revision.len()) && revision.bytes().all(|byte| byte.is_ascii_hexdigit());
    let hint = if is_short_id { "; a commit needs its whole id" } else { "" };
    for words in [
        &["init", "-q"][..],
        &["fetch", "-q", "--depth=1", "--", url, revision],
        &["checkout", "-q", "--detach", "FETCH_HEAD"],
    ] {
        let mut git = Command::new("git");
        git.args(["-c", "core.hooksPath=/dev/null", "-c", "core.autocrlf=false"])
            .args(words)
            .current_dir(folder)
            .stdin(Stdio::null());
        git.env("GIT_ALLOW_PROTOCOL", if may_be_local { "https:http:ssh:git:file" } else { "https:http:ssh:git" });
        let done = git
            .env_remove("GIT_DIR")
            .env_remove("GIT_WORK_TREE")
            .env_remove("GIT_INDEX_FILE")
            .output()
            .context("cannot run git")?;
        ensure!(
            done.status.success(),
            "cannot fetch {revision} of {shown}: {}{hint}",
            String::from_utf8_lossy(&done.stderr).trim()
        );
    }
    Ok(folder.into())
}
