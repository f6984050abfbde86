//! All that is particular to SQLite or to PostgreSQL.

use std::{path::Path, time::Duration};

use sqlx::{
    AssertSqlSafe, ConnectOptions, PgConnection, Postgres, SqlSafeStr, Sqlite,
    migrate::{Migration, Migrator},
    postgres::{PgConnectOptions, PgDatabaseError, PgPoolOptions},
    sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous},
};

use crate::{
    Result,
    sql::{self, Pool, Via},
};

/// They are written for SQLite.
static MIGRATIONS: Migrator = sqlx::migrate!();

/// A migration is checked by what it is after these, so an entry here never changes. Ids are compared byte by byte.
const FOR_POSTGRES: [(&str, &str); 4] = [
    ("unixepoch('subsec')", "extract(epoch FROM clock_timestamp())"),
    ("INTEGER PRIMARY KEY AUTOINCREMENT", "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY"),
    (" BLOB", " BYTEA"),
    (" TEXT", " TEXT COLLATE \"C\""),
];

/// For each of a worker's two pools.
const POSTGRES_CONNECTIONS: u32 = 8;

/// After a failover, an old one may lead to a replica.
const CONNECTION_LIFE: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub(crate) struct Pools {
    pub read: Pool,
    /// On SQLite one connection, so that this process's writers queue in order and never spin on its lock.
    pub write: Pool,
}

pub(crate) enum Transaction {
    Sqlite(sqlx::Transaction<'static, Sqlite>),
    Postgres(sqlx::Transaction<'static, Postgres>),
}

/// Which other transactions have to wait for one. On SQLite all do.
pub(crate) enum Excludes {
    /// Those on the same tree of runs.
    Tree,
    /// Those, and all that do not begin on a run.
    Others,
}

pub(crate) async fn sqlite(file: &Path) -> Result<Pools> {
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
    MIGRATIONS.run(&write).await?;
    Ok(Pools { read: Pool::Sqlite(pool(4).connect_with(options.read_only(true)).await?), write: Pool::Sqlite(write) })
}

/// Of workers that start together one migrates, under sqlx's lock.
pub(crate) async fn postgres(url: &str) -> Result<Pools> {
    // A pooler refuses most settings that come with the connection.
    let options =
        url.parse::<PgConnectOptions>()?.application_name("abide").extra_float_digits(None).disable_statement_logging();
    let translated = MIGRATIONS.iter().map(|step| {
        let sql =
            FOR_POSTGRES.iter().fold(step.sql.as_str().to_owned(), |sql, (theirs, ours)| sql.replace(theirs, ours));
        Migration::new(
            step.version,
            step.description.clone(),
            step.migration_type,
            AssertSqlSafe(sql).into_sql_str(),
            false,
        )
    });
    Migrator::with_migrations(translated.collect())
        .set_ignore_missing(true)
        .run_direct(None, &mut options.connect().await?, false)
        .await?;
    let pool = || {
        let pool = PgPoolOptions::new().max_connections(POSTGRES_CONNECTIONS).acquire_timeout(Duration::from_secs(10));
        let pool = pool.max_lifetime(CONNECTION_LIFE).after_connect(|connection, _| Box::pin(prepare(connection)));
        // One that has only just been used needs no round trip to prove that it lives.
        let check = pool.test_before_acquire(false).before_acquire(|connection, state| {
            Box::pin(async move {
                if state.idle_for < Duration::from_secs(1) {
                    Ok(true)
                } else {
                    sqlx::Connection::ping(connection).await.map(|()| true)
                }
            })
        });
        Pool::Postgres(check.connect_lazy_with(options.clone()))
    };
    Ok(Pools { read: pool(), write: pool() })
}

/// A capture has to be on disk whatever the server's default, and a suspended worker must not keep its locks. A replica is refused.
async fn prepare(connection: &mut PgConnection) -> sqlx::Result<()> {
    let settings = "SELECT current_setting('transaction_read_only'), set_config('idle_in_transaction_session_timeout', '10s', false),
                    CASE current_setting('synchronous_commit') WHEN 'off' THEN set_config('synchronous_commit', 'on', false) END";
    let read_only: String = sqlx::query_scalar(settings).fetch_one(connection).await?;
    if read_only == "on" { Err(sqlx::Error::Protocol("the database is read-only".into())) } else { Ok(()) }
}

impl Transaction {
    pub async fn begin(pools: &Pools, excludes: Excludes) -> Result<Self> {
        Ok(match (&pools.write, excludes) {
            // One that began by reading could not wait for the write lock later.
            (Pool::Sqlite(pool), _) => Self::Sqlite(pool.begin_with("BEGIN IMMEDIATE").await?),
            (Pool::Postgres(pool), Excludes::Tree) => Self::Postgres(pool.begin().await?),
            (Pool::Postgres(pool), Excludes::Others) => {
                Self::Postgres(pool.begin_with("BEGIN; SELECT pg_advisory_xact_lock(418463114341)").await?)
            }
        })
    }

    /// Before a run's own row. Parents and children change one another, and would otherwise deadlock.
    pub async fn lock_tree(&mut self, run: impl sql::Bind) -> Result<()> {
        if let Self::Postgres(_) = self {
            let lock =
                sql::query("SELECT 1 FROM runs WHERE id = (SELECT root_id FROM runs WHERE id = $1) FOR NO KEY UPDATE");
            lock.bind(run).execute(self.via()).await?;
        }
        Ok(())
    }

    pub fn via(&mut self) -> Via<'_> {
        match self {
            Self::Sqlite(tx) => Via::Sqlite(tx),
            Self::Postgres(tx) => Via::Postgres(tx),
        }
    }

    pub async fn commit(self) -> Result<()> {
        Ok(match self {
            Self::Sqlite(tx) => tx.commit().await,
            Self::Postgres(tx) => tx.commit().await,
        }?)
    }
}

/// The connection is gone, or PostgreSQL is starting, stopping, full or read-only, or has broken a deadlock.
pub(crate) fn is_outage(error: &sqlx::Error) -> bool {
    match error {
        sqlx::Error::Database(error) => error.try_downcast_ref::<PgDatabaseError>().is_some_and(|error| {
            ["08", "25006", "25P03", "40", "53300", "57P"].iter().any(|class| error.code().starts_with(class))
        }),
        other => matches!(other, sqlx::Error::Io(_) | sqlx::Error::PoolTimedOut | sqlx::Error::Protocol(_)),
    }
}

/// PostgreSQL will never take this value.
pub(crate) fn is_unstorable(error: &sqlx::Error) -> bool {
    let code = error
        .as_database_error()
        .and_then(|error| error.try_downcast_ref::<PgDatabaseError>())
        .map(PgDatabaseError::code);
    code.is_some_and(|code| code.starts_with("22") || code.starts_with("54"))
}

/// Each with its table.
pub(crate) async fn text_columns(pool: &Pool) -> Result<Vec<(String, String)>> {
    let select = match pool {
        Pool::Sqlite(_) => {
            "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c WHERE t.type = 'table' AND c.type = 'TEXT'"
        }
        Pool::Postgres(_) => {
            "SELECT table_name::text, column_name::text FROM information_schema.columns WHERE table_schema = current_schema() AND data_type = 'text'"
        }
    };
    Ok(sql::query_as(select).fetch_all(pool).await?)
}
