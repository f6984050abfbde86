//! Charges model calls: to their run and its ancestors, and to the totals of the run's tags.

use abide_proto::{id::RunId, run::Usage, run_limits::Period};
use abide_rules::{
    prompt_cache::LastRequest,
    spending::{ModelUsage, Totals, period_number},
};
use jiff::{Timestamp, civil::Date, tz::Offset};
use sqlx::types::Text;

use crate::{
    Result, Store, sql, to_json,
    transaction::{LockedRun, Tx},
};

pub(crate) fn day_of(time: Timestamp) -> Date {
    Offset::UTC.to_datetime(time).date()
}

/// Returns the day in UTC under which usage is counted now.
pub fn today() -> Date {
    day_of(Timestamp::now())
}

impl Store {
    /// Counts tokens that brought no reply.
    pub async fn add_usage(&self, run: RunId, spent: &ModelUsage) -> Result<()> {
        let (mut tx, run) = self.begin_on(run).await?;
        tx.add_usage(&run, spent).await?;
        tx.commit().await
    }

    /// Without a price, this leaves the run's own cost as it is. An unknown cost would lift its `max_cost_usd`.
    pub async fn add_classifier_usage(&self, run: RunId, spent: &ModelUsage) -> Result<()> {
        let (mut tx, run) = self.begin_on(run).await?;
        tx.add_to_totals(run.id(), &spent.model, spent.usage.into(), today()).await?;
        let usage = Usage { cost_micros: Some(spent.usage.cost_micros.unwrap_or(0)), ..spent.usage };
        tx.add_to_ancestors(&run, usage, None).await?;
        tx.commit().await
    }
}

impl Tx<'_> {
    pub async fn add_usage(&mut self, run: &LockedRun, spent: &ModelUsage) -> Result<()> {
        self.add_usage_of(run, spent, None).await
    }

    /// Also stores the request as the run's last, with no further statement.
    pub async fn add_usage_of(
        &mut self,
        run: &LockedRun,
        spent: &ModelUsage,
        request: Option<&LastRequest>,
    ) -> Result<()> {
        self.add_to_totals(run.id(), &spent.model, spent.usage.into(), today()).await?;
        self.add_to_ancestors(run, spent.usage, request).await
    }

    /// Takes back the estimate of a prompt.
    pub async fn refund_estimate(&mut self, run: &LockedRun, estimate: &ModelUsage) -> Result<()> {
        self.add_to_totals(run.id(), &estimate.model, -Totals::from(estimate.usage), today()).await?;
        let update = "UPDATE runs SET input_tokens = input_tokens - $2, cost_micros = cost_micros - $3
                      WHERE id IN (SELECT ancestor_id FROM ancestors WHERE run_id = $1)";
        let update = sql::query(update).bind(Text(run.id())).bind(estimate.usage.input_tokens as i64);
        update.bind(estimate.usage.cost_micros.map(|cost| cost as i64)).defer(self.db()).await
    }

    /// A run is its own first ancestor.
    async fn add_to_ancestors(&mut self, run: &LockedRun, usage: Usage, request: Option<&LastRequest>) -> Result<()> {
        sql::query(
            "UPDATE runs SET input_tokens = input_tokens + $2, output_tokens = output_tokens + $3, cost_micros = cost_micros + $4,
                 cached_tokens = cached_tokens + $5, cache_write_tokens = cache_write_tokens + $6,
                 last_request = CASE WHEN id = $1 THEN COALESCE($7, last_request) ELSE last_request END,
                 has_own_usage = has_own_usage OR (id = $1 AND is_tagged)
             WHERE id IN (SELECT ancestor_id FROM ancestors WHERE run_id = $1)",
        )
        .bind(Text(run.id()))
        .bind(usage.input_tokens as i64)
        .bind(usage.output_tokens as i64)
        .bind(usage.cost_micros.map(|cost| cost as i64))
        .bind(usage.cached_tokens as i64)
        .bind(usage.cache_write_tokens as i64)
        .bind(request.map(to_json))
        .defer(self.db())
        .await
    }

    /// Adds to the day's and the month's total of each of the run's tags. The run is counted unless it has `has_own_usage`.
    ///
    /// A run of an earlier release may have no tags yet. It then brings all its usage along when it gets them.
    pub async fn add_to_totals(&mut self, run: RunId, model: &str, more: Totals, day: Date) -> Result<()> {
        sql::query("INSERT INTO usage_totals SELECT t.dimension, p.period, t.id, r.agent, r.kind, $2, ")
            .push(self.sql().free_slot_of_tag())
            .push(
                ", CASE WHEN r.has_own_usage THEN 0 ELSE 1 END, $5, $6, $7, $8, $9, $10
                 FROM runs r CROSS JOIN run_tags rt CROSS JOIN tags t CROSS JOIN (SELECT $3 AS period UNION ALL SELECT $4) p
                 WHERE r.id = $1 AND rt.run_id = r.id AND t.id = rt.tag_id
                 ON CONFLICT (dimension, period, tag_id, agent, kind, model, slot) DO UPDATE SET
                     runs = usage_totals.runs + excluded.runs,
                     input_tokens = usage_totals.input_tokens + $5, output_tokens = usage_totals.output_tokens + $6,
                     cached_tokens = usage_totals.cached_tokens + $7, cost_micros = usage_totals.cost_micros + $8,
                     unpriced_tokens = usage_totals.unpriced_tokens + $9, unpriced_calls = usage_totals.unpriced_calls + $10",
            )
            .bind(Text(run))
            .bind(model)
            .bind(period_number(Period::Day, day))
            .bind(period_number(Period::Month, day))
            .bind(more.input_tokens)
            .bind(more.output_tokens)
            .bind(more.cached_tokens)
            .bind(more.cost_micros)
            .bind(more.unpriced_tokens)
            .bind(more.unpriced_calls)
            .defer(self.db())
            .await
    }
}
