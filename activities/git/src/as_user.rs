//! Runs a fetch with the user's own git, settings and logins. Nothing from the repository is executed.

use std::{
    io,
    path::Path,
    process::{Command, Stdio},
};

use crate::{DEFAULT_REVISION, Fetch, NO_HOOKS};

/// These would point git at the repository from which abide was called.
const REPOSITORY_VARIABLES: [&str; 3] = ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"];

/// Whether an address may name a repository on this machine.
#[derive(Clone, Copy)]
pub enum LocalRepositories {
    Allowed,
    Refused,
}

#[derive(Debug, thiserror::Error)]
pub enum FetchError {
    #[error("cannot run git")]
    CannotRunGit(#[source] io::Error),
    #[error("cannot fetch {revision} of {address}: {reason}")]
    Failed { revision: String, address: String, reason: String },
}

/// Returns the part of an address that may be shown.
pub fn address_without_login(url: &str) -> &str {
    url.rsplit('@').next().unwrap_or(url)
}

/// Checks out one revision, without its history, into a folder that exists and is empty. This blocks the thread.
pub fn fetch_as_user(
    url: &str,
    revision: Option<&str>,
    folder: &Path,
    local: LocalRepositories,
) -> Result<(), FetchError> {
    let protocols = match local {
        LocalRepositories::Allowed => "https:http:ssh:git:file",
        LocalRepositories::Refused => "https:http:ssh:git",
    };
    let fetch = Fetch { url, revision, depth: 1, saves_remote: false };
    for step in fetch.steps() {
        let mut git = Command::new("git");
        for (key, value) in [NO_HOOKS, ("core.autocrlf", "false")] {
            git.arg("-c").arg(format!("{key}={value}"));
        }
        for name in REPOSITORY_VARIABLES {
            git.env_remove(name);
        }
        git.args(step.args).current_dir(folder).stdin(Stdio::null()).env("GIT_ALLOW_PROTOCOL", protocols);
        let output = git.output().map_err(FetchError::CannotRunGit)?;
        if !output.status.success() {
            return Err(failure(url, revision.unwrap_or(DEFAULT_REVISION), &output.stderr));
        }
    }
    Ok(())
}

fn failure(url: &str, revision: &str, stderr: &[u8]) -> FetchError {
    let mut reason = String::from_utf8_lossy(stderr).trim().to_owned();
    let is_short_id = (4..40).contains(&revision.len()) && revision.bytes().all(|byte| byte.is_ascii_hexdigit());
    if is_short_id {
        reason += "; a commit needs its whole id";
    }
    FetchError::Failed { revision: revision.into(), address: address_without_login(url).into(), reason }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    /// Fetches from a new repository with the one file `README`, and returns what that file holds in the copy.
    fn fetch_readme(revision: Option<&str>, local: LocalRepositories) -> Result<String, FetchError> {
        let repository = tempfile::tempdir().unwrap();
        let mut shell = Command::new("sh");
        shell.args(["-ec", "git init -q; echo hello > README; git add README; git -c user.name=ada -c user.email=ada@localhost commit -qm first"]);
        shell.env_clear().env("PATH", std::env::var_os("PATH").unwrap());
        assert!(shell.current_dir(&repository).status().unwrap().success());

        let copy = tempfile::tempdir().unwrap();
        fetch_as_user(repository.path().to_str().unwrap(), revision, copy.path(), local)?;
        Ok(fs::read_to_string(copy.path().join("README")).unwrap())
    }

    #[test]
    fn a_local_repository_is_fetched_only_if_that_is_allowed() {
        assert_eq!(fetch_readme(None, LocalRepositories::Allowed).unwrap(), "hello\n");
        let refusal = fetch_readme(None, LocalRepositories::Refused).unwrap_err().to_string();
        assert!(refusal.starts_with("cannot fetch HEAD of /"), "{refusal}");
    }

    #[test]
    fn a_failure_explains_a_short_commit_id_and_leaves_out_the_login() {
        let refusal = fetch_readme(Some("abc123"), LocalRepositories::Allowed).unwrap_err().to_string();
        assert!(refusal.ends_with("; a commit needs its whole id"), "{refusal}");
        let message = failure("https://ada:secret@git.example/app", "main", b"denied\n").to_string();
        assert_eq!(message, "cannot fetch main of git.example/app: denied");
    }
}
