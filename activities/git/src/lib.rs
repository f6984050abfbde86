//! Fetches one revision of a git repository into an empty folder.
//!
//! [`Fetch::steps`] lists the git commands for that. [`fetch_as_user`] runs them with the user's own settings and logins.
//! A worker runs them through its executor instead, with a tenant's token and behind the egress guard.

mod as_user;

pub use as_user::{FetchError, LocalRepositories, address_without_login, fetch_as_user};

/// The git setting that keeps all hooks from running.
pub const NO_HOOKS: (&str, &str) = ("core.hooksPath", "/dev/null");

/// The revision that is fetched if none is named.
const DEFAULT_REVISION: &str = "HEAD";

pub struct Fetch<'a> {
    pub url: &'a str,
    /// A branch, a tag, or the whole id of a commit. The default is the repository's `HEAD`.
    pub revision: Option<&'a str>,
    /// How many commits are fetched. Zero means the whole history.
    pub depth: u32,
    /// Whether the address is saved as the remote `origin`. That writes it to `.git/config`, with any login that it has.
    pub saves_remote: bool,
}

/// One git command, which is run in the target folder.
#[derive(Debug)]
pub struct Step {
    pub args: Vec<String>,
    /// The command may connect to the repository, so it needs the login.
    pub may_connect: bool,
}

impl Fetch<'_> {
    /// The commands leave the revision checked out, with a detached head. They fetch no submodule.
    pub fn steps(&self) -> Vec<Step> {
        let mut steps = vec![Step::local(&["init", "--quiet"])];
        let mut remote = self.url;
        if self.saves_remote {
            remote = "origin";
            steps.push(Step::local(&["remote", "add", "--", remote, self.url]));
        }

        let depth = format!("--depth={}", self.depth);
        let mut fetch = vec!["fetch", "--quiet"];
        if self.depth > 0 {
            fetch.push(&depth);
        }
        fetch.extend(["--", remote, self.revision.unwrap_or(DEFAULT_REVISION)]);
        steps.push(Step::connecting(&fetch));
        // A filter such as Git LFS downloads files during the checkout.
        steps.push(Step::connecting(&["checkout", "--quiet", "--detach", "FETCH_HEAD"]));
        steps
    }
}

impl Step {
    fn local(args: &[&str]) -> Self {
        Self { args: args.iter().map(ToString::to_string).collect(), may_connect: false }
    }

    fn connecting(args: &[&str]) -> Self {
        Self { may_connect: true, ..Self::local(args) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn commands(fetch: &Fetch<'_>) -> Vec<String> {
        fetch.steps().iter().map(|step| step.args.join(" ")).collect()
    }

    #[test]
    fn an_address_or_a_revision_is_never_read_as_an_option() {
        let fetch = Fetch { url: "--url", revision: Some("--revision"), depth: 1, saves_remote: false };
        assert_eq!(
            commands(&fetch),
            ["init --quiet", "fetch --quiet --depth=1 -- --url --revision", "checkout --quiet --detach FETCH_HEAD"]
        );
    }

    #[test]
    fn a_saved_remote_is_fetched_by_its_name_and_depth_zero_has_no_limit() {
        let fetch = Fetch { url: "/repository", revision: None, depth: 0, saves_remote: true };
        assert_eq!(commands(&fetch)[1..3], ["remote add -- origin /repository", "fetch --quiet -- origin HEAD"]);
        let connecting: Vec<bool> = fetch.steps().iter().map(|step| step.may_connect).collect();
        assert_eq!(connecting, [false, false, true, true]);
    }
}
