//! `[sandbox]` in `config.toml`.

use std::{num::NonZeroU32, path::PathBuf, time::Duration};

use abide_runtimes::{Container, Docker, Driver, Kubernetes, Process};
use abide_sandbox::Settings;
use abide_store::Store;
use anyhow::{Context, Result};
use serde::Deserialize;

use crate::{dial, env, local::home::Home};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SandboxConfig {
    pub driver: Kind,
    /// Where sandboxes dial. Commas stand between several.
    address: Option<String>,
    ca_file: Option<PathBuf>,
    image: Option<String>,
    network: Option<String>,
    namespace: Option<String>,
    storage_class: Option<String>,
    runtime_class: Option<String>,
    pull_secret: Option<String>,
    dial_seconds: Option<NonZeroU32>,
    idle_seconds: Option<NonZeroU32>,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Process,
    Docker,
    Kubernetes,
}

impl SandboxConfig {
    pub async fn settings(&self, home: &Home, store: &Store) -> Result<Settings> {
        let needs = |name: &str| format!("sandboxes in containers need `sandbox.{name}` in config.toml");
        let address = match (&self.address, self.driver) {
            (None, Kind::Process) => format!("unix:{}", home.socket()?.display()),
            (address, _) => address.clone().with_context(|| needs("address"))?,
        };
        let read =
            |path: &PathBuf| std::fs::read_to_string(home.path().join(path)).context("cannot read `sandbox.ca_file`");
        let authority = self.ca_file.as_ref().map(read).transpose()?;
        dial::endpoints(&address, authority.as_deref()).context("`sandbox.address` cannot be used")?;
        let store = store.id().await?;
        let container = || anyhow::Ok(Container { image: self.image.clone().with_context(|| needs("image"))?, store });
        let driver: Box<dyn Driver> = match self.driver {
            Kind::Process => Box::new(Process::new(std::env::current_exe()?, home.path())),
            Kind::Docker => {
                let docker = Docker::connect(env("DOCKER_HOST").as_deref(), container()?, self.network.clone()).await;
                Box::new(docker.context("the sandboxes' engine cannot be reached; check DOCKER_HOST")?)
            }
            Kind::Kubernetes => {
                let kubernetes = Kubernetes::connect(self.namespace.clone(), container()?).await;
                let mut kubernetes =
                    kubernetes.context("the sandboxes' cluster is not known; run in a pod, or set KUBECONFIG")?;
                (kubernetes.storage_class, kubernetes.runtime_class) =
                    (self.storage_class.clone(), self.runtime_class.clone());
                kubernetes.pull_secret.clone_from(&self.pull_secret);
                Box::new(kubernetes)
            }
        };
        let seconds =
            |given: Option<NonZeroU32>, default| Duration::from_secs(given.map_or(default, NonZeroU32::get).into());
        let env = [("ABIDE_ADDRESS".into(), address)]
            .into_iter()
            .chain(authority.map(|pem| ("ABIDE_CA".into(), pem)))
            .collect();
        Ok(Settings {
            driver,
            env,
            dial_limit: seconds(self.dial_seconds, 180),
            idle_limit: seconds(self.idle_seconds, 600),
        })
    }
}
