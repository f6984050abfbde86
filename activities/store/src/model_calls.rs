//! Stores which worker makes each model call, so that an attempt on another worker waits and does not pay again.
//!
//! A claim holds while its worker's lease does, and for a time after that if the worker is only suspended.
//! It is written without a sync, since losing it costs money and no data.
//! A call that has succeeded keeps its claim until the run ends, so an attempt that has missed the reply cannot claim it.
//!
//! A worker that dies cannot report what its call has cost. So a claim has an estimate of the prompt, which is charged
//! to the run when another worker takes over, or when the run ends. If the first worker was alive after all, its real count
//! replaces that. The transaction that charges a worker's reply also settles its claim, and the run's end skips that claim.

use abide_proto::{
    id::{HostId, RunId, StepId, TaskId},
    run::Usage,
};
use abide_rules::{
    lease::{LEASE_MS, LONGEST_SUSPENSION_MS},
    spending::ModelUsage,
};
use sqlx::types::Text;

use crate::{
    Result, Store, sql,
    transaction::{LockedRun, Tx},
};

/// A settled claim has this in place of its `claimed_at`. Its holder has charged the run for the call.
const SETTLED: i64 = -1;
const SETTLE: &str = "UPDATE model_calls SET claimed_at = $4 WHERE run_id = $1 AND call_key = $2 AND host_id = $3";

/// The model call of an agent's step or of a workflow's task. It may take several requests.
#[derive(Clone, Copy, Debug)]
pub enum ModelCall {
    Step(StepId),
    /// `revision` is that of the task's row when the call is made. Saving the reply raises it.
    Task {
        run: RunId,
        task: TaskId,
        revision: i64,
    },
}

impl ModelCall {
    pub fn run(self) -> RunId {
        match self {
            Self::Step(step) => step.run,
            Self::Task { run, .. } => run,
        }
    }

    fn key(self) -> String {
        match self {
            Self::Step(step) => step.ordinal.to_string(),
            Self::Task { task, revision, .. } => format!("{task}/{revision}"),
        }
    }
}

/// What has come of claiming a model call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ModelCallClaim {
    Granted,
    /// A live worker has the call under way, or its reply is stored.
    HeldElsewhere,
}

sql::row! {
    struct ClaimRow {
        takeovers: i64,
        host_id: Text<HostId>,
        is_lost: bool,
        is_alive: bool,
        may_be_suspended: bool,
    }
}

sql::row! {
    /// The estimate of a claim's prompt.
    struct EstimateRow {
        model: String,
        input_tokens: i64,
        cost_micros: Option<i64>,
    }
}

impl From<EstimateRow> for ModelUsage {
    fn from(row: EstimateRow) -> Self {
        let cost_micros = row.cost_micros.map(|cost| cost as u64);
        Self {
            model: row.model,
            usage: Usage { input_tokens: row.input_tokens as u64, cost_micros, ..Usage::default() },
        }
    }
}

impl Store {
    /// `estimate` is what the request costs before any output. The claimant has to keep its lease renewed.
    pub async fn claim_model_call(
        &self,
        call: ModelCall,
        claimant: HostId,
        estimate: &ModelUsage,
    ) -> Result<ModelCallClaim> {
        let prompt = estimate.usage;
        let mut takeovers = 0;
        loop {
            let insert = "INSERT INTO model_calls VALUES ($1, $2, $3, $4, (SELECT now FROM clock), $5, $6, FALSE, $7) ON CONFLICT DO NOTHING";
            let insert =
                sql::query(insert).bind(Text(call.run())).bind(call.key()).bind(takeovers).bind(Text(claimant));
            let insert = insert.bind(prompt.input_tokens as i64).bind(prompt.cost_micros.map(|cost| cost as i64));
            if insert.bind(&estimate.model).execute_unsynced(&self.db.write).await?.rows_affected() == 1 {
                return Ok(ModelCallClaim::Granted);
            }
            match self.latest_claim(call).await? {
                None => takeovers = 0,
                Some(latest) if latest.is_lost => takeovers = latest.takeovers + 1,
                Some(latest) if latest.host_id.0 == claimant => return Ok(ModelCallClaim::Granted),
                Some(latest) if latest.is_alive => return Ok(ModelCallClaim::HeldElsewhere),
                // A worker that has stored its reply may go idle or stop, and its lease then runs out.
                Some(_) if self.has_stored_reply(call).await? => return Ok(ModelCallClaim::HeldElsewhere),
                Some(latest) => self.charge_lost_call(call, &latest).await?,
            }
        }
    }

