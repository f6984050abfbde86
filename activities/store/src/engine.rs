//! All that is particular to SQLite.

use std::{path::Path, time::Duration};

use sqlx::{
    ConnectOptions, Pool, Sqlite, Transaction,
    sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous},
};

use crate::Result;

pub(crate) type Db = Sqlite;

#[derive(Clone)]
pub(crate) struct Pools {
    pub read: Pool<Db>,
    /// One connection, so that this process's writers queue in order and never spin on SQLite's lock.
    pub write: Pool<Db>,
}

pub(crate) async fn open(file: &Path) -> Result<Pools> {
    let options = SqliteConnectOptions::new()
        .filename(file)
        .create_if_missing(true)
        .journal_mode(SqliteJournalMode::Wal)
        // A capture has to be on disk before its call is sent.
        .synchronous(SqliteSynchronous::Full)
        .pragma("fullfsync", "on")
        // In KiB, for each connection. What a step reads is recent, and the system's cache has the rest.
        .pragma("cache_size", "-256")
        .pragma("wal_autocheckpoint", "200")
        .pragma("journal_size_limit", "1048576")
        .busy_timeout(Duration::from_secs(10))
        .disable_statement_logging();
    let pool = |size| SqlitePoolOptions::new().max_connections(size).test_before_acquire(false);
    let write = pool(1).connect_with(options.clone()).await?;
    sqlx::migrate!("migrations/sqlite").run(&write).await?;
    Ok(Pools { read: pool(4).connect_with(options.read_only(true)).await?, write })
}

/// Takes the write lock at once. A transaction that began by reading could not wait for it later.
pub(crate) async fn begin(pools: &Pools) -> Result<Transaction<'static, Db>> {
    Ok(pools.write.begin_with("BEGIN IMMEDIATE").await?)
}
