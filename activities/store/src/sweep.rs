//! Garbage collection, which removes old runs, and then the content that nothing needs.

use std::time::Duration;

use abide_proto::access::GarbageReport;

use crate::{Result, Store, session_removal::SESSIONS_OF_LINEAGE, sql, sql::LockScope};

/// Selects the lineages that may be removed. A lineage is a session with its forks and its runs' children.
///
/// It stays while the outcome of one of its writes is unknown, while a message of it is queued, and for some days after a
/// rejection has overwritten files in a local folder.
const EXPIRED: &str = "SELECT s.lineage, count(*) FROM sessions s JOIN runs r ON r.session_id = s.id
                       WHERE NOT EXISTS (SELECT 1 FROM operations WHERE lineage = s.lineage AND state = 'unknown' AND happened IS NULL)
                       AND s.lineage NOT IN (SELECT os.lineage FROM overwritten_files o JOIN runs r2 ON r2.id = o.run_id
                           JOIN sessions os ON os.id = r2.session_id WHERE o.kept_until > (SELECT now FROM clock))
                       AND s.lineage NOT IN (SELECT ds.lineage FROM deliveries d JOIN runs r3 ON r3.id = d.run_id
                           JOIN sessions ds ON ds.id = r3.session_id WHERE d.state IN ('not_sent', 'sending'))";
const ALL_ENDED: &str =
    " GROUP BY s.lineage HAVING count(*) = count(r.ended_at) AND max(r.ended_at) <= (SELECT now FROM clock) - $1";

/// The options of one garbage collection.
pub struct SweepOptions {
    /// The organisation whose old runs are removed. `None` means every organisation.
    pub org: Option<String>,
    /// How long an ended run is kept. `None` keeps all runs.
    pub keep: Option<Duration>,
    pub grace: Duration,
    /// A dry run only counts the old runs, and the content that is unused even while they are kept.
    pub dry_run: bool,
}

impl Store {
    /// `may_be_open` is asked about each `abide.Run` that started one of the old runs, since it may yet have to read it.
    pub async fn sweep<Answer: Future<Output = bool>>(
        &self,
        SweepOptions { org, keep, grace, dry_run }: SweepOptions,
        may_be_open: impl Fn(String) -> Answer,
    ) -> Result<GarbageReport> {
        let mut swept = match keep {
            Some(keep) => self.remove_old_sessions(org.as_deref(), keep, dry_run, may_be_open).await?,
            None => GarbageReport::default(),
        };
        self.sweep_content(grace, dry_run, &mut swept).await?;
        Ok(swept)
    }

    /// Does the first part of [`Self::sweep`], which reads no content.
    pub async fn remove_old_sessions<Answer: Future<Output = bool>>(
        &self,
        org: Option<&str>,
        keep: Duration,
        dry_run: bool,
        may_be_open: impl Fn(String) -> Answer,
    ) -> Result<GarbageReport> {
        // A run's usage has to be in the totals before the run is removed.
        Box::pin(self.tag_older_runs()).await?;
        let mut swept = GarbageReport::default();
        let keep = keep.as_millis() as i64;
        let mut select = sql::query_as(EXPIRED).bind(keep);
        if let Some(org) = org {
            select = select.push(" AND r.org = $2").bind(org);
        }
        let expired: Vec<(String, i64)> = select.push(ALL_ENDED).fetch_all(&self.db.read).await?;
        'lineages: for (lineage, runs) in expired {
            for caller in self.callers(&lineage).await? {
                if may_be_open(caller).await {
                    swept.awaited += runs as u64;
                    continue 'lineages;
                }
            }
            swept.runs += if dry_run { runs as u64 } else { self.remove_lineage(&lineage, keep).await? };
        }
        if !dry_run {
            self.delete_old_peer_data(org, keep).await?;
        }
        Ok(swept)
    }

    /// Returns true to one worker of a cluster, at most once in each interval. Without `org`, the claim is for the content.
    pub async fn claim_retention_sweep(&self, org: Option<&str>, interval: Duration) -> Result<bool> {
        let name = org.map_or("content sweep".into(), |org| format!("retention sweep of {org}"));
        let is_recent =
            "SELECT 1 FROM clock WHERE CAST((SELECT value FROM settings WHERE name = $1) AS BIGINT) > now - $2";
        let interval = interval.as_millis() as i64;
        if sql::query(is_recent).bind(&name).bind(interval).fetch_optional(&self.db.read).await?.is_some() {
            return Ok(false);
        }
        let claim = "INSERT INTO settings VALUES ($1, CAST((SELECT now FROM clock) AS TEXT)) ON CONFLICT (name)
                     DO UPDATE SET value = excluded.value WHERE CAST(settings.value AS BIGINT) <= (SELECT now FROM clock) - $2";
        Ok(sql::query(claim).bind(&name).bind(interval).execute(&self.db.write).await?.rows_affected() == 1)
    }

    async fn callers(&self, lineage: &str) -> Result<Vec<String>> {
        let select = sql::query_scalar("SELECT called_by FROM runs WHERE called_by IS NOT NULL AND session_id IN (");
        select.push(SESSIONS_OF_LINEAGE).push(")").bind(lineage).fetch_all(&self.db.read).await
    }

    async fn remove_lineage(&self, lineage: &str, keep: i64) -> Result<u64> {
        let select = sql::query_scalar::<String>("SELECT org FROM sessions WHERE lineage = $1 LIMIT 1").bind(lineage);
        let Some(org) = select.fetch_optional(&self.db.read).await? else { return Ok(0) };
        let mut tx = self.begin(LockScope::Organisation(&org)).await?;
        let count = tx.lock_lineage(lineage).await?;
        // A run may have been added or recovered since the list was made.
        let check = sql::query(EXPIRED).push(" AND s.lineage = $2").push(ALL_ENDED).bind(keep).bind(lineage);
        if check.fetch_optional(tx.db()).await?.is_none() {
            return Ok(0);
        }
        tx.delete_lineage(lineage).await?;
        tx.commit().await.map(|()| count)
    }
}
