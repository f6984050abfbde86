//! What the MCP client needs of a store.
//!
//! The traits are declared here because both crates depend on dispatch. So the store does not depend on rmcp, and the
//! client does not depend on the SQL drivers.

use std::path::PathBuf;

use abide_proto::{
    id::{Digest, QuestionId, RunId},
    question::{Answer, Request},
    store_error::StoreResult as Result,
};
use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// Names a server within its organisation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ServerKey {
    pub org: String,
    pub slug: String,
}

impl ServerKey {
    /// The associated data with which the server's login is encrypted. Stored logins depend on this text.
    pub fn owner(&self) -> String {
        format!("the login to {}/{}", self.org, self.slug)
    }

    /// Returns the key under which the store keeps one user's login and verdicts. No slug has a space, so no server has it.
    pub fn for_user(&self, user: &str) -> Self {
        Self { org: self.org.clone(), slug: format!("{} for {user}", self.slug) }
    }
}

/// Whose login a run uses at a server.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LoginOwner {
    Organisation,
    /// It holds the name of a member of staff or an end user.
    User(String),
    /// The server wants a login of each user's own, and the run has no user. Nothing is ever stored for this owner.
    Nobody,
}

impl LoginOwner {
    pub fn user(&self) -> Option<&str> {
        match self {
            Self::User(user) => Some(user),
            Self::Organisation | Self::Nobody => None,
        }
    }
}

/// Names one login.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LoginKey {
    pub server: ServerKey,
    pub owner: LoginOwner,
}

impl LoginKey {
    /// Returns the key of the login's row, which is also what its encryption is bound to.
    pub fn row(&self) -> ServerKey {
        match &self.owner {
            LoginOwner::Organisation => self.server.clone(),
            LoginOwner::User(user) => self.server.for_user(user),
            LoginOwner::Nobody => self.server.for_user(""),
        }
    }
}

pub struct StoredLogin<T> {
    pub login: Option<T>,
    /// The version rises with every save.
    pub version: i64,
    /// The last `WWW-Authenticate` that a run or a connect met, which says what a login has to ask for.
    pub challenge: Option<String>,
}

#[async_trait]
pub trait McpStore: LoginStore + QuestionStore + PackageStore {
    /// Reads what the client has remembered about a server.
    async fn setting(&self, name: &str) -> Result<Option<String>>;

    async fn set_setting(&self, name: &str, value: &str) -> Result<()>;
}

/// Keeps OAuth logins, encrypted, and lets one worker at a time refresh each.
#[async_trait]
pub trait LoginStore: Send + Sync {
    /// Returns a digest that cannot be checked against guesses without the store's key.
    fn keyed_digest(&self, value: &Value) -> Digest;

    async fn login(&self, key: &LoginKey) -> Result<StoredLogin<Value>>;

    /// Stores a new login, and wakes every run that waits for that one.
    async fn save_login(&self, key: &LoginKey, login: &Value, by: &str) -> Result<()>;

    async fn note_challenge(&self, key: &LoginKey, challenge: &str) -> Result<()>;

    /// Returns true to the one caller that may refresh this version.
    async fn claim_refresh(&self, key: &LoginKey, version: i64) -> Result<bool>;

    /// Ends a refresh, and stores the login if there is a new one. A login that was made meanwhile is kept.
    async fn end_refresh(&self, key: &LoginKey, version: i64, login: Option<&Value>) -> Result<()>;

    /// Returns the authorization server that an OAuth client is bound to. `client` is a keyed digest.
    async fn oauth_issuer(&self, client: &Digest) -> Result<Option<String>>;

    /// Binds the client unless it is bound already, and returns the issuer that it is bound to.
    async fn bind_oauth_issuer(&self, client: &Digest, issuer: &str) -> Result<String>;

    async fn replace_oauth_issuer(&self, client: &Digest, issuer: &str) -> Result<()>;
}

/// Passes on what a server says to a person while a call is under way.
#[async_trait]
pub trait QuestionStore: Send + Sync {
    /// Opens a question, unless the run has the same one open, or answered and not yet passed on. So a call that is made
    /// again after a crash finds the question that the person has seen.
    async fn open_question(&self, run: RunId, server: &str, request: &Request) -> Result<QuestionId>;

    /// Waits until the question is closed, even while the store is unavailable.
    async fn wait_for_answer(&self, run: RunId, question: QuestionId) -> Answer;

    /// Ends a question's use. If it is still open, nobody can answer it any more.
    async fn retire_question(&self, run: RunId, question: QuestionId) -> Result<()>;

    async fn log_progress(&self, run: RunId, message: String) -> Result<()>;
}

/// Brings the files of a plugin's servers to this machine.
#[async_trait]
pub trait PackageStore: Send + Sync {
    fn package_folder(&self, org: &str, package: &Digest) -> PathBuf;

    /// Returns the folder for a plugin's data, which outlives its versions.
    fn data_folder(&self, org: &str, plugin: &str) -> PathBuf;

    /// Makes sure that the package's folder exists and is complete.
    async fn unpack_package(&self, org: &str, package: &Digest) -> Result<()>;

    /// Replaces this machine's folder of plugins with a placeholder, so that the value is the same on every worker.
    fn with_plugin_folder_placeholder(&self, value: &Value) -> Value;
}
