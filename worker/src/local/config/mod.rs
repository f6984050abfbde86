//! `config.toml` and `models.toml` in the home, or where `ABIDE_CONFIG` says. A worker reads them when it starts.

mod api;
mod console;
mod http;
mod ports;
mod sandboxes;

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    num::NonZeroU32,
    path::{Path, PathBuf},
    time::Duration,
};

use abide_documents::Notify;
use abide_egress::TenantAccess;
use abide_llm::{Provider, Proxy, Registry};
use abide_proto::placeholders::{Values, placeholders};
use abide_rules::task_queues::TaskQueuePolicy;
use abide_runtime::{
    HarnessSettings, Settings,
    capacity::{Limits, MIB, machine},
};
use abide_sandbox::NetworkCheck;
use abide_store::Store;
use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;

use self::{
    api::ApiConfig,
    sandboxes::{Kind, SandboxConfig},
};
pub use self::{
    api::BoundApi,
    console::ConsoleConfig,
    http::{BoundHttp, HttpConfig},
};
use crate::{env, local::home::Home};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    mode: Mode,
    allow_stdio: bool,
    egress: abide_egress::Settings,
    classifier_model: Option<String>,
    email: String,
    providers: BTreeMap<String, Provider>,
    proxy: Option<Proxy>,
    stall_seconds: Option<NonZeroU32>,
    harness_stall_seconds: Option<NonZeroU32>,
    memory_limit_mb: Option<NonZeroU32>,
    /// After this many activities the SDK's workers are replaced.
    pub renew_pollers_after: Option<NonZeroU32>,
    notify: Option<Notify>,
    drain_seconds: Option<NonZeroU32>,
    callable_orgs: Vec<String>,
    /// For each organisation, the task queues that its toolsets may call.
    task_queues: Option<BTreeMap<String, Vec<String>>>,
    pub pin_runs: bool,
    pub api: ApiConfig,
    console: ConsoleConfig,
    http: HttpConfig,
    pub webhooks_listen: Option<SocketAddr>,
    temporal_ui: Option<String>,
    pub metrics_listen: Option<SocketAddr>,
    sandbox: Option<SandboxConfig>,
    /// In it, `{run}` stands for the run's id.
    pub run_url: Option<String>,
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum Mode {
    #[default]
    Local,
    Cloud,
}

impl Config {
    pub fn load(home: &Home) -> Result<Self> {
        read(&Self::file(home)?, |text| toml::from_str(text))
    }

    pub fn file(home: &Home) -> Result<PathBuf> {
        let elsewhere = env("ABIDE_CONFIG").map(std::path::absolute).transpose()?;
        ensure!(elsewhere.as_ref().is_none_or(|path| path.exists()), "ABIDE_CONFIG names a file that does not exist");
        Ok(elsewhere.unwrap_or(home.path().join("config.toml")))
    }

    /// Makes those checks of a worker's start that need no port and no store, and installs the egress guard.
    pub fn check(&self, home: &Home) -> Result<Registry> {
        self.install_egress_guard()?;
        self.notify()?;
        self.console()?;
        self.http()?;
        self.temporal_ui()?;
        self.check_sandbox_driver()?;
        self.registry_with_classifier(home)
    }

    /// Whoever holds the home's token is the account that the worker runs under.
    pub fn owner(&self) -> String {
        let email = Some(self.email.trim().to_owned()).filter(|email| !email.is_empty());
        email.or(env("USER")).unwrap_or("owner".into())
    }

    /// This has to come before the worker makes any client.
    pub fn install_egress_guard(&self) -> Result<()> {
        let access = match self.mode {
            Mode::Local => TenantAccess::Unrestricted,
            Mode::Cloud => TenantAccess::PublicOnly,
        };
        let has_proxy_variable =
            ["HTTPS_PROXY", "https_proxy", "ALL_PROXY", "all_proxy"].iter().any(|name| env(name).is_some());
        if access == TenantAccess::PublicOnly && has_proxy_variable && self.egress.proxy.is_none() {
            tracing::warn!("tenants' requests do not use the environment's proxy; set `egress.proxy` in config.toml");
        }
        abide_egress::install(self.egress.clone(), access).map_err(|why| anyhow!("config.toml cannot be used: {why}"))
    }

    pub fn console(&self) -> Result<ConsoleConfig> {
        let mut console = self.console.clone();
        console.in_cloud = self.mode == Mode::Cloud;
        console.check().map(|()| console)
    }

    pub fn http(&self) -> Result<HttpConfig> {
        self.http.checked(self.mode == Mode::Cloud)
    }

    pub fn temporal_ui(&self) -> Result<Option<String>> {
        ensure!(
            self.temporal_ui.iter().all(|url| url.starts_with("https://") || url.starts_with("http://")),
            "`temporal_ui` in config.toml must be like https://HOST"
        );
        Ok(self.temporal_ui.as_ref().map(|url| url.trim_end_matches('/').into()))
    }

    pub fn stall(&self) -> Duration {
        Duration::from_secs(self.stall_seconds.map_or(600, |seconds| seconds.get().into()))
    }

    /// How long tool calls and model calls in flight may take to finish once the worker is told to stop.
    pub fn drain_limit(&self) -> Duration {
        Duration::from_secs(self.drain_seconds.map_or(30, |seconds| seconds.get().into()))
    }

