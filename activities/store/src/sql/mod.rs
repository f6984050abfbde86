//! Queries and transactions that run on both SQLite and PostgreSQL.
//!
//! SQLite goes through rusqlite, on the caller's thread. sqlx hands each statement to another thread, and in a profile such
//! handovers took a third of a step's CPU.
//!
//! On PostgreSQL the cost is in round trips, so statements can share one: [`Query::defer`] and [`Query::queue`] in a
//! transaction, and [`Pools::read_together`] outside. On SQLite, those run each statement at once.

pub(crate) mod inspection;
mod lock_scope;
mod postgres;
pub(crate) mod postgres_pool;
mod read_together;
mod row;
mod sqlite;

use std::{borrow::Cow, marker::PhantomData, path::Path};

use abide_proto::store_error::{BackendFailure, StoreError};
pub(crate) use lock_scope::LockScope;
pub use row::DecodeError;
use row::Value;
pub(crate) use row::{Bind, Cell, Column, Row, row};
use tokio::sync::oneshot;

use crate::Result;

/// Each migration's name and text, in order from version 1. They are written for SQLite, and translated for PostgreSQL.
const MIGRATIONS: &[(&str, &str)] = &[
    ("initial", include_str!("../../migrations/0001_initial.sql")),
    ("late reviews", include_str!("../../migrations/0002_late_reviews.sql")),
    ("sandbox blobs", include_str!("../../migrations/0003_sandbox_blobs.sql")),
    ("whatsapp", include_str!("../../migrations/0004_whatsapp.sql")),
    ("repeated writes", include_str!("../../migrations/0005_repeated_writes.sql")),
    ("write keys", include_str!("../../migrations/0006_write_keys.sql")),
    ("request prefixes", include_str!("../../migrations/0007_request_prefixes.sql")),
    ("receipts", include_str!("../../migrations/0008_receipts.sql")),
    ("throttled calls", include_str!("../../migrations/0009_throttled_calls.sql")),
    ("outbox failures", include_str!("../../migrations/0010_outbox_failures.sql")),
    ("model calls", include_str!("../../migrations/0011_model_calls.sql")),
    ("held attempts", include_str!("../../migrations/0012_held_attempts.sql")),
    ("outbox claims", include_str!("../../migrations/0013_outbox_claims.sql")),
    ("cached tokens", include_str!("../../migrations/0014_cached_tokens.sql")),
    ("triggers", include_str!("../../migrations/0015_triggers.sql")),
    ("keyed writes", include_str!("../../migrations/0016_keyed_writes.sql")),
    ("handed over calls", include_str!("../../migrations/0017_handed_over_calls.sql")),
    ("folder waits", include_str!("../../migrations/0018_folder_waits.sql")),
    ("end users", include_str!("../../migrations/0019_end_users.sql")),
    ("own logins", include_str!("../../migrations/0020_own_logins.sql")),
    ("erasure", include_str!("../../migrations/0021_erasure.sql")),
    ("sessions by owner", include_str!("../../migrations/0022_sessions_by_owner.sql")),
    ("approvers", include_str!("../../migrations/0023_approvers.sql")),
    ("customers", include_str!("../../migrations/0024_customers.sql")),
    ("inbox", include_str!("../../migrations/0025_inbox.sql")),
];

