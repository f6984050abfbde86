//! Where a sandbox runs. A driver stores nothing: it reads each sandbox's state from its runtime.

mod docker;
mod kubernetes;
mod process;

use std::collections::BTreeMap;

pub use docker::Docker;
pub use kubernetes::Kubernetes;
pub use process::Process;

/// The variable in which a sandbox finds its token.
pub const TOKEN: &str = "ABIDE_TOKEN";

/// Each method may be called again, also by another worker at the same time.
#[async_trait::async_trait]
pub trait Driver: Send + Sync {
    /// Has it run, or be on its way there.
    async fn ensure(&self, spec: &Blueprint) -> Result<()>;
    async fn probe(&self, name: &str) -> Result<State>;
    /// Its files stay.
    async fn stop(&self, name: &str) -> Result<()>;
    async fn remove(&self, name: &str) -> Result<()>;
    /// This store's, and no other's.
    async fn list(&self) -> Result<BTreeMap<String, State>>;
    /// What the runtime knows of why it does not come up.
    async fn startup_error(&self, name: &str) -> Option<String>;
}

#[derive(Clone)]
pub struct Blueprint {
    pub name: String,
    /// It holds no secret.
    pub env: BTreeMap<String, String>,
    pub token: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Absent,
    Stopped,
    Running,
}

/// What the two drivers of containers share.
#[derive(Clone)]
pub struct Container {
    pub image: String,
    /// The id of the store whose sandboxes these are.
    pub store: String,
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("Docker: {0}")]
    Docker(#[from] bollard::errors::Error),
    #[error("Kubernetes: {0}")]
    Kubernetes(Box<kube::Error>),
    #[error("{0}")]
    Process(#[from] std::io::Error),
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        Self::Kubernetes(Box::new(error))
    }
}

const STORE_LABEL: &str = "abide/store";
const NAME_LABEL: &str = "abide/sandbox";
/// In the image.
const HOME: &str = "/var/lib/abide";

impl Container {
    fn labels(&self, name: &str) -> BTreeMap<String, String> {
        let labels = [("app.kubernetes.io/managed-by", "abide"), (STORE_LABEL, &self.store), (NAME_LABEL, name)];
        labels.map(|(key, value)| (key.to_owned(), value.to_owned())).into()
    }

    fn selector(&self) -> String {
        format!("{STORE_LABEL}={}", self.store)
    }
}
