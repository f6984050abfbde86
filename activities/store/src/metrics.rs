//! Reads what metrics and traces report.

use abide_proto::{id::RunId, run::TraceAncestry};
use sqlx::types::Text;
use tokio::sync::mpsc;

use crate::{Result, Store, sql};

/// The gauges of the whole store. Ages are in milliseconds.
pub struct StoreGauges {
    /// The number of live runs for each organisation and state.
    pub runs: Vec<(String, String, i64)>,
    pub stuck_runs: i64,
    pub approvals: i64,
    pub oldest_approval: i64,
    pub unknown_outcomes: i64,
    pub outbox: i64,
    /// Messages that a channel's provider has turned away, and that are still to be sent.
    pub queued_messages: i64,
    pub oldest_queued_message: i64,
}

impl Store {
    pub async fn gauges(&self) -> Result<StoreGauges> {
        let runs = sql::query_as("SELECT org || '', state, count(*) FROM runs WHERE ended_at IS NULL GROUP BY 1, 2");
        let counts = "SELECT (SELECT count(*) FROM runs WHERE ended_at IS NULL AND stuck IS NOT NULL),
                          count(*), COALESCE((SELECT now FROM clock) - min(asked_at), 0),
                          (SELECT count(*) FROM operations WHERE state = 'unknown' AND happened IS NULL), (SELECT count(*) FROM outbox)
                      FROM approvals WHERE decision IS NULL";
        let (stuck_runs, approvals, oldest_approval, unknown_outcomes, outbox) =
            sql::query_as(counts).fetch_one(&self.db.read).await?;
        let queued = "SELECT count(*), COALESCE((SELECT now FROM clock) - min(created_at), 0) FROM deliveries
                      WHERE state IN ('not_sent', 'sending') AND (refusals > 0 OR NOT is_answer)";
        let (queued_messages, oldest_queued_message) = sql::query_as(queued).fetch_one(&self.db.read).await?;
        Ok(StoreGauges {
            runs: runs.fetch_all(&self.db.read).await?,
            stuck_runs,
            approvals,
            oldest_approval,
            unknown_outcomes,
            outbox,
            queued_messages,
            oldest_queued_message,
        })
    }

    /// Returns the run's place in its trace, or `None` if no trace was under way when its tree was started.
    pub async fn trace_ancestry(&self, run: RunId) -> Result<Option<TraceAncestry>> {
        let select = "SELECT top.traceparent, r.life, p.id, p.life FROM runs r JOIN runs top ON top.id = r.root_id
                      LEFT JOIN runs p ON p.id = r.parent_id WHERE r.id = $1 AND top.traceparent IS NOT NULL";
        let descent = |(traceparent, incarnation, parent, parent_incarnation): (
            String,
            i64,
            Option<Text<RunId>>,
            Option<i64>,
        )| TraceAncestry {
            traceparent,
            own: (run, incarnation as u32),
            parent: parent.zip(parent_incarnation).map(|(Text(parent), incarnation)| (parent, incarnation as u32)),
        };
        Ok(sql::query_as(select).bind(Text(run)).fetch_optional(&self.db.read).await?.map(descent))
    }

    /// Returns the runs that this process closes from now on. Only the first caller gets any.
    pub fn endings(&self) -> mpsc::UnboundedReceiver<RunId> {
        let (sender, endings) = mpsc::unbounded_channel();
        self.live.endings.get_or_init(|| sender);
        endings
    }
}
