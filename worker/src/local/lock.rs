//! File locks.

use std::{
    fs::{File, OpenOptions, TryLockError},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result};
use tokio::time::{Instant, sleep};

const POLL: Duration = Duration::from_millis(20);

pub struct Lock(pub PathBuf);

impl Lock {
    /// The lock lasts while the file is open, in this process or in a child that was given it.
    pub fn try_take(&self) -> Result<Option<File>> {
        self.attempt(File::try_lock)
    }

    pub async fn take(&self) -> Result<File> {
        self.wait_for(File::try_lock).await
    }

    pub async fn share(&self) -> Result<File> {
        self.wait_for(File::try_lock_shared).await
    }

    /// Whether somebody has taken it. Those who only ask do not see one another.
    pub fn is_held(&self) -> Result<bool> {
        Ok(self.attempt(File::try_lock_shared)?.is_none())
    }

    /// Returns false if it is still held after the limit.
    pub async fn released_within(&self, limit: Duration) -> Result<bool> {
        let deadline = Instant::now() + limit;
        while self.is_held()? {
            if Instant::now() > deadline {
                return Ok(false);
            }
            sleep(POLL).await;
        }
        Ok(true)
    }

    async fn wait_for(&self, lock: fn(&File) -> Result<(), TryLockError>) -> Result<File> {
        loop {
            match self.attempt(lock)? {
                Some(file) => return Ok(file),
                None => sleep(POLL).await,
            }
        }
    }

    fn attempt(&self, lock: fn(&File) -> Result<(), TryLockError>) -> Result<Option<File>> {
        let failed = || format!("cannot lock {}", self.0.display());
        let file = OpenOptions::new()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(&self.0)
            .with_context(failed)?;
        match lock(&file) {
            Ok(()) => Ok(Some(file)),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error).with_context(failed),
        }
    }
}
