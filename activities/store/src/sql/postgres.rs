//! All that is particular to PostgreSQL, but for the relay.

use std::time::Duration;

use futures::TryStreamExt;
use sqlx::{
    Arguments, AssertSqlSafe, ConnectOptions, Either, PgConnection, PgExecutor, PgPool, PgTransaction, Postgres, Row,
    SqlSafeStr, TypeInfo, ValueRef,
    migrate::{Migration, MigrationType, Migrator},
    postgres::{PgArguments, PgConnectOptions, PgDatabaseError, PgPoolOptions, PgRow},
    query::Query,
};

use super::{Cell, Done, Excludes, Fault, MIGRATIONS, Misfit, Statement, row::Value};
use crate::{Error, Result};

pub(super) const LOCK_TREE: &str =
    "SELECT 1 FROM runs WHERE id = (SELECT root_id FROM runs WHERE id = $1) FOR NO KEY UPDATE";
pub(super) const FOR_UPDATE: &str = " FOR NO KEY UPDATE";
pub(super) const TEXT_COLUMNS: &str = "SELECT table_name::text, column_name::text FROM information_schema.columns WHERE table_schema = current_schema() AND data_type = 'text'";

/// A migration is checked by what it is after these, so an entry here never changes. Ids are compared byte by byte.
const TRANSLATIONS: [(&str, &str); 5] = [
    (" WITHOUT ROWID", ""),
    ("unixepoch('subsec')", "extract(epoch FROM clock_timestamp())"),
    ("INTEGER PRIMARY KEY AUTOINCREMENT", "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY"),
    (" BLOB", " BYTEA"),
    (" TEXT", " TEXT COLLATE \"C\""),
];

/// For each of a worker's two pools.
const CONNECTIONS: u32 = 8;

/// After a failover, an old one may lead to a replica.
const CONNECTION_LIFE: Duration = Duration::from_secs(60);

/// Of workers that start together one migrates, under sqlx's lock.
pub(super) async fn open(url: &str) -> Result<[PgPool; 2]> {
    // A pooler refuses most settings that come with the connection.
    let options =
        url.parse::<PgConnectOptions>()?.application_name("abide").extra_float_digits(None).disable_statement_logging();
    let translated = MIGRATIONS.iter().zip(1..).map(|(&(name, sql), version)| {
        let sql = TRANSLATIONS.iter().fold(sql.to_owned(), |sql, (theirs, ours)| sql.replace(theirs, ours));
        Migration::new(version, name.into(), MigrationType::Simple, AssertSqlSafe(sql).into_sql_str(), false)
    });
    Migrator::with_migrations(translated.collect())
        .set_ignore_missing(true)
        .run_direct(None, &mut options.connect().await?, false)
        .await
        .map_err(|error| Error::Migration(error.to_string()))?;
    let pool = || {
        let pool = PgPoolOptions::new().max_connections(CONNECTIONS).acquire_timeout(Duration::from_secs(10));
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
        check.connect_lazy_with(options.clone())
    };
    Ok([pool(), pool()])
}

/// Whatever the server's defaults, a capture has to be on disk, a statement has to see what was committed while it waited
/// for a lock, and a suspended worker must not keep its locks. A replica is refused.
async fn prepare(connection: &mut PgConnection) -> sqlx::Result<()> {
    let settings = "SELECT current_setting('transaction_read_only'), set_config('idle_in_transaction_session_timeout', '10s', false),
                    set_config('default_transaction_isolation', 'read committed', false),
                    CASE current_setting('synchronous_commit') WHEN 'off' THEN set_config('synchronous_commit', 'on', false) END";
    let read_only: String = sqlx::query_scalar(settings).fetch_one(connection).await?;
    if read_only == "on" { Err(sqlx::Error::Protocol("the database is read-only".into())) } else { Ok(()) }
}

pub(super) async fn begin(pool: &PgPool, excludes: Excludes) -> sqlx::Result<PgTransaction<'static>> {
    match excludes {
        Excludes::Tree => pool.begin().await,
        Excludes::Others => pool.begin_with("BEGIN; SELECT pg_advisory_xact_lock(418463114341)").await,
    }
}

pub(super) async fn run(via: impl PgExecutor<'_>, statement: Statement) -> sqlx::Result<Done> {
    let (mut done, columns) = (Done::default(), statement.columns);
    let mut answers = via.fetch_many(query(statement)?);
    while let Some(answer) = answers.try_next().await? {
        match answer {
            Either::Left(end) => done.affected += end.rows_affected(),
            Either::Right(row) => done.rows.push(cells(&row, columns)?),
        }
    }
    Ok(done)
}

pub(super) async fn scan(
    pool: &PgPool,
    statement: Statement,
    mut each: impl FnMut(Vec<Cell>) -> Result<(), Misfit>,
) -> Result<(), Fault> {
    let (columns, mut rows) = (statement.columns, query(statement)?.fetch(pool));
    while let Some(row) = rows.try_next().await? {
        each(cells(&row, columns)?)?;
    }
    Ok(())
}

fn query(statement: Statement) -> sqlx::Result<Query<'static, Postgres, PgArguments>> {
    let mut arguments = PgArguments::default();
    for value in statement.values {
        let added = match value {
            // Its text cannot hold a NUL, which a model may put into a tool's name. Content is stored as bytes, and keeps it.
            Value::Text(text) => arguments.add(text.map(|text| text.replace('\0', "\u{fffd}"))),
            Value::Integer(number) => arguments.add(number),
            Value::Boolean(truth) => arguments.add(truth),
            Value::Bytes(bytes) => arguments.add(bytes),
        };
        added.map_err(sqlx::Error::Encode)?;
    }
    Ok(sqlx::query_with(AssertSqlSafe(statement.sql), arguments))
}

fn cells(row: &PgRow, columns: &[&str]) -> sqlx::Result<Vec<Cell>> {
    match columns {
        [] => (0..row.len()).map(|index| cell(row, index)).collect(),
        names => names.iter().map(|name| cell(row, *name)).collect(),
    }
}

fn cell(row: &PgRow, column: impl sqlx::ColumnIndex<PgRow> + Copy) -> sqlx::Result<Cell> {
    let value = row.try_get_raw(column)?;
    Ok(match value.type_info().name() {
        _ if value.is_null() => Cell::Null,
        "BOOL" => Cell::Integer(row.try_get::<bool, _>(column)?.into()),
        "INT4" => Cell::Integer(row.try_get::<i32, _>(column)?.into()),
        "INT8" => Cell::Integer(row.try_get(column)?),
        "BYTEA" => Cell::Bytes(row.try_get(column)?),
        _ => Cell::Text(row.try_get(column)?),
    })
}

/// The connection is gone, or PostgreSQL is starting, stopping, full or read-only, or has broken a deadlock.
pub(super) fn is_outage(error: &sqlx::Error) -> bool {
    match error {
        sqlx::Error::Database(error) => error.try_downcast_ref::<PgDatabaseError>().is_some_and(|error| {
            ["08", "25006", "25P03", "40", "53300", "57P"].iter().any(|class| error.code().starts_with(class))
        }),
        other => matches!(other, sqlx::Error::Io(_) | sqlx::Error::PoolTimedOut | sqlx::Error::Protocol(_)),
    }
}

/// PostgreSQL will never take this value.
pub(super) fn is_unstorable(error: &sqlx::Error) -> bool {
    let code = error
        .as_database_error()
        .and_then(|error| error.try_downcast_ref::<PgDatabaseError>())
        .map(PgDatabaseError::code);
    code.is_some_and(|code| code.starts_with("22") || code.starts_with("54"))
}
