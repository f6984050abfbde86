//! Gives the runs that earlier releases have stored their tags, and adds their usage to the totals.
//!
//! Workers do this in the background, since it takes minutes for a million runs, and an older worker may still add some.
//! Whatever needs the tags or the totals first finishes the work.
//! Such a run's usage counts on the day on which it began, and under the model that it began with.

use std::time::Duration;

use abide_proto::{
    event::EventKind,
    failure::Failure,
    id::RunId,
    run::{RunKind, Usage},
};
use abide_rules::spending::recover_totals;
use serde::Deserialize;
use sqlx::types::Text;

use crate::{Result, Store, from_json, sql, sql::LockScope, timestamp, transaction::Tx, usage::day_of};

const RUNS_PER_TRANSACTION: i64 = 200;
/// In this time other processes get their turn at the store, and locked runs are released.
const PAUSE_BETWEEN_TRANSACTIONS: Duration = Duration::from_millis(10);

sql::row! {
    /// The usage is the run's own, without its children's.
    struct OlderRun {
        kind: Text<RunKind>,
        model: Option<String>,
        final_reason: Option<String>,
        created_at: i64,
        has_steps: bool,
        input_tokens: i64,
        output_tokens: i64,
        cached_tokens: i64,
        cost_micros: Option<i64>,
    }
}

const OLDER_RUN: &str = "
    SELECT r.kind, r.model, CASE WHEN r.ended_at IS NOT NULL THEN r.reason END AS final_reason, r.created_at,
        (r.kind = 'agent' AND EXISTS (SELECT 1 FROM steps WHERE run_id = r.id)) AS has_steps,
        CAST(r.input_tokens - COALESCE(c.input_tokens, 0) AS BIGINT) AS input_tokens,
        CAST(r.output_tokens - COALESCE(c.output_tokens, 0) AS BIGINT) AS output_tokens,
        CAST(r.cached_tokens - COALESCE(c.cached_tokens, 0) AS BIGINT) AS cached_tokens,
        CAST(r.cost_micros - COALESCE(c.cost_micros, 0) AS BIGINT) AS cost_micros
    FROM runs r CROSS JOIN (
        SELECT sum(input_tokens) AS input_tokens, sum(output_tokens) AS output_tokens, sum(cached_tokens) AS cached_tokens,
            sum(cost_micros) AS cost_micros
        FROM runs WHERE parent_id = $1
    ) c WHERE r.id = $1";

/// The part of a task's checkpoint that has what its model call has used.
#[derive(Deserialize)]
struct CheckpointUsage {
    usage: Option<Usage>,
}

impl Store {
    pub async fn tag_older_runs(&self) -> Result<()> {
        let untagged = || sql::query_scalar("SELECT id FROM runs WHERE NOT is_tagged ORDER BY id LIMIT ");
        while untagged().push("1").fetch_optional(&self.db.read).await?.is_some() {
            let mut tx = self.begin(LockScope::Store).await?;
            // The runs are locked without their trees' roots, so waiting for one could deadlock.
            let select = untagged().push_bind("", RUNS_PER_TRANSACTION).push(self.db.write.skip_locked());
            let runs: Vec<Text<RunId>> = select.fetch_all(tx.db()).await?;
            Box::pin(tx.tag_older_runs(&runs)).await?;
            tx.commit().await?;
            tokio::time::sleep(PAUSE_BETWEEN_TRANSACTIONS).await;
        }
        Ok(())
    }
}

impl Tx<'_> {
    async fn tag_older_runs(&mut self, runs: &[Text<RunId>]) -> Result<()> {
        let mut reads = Vec::new();
        for Text(id) in runs {
            let row = sql::query_as::<OlderRun>(OLDER_RUN).bind(Text(id)).queue(self.sql())?;
            reads.push((*id, row, self.queue_tag_sources(*id)?));
        }
        for (id, row, tag_sources) in reads {
            let run = row.fetch_one(self.sql()).await?;
            // A damaged row must not hold up the others. Its run fails by itself when it is used.
            match self.tag_run(id, tag_sources).await {
                Err(crate::Error::Corrupt(why)) => tracing::warn!(run = %id, why, "a run is left out of the totals"),
                other => other?,
            }
            let has_own_usage = run.has_steps || run.input_tokens + run.output_tokens > 0;
            if has_own_usage {
                self.add_older_usage(id, &run).await?;
            }
            let reason: Option<Failure> = run.final_reason.and_then(|reason| from_json(reason).ok());
            let update =
                sql::query("UPDATE runs SET is_tagged = TRUE, has_own_usage = $2, reason_code = $3 WHERE id = $1");
            let update = update.bind(Text(id)).bind(has_own_usage).bind(reason.map(|reason| Text(reason.code)));
            update.defer(self.db()).await?;
        }
        Ok(())
    }

    async fn add_older_usage(&mut self, id: RunId, run: &OlderRun) -> Result<()> {
        let count = |number: i64| number.max(0) as u64;
        let own = Usage {
            input_tokens: count(run.input_tokens),
            output_tokens: count(run.output_tokens),
            cost_micros: run.cost_micros.map(count),
            cached_tokens: count(run.cached_tokens),
            cache_write_tokens: 0,
        };
        let calls = if own.cost_micros.is_none() { self.logged_calls(id, run.kind.0).await? } else { Vec::new() };
        let model = run.model.as_deref().unwrap_or_default();
        self.add_to_totals(id, model, recover_totals(own, &calls), day_of(timestamp(run.created_at))).await
    }

    /// Returns the usage of the run's own model calls, as far as it is stored for each.
    async fn logged_calls(&mut self, run: RunId, kind: RunKind) -> Result<Vec<Usage>> {
        let select = match kind {
            RunKind::Agent => "SELECT kind FROM events WHERE run_id = $1",
            RunKind::Workflow => "SELECT record FROM tasks WHERE run_id = $1 AND child_id IS NULL",
        };
        let rows: Vec<String> = sql::query_scalar(select).bind(Text(run)).fetch_all(self.db()).await?;
        let usage_of = |json: &String| match kind {
            RunKind::Workflow => from_json::<CheckpointUsage>(json).ok()?.usage,
            RunKind::Agent => match from_json(json).ok()? {
                EventKind::AssistantMessage { usage, .. } | EventKind::Compacted { usage, .. } => Some(usage),
                _ => None,
            },
        };
        Ok(rows.iter().filter_map(usage_of).collect())
    }
}
