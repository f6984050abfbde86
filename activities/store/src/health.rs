//! Whether the database serves this worker now, and whether it has lately failed to.

use std::{
    sync::atomic::Ordering,
    time::{Duration, Instant},
};

use abide_rules::lease::LEASE;
use parking_lot::Mutex;

use crate::{Error, Result, Store, sql};

/// A transaction that waits this long to begin shows that a lease could have run out while its holder was alive.
const STALL: Duration = LEASE.checked_div(2).unwrap();

/// When this worker last found the database not taking writes.
#[derive(Default)]
pub(crate) struct LastStall(Mutex<Option<Instant>>);

impl LastStall {
    /// Notes how an attempt to begin a transaction went.
    pub fn observe<T>(&self, began: Instant, outcome: &Result<T>) {
        if began.elapsed() > STALL || matches!(outcome, Err(Error::Database(_))) {
            *self.0.lock() = Some(Instant::now());
        }
    }

    /// No sender can renew its lease during a stall. So an expired lease proves nothing until one more lease period has
    /// passed.
    pub fn is_recent(&self) -> bool {
        self.0.lock().is_some_and(|stall| stall.elapsed() < LEASE)
    }
}

impl Store {
    /// Fails unless this worker can read, can begin a write, and hears the other workers.
    pub async fn check_health(&self) -> Result<()> {
        for pool in [&self.db.read, &self.db.write] {
            sql::query("SELECT 1").execute(pool).await?;
        }
        if self.live.has_lost_listener.load(Ordering::Relaxed) {
            return Err(Error::Unreachable("the connection that listens to PostgreSQL is down".into()));
        }
        Ok(())
    }
}
