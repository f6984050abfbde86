//! sqlx's queries, for either engine. Its own `Any` driver knows neither SQLite's booleans nor `Text`.

use std::{borrow::Cow, fmt::Display};

use futures::TryStreamExt;
use sqlx::{
    Arguments, AssertSqlSafe, FromRow, PgConnection, PgPool, Result, SqliteConnection, SqlitePool,
    postgres::{PgArguments, PgRow},
    sqlite::{SqliteArguments, SqliteRow},
    types::Text,
};

#[derive(Clone)]
pub(crate) enum Pool {
    Sqlite(SqlitePool),
    Postgres(PgPool),
}

/// What a query runs on.
pub(crate) enum Via<'a> {
    Pool(&'a Pool),
    Sqlite(&'a mut SqliteConnection),
    Postgres(&'a mut PgConnection),
}

impl<'a> From<&'a Pool> for Via<'a> {
    fn from(pool: &'a Pool) -> Self {
        Self::Pool(pool)
    }
}

/// A null has its type too, since PostgreSQL wants that.
pub(crate) enum Value {
    Text(Option<String>),
    Integer(Option<i64>),
    Boolean(Option<bool>),
    Bytes(Option<Vec<u8>>),
}

pub(crate) trait Bind {
    fn value(given: Option<&Self>) -> Value;
}

macro_rules! binds {
    ($($type:ty => $variant:ident),*) => {$(
        impl Bind for $type {
            fn value(given: Option<&Self>) -> Value {
                Value::$variant(given.map(ToOwned::to_owned))
            }
        }
    )*};
}

binds!(str => Text, String => Text, i64 => Integer, bool => Boolean, Vec<u8> => Bytes);

impl<T: Display> Bind for Text<T> {
    fn value(given: Option<&Self>) -> Value {
        Value::Text(given.map(|text| text.0.to_string()))
    }
}

impl<T: Bind + ?Sized> Bind for &T {
    fn value(given: Option<&Self>) -> Value {
        T::value(given.copied())
    }
}

impl<T: Bind> Bind for Option<T> {
    fn value(given: Option<&Self>) -> Value {
        T::value(given.and_then(Option::as_ref))
    }
}

pub(crate) trait Row: for<'r> FromRow<'r, SqliteRow> + for<'r> FromRow<'r, PgRow> + Send + Unpin {}

impl<T: for<'r> FromRow<'r, SqliteRow> + for<'r> FromRow<'r, PgRow> + Send + Unpin> Row for T {}

/// Reads rows as `R`, and gives each as `T`.
pub(crate) struct Query<R, T> {
    sql: Cow<'static, str>,
    values: Vec<Value>,
    take: fn(R) -> T,
}

pub(crate) struct Done(u64);

impl Done {
    pub fn rows_affected(&self) -> u64 {
        self.0
    }
}

pub(crate) fn query(sql: &'static str) -> Query<(), ()> {
    query_as(sql)
}

pub(crate) fn query_as<T>(sql: &'static str) -> Query<T, T> {
    Query { sql: sql.into(), values: Vec::new(), take: |row| row }
}

/// For a statement that names tables and columns. They have to come from this crate, or from the database's own catalogue.
pub(crate) fn composed<T>(sql: String) -> Query<T, T> {
    Query { sql: sql.into(), values: Vec::new(), take: |row| row }
}

pub(crate) fn query_scalar<T>(sql: &'static str) -> Query<(T,), T> {
    Query { sql: sql.into(), values: Vec::new(), take: |(value,)| value }
}

/// The same call on whichever engine it is.
macro_rules! on {
    ($query:ident, $via:ident, $make:ident, $method:ident, $then:expr) => {{
        let (sql, values) = (AssertSqlSafe($query.sql), $query.values);
        match $via.into() {
            Via::Pool(Pool::Sqlite(pool)) => sqlx::$make(sql, for_sqlite(values)?).$method(pool).await.map($then),
            Via::Sqlite(connection) => sqlx::$make(sql, for_sqlite(values)?).$method(connection).await.map($then),
            Via::Pool(Pool::Postgres(pool)) => sqlx::$make(sql, for_postgres(values)?).$method(pool).await.map($then),
            Via::Postgres(connection) => sqlx::$make(sql, for_postgres(values)?).$method(connection).await.map($then),
        }
    }};
}

impl<R, T> Query<R, T> {
    pub fn bind(mut self, value: impl Bind) -> Self {
        self.values.push(Bind::value(Some(&value)));
        self
    }

    /// More SQL. Only what is written out in this crate can become part of a statement.
    pub fn push(mut self, sql: &'static str) -> Self {
        self.sql.to_mut().push_str(sql);
        self
    }

    /// More SQL, and then a parameter.
    pub fn push_bind(self, sql: &'static str, value: impl Bind) -> Self {
        let mut query = self.push(sql).bind(value);
        *query.sql.to_mut() += &format!("${}", query.values.len());
        query
    }

    pub async fn execute(self, via: impl Into<Via<'_>>) -> Result<Done> {
        on!(self, via, query_with, execute, |done| Done(done.rows_affected()))
    }
}

impl<R: Row, T> Query<R, T> {
    pub async fn fetch_all(self, via: impl Into<Via<'_>>) -> Result<Vec<T>> {
        on!(self, via, query_as_with, fetch_all, |rows: Vec<R>| rows.into_iter().map(self.take).collect())
    }

    pub async fn fetch_optional(self, via: impl Into<Via<'_>>) -> Result<Option<T>> {
        on!(self, via, query_as_with, fetch_optional, |row: Option<R>| row.map(self.take))
    }

    /// For more rows than memory should hold.
    pub async fn for_each(self, pool: &Pool, mut each: impl FnMut(T)) -> Result<()> {
        let sql = AssertSqlSafe(self.sql);
        let mut rows = match pool {
            Pool::Sqlite(pool) => sqlx::query_as_with(sql, for_sqlite(self.values)?).fetch(pool),
            Pool::Postgres(pool) => sqlx::query_as_with(sql, for_postgres(self.values)?).fetch(pool),
        };
        while let Some(row) = rows.try_next().await? {
            each((self.take)(row));
        }
        Ok(())
    }

    pub async fn fetch_one(self, via: impl Into<Via<'_>>) -> Result<T> {
        self.fetch_optional(via).await?.ok_or(sqlx::Error::RowNotFound)
    }
}

macro_rules! arguments {
    ($values:ident, $arguments:ty, $text:expr) => {{
        let mut arguments = <$arguments>::default();
        for value in $values {
            let added = match value {
                Value::Text(text) => arguments.add(text.map($text)),
                Value::Integer(number) => arguments.add(number),
                Value::Boolean(truth) => arguments.add(truth),
                Value::Bytes(bytes) => arguments.add(bytes),
            };
            added.map_err(sqlx::Error::Encode)?;
        }
        Ok(arguments)
    }};
}

fn for_sqlite(values: Vec<Value>) -> Result<SqliteArguments> {
    arguments!(values, SqliteArguments, std::convert::identity)
}

/// Its text cannot hold a NUL, which a model may put into a tool's name. Content is stored as bytes, and keeps it.
fn for_postgres(values: Vec<Value>) -> Result<PgArguments> {
    arguments!(values, PgArguments, |text: String| text.replace('\0', "\u{fffd}"))
}
