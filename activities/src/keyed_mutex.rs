//! This worker's attempts at one step take turns. A later one then finds the result, and neither sends nor pays again.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

pub(crate) struct KeyedMutex<K>(Mutex<BTreeMap<K, Arc<tokio::sync::Mutex<()>>>>);

impl<K: Ord> KeyedMutex<K> {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    pub async fn take(&self, step: K) -> OwnedMutexGuard<()> {
        let turn = {
            let mut turns = self.0.lock();
            turns.retain(|_, turn| Arc::strong_count(turn) > 1);
            turns.entry(step).or_default().clone()
        };
        turn.lock_owned().await
    }
}
