//! All that is particular to PostgreSQL, except its connections, its advisory locks and `NOTIFY`.

use std::{
    mem::{replace, take},
    sync::Arc,
};

use abide_postgres::{Answer, Connector, Field, Parameter, PipelineStatement, TRANSACTION_POOLER};
use sqlx::{
    AssertSqlSafe, PgConnection, SqlSafeStr,
    migrate::{Migration, MigrationType, Migrator},
};
use tokio::sync::oneshot;

use super::{
    Cell, DecodeError, DriverError, LockScope, MIGRATIONS, QueryResult, Statement, database_error,
    postgres_pool::{Connection, Pool, Server, is_stale_statement},
    query,
    row::Value,
};
use crate::{Error, Result};

pub(super) const LOCK_TREE: &str =
    "SELECT 1 FROM runs WHERE id = (SELECT root_id FROM runs WHERE id = $1) FOR NO KEY UPDATE";
pub(super) const FOR_UPDATE: &str = " FOR NO KEY UPDATE";
pub(super) const SKIP_LOCKED: &str = " FOR UPDATE SKIP LOCKED";
pub(super) const OLDER_WRITER: &str =
    "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND usename = current_user
    AND backend_xid IS NOT NULL AND xact_start <= to_timestamp(CAST($1 AS BIGINT) / 1000.0) LIMIT 1";
pub(super) const TEXT_COLUMNS: &str = "SELECT table_name::text, column_name::text FROM information_schema.columns WHERE table_schema = current_schema() AND data_type = 'text'";

/// A transaction sends its queue once the parameters in there take this much memory.
const MAX_QUEUED_BYTES: usize = 1 << 20;

/// These turn SQLite's migrations into PostgreSQL's. The result is checksummed, so an entry here never changes. The collation
/// makes ids compare byte by byte.
const TRANSLATIONS: [(&str, &str); 5] = [
    (" WITHOUT ROWID", ""),
    ("unixepoch('subsec')", "extract(epoch FROM clock_timestamp())"),
    ("INTEGER PRIMARY KEY AUTOINCREMENT", "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY"),
    (" BLOB", " BYTEA"),
    (" TEXT", " TEXT COLLATE \"C\""),
];

/// Migrates the database, and returns two pools. If workers start together, one migrates, under sqlx's lock.
pub(super) async fn open(url: &str) -> Result<[Pool; 2]> {
    let (server, mut connection) = connect_first(url).await?;
    let translated = MIGRATIONS.iter().zip(1..).map(|(&(name, sql), version)| {
        let sql = TRANSLATIONS.iter().fold(sql.to_owned(), |sql, (theirs, ours)| sql.replace(theirs, ours));
        Migration::new(version, name.into(), MigrationType::Simple, AssertSqlSafe(sql).into_sql_str(), false)
    });
    Migrator::with_migrations(translated.collect())
        .set_ignore_missing(true)
        .run_direct(None, &mut connection, false)
        .await
        .map_err(|error| Error::Migration(error.to_string()))?;
    Ok([Pool::new(server.clone()), Pool::new(server)])
}

/// Refuses parameters that cannot be followed, and a pooler that does not give each connection a session of its own.
pub(super) async fn connect_first(url: &str) -> Result<(Arc<Server>, PgConnection)> {
    let server = Server::new(Connector::new(url).map_err(Error::Refused)?);
    let mut connection = server.connector.connect().await.map_err(database_error)?;
    if server.connector.shares_backends(&mut connection).await.map_err(database_error)? {
        return Err(Error::Refused(TRANSACTION_POOLER.into()));
    }
    Ok((server, connection))
}

/// A transaction that queues statements, and sends them in one round trip when an answer is needed.
pub(crate) struct Transaction {
    connection: Connection,
    statements: Vec<Statement>,
    /// Where the result of each of `statements` goes.
    senders: Vec<oneshot::Sender<QueryResult>>,
    queued_bytes: usize,
}

impl Transaction {
    /// The transaction begins, and takes the scope's locks, when its queue is first sent.
    pub(super) async fn new(pool: &Pool, scope: LockScope<'_>) -> sqlx::Result<Self> {
        let connection = pool.acquire().await?;
        let mut tx = Self { connection, statements: Vec::new(), senders: Vec::new(), queued_bytes: 0 };
        tx.queue(query("BEGIN").statement);
        for lock in scope.lock_statements() {
            tx.queue(lock);
        }
        Ok(tx)
    }

    /// Returns where the result will be once the queue has been sent.
    pub(super) fn queue(&mut self, statement: Statement) -> oneshot::Receiver<QueryResult> {
        let (sender, receiver) = oneshot::channel();
        self.queued_bytes += statement.values.iter().map(Value::bytes).sum::<usize>();
        self.statements.push(statement);
        self.senders.push(sender);
        receiver
    }

    pub(super) fn is_queue_full(&self) -> bool {
        self.queued_bytes >= MAX_QUEUED_BYTES
    }

    pub(super) async fn send_queue(&mut self) -> sqlx::Result<()> {
        let senders = take(&mut self.senders);
        self.queued_bytes = 0;
        let results = run(&mut self.connection, take(&mut self.statements)).await?;
        for (sender, result) in senders.into_iter().zip(results) {
            // Nobody waits for the result of a deferred statement.
            let _ = sender.send(result);
        }
        Ok(())
    }

