//! An empty store for each test, on SQLite or on PostgreSQL and a bucket. The end-to-end tests use it too.

mod record_writer;
mod waiting;

use std::{collections::BTreeMap, fs, path::Path};

use abide_proto::run::Decision;
use abide_rules::{
    approval::ApprovalDecision,
    plan::{Frozen, RunSpec},
};
use abide_store::{Keys, NewRun, Store, StoreLocation};
pub use record_writer::RecordWriter;
use sqlx::{AnyConnection, AssertSqlSafe, Connection, PgConnection};
use tempfile::TempDir;
pub use waiting::{eventually, within};

/// With it set, every test gets a database on that server, and a prefix in the bucket of the `AWS_*` variables.
pub const SHARED_STORE: &str = "TEST_POSTGRES";

/// A plain approval by the person `ada`.
pub fn approved() -> ApprovalDecision<'static> {
    static ADA: std::sync::LazyLock<abide_proto::actor::Actor> =
        std::sync::LazyLock::new(|| abide_proto::actor::Actor::staff("ada"));
    ApprovalDecision {
        decision: Decision::Approved,
        by: &ADA,
        edit: None,
        comment: None,
        arguments: None,
        grants_blanket_approval: false,
    }
}

/// A run of an agent that has no tools.
pub fn plain_run(org: &str) -> NewRun {
    let spec = Default::default();
    let agent = Frozen { slug: "clerk".into(), version: 1, origin: "/".into(), package: None, plugin: None, spec };
    NewRun::plain(org, RunSpec::of(agent), "hi", "ada")
}

/// The place of one test's store. Its folder is removed when this is dropped.
pub struct TestHome {
    folder: TempDir,
    settings: BTreeMap<String, String>,
}

impl TestHome {
    pub async fn new() -> Self {
        Self { folder: tempfile::tempdir().unwrap(), settings: store_settings().await }
    }

    pub async fn store(&self) -> Store {
        open_store(self.folder.path(), &self.settings).await
    }

    pub async fn database(&self) -> AnyConnection {
        connect_to_database(self.folder.path(), &self.settings).await
    }

    pub fn is_on_postgres(&self) -> bool {
        self.settings.contains_key("ABIDE_DATABASE_URL")
    }
}

/// The settings of a worker for a new, empty store. There are none unless [`SHARED_STORE`] is set.
pub async fn store_settings() -> BTreeMap<String, String> {
    if std::env::var_os(SHARED_STORE).is_none() {
        return BTreeMap::new();
    }
    new_store(&std::env::vars().collect()).await
}

/// The settings of a worker for a new, empty store on the servers that these variables name.
pub async fn new_store(env: &BTreeMap<String, String>) -> BTreeMap<String, String> {
    let (server, name) = (&env[SHARED_STORE], format!("test_{}", uuid::Uuid::new_v4().simple()));
    let mut connection = PgConnection::connect(&format!("{server}/postgres")).await.unwrap();
    sqlx::query(AssertSqlSafe(format!("CREATE DATABASE {name}"))).execute(&mut connection).await.unwrap();
    let own = [
        ("ABIDE_DATABASE_URL", format!("{server}/{name}")),
        ("ABIDE_BLOB_URL", format!("s3://abide/{name}")),
        ("ABIDE_SECRET_KEY", Keys::generate()),
    ];
    env.clone()
        .into_iter()
        .filter(|(name, _)| name.starts_with("AWS_"))
        .chain(own.map(|(name, value)| (name.into(), value)))
        .collect()
}

/// Opens the store of a worker with this home and these settings. It gets a new key if neither has one.
pub async fn open_store(home: &Path, settings: &BTreeMap<String, String>) -> Store {
    fs::create_dir_all(home).unwrap();
    let setting = |name: &str| settings.get(name).map(String::as_str);
    let location =
        StoreLocation { home, database_url: setting("ABIDE_DATABASE_URL"), blob_url: setting("ABIDE_BLOB_URL") };
    let own_key = fs::read_to_string(home.join("keys/secret.key")).unwrap_or_else(|_| Keys::generate());
    let keys = Keys::parse(setting("ABIDE_SECRET_KEY").unwrap_or(&own_key)).unwrap();
    Store::open(location, keys).await.unwrap()
}

/// Connects to that store's database, for SQL of the test's own.
pub async fn connect_to_database(home: &Path, settings: &BTreeMap<String, String>) -> AnyConnection {
    sqlx::any::install_default_drivers();
    let url = settings.get("ABIDE_DATABASE_URL").cloned().unwrap_or(format!("sqlite://{}/abide.db", home.display()));
    let mut connection = AnyConnection::connect(&url).await.unwrap();
    if url.starts_with("postgres") {
        sqlx::query("SET default_transaction_isolation = 'read committed'").execute(&mut connection).await.unwrap();
    }
    connection
}