#[derive(Debug, thiserror::Error)]
pub enum DriverError {
    #[error(transparent)]
    Sqlite(#[from] rusqlite::Error),
    #[error(transparent)]
    Postgres(#[from] sqlx::Error),
    #[error(transparent)]
    Decode(#[from] DecodeError),
}

fn database_error(error: impl Into<DriverError>) -> StoreError {
    store_error(&error.into())
}

fn store_error(error: &DriverError) -> StoreError {
    if error.is_unstorable() {
        return StoreError::Refused(format!("a value cannot be stored: {error}"));
    }
    let is_transient = error.is_outage();
    let advice = match error {
        DriverError::Sqlite(_) if is_transient => "another process keeps it locked",
        _ if is_transient => "check that its server runs, and takes writes",
        _ => "check that its disk has room, and can be written to",
    };
    StoreError::Database(BackendFailure { message: format!("the store failed ({error}); {advice}"), is_transient })
}

impl DriverError {
    pub(crate) fn is_outage(&self) -> bool {
        match self {
            Self::Sqlite(error) => error.sqlite_error_code() == Some(rusqlite::ErrorCode::DatabaseBusy),
            Self::Postgres(error) => postgres::is_outage(error),
            Self::Decode(_) => false,
        }
    }

    pub(crate) fn is_unstorable(&self) -> bool {
        matches!(self, Self::Postgres(error) if postgres::is_unstorable(error))
    }
}

#[derive(Clone)]
pub(crate) struct Pools {
    pub read: Pool,
    pub write: Pool,
    /// Writes through this one do not wait behind the others of this process.
    pub urgent: Pool,
}

#[derive(Clone)]
pub(crate) enum Pool {
    SqliteReader(sqlite::Database),
    SqliteWriter(sqlite::Database),
    Postgres(postgres_pool::Pool),
}

impl Pool {
    /// Returns the suffix of a `SELECT` that locks its rows, and passes over those that another transaction has locked.
    pub fn skip_locked(&self) -> &'static str {
        if let Self::Postgres(_) = self { postgres::SKIP_LOCKED } else { "" }
    }
}

impl Pools {
    pub async fn sqlite(file: &Path) -> Result<Self> {
        let database = sqlite::Database::open(file).await?;
        let urgent = Pool::SqliteWriter(database.skipping_queue());
        Ok(Self { read: Pool::SqliteReader(database.clone()), write: Pool::SqliteWriter(database), urgent })
    }

    pub async fn postgres(url: &str) -> Result<Self> {
        let [read, write] = postgres::open(url).await?;
        let urgent = Pool::Postgres(postgres_pool::Pool::new(write.server().clone()));
        Ok(Self { read: Pool::Postgres(read), write: Pool::Postgres(write), urgent })
    }

    /// Begins a transaction that takes no lock, ahead of those that this process has queued. It is for a worker's lease.
    pub async fn begin_urgent(&self) -> Result<Transaction> {
        Self { write: self.urgent.clone(), ..self.clone() }.begin(LockScope::Rows).await
    }

    pub async fn begin(&self, scope: LockScope<'_>) -> Result<Transaction> {
        let mut tx = self.begin_with_first_read(scope).await?;
        tx.send_queue().await?;
        Ok(tx)
    }

    /// On PostgreSQL, the transaction begins and has its locks only once it has read something. That saves a round trip.
    pub async fn begin_with_first_read(&self, scope: LockScope<'_>) -> Result<Transaction> {
        Ok(match &self.write {
            Pool::SqliteReader(database) | Pool::SqliteWriter(database) => {
                Transaction::Sqlite(database.begin().await.map_err(database_error)?)
            }
            Pool::Postgres(pool) => {
                let tx = Box::pin(postgres::Transaction::new(pool, scope)).await.map_err(database_error)?;
                Transaction::Postgres(Box::new(tx))
            }
        })
    }

    /// Does the work, and lets the reads that it makes side by side share a round trip.
    pub fn read_together<F: Future>(&self, work: F) -> impl Future<Output = F::Output> {
        // The work is boxed because it is large, and each future around it would hold a copy.
        let work = Box::pin(work);
        async move {
            match &self.read {
                Pool::Postgres(pool) => Box::pin(read_together::gather(pool, work)).await,
                Pool::SqliteReader(_) | Pool::SqliteWriter(_) => work.await,
            }
        }
    }

    /// Returns once the transactions that were writing at this time have ended. On SQLite they had ended before any later write.
    pub async fn await_transactions_before(&self, time: i64) -> Result<()> {
        while let Pool::Postgres(_) = self.read
            && query(postgres::OLDER_WRITER).bind(time).fetch_optional(&self.read).await?.is_some()
        {
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        }
        Ok(())
    }

    /// Takes deleted rows out of SQLite's files. PostgreSQL's files are its server's business.
    pub async fn scrub_files(&self) -> Result<()> {
        match &self.write {
            Pool::SqliteReader(database) | Pool::SqliteWriter(database) => {
                database.scrub().await.map_err(database_error)
            }
            Pool::Postgres(_) => Ok(()),
        }
    }

    /// Lists every text column, as the table's name and the column's.
    pub async fn text_columns(&self) -> Result<Vec<(String, String)>> {
        let select = if let Pool::Postgres(_) = self.read { postgres::TEXT_COLUMNS } else { sqlite::TEXT_COLUMNS };
        query_as(select).fetch_all(&self.read).await
    }
}

pub(crate) enum Transaction {
    Sqlite(sqlite::Transaction),
    Postgres(Box<postgres::Transaction>),
}

impl Transaction {
    /// Locks the root of the run's tree, before the run's own row. Parents and children change one another, and would
    /// otherwise deadlock.
    pub fn queue_tree_lock(&mut self, run: impl Bind) {
        if let Self::Postgres(tx) = self {
            tx.queue(query(postgres::LOCK_TREE).bind(run).statement);
        }
    }

    async fn send_queue(&mut self) -> Result<()> {
        match self {
            Self::Sqlite(_) => Ok(()),
            Self::Postgres(tx) => Box::pin(tx.send_queue()).await.map_err(database_error),
        }
    }

    /// Returns the suffix of a `SELECT` whose rows no other transaction may change until this one is over.
    pub fn for_update(&self) -> &'static str {
        if let Self::Postgres(_) = self { postgres::FOR_UPDATE } else { "" }
    }

    /// Returns an expression for a slot of the totals of the tag `t`, to whose rows no other transaction is adding.
    pub fn free_slot_of_tag(&self) -> &'static str {
        if let Self::Postgres(_) = self { lock_scope::FREE_SLOT_OF_TAG } else { "0" }
    }

