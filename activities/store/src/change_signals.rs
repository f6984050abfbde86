//! Tells subscribers when a row may have changed, with one polling task for all of them.
//!
//! A change by this process signals at once. The polling task looks for the changes of others.

use std::{collections::BTreeMap, ops::Bound, sync::Arc, time::Duration};

use abide_proto::id::RunId;
use parking_lot::Mutex;
use sqlx::types::Text;
use tokio::{sync::watch, time::sleep};

use crate::{Result, Store, sql};

const POLL: Duration = Duration::from_millis(250);
const IDS_PER_QUERY: usize = 256;

/// Which rows are polled, and how often.
pub(crate) struct Polling {
    /// Selects each row's id, and a text that changes when its subscribers have to look. It ends where the ids begin.
    versions: &'static str,
    every: Duration,
    /// If there are more rows than this, they take turns.
    max_rows: usize,
}

/// Work in flight has to notice a stop soon, however much of it there is.
pub(crate) const WORKING_RUNS: Polling = Polling {
    versions: "SELECT id, events || ' ' || stopping || ' '
                          || (SELECT count(*) FROM tasks t WHERE t.run_id = runs.id AND t.state = 'open')
               FROM runs WHERE id IN (",
    every: POLL,
    max_rows: usize::MAX,
};

/// Thousands of clients may follow runs that wait for days.
///
/// A run shows the waits of its descendants, and a queued run shows those of the run ahead of it. So the version counts
/// the events of whichever tree the run shows.
pub(crate) const FOLLOWED_RUNS: Polling = Polling {
    versions: "SELECT id, state || ' ' || COALESCE(stuck, '') || ' ' || events || ' ' || COALESCE((
                   SELECT min(a.ancestor_id) || ' ' || sum(d.events) FROM ancestors a CROSS JOIN runs d
                   WHERE d.id = a.run_id AND a.ancestor_id = CASE
                       WHEN runs.state IN ('waiting', 'paused') THEN runs.id
                       WHEN runs.state = 'pending' THEN (
                           SELECT ahead.id FROM runs ahead
                           WHERE ahead.session_id = runs.session_id AND ahead.launched AND ahead.state = 'waiting' LIMIT 1)
                   END), '')
               FROM runs WHERE id IN (",
    every: POLL,
    max_rows: IDS_PER_QUERY,
};

