//! All that is particular to SQLite.
//!
//! A lookup by key takes a few microseconds, and handing it to another thread ten times that. So statements run on the
//! caller's thread. Whatever may take long does not: a commit, a slow read, and the wait for a lock. A statement inside a
//! transaction is never moved, so it has to find its rows by an index.

use std::{
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rusqlite::{
    Connection, ErrorCode, OpenFlags, Result,
    config::DbConfig,
    types::{ToSqlOutput, ValueRef},
};
use rusqlite_migration::{
    Error::{MigrationDefinition, RusqliteError},
    M,
    MigrationDefinitionError::DatabaseTooFarAhead,
    Migrations,
};
use tokio::sync::{OwnedMutexGuard, mpsc};

use super::{Cell, DecodeError, DriverError, MIGRATIONS, QueryResult, Statement, database_error, row::Value};
use crate::Error;

pub(super) const TEXT_COLUMNS: &str = "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c WHERE t.type = 'table' AND c.type = 'TEXT'";

/// A capture has to be on disk before its call is sent.
const WRITER_SETTINGS: &str =
    "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA foreign_keys = ON;
                               PRAGMA wal_autocheckpoint = 200; PRAGMA journal_size_limit = 1048576";
/// How long another process may keep the database locked.
const BUSY_LIMIT: Duration = Duration::from_secs(10);
/// How long a read may run on its caller's thread.
const INLINE_READ_LIMIT: Duration = Duration::from_millis(2);
const IDLE_READERS: usize = 4;

#[derive(Clone)]
pub(crate) struct Database {
    file: Arc<Path>,
    /// There is one writer, so that this process's writes queue in order.
    writer: Arc<tokio::sync::Mutex<Connection>>,
    /// Whether the writer may be set to commit without a sync. Only the holder of the writer uses this.
    may_skip_sync: Arc<AtomicBool>,
    /// Writes wait here, so that only one waits for the writer itself. A handle without it therefore gets the writer soon.
    queue: Option<Arc<tokio::sync::Mutex<()>>>,
    readers: Arc<Mutex<Vec<Connection>>>,
}

/// Whether a commit waits for the disk.
#[derive(Clone, Copy)]
enum Durability {
    Synced,
    /// The next synced commit takes this one to the disk too.
    Unsynced,
}

/// A transaction is rolled back unless it is committed.
pub(crate) struct Transaction(OwnedMutexGuard<Connection>);

impl Database {
    pub async fn open(file: &Path) -> crate::Result<Self> {
        let file: Arc<Path> = file.into();
        off_thread(move || {
            let mut writer = connect(&file, OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_CREATE)
                .map_err(database_error)?;
            writer.execute_batch(WRITER_SETTINGS).map_err(database_error)?;
            let steps = Migrations::from_iter(MIGRATIONS.iter().map(|(_, sql)| M::up(sql)));
            match steps.to_latest(&mut writer) {
                Ok(()) | Err(MigrationDefinition(DatabaseTooFarAhead)) => {}
                Err(RusqliteError { err, .. }) if is_statement_error(&err) => {
                    return Err(Error::Migration("it has tables that no release has made; use another home".into()));
                }
                Err(RusqliteError { err, .. }) => return Err(database_error(err)),
                Err(error) => return Err(Error::Migration(error.to_string())),
            }
            writer.busy_timeout(Duration::ZERO).map_err(database_error)?;
            Ok(Self {
                file,
                writer: Arc::new(writer.into()),
                may_skip_sync: Arc::default(),
                queue: Some(Arc::default()),
                readers: Arc::default(),
            })
        })
        .await
    }

    pub fn skipping_queue(&self) -> Self {
        Self { queue: None, ..self.clone() }
    }

    pub async fn begin(&self) -> Result<Transaction> {
        self.begin_as(Durability::Synced).await
    }

    async fn begin_as(&self, durability: Durability) -> Result<Transaction> {
        let began = Instant::now();
        let first_in_queue = match &self.queue {
            Some(queue) => Some(queue.lock().await),
            None => None,
        };
        let mut writer = self.writer.clone().lock_owned().await;
        drop(first_in_queue);
        // The pragma acts when it is compiled, so it cannot be a cached statement.
        match durability {
            Durability::Unsynced => {
                self.may_skip_sync.store(true, Ordering::Relaxed);
                writer.execute_batch("PRAGMA synchronous = NORMAL")?;
            }
            Durability::Synced if self.may_skip_sync.load(Ordering::Relaxed) => {
                writer.execute_batch("PRAGMA synchronous = FULL")?;
                self.may_skip_sync.store(false, Ordering::Relaxed);
            }
            Durability::Synced => {}
        }
        // A transaction that began by reading could not wait for the write lock later.
        while let Err(error) = command(&mut writer, "BEGIN IMMEDIATE") {
            if error.sqlite_error_code() != Some(ErrorCode::DatabaseBusy) || began.elapsed() > BUSY_LIMIT {
                return Err(error);
            }
            tokio::time::sleep((began.elapsed() / 4).min(Duration::from_millis(20))).await;
        }
        Ok(Transaction(writer))
    }

    /// Writes the database anew and empties its log. `secure_delete` would not reach what was deleted before it was set.
    pub(super) async fn scrub(&self) -> Result<()> {
        let writer = self.writer.clone().lock_owned().await;
        off_thread(move || {
            writer.busy_timeout(BUSY_LIMIT)?;
            let rewritten = writer.execute_batch("VACUUM");
            let is_blocked =
                rewritten.and_then(|()| writer.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get(0)));
            writer.busy_timeout(Duration::ZERO)?;
            if is_blocked? {
                return Err(rusqlite::Error::SqliteFailure(
                    rusqlite::ffi::Error::new(rusqlite::ffi::SQLITE_BUSY),
                    None,
                ));
            }
            Ok(())
        })
        .await
    }

    pub(super) async fn write(&self, statement: Statement) -> Result<QueryResult> {
        let mut tx = self.begin().await?;
        let result = tx.run(&statement)?;
        tx.commit().await.map(|()| result)
    }

    pub(super) async fn write_unsynced(&self, statement: Statement) -> Result<QueryResult> {
        let mut tx = self.begin_as(Durability::Unsynced).await?;
        let result = tx.run(&statement)?;
        tx.commit().await.map(|()| result)
    }

    pub(super) async fn read(&self, statement: Statement) -> Result<QueryResult> {
        tokio::task::coop::consume_budget().await;
        // The writer's cache is the only one that outlives a commit.
        let tried = match self.writer.try_lock() {
            Ok(mut writer) => Some(read_inline(&mut writer, &statement)),
            Err(_) => self.idle_reader().map(|mut reader| {
                let outcome = read_inline(&mut reader, &statement);
                self.release_reader(reader);
                outcome
            }),
        };
        let is_slow = |error: &rusqlite::Error| {
            matches!(error.sqlite_error_code(), Some(ErrorCode::OperationInterrupted | ErrorCode::DatabaseBusy))
        };
        match tried.filter(|outcome| !outcome.as_ref().is_err_and(is_slow)) {
            Some(outcome) => outcome,
            None => self.read_off_thread(move |reader| collect(reader, &statement)).await,
        }
    }

    pub(super) async fn scan(
        &self,
        statement: Statement,
        mut each: impl FnMut(Vec<Cell>) -> Result<(), DecodeError>,
    ) -> Result<(), DriverError> {
        let (sender, mut rows) = mpsc::channel(256);
        let reading =
            self.read_off_thread(move |reader| run(reader, &statement, |row| sender.blocking_send(row).is_ok()));
        let taking = async move {
            while let Some(row) = rows.recv().await {
                each(row)?;
            }
            Ok::<_, DecodeError>(())
        };
        let (read, taken) = tokio::join!(reading, taking);
        taken?;
        Ok(read?)
    }

    async fn read_off_thread<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let database = self.clone();
        off_thread(move || {
            let reader =
                database.idle_reader().map_or_else(|| connect(&database.file, OpenFlags::SQLITE_OPEN_READ_ONLY), Ok)?;
            reader.busy_timeout(BUSY_LIMIT)?;
            let outcome = work(&reader);
            reader.busy_timeout(Duration::ZERO)?;
            database.release_reader(reader);
            outcome
        })
        .await
    }

    fn idle_reader(&self) -> Option<Connection> {
        self.readers.lock().pop()
    }

    fn release_reader(&self, reader: Connection) {
        let mut readers = self.readers.lock();
        if readers.len() < IDLE_READERS {
            readers.push(reader);
        }
    }
}