    pub fn via(&mut self) -> QueryTarget<'_> {
        match self {
            Self::Sqlite(tx) => QueryTarget::Sqlite(tx),
            Self::Postgres(tx) => QueryTarget::Postgres(tx),
        }
    }

    pub async fn commit(self) -> Result<()> {
        match self {
            Self::Sqlite(tx) => Ok(tx.commit().await.map_err(database_error)?),
            Self::Postgres(tx) => Ok(Box::pin(tx.commit()).await.map_err(database_error)?),
        }
    }
}

/// What a query runs on.
pub(crate) enum QueryTarget<'a> {
    Pool(&'a Pool),
    Sqlite(&'a mut sqlite::Transaction),
    Postgres(&'a mut postgres::Transaction),
}

impl QueryTarget<'_> {
    /// Reborrows the pool or the transaction, so that it can run more than one query.
    pub fn reborrow(&mut self) -> QueryTarget<'_> {
        match self {
            Self::Pool(pool) => QueryTarget::Pool(pool),
            Self::Sqlite(tx) => QueryTarget::Sqlite(tx),
            Self::Postgres(tx) => QueryTarget::Postgres(tx),
        }
    }
}

impl<'a> From<&'a Pool> for QueryTarget<'a> {
    fn from(pool: &'a Pool) -> Self {
        Self::Pool(pool)
    }
}

#[derive(Clone)]
struct Statement {
    sql: Cow<'static, str>,
    values: Vec<Value>,
    /// The columns that are wanted of each row, in this order. An empty list means all.
    columns: &'static [&'static str],
}

#[derive(Default)]
pub(crate) struct QueryResult {
    rows: Vec<Vec<Cell>>,
    affected: u64,
}

impl QueryResult {
    pub fn rows_affected(&self) -> u64 {
        self.affected
    }
}