    pub(super) async fn run(&mut self, statement: Statement) -> sqlx::Result<QueryResult> {
        let mut result = self.queue(statement);
        self.send_queue().await?;
        result.try_recv().map_err(|_| sqlx::Error::RowNotFound)
    }

    pub(super) async fn commit(mut self) -> sqlx::Result<()> {
        self.run(query("COMMIT").statement).await.map(drop)
    }
}

pub(super) async fn run_outside_transaction(pool: &Pool, statements: Vec<Statement>) -> sqlx::Result<Vec<QueryResult>> {
    match run(&mut pool.acquire().await?, statements.clone()).await {
        // Nothing has taken effect, and the next connection is a new one.
        Err(error) if is_stale_statement(&error) => run(&mut pool.acquire().await?, statements).await,
        outcome => outcome,
    }
}

async fn run(connection: &mut Connection, mut statements: Vec<Statement>) -> sqlx::Result<Vec<QueryResult>> {
    let mut encoded = Vec::new();
    for statement in &mut statements {
        let parameters = take(&mut statement.values).into_iter().map(parameter).collect();
        encoded.push(PipelineStatement { sql: &statement.sql, parameters });
    }
    let answers = connection.run(&encoded).await?;
    if answers.len() != statements.len() {
        return Err(sqlx::Error::Protocol("a statement has got no answer".into()));
    }
    answers.into_iter().zip(&statements).map(|(answer, statement)| query_result(answer, statement.columns)).collect()
}

/// Reads a page at a time through a cursor, so that each wait for the server has its own deadline.
pub(super) async fn scan(
    pool: &Pool,
    statement: Statement,
    mut each: impl FnMut(Vec<Cell>) -> Result<(), DecodeError>,
) -> Result<(), DriverError> {
    let fetch = Statement { columns: statement.columns, ..query("FETCH 1000 FROM scan").statement };
    let declare = format!("DECLARE scan NO SCROLL CURSOR FOR {}", statement.sql);
    let mut tx = Transaction::new(pool, LockScope::Rows).await?;
    tx.queue(Statement { sql: declare.into(), ..statement });
    loop {
        let page = tx.run(fetch.clone()).await?.rows;
        if page.is_empty() {
            return Ok(tx.commit().await?);
        }
        page.into_iter().try_for_each(&mut each)?;
    }
}

fn parameter(value: Value) -> Parameter {
    match value {
        // Its text cannot hold a NUL, which a model may put into a tool's name. Content is stored as bytes, and keeps it.
        Value::Text(text) => Parameter::text(text.map(|text| text.replace('\0', "\u{fffd}"))),
        Value::Integer(number) => Parameter::integer(number),
        Value::Boolean(boolean) => Parameter::boolean(boolean),
        Value::Bytes(bytes) => Parameter::bytes(bytes),
    }
}

/// `columns` are those that are wanted of each row. An empty list means all.
fn query_result(answer: Answer, columns: &[&str]) -> sqlx::Result<QueryResult> {
    let mut result = QueryResult { rows: Vec::new(), affected: answer.rows_affected };
    if answer.rows.is_empty() {
        return Ok(result);
    }
    let names = &answer.column_names;
    let index_of = |name: &&str| {
        names.iter().position(|known| known == name).ok_or_else(|| sqlx::Error::ColumnNotFound((*name).into()))
    };
    let wanted: Vec<usize> = match columns {
        [] => (0..names.len()).collect(),
        _ => columns.iter().map(index_of).collect::<sqlx::Result<_>>()?,
    };
    for mut row in answer.rows {
        let cells = wanted.iter().map(|&index| cell(replace(&mut row[index], Field::Null), &names[index]));
        result.rows.push(cells.collect::<sqlx::Result<_>>()?);
    }
    Ok(result)
}

fn cell(field: Field, column: &str) -> sqlx::Result<Cell> {
    Ok(match field {
        Field::Null => Cell::Null,
        Field::Boolean(boolean) => Cell::Integer(boolean.into()),
        Field::Integer(number) => Cell::Integer(number),
        Field::Text(text) => Cell::Text(text),
        Field::Bytes(bytes) => Cell::Bytes(bytes),
        Field::Unsupported => {
            return Err(sqlx::Error::Decode(format!("the column `{column}` has an unsupported type").into()));
        }
    })
}

/// The connection is gone or stale, or PostgreSQL is starting, stopping, full or read-only, or has broken a deadlock.
pub(super) fn is_outage(error: &sqlx::Error) -> bool {
    matches!(error, sqlx::Error::Io(_) | sqlx::Error::PoolTimedOut | sqlx::Error::Protocol(_))
        || is_stale_statement(error)
        || has_code(error, &["08", "25006", "25P03", "40", "53300", "57P"])
}

/// PostgreSQL will never take this value.
pub(super) fn is_unstorable(error: &sqlx::Error) -> bool {
    has_code(error, &["22", "54"])
}

/// Whether the server has reported an SQLSTATE that starts with one of these.
fn has_code(error: &sqlx::Error, prefixes: &[&str]) -> bool {
    let code = error.as_database_error().and_then(|error| error.code());
    code.is_some_and(|code| prefixes.iter().any(|prefix| code.starts_with(prefix)))
}