impl Transaction {
    pub(super) fn run(&mut self, statement: &Statement) -> Result<QueryResult> {
        collect(&self.0, statement)
    }

    pub async fn commit(mut self) -> Result<()> {
        off_thread(move || self.end("COMMIT")).await
    }

    fn end(&mut self, how: &str) -> Result<()> {
        command(&mut self.0, how)
    }
}

impl Drop for Transaction {
    fn drop(&mut self) {
        if !self.0.is_autocommit() {
            // Should this fail, so does the next transaction's start, which says why.
            let _ = self.end("ROLLBACK");
        }
    }
}

fn connect(file: &Path, access: OpenFlags) -> Result<Connection> {
    let connection = Connection::open_with_flags(file, access | OpenFlags::SQLITE_OPEN_NO_MUTEX)?;
    connection.busy_timeout(BUSY_LIMIT)?;
    connection.set_prepared_statement_cache_capacity(200);
    // Otherwise a statement that meets a partial index or a LIMIT is compiled anew for each set of parameters.
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_QPSG, true)?;
    // The size is in KiB. What a step reads is recent, and the system's cache has the rest.
    connection.execute_batch("PRAGMA cache_size = -1024")?;
    Ok(connection)
}

/// Whether the statement is at fault, and not the disk.
fn is_statement_error(error: &rusqlite::Error) -> bool {
    matches!(error.sqlite_error_code(), None | Some(ErrorCode::Unknown))
}