impl Statement {
    async fn run(self, via: QueryTarget<'_>) -> Result<QueryResult> {
        // PostgreSQL's futures are large, and would be part of every caller's.
        Ok(match via {
            QueryTarget::Pool(Pool::SqliteReader(database)) => database.read(self).await.map_err(database_error)?,
            QueryTarget::Pool(Pool::SqliteWriter(database)) => database.write(self).await.map_err(database_error)?,
            QueryTarget::Sqlite(tx) => tx.run(&self).map_err(database_error)?,
            QueryTarget::Pool(Pool::Postgres(pool)) => Box::pin(read_together::run(pool, self)).await?,
            QueryTarget::Postgres(tx) => Box::pin(tx.run(self)).await.map_err(database_error)?,
        })
    }
}

/// A statement whose result is asked for later. All that a transaction has queued by then shares one round trip.
pub(crate) struct Queued<T> {
    result: oneshot::Receiver<QueryResult>,
    row: PhantomData<fn() -> T>,
}

impl<T: Row> Queued<T> {
    pub async fn execute(mut self, tx: &mut Transaction) -> Result<QueryResult> {
        if self.result.is_empty() {
            tx.send_queue().await?;
        }
        self.received()
    }

    pub async fn fetch_all(self, tx: &mut Transaction) -> Result<Vec<T>> {
        Self::decode(self.execute(tx).await?)
    }

    pub async fn fetch_optional(self, tx: &mut Transaction) -> Result<Option<T>> {
        Ok(self.fetch_all(tx).await?.into_iter().next())
    }

    pub async fn fetch_one(self, tx: &mut Transaction) -> Result<T> {
        self.fetch_optional(tx).await?.ok_or_else(|| database_error(DecodeError::NoRow))
    }

    /// Returns the rows of a statement that was sent with the commit.
    pub fn rows_after_commit(mut self) -> Result<Vec<T>> {
        Self::decode(self.received()?)
    }

    fn received(&mut self) -> Result<QueryResult> {
        self.result.try_recv().map_err(|_| database_error(DecodeError::NoRow))
    }

    fn decode(result: QueryResult) -> Result<Vec<T>> {
        result.rows.into_iter().map(|cells| T::read(cells).map_err(database_error)).collect()
    }
}

impl<T: Row> Query<T, T> {
    /// The statement runs in its turn, and sees nothing that the transaction does afterwards.
    pub fn queue(self, tx: &mut Transaction) -> Result<Queued<T>> {
        let result = match tx {
            Transaction::Sqlite(tx) => {
                let (sender, receiver) = oneshot::channel();
                let _ = sender.send(tx.run(&self.statement).map_err(database_error)?);
                receiver
            }
            Transaction::Postgres(tx) => tx.queue(self.statement),
        };
        Ok(Queued { result, row: PhantomData })
    }
}

/// Reads rows as `R`, and gives each as `T`.
pub(crate) struct Query<R, T> {
    statement: Statement,
    take: fn(R) -> T,
}

pub(crate) fn query(sql: &'static str) -> Query<(), ()> {
    query_as(sql)
}

pub(crate) fn query_as<T: Row>(sql: &'static str) -> Query<T, T> {
    Query::new(sql.into(), |row| row)
}

/// A `SELECT` of just the fields of a [`row!`], for a wide table. `from` is the rest of the statement.
pub(crate) fn fields<T: Row>(from: &'static str) -> Query<T, T> {
    let mut query = composed(format!("SELECT {} {from}", T::COLUMNS.join(", ")));
    // They come in their order, so no name has to be looked up.
    query.statement.columns = &[];
    query
}

/// Takes a statement that was built at run time. Its table and column names have to come from this crate, or from the
/// database's own catalogue.
pub(crate) fn composed<T: Row>(sql: String) -> Query<T, T> {
    Query::new(sql.into(), |row| row)
}

pub(crate) fn query_scalar<T: Column>(sql: &'static str) -> Query<(T,), T> {
    Query::new(sql.into(), |(value,)| value)
}

