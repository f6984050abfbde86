//! What runs have cost, day by day.

use abide_proto::run::Spending;
use jiff::tz::Offset;

use crate::{Result, Store, sql, timestamp};

impl Store {
    /// Returns the spending of this many days in UTC, up to today. A run counts on the day on which it began.
    pub async fn spending(&self, org: &str, days: u32) -> Result<Vec<Spending>> {
        let select = "SELECT created_at / 86400000 * 86400000, agent, count(*), count(*) - count(cost_micros),
                             CAST(sum(input_tokens) AS BIGINT), CAST(sum(output_tokens) AS BIGINT), CAST(COALESCE(sum(cost_micros), 0) AS BIGINT)
                      FROM runs WHERE org = $1 AND created_at >= ((SELECT now FROM clock) / 86400000 + 1 - $2) * 86400000 AND parent_id IS NULL
                      GROUP BY 1, 2 ORDER BY 1, 2";
        let rows: Vec<(i64, String, i64, i64, i64, i64, i64)> =
            sql::query_as(select).bind(org).bind(i64::from(days)).fetch_all(&self.db.read).await?;
        let spendings = rows.into_iter().map(|(midnight, agent, runs, unpriced, input, output, cost)| Spending {
            day: Offset::UTC.to_datetime(timestamp(midnight)).date(),
            agent,
            runs: runs as u64,
            unpriced: unpriced as u64,
            input_tokens: input as u64,
            output_tokens: output as u64,
            cost_micros: cost as u64,
        });
        Ok(spendings.collect())
    }
}
