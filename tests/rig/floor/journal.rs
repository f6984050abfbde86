//! Where a floor waits for the disk. Nothing is read back.

use std::{
    fs::File,
    io::{Seek, Write},
    path::Path,
    sync::Arc,
};

use anyhow::Result;
use parking_lot::Mutex;
use rusqlite::Connection;
use serde_json::Value;

/// More than a workload writes. It is filled at the start, since a file that grows takes longer to sync.
const FILE_BYTES: usize = 1 << 20;

pub enum Journal {
    File(File),
    /// One table with no index, and one row in a commit.
    Sqlite(Mutex<Connection>),
}

impl Journal {
    pub fn file(path: &Path) -> Result<Self> {
        let mut file = File::create(path)?;
        file.write_all(&vec![b' '; FILE_BYTES])?;
        file.sync_all()?;
        file.rewind()?;
        Ok(Self::File(file))
    }

    pub fn sqlite(path: &Path) -> Result<Self> {
        let database = Connection::open(path)?;
        database.execute_batch(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA wal_autocheckpoint = 200; CREATE TABLE journal (entry)",
        )?;
        // This brings the log to its full size, and a checkpoint has it written from its start again.
        database.execute("INSERT INTO journal VALUES (zeroblob(?))", [FILE_BYTES as i64])?;
        Ok(Self::Sqlite(database.into()))
    }

    pub async fn store(self: &Arc<Self>, entry: &Value) -> Result<()> {
        let (journal, line) = (self.clone(), format!("{entry}\n"));
        tokio::task::spawn_blocking(move || journal.write(&line)).await?
    }

    fn write(&self, line: &str) -> Result<()> {
        match self {
            Self::File(file) => (&*file).write_all(line.as_bytes()).and_then(|()| file.sync_data())?,
            Self::Sqlite(database) => {
                database.lock().prepare_cached("INSERT INTO journal VALUES (?)")?.execute([line])?;
            }
        }
        Ok(())
    }
}
