//! Recognises database files and their journals by name.

const DATABASE_ENDINGS: [&str; 7] = [".db", ".db3", ".sqlite", ".sqlite3", ".duckdb", ".rdb", ".mdb"];
/// SQLite's journals and DuckDB's. A database is only consistent together with these.
pub const JOURNAL_SUFFIXES: [&str; 4] = ["-wal", "-shm", "-journal", ".wal"];

pub fn is_database(path: &str) -> bool {
    let path = path.to_lowercase();
    DATABASE_ENDINGS.iter().any(|ending| path.ends_with(ending))
}

/// The path itself for a database, and the database's path for a journal.
pub fn database_of(path: &str) -> Option<&str> {
    let without_suffix = JOURNAL_SUFFIXES.iter().find_map(|suffix| path.strip_suffix(suffix));
    Some(without_suffix.unwrap_or(path)).filter(|database| is_database(database))
}