    /// Returns the worker's notification target, with `${NAME}` filled in from the worker's environment.
    pub fn notify(&self) -> Result<Option<Notify>> {
        let Some(notify) = &self.notify else { return Ok(None) };
        let used: Vec<_> = notify.templates().flat_map(|template| placeholders(template)).collect();
        if let Some(why) = notify.fault() {
            bail!("config.toml cannot be used: {why}");
        } else if let Some((name, _)) = used.iter().find(|(name, has_default)| !has_default && env(name).is_none()) {
            bail!("`notify` in config.toml needs {name}; export it");
        }
        Ok(Some(
            notify.filled(&used.into_iter().filter_map(|(name, _)| env(&name).map(|value| (name, value))).collect()),
        ))
    }

    pub fn registry(&self, home: &Home) -> Result<Registry> {
        let registry = read(&folder(home).join("models.toml"), |text| Registry::default().extended(text))?;
        let registry = if self.mode == Mode::Cloud { registry.for_tenants() } else { registry };
        registry
            .with_providers(self.providers.clone(), self.proxy.clone())
            .map_err(|why| anyhow!("config.toml cannot be used: {why}"))
    }

    /// `temporal` is Temporal's `HOST:PORT`.
    pub async fn sandbox_network_check(&self, temporal: &str) -> Result<Option<NetworkCheck>> {
        match (&self.mode, &self.sandbox) {
            (Mode::Cloud, Some(sandbox)) => {
                sandbox.network_check(self.api.listen.map(|address| address.ip()), temporal).await
            }
            _ => Ok(None),
        }
    }

    fn check_sandbox_driver(&self) -> Result<()> {
        let runs_on_worker = self.sandbox.as_ref().is_some_and(|sandbox| sandbox.driver == Kind::Process);
        if runs_on_worker && self.mode == Mode::Cloud && !self.allow_stdio {
            bail!(
                "config.toml cannot be used: with the sandbox driver `process`, tenants' commands and stdio servers run on \
                 this machine, and can reach its loopback and inner network; in cloud mode, use the driver `docker` or \
                 `kubernetes`, or set `allow_stdio = true` if you trust every tenant with this machine"
            );
        }
        Ok(())
    }

    pub fn has_container_sandboxes(&self) -> bool {
        self.sandbox.as_ref().is_some_and(|sandbox| sandbox.driver != Kind::Process)
    }

    /// Returns the providers' keys and addresses that this process has.
    pub fn provider_values(registry: &Registry) -> Values {
        registry.variables().into_iter().filter_map(|name| env(&name).map(|value| (name, value))).collect()
    }

    /// Fails unless the registry knows the classifier's model.
    fn registry_with_classifier(&self, home: &Home) -> Result<Registry> {
        let registry = self.registry(home)?;
        if let Some(name) = &self.classifier_model {
            registry.model(name).context("`classifier_model` in config.toml cannot be used")?;
        }
        Ok(registry)
    }

    /// Without a list, a local worker allows every queue, and one in cloud mode allows none.
    pub fn task_queue_policy(&self) -> TaskQueuePolicy {
        match &self.task_queues {
            None if self.mode == Mode::Local => TaskQueuePolicy::Any,
            listed => TaskQueuePolicy::Listed(listed.clone().unwrap_or_default()),
        }
    }

    pub async fn settings(&self, home: &Home, store: &Store) -> Result<Settings> {
        self.check_sandbox_driver()?;
        let registry = self.registry_with_classifier(home)?;
        let sandboxes = match &self.sandbox {
            Some(sandbox) => Some(sandbox.settings(home, store).await?),
            None => None,
        };
        let memory = machine::Memory::of_this_process();
        let memory_bytes = memory.limit(self.memory_limit_mb.map(|mib| mib.get() as usize * MIB));
        Ok(Settings {
            limits: Limits { memory_bytes, open_files: machine::raise_open_file_limit() },
            memory,
            sandboxes,
            shares_folders: !self.has_container_sandboxes(),
            harness: HarnessSettings {
                own_binary: std::env::current_exe()?,
                stall: Duration::from_secs(self.harness_stall_seconds.map_or(180, |seconds| seconds.get().into())),
            },
            callable_orgs: self.callable_orgs.clone(),
            providers: Self::provider_values(&registry),
            registry,
            classifier_model: self.classifier_model.clone(),
            allow_stdio: self.mode == Mode::Local || self.allow_stdio,
            workspace_root: abide_workspace::WorkspaceRoot::new(home.path().into()),
        })
    }
}

/// Returns the folder of `config.toml`.
fn folder(home: &Home) -> PathBuf {
    env("ABIDE_CONFIG").and_then(|file| Path::new(&file).parent().map(Into::into)).unwrap_or(home.path().into())
}

/// A file that is absent counts as empty.
fn read<T>(path: &Path, parse: impl FnOnce(&str) -> Result<T, toml::de::Error>) -> Result<T> {
    let bytes = match std::fs::read(path) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Vec::new(),
        bytes => bytes.with_context(|| format!("cannot read {}", path.display()))?,
    };
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_malformed, "{} is not UTF-8 or UTF-16; save it as UTF-8", path.display());
    parse(&text).map_err(|error| anyhow!("{} cannot be used: {}", path.display(), error.to_string().trim_end()))
}