    /// Changes what the run is charged if `holder` dies.
    pub async fn set_model_call_estimate(&self, call: ModelCall, holder: HostId, prompt: Usage) -> Result<()> {
        let update = "UPDATE model_calls SET input_tokens = $4, cost_micros = $5
                      WHERE run_id = $1 AND call_key = $2 AND host_id = $3 AND NOT is_lost";
        let update = sql::query(update).bind(Text(call.run())).bind(call.key()).bind(Text(holder));
        let update = update.bind(prompt.input_tokens as i64).bind(prompt.cost_micros.map(|cost| cost as i64));
        update.execute_unsynced(&self.db.write).await?;
        Ok(())
    }

    /// Whether a live worker has claimed the call, and has yet to store its reply.
    pub async fn is_model_call_under_way(&self, call: ModelCall) -> Result<bool> {
        if !self.latest_claim(call).await?.is_some_and(|latest| latest.is_alive && !latest.is_lost) {
            return Ok(false);
        }
        Ok(!self.has_stored_reply(call).await?)
    }

    async fn has_stored_reply(&self, call: ModelCall) -> Result<bool> {
        Ok(match call {
            ModelCall::Step(step) => self.reply_summary(step).await?.is_some(),
            ModelCall::Task { run, task, revision } => self.task_row(run, task).await?.revision != revision,
        })
    }

    /// Lets any worker make the call, after this one has brought no reply.
    ///
    /// This waits for the disk. If a crash brought the claim back, other workers would wait for as long as `holder` lives.
    pub async fn release_model_call(&self, call: ModelCall, holder: HostId) -> Result<()> {
        let delete =
            sql::query("DELETE FROM model_calls WHERE run_id = $1 AND call_key = $2 AND host_id = $3 AND NOT is_lost");
        delete.bind(Text(call.run())).bind(call.key()).bind(Text(holder)).execute(&self.db.write).await?;
        Ok(())
    }

    /// Notes that `holder` has charged the run for its call, though not along with a reply.
    pub async fn settle_model_call(&self, call: ModelCall, holder: HostId) -> Result<()> {
        let update = sql::query(SETTLE).bind(Text(call.run())).bind(call.key()).bind(Text(holder));
        update.bind(SETTLED).execute(&self.db.write).await?;
        Ok(())
    }

    /// Tells `holder` whether a commit of its reply has gone through. Returns None if it has no claim.
    pub async fn is_model_call_settled(&self, call: ModelCall, holder: HostId) -> Result<Option<bool>> {
        let select = "SELECT claimed_at FROM model_calls WHERE run_id = $1 AND call_key = $2 AND host_id = $3
                      ORDER BY takeovers DESC LIMIT 1";
        let select = sql::query_scalar(select).bind(Text(call.run())).bind(call.key()).bind(Text(holder));
        let claimed_at: Option<i64> = select.fetch_optional(&self.db.read).await?;
        Ok(claimed_at.map(|claimed_at| claimed_at == SETTLED))
    }

    /// Takes back the estimate that was charged if the call was taken from `holder`, which has now charged its real cost.
    pub async fn refund_lost_model_call(&self, call: ModelCall, holder: HostId) -> Result<()> {
        const CHARGED: &str = " WHERE run_id = $1 AND call_key = $2 AND host_id = $3 AND is_lost AND input_tokens > 0";
        let charged = || {
            let select = sql::query_as::<EstimateRow>("SELECT model, input_tokens, cost_micros FROM model_calls");
            select.push(CHARGED).bind(Text(call.run())).bind(call.key()).bind(Text(holder))
        };
        // Hardly any call is taken over, so most need no lock.
        if charged().fetch_all(&self.db.read).await?.is_empty() {
            return Ok(());
        }
        let (mut tx, run) = self.begin_on(call.run()).await?;
        for estimate in charged().fetch_all(tx.db()).await? {
            tx.refund_estimate(&run, &estimate.into()).await?;
        }
        let update = sql::query("UPDATE model_calls SET input_tokens = 0").push(CHARGED);
        update.bind(Text(call.run())).bind(call.key()).bind(Text(holder)).execute(tx.db()).await?;
        tx.commit().await
    }