pub(crate) const TOKENS_OF_STREAMS: Polling = Polling {
    versions: "SELECT id, 'in force' FROM tokens
               WHERE revoked_at IS NULL AND (expires_at IS NULL OR expires_at > (SELECT now FROM clock)) AND id IN (",
    every: Duration::from_secs(2),
    max_rows: usize::MAX,
};

#[derive(Default)]
pub(crate) struct ChangeSignals(Mutex<Subscriptions>);

#[derive(Default)]
struct Subscriptions {
    rows: BTreeMap<String, Subscription>,
    is_polled: bool,
}

#[derive(Default)]
struct Subscription {
    signal: watch::Sender<()>,
    /// This is empty for a row that is gone.
    polled_version: Option<String>,
}

impl ChangeSignals {
    pub fn signal(&self, id: &str) {
        if let Some(subscription) = self.0.lock().rows.get(id) {
            subscription.signal.send_replace(());
        }
    }

    /// Every subscription to one `ChangeSignals` has to give the same `polling`.
    pub fn subscribe(self: &Arc<Self>, id: String, polling: &'static Polling, db: &sql::Pool) -> Changes {
        let mut subscriptions = self.0.lock();
        let changes = Changes(subscriptions.rows.entry(id).or_default().signal.subscribe());
        if !std::mem::replace(&mut subscriptions.is_polled, true) {
            tokio::spawn(poll(db.clone(), self.clone(), polling));
        }
        changes
    }

    /// Returns the next ids that have a subscriber, and begins again after the last. If there is none, the polling task has to end.
    fn ids_to_poll(&self, after: &str, max_rows: usize) -> Vec<String> {
        let mut subscriptions = self.0.lock();
        subscriptions.rows.retain(|_, subscription| !subscription.signal.is_closed());
        subscriptions.is_polled = !subscriptions.rows.is_empty();
        let later = subscriptions.rows.range::<str, _>((Bound::Excluded(after), Bound::Unbounded));
        let earlier = subscriptions.rows.range::<str, _>((Bound::Unbounded, Bound::Included(after)));
        later.chain(earlier).take(max_rows).map(|(id, _)| id.clone()).collect()
    }

    fn note_version(&self, id: &str, version: String) {
        if let Some(subscription) = self.0.lock().rows.get_mut(id)
            && subscription.polled_version.as_ref() != Some(&version)
        {
            subscription.polled_version = Some(version);
            subscription.signal.send_replace(());
        }
    }
}

/// A subscription to one row. It is signalled only if there is a reason to read the row.
pub struct Changes(watch::Receiver<()>);

impl Changes {
    /// Returns once the row may have changed since this was last asked.
    pub async fn changed(&mut self) {
        self.0.changed().await.expect("a signal is kept while it has a subscriber");
    }

    /// Whether the row may have changed since this was last asked.
    pub fn has_changed(&mut self) -> bool {
        self.0.borrow_and_update().has_changed()
    }

    /// Makes the next question report a change. This is for a caller whose read has failed.
    pub fn repeat(&mut self) {
        self.0.mark_changed();
    }
}

impl Store {
    /// Subscribes to the run. The first question reports a change, so that the caller reads the run and misses none.
    pub fn changes(&self, run: RunId) -> Changes {
        let mut changes = self.live.working_runs.subscribe(run.to_string(), &WORKING_RUNS, &self.db.read);
        changes.repeat();
        changes
    }

    /// Subscribes to the token. It is signalled within two seconds of its revocation or its expiry.
    pub fn token_changes(&self, token: &str) -> Changes {
        self.live.tokens_of_streams.subscribe(token.to_owned(), &TOKENS_OF_STREAMS, &self.db.read)
    }

    /// Whether the run has been told to stop.
    pub async fn is_stopping(&self, run: RunId) -> Result<bool> {
        let select = sql::query_scalar("SELECT stopping FROM runs WHERE id = $1").bind(Text(run));
        let is_stopping: Option<bool> = select.fetch_optional(&self.db.read).await?;
        // A run that has been erased was stopped first.
        Ok(is_stopping.unwrap_or(true))
    }

    /// Returns once the run has been told to stop.
    pub async fn stopped(&self, run: RunId) {
        let mut changes = self.changes(run);
        loop {
            changes.changed().await;
            match self.is_stopping(run).await {
                Ok(true) => return,
                Ok(false) => {}
                // A failed read does not mean that the run has to stop.
                Err(_) => {
                    sleep(POLL).await;
                    changes.repeat();
                }
            }
        }
    }
}

async fn poll(db: sql::Pool, signals: Arc<ChangeSignals>, polling: &Polling) {
    let mut last_polled = String::new();
    loop {
        sleep(polling.every).await;
        let ids = signals.ids_to_poll(&last_polled, polling.max_rows);
        let Some(last) = ids.last() else { return };
        last_polled.clone_from(last);
        for ids in ids.chunks(IDS_PER_QUERY) {
            // If this fails, a later pass finds the change.
            let Ok(mut versions) = read_versions(&db, polling, ids).await else { continue };
            for id in ids {
                signals.note_version(id, versions.remove(id).unwrap_or_default());
            }
        }
    }
}

async fn read_versions(db: &sql::Pool, polling: &Polling, ids: &[String]) -> Result<BTreeMap<String, String>> {
    let mut select = sql::query_as::<(String, String)>(polling.versions);
    // Ids are repeated up to a power of two, so that the database has few different statements to prepare.
    let padded = ids.iter().cycle().take(ids.len().next_power_of_two());
    for (index, id) in padded.enumerate() {
        select = select.push_bind(if index == 0 { "" } else { ", " }, id);
    }
    Ok(select.push(")").fetch_all(db).await?.into_iter().collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_take_turns_and_one_without_a_subscriber_is_dropped() {
        let signals = ChangeSignals::default();
        let subscribe = |id: &str| signals.0.lock().rows.entry(id.into()).or_default().signal.subscribe();
        let _subscribers = ["a", "c", "d"].map(subscribe);
        drop(subscribe("b"));
        assert_eq!(signals.ids_to_poll("", 2), ["a", "c"]);
        assert_eq!(signals.ids_to_poll("c", 2), ["d", "a"]);
        assert_eq!(signals.ids_to_poll("c", 9), ["d", "a", "c"]);
    }
}