fn command(connection: &mut Connection, sql: &str) -> Result<()> {
    connection.prepare_cached(sql)?.raw_execute().map(drop)
}

/// Runs a read on this thread, and interrupts it after [`INLINE_READ_LIMIT`].
fn read_inline(connection: &mut Connection, statement: &Statement) -> Result<QueryResult> {
    debug_assert!(connection.prepare_cached(&statement.sql)?.readonly(), "a write has to go through the writer");
    let began = Instant::now();
    connection.progress_handler(1000, Some(move || began.elapsed() > INLINE_READ_LIMIT))?;
    let outcome = collect(connection, statement);
    connection.progress_handler(0, None::<fn() -> bool>)?;
    outcome
}

fn collect(connection: &Connection, statement: &Statement) -> Result<QueryResult> {
    let mut rows = Vec::new();
    run(connection, statement, |row| {
        rows.push(row);
        true
    })?;
    Ok(QueryResult { rows, affected: connection.changes() })
}

/// Passes rows to `each` until that returns false.
fn run(connection: &Connection, statement: &Statement, mut each: impl FnMut(Vec<Cell>) -> bool) -> Result<()> {
    let mut prepared = connection.prepare_cached(&statement.sql)?;
    // To SQLite `$2` is a name, whose index depends on where it first stands.
    for index in 1..=prepared.parameter_count() {
        let name = prepared.parameter_name(index).unwrap_or_default();
        let value =
            name.trim_start_matches('$').parse().ok().and_then(|number: usize| statement.values.get(number - 1));
        let value = match value.ok_or_else(|| rusqlite::Error::InvalidParameterName(name.into()))? {
            Value::Text(text) => text.as_deref().map(ValueRef::from),
            Value::Integer(number) => number.map(ValueRef::Integer),
            Value::Boolean(boolean) => boolean.map(|boolean| ValueRef::Integer(boolean.into())),
            Value::Bytes(bytes) => bytes.as_deref().map(ValueRef::Blob),
        };
        prepared.raw_bind_parameter(index, ToSqlOutput::Borrowed(value.unwrap_or(ValueRef::Null)))?;
    }
    let wanted: Vec<usize> = match statement.columns {
        [] => (0..prepared.column_count()).collect(),
        names => {
            let known: Vec<_> = prepared.column_names().collect();
            let index = |name: &&str| known.iter().position(|known| known == name);
            names
                .iter()
                .map(|name| index(name).ok_or_else(|| rusqlite::Error::InvalidColumnName((*name).into())))
                .collect::<Result<_>>()?
        }
    };
    let mut rows = prepared.raw_query();
    while let Some(row) = rows.next()? {
        let cell = |&index: &usize| {
            Ok(match row.get_ref(index)? {
                ValueRef::Null => Cell::Null,
                ValueRef::Integer(_) | ValueRef::Real(_) => Cell::Integer(row.get(index)?),
                ValueRef::Text(_) => Cell::Text(row.get(index)?),
                ValueRef::Blob(bytes) => Cell::Bytes(bytes.into()),
            })
        };
        if !each(wanted.iter().map(cell).collect::<Result<_>>()?) {
            break;
        }
    }
    Ok(())
}