    /// A claim also counts as a renewal of its worker's lease.
    async fn latest_claim(&self, call: ModelCall) -> Result<Option<ClaimRow>> {
        let select = "SELECT takeovers, host_id, is_lost,
                          (claimed_at + $3 > (SELECT now FROM clock)
                           OR EXISTS (SELECT 1 FROM hosts WHERE id = host_id AND lease_until > (SELECT now FROM clock))) AS is_alive,
                          EXISTS (SELECT 1 FROM hosts WHERE id = host_id AND lease_until + $4 > (SELECT now FROM clock)) AS may_be_suspended
                      FROM model_calls WHERE run_id = $1 AND call_key = $2 ORDER BY takeovers DESC LIMIT 1";
        let select = sql::query_as(select).bind(Text(call.run())).bind(call.key()).bind(LEASE_MS);
        let latest: Option<ClaimRow> = select.bind(LONGEST_SUSPENSION_MS).fetch_optional(&self.db.read).await?;
        let Some(mut latest) = latest else { return Ok(None) };
        // Nobody could renew a lease while the store was stalled.
        latest.is_alive |= self.has_stalled_lately();
        if !latest.is_alive && latest.may_be_suspended {
            latest.is_alive = self.is_present(latest.host_id.0).await?;
        }
        Ok(Some(latest))
    }

    /// This changes nothing if the claim has been released or taken over since it was read.
    async fn charge_lost_call(&self, call: ModelCall, claim: &ClaimRow) -> Result<()> {
        let (mut tx, run) = self.begin_on(call.run()).await?;
        let update = "UPDATE model_calls SET is_lost = TRUE
                      WHERE run_id = $1 AND call_key = $2 AND takeovers = $3 AND host_id = $4 AND NOT is_lost
                      RETURNING model, input_tokens, cost_micros";
        let update = sql::query_as::<EstimateRow>(update).bind(Text(call.run())).bind(call.key());
        let lost = update.bind(claim.takeovers).bind(claim.host_id).fetch_optional(tx.db()).await?;
        if let Some(estimate) = lost {
            tx.add_usage(&run, &estimate.into()).await?;
        }
        tx.commit().await
    }
}

impl Tx<'_> {
    /// Notes that this transaction charges the run for `holder`'s reply.
    pub async fn settle_model_call(&mut self, call: ModelCall, holder: HostId) -> Result<()> {
        let update = sql::query(SETTLE).bind(Text(call.run())).bind(call.key()).bind(Text(holder));
        update.bind(SETTLED).defer(self.db()).await
    }

    /// Charges a run that ends the estimates of its unsettled claims, and deletes the settled ones.
    ///
    /// A worker that has just died still has its lease, so leases are not asked. A live worker takes its estimate back.
    pub async fn close_model_calls(&mut self, run: &LockedRun) -> Result<()> {
        let update = "UPDATE model_calls SET is_lost = TRUE WHERE run_id = $1 AND NOT is_lost AND claimed_at <> $2
                      RETURNING model, input_tokens, cost_micros";
        let update = sql::query_as::<EstimateRow>(update).bind(Text(run.id())).bind(SETTLED);
        for estimate in update.fetch_all(self.db()).await? {
            self.add_usage(run, &estimate.into()).await?;
        }
        // A lost claim stays, because its worker may yet report the real cost.
        let delete = sql::query("DELETE FROM model_calls WHERE run_id = $1 AND NOT is_lost");
        delete.bind(Text(run.id())).execute(self.db()).await?;
        Ok(())
    }
}
