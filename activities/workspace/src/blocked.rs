//! Says what confinement may have kept a command from, so that its failure is not taken for a fault of the project.
//!
//! The private network counts the connections that fail. Nothing reports a file that was denied, so that is read from the
//! command's output.

use std::{collections::BTreeSet, path::PathBuf};

use abide_executor::{
    Confinement, Executor,
    network::{FailedConnections, NetworkWatch},
};

use crate::access::expand_home;

const MAX_NAMED: usize = 5;
const WRITE_ERRORS: [&str; 5] =
    ["Permission denied", "Read-only file system", "Operation not permitted", "EACCES", "EROFS"];
/// A pipeline can succeed although a command in it has failed.
const OTHER_ERRORS: [&str; 5] = ["No such file", "ENOENT", "not resolve", "unreachable", "Connection refused"];
/// How git reports a tracked file that it cannot see.
const GIT_DELETIONS: [&str; 3] = ["deleted:  ", "deleted file mode", " D "];

/// Watches one command.
pub(crate) struct BlockWatch {
    confinement: Confinement,
    enclosing_repositories: Vec<PathBuf>,
    network: Option<NetworkWatch>,
}

impl BlockWatch {
    pub async fn begin(
        executor: &dyn Executor,
        confinement: Confinement,
        enclosing_repositories: Vec<PathBuf>,
    ) -> Self {
        Self { network: executor.watch_network(&confinement.network).await, confinement, enclosing_repositories }
    }

    /// Returns whole sentences for the model, or None if nothing points to confinement.
    pub async fn explain(self, status: i32, output: &str) -> Option<String> {
        let connections = match &self.network {
            Some(network) => network.failed_connections().await,
            None => FailedConnections::default(),
        };
        explanation(&self.confinement, &self.enclosing_repositories, &connections, status, output)
    }
}

fn explanation(
    confinement: &Confinement,
    enclosing_repositories: &[PathBuf],
    connections: &FailedConnections,
    status: i32,
    output: &str,
) -> Option<String> {
    let mut sentences = Vec::new();
    for refusal in connections.refusals.iter().take(MAX_NAMED) {
        sentences.push(format!("A connection was refused, since {refusal}."));
    }
    let was_denied = WRITE_ERRORS.iter().any(|error| output.contains(error));
    if status != 0 || was_denied || OTHER_ERRORS.iter().any(|error| output.contains(error)) {
        // macOS has no counters.
        if connections.tried_to_leave || (cfg!(target_os = "macos") && was_denied) {
            sentences.push("It has no network, except for `allowed_hosts` through HTTPS_PROXY.".into());
        } else if connections.found_no_server {
            sentences.push("Its `localhost` is the run's own, without this machine's servers.".into());
        }
        let hidden = hidden_paths_in(output, confinement);
        if !hidden.is_empty() {
            sentences.push(format!("It cannot see or write {}.", hidden.join(", ")));
        } else if was_denied {
            sentences.push("It can write only in the workspace, except `.git`, and in $TMPDIR.".into());
        }
    }
    if status != 0 || GIT_DELETIONS.iter().any(|report| output.contains(report)) {
        for top in enclosing_repositories.iter().filter(|top| confinement.hides(top)) {
            sentences.push(format!(
                "The workspace is a subfolder of {}, of which it sees only `.git`, `node_modules`, and some manifests and \
                 lock files. Git reports the other files there as deleted, although they are not.",
                top.display()
            ));
        }
    }
    if sentences.is_empty() {
        return None;
    }
    Some(format!("Confinement may have blocked this command. {}", sentences.join(" ")))
}

/// Whether such a path exists is not looked at, since the command must not learn that.
fn hidden_paths_in<'a>(output: &'a str, confinement: &Confinement) -> Vec<&'a str> {
    let words = output.split(|c: char| c.is_whitespace() || c.is_control() || "\"'`‘’:,;()[]<>=".contains(c));
    let paths: BTreeSet<&str> = words.filter(|word| word.starts_with(['/', '~']) && word.len() < 300).collect();
    paths.into_iter().filter(|path| confinement.hides(&expand_home(path))).take(MAX_NAMED).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_failure_that_points_to_confinement_is_explained() {
        let confinement = Confinement {
            hidden: vec!["/home/ada".into()],
            writable: vec!["/home/ada/project".into()],
            ..Default::default()
        };
        let quiet = FailedConnections::default();
        let explain = |connections, status, output| explanation(&confinement, &[], connections, status, output);
        assert_eq!(explain(&quiet, 101, "failed at /home/ada/project/src/lib.rs:3"), None);
        assert_eq!(explain(&quiet, 0, "HOME=/home/ada"), None);
        assert!(explain(&quiet, 1, "failed to read `/home/ada/lib/a`").unwrap().ends_with("write /home/ada/lib/a."));
        assert!(explain(&quiet, 1, "/opt/a: Permission denied").unwrap().contains("write only in the workspace"));

        let offline = FailedConnections { tried_to_leave: true, ..Default::default() };
        assert!(explain(&offline, 6, "").unwrap().contains("no network"));
        assert_eq!(explain(&offline, 0, "5 passed"), None);
        let refused = FailedConnections { refusals: vec!["a.example:443 is not".into()], ..Default::default() };
        assert!(explain(&refused, 0, "").unwrap().contains("a.example:443"));
    }

    #[test]
    fn any_failure_in_a_subfolder_of_a_hidden_repository_is_explained() {
        let confinement = Confinement { hidden: vec!["/home/ada".into()], ..Default::default() };
        let tops = [PathBuf::from("/home/ada/mono")];
        let quiet = FailedConnections::default();
        let explain = |status, output| explanation(&confinement, &tops, &quiet, status, output);
        assert!(explain(1, "Cannot find module 'sibling'").unwrap().contains("subfolder of /home/ada/mono"));
        assert!(explain(0, " D ../sibling/index.js").unwrap().contains("as deleted"));
        assert_eq!(explain(0, "5 passed"), None);
    }
}
