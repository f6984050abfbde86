//! Runs git for a workspace. Git runs unconfined, so it must never read settings that an agent could have written.

use std::{collections::BTreeMap, path::Path, sync::Arc, time::Duration};

use abide_documents::GitSource;
use abide_executor::{Executor, Launch};
use abide_git::{Fetch, NO_HOOKS};
use abide_proto::placeholders::Values;
use base64::{Engine, prelude::BASE64_STANDARD};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::git_egress::GitEgress;

const TIME_LIMIT: Duration = Duration::from_secs(600);
const MAX_OUTPUT: u64 = 64 << 20;

/// These variables are used for the clone and the push. No command gets them.
pub(crate) const TOKENS: [&str; 2] = ["GIT_TOKEN", "GITHUB_TOKEN"];

pub(crate) struct Git {
    pub executor: Arc<dyn Executor>,
    pub tokens: Values,
}

/// One run of git. If it fails, the error is what git has printed.
pub(crate) struct Invocation<'a> {
    git: &'a Git,
    folder: &'a Path,
    settings: Vec<(String, String)>,
    env: BTreeMap<String, String>,
    input: Vec<u8>,
    highest_ok_status: i32,
    /// The repository that it connects to, if any.
    remote: Option<String>,
}

impl Git {
    pub fn at<'a>(&'a self, folder: &'a Path) -> Invocation<'a> {
        let settings = [("core.fsmonitor", "false"), NO_HOOKS, ("gc.auto", "0"), ("maintenance.auto", "false")];
        let env = [("GIT_TERMINAL_PROMPT", "0"), ("GIT_OPTIONAL_LOCKS", "0"), ("GIT_LITERAL_PATHSPECS", "1")];
        let owned = |(key, value): (&str, &str)| (key.to_owned(), value.to_owned());
        let agent = std::env::var("SSH_AUTH_SOCK").map(|socket| ("SSH_AUTH_SOCK".to_owned(), socket));
        let env = env.map(owned).into_iter().chain(agent).collect();
        Invocation {
            git: self,
            folder,
            settings: settings.map(owned).into(),
            env,
            input: Vec::new(),
            highest_ok_status: 0,
            remote: None,
        }
    }

    /// Clones into an empty folder, and returns the commit.
    pub async fn clone_into(&self, folder: &Path, source: &GitSource, commit: Option<&str>) -> Result<String, String> {
        let fetch = Fetch {
            url: &source.url,
            revision: commit.or(source.commit.as_deref()).or(source.branch.as_deref()),
            depth: source.depth.unwrap_or(1),
            saves_remote: true,
        };
        for step in fetch.steps() {
            let mut invocation = self.at(folder);
            if step.may_connect {
                invocation = invocation.with_login(&source.url);
            }
            let args: Vec<&str> = step.args.iter().map(String::as_str).collect();
            invocation.run(&args).await?;
        }
        self.at(folder).line(&["rev-parse", "HEAD"]).await
    }

    /// Lists the files that git tracks although they are ignored. The list is empty if there is no repository.
    pub async fn tracked_ignored_files(&self, folder: &Path) -> Vec<String> {
        let listed = self.at(folder).run(&["ls-files", "-z", "--cached", "--ignored", "--exclude-standard"]).await;
        listed
            .unwrap_or_default()
            .split(|byte| *byte == 0)
            .filter(|path| !path.is_empty())
            .map(crate::paths::text)
            .collect()
    }
}

impl Invocation<'_> {
    /// Every run that connects to a repository needs this.
    ///
    /// The token goes in a header for this host alone, and into no file or command line.
    pub fn with_login(mut self, url: &str) -> Self {
        self.remote = Some(url.to_owned());
        let Some(url) = url::Url::parse(url).ok().filter(|url| url.scheme().starts_with("http")) else { return self };
        let usable = &TOKENS[..if url.host_str() == Some("github.com") { 2 } else { 1 }];
        if let Some(token) = usable.iter().filter_map(|name| self.git.tokens.get(*name)).find(|token| !token.is_empty())
        {
            let login = BASE64_STANDARD.encode(format!("x-access-token:{}", token.trim()));
            let key = format!("http.{}/.extraHeader", url.origin().ascii_serialization());
            self.settings.push((key, format!("Authorization: Basic {login}")));
        }
        self
    }

    pub fn env(mut self, name: &str, value: impl ToString) -> Self {
        self.env.insert(name.into(), value.to_string());
        self
    }

    pub fn input(self, input: Vec<u8>) -> Self {
        Self { input, ..self }
    }

    /// Accepts the status 1, with which `git diff` says that there is a difference.
    pub fn allowing_differences(self) -> Self {
        Self { highest_ok_status: 1, ..self }
    }

    pub async fn line(self, args: &[&str]) -> Result<String, String> {
        Ok(String::from_utf8_lossy(&self.run(args).await?).trim().to_owned())
    }

    pub async fn run(self, args: &[&str]) -> Result<Vec<u8>, String> {
        let Self { git, folder, mut settings, mut env, input, highest_ok_status, remote } = self;
        let mut egress = match &remote {
            Some(remote) => GitEgress::for_remote(remote).await?,
            None => GitEgress::default(),
        };
        settings.append(&mut egress.settings);
        env.extend(egress.env.drain(..));
        env.insert("GIT_CONFIG_COUNT".into(), settings.len().to_string());
        for (index, (key, value)) in settings.into_iter().enumerate() {
            env.extend([(format!("GIT_CONFIG_KEY_{index}"), key), (format!("GIT_CONFIG_VALUE_{index}"), value)]);
        }
        let args = args.iter().map(|arg| (*arg).to_owned()).collect();
        let launch = Launch { program: "git".into(), args, folder: folder.into(), env, ..Default::default() };
        let process = git.executor.spawn(launch).await.map_err(|error| error.to_string())?;
        let mut stdin = process.stdin;
        let stdout = process.stdout;
        let stderr = process.stderr;
        let read = async |from: Box<dyn tokio::io::AsyncRead + Send + Unpin>| {
            let mut bytes = Vec::new();
            from.take(MAX_OUTPUT + 1).read_to_end(&mut bytes).await.map_err(|error| error.to_string())?;
            if bytes.len() as u64 > MAX_OUTPUT { Err("git's output is over 64 MiB".to_owned()) } else { Ok(bytes) }
        };
        let write_input = async move {
            // Git need not read it.
            let _ = stdin.write_all(&input).await;
            Ok(())
        };
        let ended = async { Ok::<_, String>(process.status.await.unwrap_or(-1)) };
        let work = async { tokio::try_join!(write_input, read(stdout), read(stderr), ended) };
        let ((), output, stderr_text, status) =
            tokio::time::timeout(TIME_LIMIT, work).await.map_err(|_| "git took over 10 minutes")??;
        drop(process.guard);
        match (0..=highest_ok_status).contains(&status) {
            true => Ok(output),
            false => {
                let stderr_text = String::from_utf8_lossy(&stderr_text).trim().to_owned();
                Err(abide_proto::message::clip(egress.last_error().unwrap_or(stderr_text), 1000))
            }
        }
    }
}