impl<R: Row, T> Query<R, T> {
    fn new(sql: Cow<'static, str>, take: fn(R) -> T) -> Self {
        Self { statement: Statement { sql, values: Vec::new(), columns: R::COLUMNS }, take }
    }

    pub fn bind(mut self, value: impl Bind) -> Self {
        self.statement.values.push(Bind::value(Some(&value)));
        self
    }

    /// Appends SQL. Only text that is written out in this crate can become part of a statement.
    pub fn push(mut self, sql: &'static str) -> Self {
        self.statement.sql.to_mut().push_str(sql);
        self
    }

    /// Appends SQL, and then a parameter.
    pub fn push_bind(self, sql: &'static str, value: impl Bind) -> Self {
        let mut query = self.push(sql).bind(value);
        *query.statement.sql.to_mut() += &format!("${}", query.statement.values.len());
        query
    }

    pub async fn execute(self, via: impl Into<QueryTarget<'_>>) -> Result<QueryResult> {
        self.statement.run(via.into()).await
    }

    /// Runs a statement whose result nobody needs. It goes with the transaction's next round trip, which reports its error.
    pub async fn defer(self, via: QueryTarget<'_>) -> Result<()> {
        match via {
            QueryTarget::Postgres(tx) if !tx.is_queue_full() => drop(tx.queue(self.statement)),
            via => drop(self.statement.run(via).await?),
        }
        Ok(())
    }

    /// Runs an `INSERT`, `UPDATE` or `DELETE` without waiting for the disk. Other connections see the change at once, and
    /// only a crash of the database's machine can lose it.
    pub async fn execute_unsynced(self, pool: &Pool) -> Result<QueryResult> {
        match pool {
            Pool::SqliteReader(database) | Pool::SqliteWriter(database) => {
                database.write_unsynced(self.statement).await.map_err(database_error)
            }
            // The setting ends with the statement's own transaction.
            Pool::Postgres(_) => {
                self.push(" RETURNING set_config('synchronous_commit', 'off', true)").execute(pool).await
            }
        }
    }

    /// Does the same as [`Self::execute_unsynced`] for a statement that ends with a `RETURNING` list, and gives its rows.
    pub async fn fetch_all_unsynced(self, pool: &Pool) -> Result<Vec<T>> {
        match pool {
            Pool::SqliteReader(database) | Pool::SqliteWriter(database) => {
                let rows = database.write_unsynced(self.statement).await.map_err(database_error)?.rows;
                rows.into_iter().map(|cells| Ok((self.take)(R::read(cells).map_err(database_error)?))).collect()
            }
            Pool::Postgres(_) => self.push(", set_config('synchronous_commit', 'off', true)").fetch_all(pool).await,
        }
    }

    pub async fn fetch_all(self, via: impl Into<QueryTarget<'_>>) -> Result<Vec<T>> {
        let rows = self.statement.run(via.into()).await?.rows;
        rows.into_iter().map(|cells| Ok((self.take)(R::read(cells).map_err(database_error)?))).collect()
    }

    /// Runs a query that gives at most one row.
    pub async fn fetch_optional(self, via: impl Into<QueryTarget<'_>>) -> Result<Option<T>> {
        let first = self.statement.run(via.into()).await?.rows.into_iter().next();
        Ok(first.map(R::read).transpose().map_err(database_error)?.map(self.take))
    }

    pub async fn fetch_one(self, via: impl Into<QueryTarget<'_>>) -> Result<T> {
        self.fetch_optional(via).await?.ok_or_else(|| database_error(DecodeError::NoRow))
    }

    /// Streams the rows, for a query with more than memory should hold.
    pub async fn for_each(self, pool: &Pool, mut each: impl FnMut(T)) -> Result<()> {
        let each = |cells| R::read(cells).map(self.take).map(&mut each);
        let scanned = match pool {
            Pool::SqliteReader(database) | Pool::SqliteWriter(database) => database.scan(self.statement, each).await,
            Pool::Postgres(pool) => postgres::scan(pool, self.statement, each).await,
        };
        scanned.map_err(database_error)
    }
}