async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(outcome) => outcome,
        // The runtime is shutting down, and drops this task too.
        Err(error) if error.is_cancelled() => std::future::pending().await,
        Err(error) => std::panic::resume_unwind(error.into_panic()),
    }
}

#[cfg(test)]
mod tests {
    use crate::sql::{LockScope, Pools, query, query_as, query_scalar};

    async fn pools() -> (Pools, tempfile::TempDir) {
        let folder = tempfile::tempdir().unwrap();
        (Pools::sqlite(&folder.path().join("db")).await.unwrap(), folder)
    }

    #[tokio::test]
    async fn parameters_go_by_their_numbers() {
        let (pools, _folder) = pools().await;
        let select =
            query_as::<(String, i64, Option<bool>)>("SELECT $3, $1, $2").bind(1i64).bind(None::<bool>).bind("c");
        assert_eq!(select.fetch_one(&pools.read).await.unwrap(), ("c".into(), 1, None));
    }

    #[tokio::test]
    async fn the_transaction_after_an_unsynced_write_is_synced() {
        const FULL: i64 = 2;
        let (pools, _folder) = pools().await;
        let inserted = query("INSERT INTO settings VALUES ('a', 'b')").execute_unsynced(&pools.write).await.unwrap();
        assert_eq!(inserted.rows_affected(), 1);
        let mut tx = pools.begin(LockScope::Rows).await.unwrap();
        let level = query_scalar::<i64>("SELECT synchronous FROM pragma_synchronous").fetch_one(tx.via()).await;
        assert_eq!(level.unwrap(), FULL);
    }

    #[tokio::test]
    async fn no_reader_sees_a_transaction_that_is_dropped() {
        let (pools, _folder) = pools().await;
        let count = async || query_scalar::<i64>("SELECT count(*) FROM settings").fetch_one(&pools.read).await.unwrap();
        let mut tx = pools.begin(LockScope::Store).await.unwrap();
        query("INSERT INTO settings VALUES ('a', 'b')").execute(tx.via()).await.unwrap();
        assert_eq!(count().await, 0);
        drop(tx);
        assert_eq!(count().await, 0);
    }

    #[tokio::test]
    async fn a_long_read_and_a_lock_of_another_process_leave_the_thread_free() {
        let (pools, folder) = pools().await;
        let long =
            "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 2000000) SELECT max(i) FROM n";
        let mut read = Box::pin(query_scalar::<i64>(long).fetch_one(&pools.read));
        assert!(futures::poll!(&mut read).is_pending());
        assert_eq!(read.await.unwrap(), 2_000_000);

        let other = rusqlite::Connection::open(folder.path().join("db")).unwrap();
        other.execute_batch("BEGIN IMMEDIATE").unwrap();
        let mut begin = Box::pin(pools.begin(LockScope::Store));
        assert!(futures::poll!(&mut begin).is_pending());
        other.execute_batch("COMMIT").unwrap();
        begin.await.unwrap();
    }

    #[tokio::test]
    async fn an_urgent_transaction_waits_behind_only_one_of_those_that_are_queued() {
        let (pools, _folder) = pools().await;
        let current = pools.begin(LockScope::Rows).await.unwrap();
        let mut queued: Vec<_> = (0..3).map(|_| Box::pin(pools.begin(LockScope::Rows))).collect();
        let mut urgent = Box::pin(pools.begin_urgent());
        for begin in &mut queued {
            assert!(futures::poll!(begin).is_pending());
        }
        assert!(futures::poll!(&mut urgent).is_pending());
        drop(current);
        drop(queued.remove(0).await.unwrap());
        assert!(futures::poll!(&mut queued[0]).is_pending());
        assert!(futures::poll!(&mut urgent).is_ready());
    }

    #[tokio::test]
    async fn a_database_with_other_tables_is_refused_as_such() {
        let (pools, folder) = pools().await;
        query("PRAGMA user_version = 0").execute(&pools.write).await.unwrap();
        let refusal = Pools::sqlite(&folder.path().join("db")).await.err().unwrap().to_string();
        assert!(refusal.contains("use another home"), "{refusal}");
    }

    #[tokio::test]
    async fn a_database_that_a_later_build_has_migrated_opens() {
        let (pools, folder) = pools().await;
        query("PRAGMA user_version = 1000").execute(&pools.write).await.unwrap();
        Pools::sqlite(&folder.path().join("db")).await.unwrap();
    }
}
