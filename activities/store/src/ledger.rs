//! The ledger: one row for each write, which one attempt at a time may hold.
//!
//! ```text
//!            ┌──────────── capture ───────────┐
//!            ▼                                │
//! capture ▶ sending ──▶ not_sent, needs_input ┘
//!            ├────────▶ completed
//!            └────────▶ unknown      (also when the holder's lease runs out)
//! ```

use abide_proto::{
    event::EventKind,
    id::{CallId, Digest, OperationId, SessionId},
    tool::ToolResult,
};
use sqlx::types::Text;
use uuid::Uuid;

use crate::{
    Error, InputNeeded, LEASE_MS, Result, Store, Tenure,
    transaction::{LockedRun, Tx},
};

pub struct Capture {
    pub arguments: Digest,
    pub destination: Digest,
    pub authority: Digest,
    /// The round of input that the attempt has read. One that has missed a later round must not send.
    pub round: u32,
}

/// One attempt's hold on a row in `sending`.
#[derive(Clone, Debug)]
pub struct Hold {
    call: CallId,
    holder: String,
}

pub enum Settlement {
    Completed(ToolResult),
    /// The server provably did not run it.
    NotSent,
    /// With the number of this send.
    NeedsInput(InputNeeded, u32),
    Unknown(ToolResult),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnknownOperation {
    pub id: OperationId,
    pub arguments: Digest,
}

impl Store {
    /// Records durably that the call is about to be sent. None if it has a result, or another attempt holds it.
    pub async fn capture(&self, call: CallId, capture: &Capture, tenure: Tenure) -> Result<Option<Hold>> {
        let (mut tx, run) = self.begin_on(call.run).await?;
        let row = tx.call(call).await?;
        if row.is_settled() || row.continuation(self, call)?.round != capture.round {
            return Ok(None);
        }
        run.may_go_on()?;
        if run.host_epoch != tenure.epoch {
            return Err(Error::Fenced);
        }
        let (operation, holder) = (call.operation(), Uuid::new_v4().to_string());
        let claimed = sqlx::query(
            "INSERT INTO operations
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, 'sending', $11, (SELECT now FROM clock) + $12, (SELECT now FROM clock))
             ON CONFLICT (id) DO UPDATE SET state = 'sending', holder = $11, lease_until = excluded.lease_until,
                 arguments_digest = $8, destination_digest = $9, authority_digest = $10
             WHERE operations.state IN ('not_sent', 'needs_input')",
        )
        .bind(Text(operation))
        .bind(Text(run.session()))
        .bind(Text(call.run))
        .bind(i64::from(call.step))
        .bind(i64::from(call.index))
        .bind(&row.server)
        .bind(&row.tool)
        .bind(Text(&capture.arguments))
        .bind(Text(&capture.destination))
        .bind(Text(&capture.authority))
        .bind(&holder)
        .bind(LEASE_MS)
        .execute(tx.db())
        .await?;
        if claimed.rows_affected() == 0 {
            return Ok(None);
        }
        tx.log(&run, EventKind::Captured { call: row.name(), operation }, None).await?;
        tx.commit().await?;
        Ok(Some(Hold { call, holder }))
    }

    /// Whether the attempt may send: it holds the row, its lease has not run out, and the run is not stopping.
    pub async fn may_send(&self, hold: &Hold) -> Result<bool> {
        let select = "SELECT 1 FROM operations o JOIN runs r ON r.id = o.run_id
                      WHERE o.id = $1 AND o.holder = $2 AND o.state = 'sending' AND o.lease_until > (SELECT now FROM clock)
                      AND NOT r.stopping";
        let select = sqlx::query(select).bind(Text(hold.call.operation())).bind(&hold.holder);
        Ok(select.fetch_optional(&self.db.read).await?.is_some())
    }

    pub async fn renew_hold(&self, hold: &Hold) -> Result<()> {
        let renew = "UPDATE operations SET lease_until = (SELECT now FROM clock) + $3 WHERE id = $1 AND holder = $2 AND state = 'sending'";
        sqlx::query(renew)
            .bind(Text(hold.call.operation()))
            .bind(&hold.holder)
            .bind(LEASE_MS)
            .execute(&self.db.write)
            .await?;
        Ok(())
    }

    /// Moves the row on, and gives the call its result with it. False if the hold had been lost.
    pub async fn release(&self, hold: &Hold, settlement: &Settlement) -> Result<bool> {
        let (state, result) = match settlement {
            Settlement::Completed(result) => ("completed", Some((result.outcome, self.pack(&result.parts).await?))),
            Settlement::Unknown(result) => ("unknown", Some((result.outcome, self.pack(&result.parts).await?))),
            Settlement::NotSent => ("not_sent", None),
            Settlement::NeedsInput(..) => ("needs_input", None),
        };
        let (mut tx, run) = self.begin_on(hold.call.run).await?;
        let update =
            sqlx::query("UPDATE operations SET state = $3 WHERE id = $1 AND holder = $2 AND state = 'sending'");
        let moved = update.bind(Text(hold.call.operation())).bind(&hold.holder).bind(state).execute(tx.db()).await?;
        if moved.rows_affected() == 0 {
            return Ok(false);
        }
        if let Settlement::NeedsInput(needed, round) = settlement {
            tx.await_input(&run, hold.call, needed, *round).await?;
        }
        if let Some((outcome, parts)) = result {
            tx.settle(&run, hold.call, outcome, &parts).await?;
        }
        tx.commit().await?;
        Ok(true)
    }

    /// Whether a live attempt is sending the call. If its sender's lease has run out, the outcome becomes unknown.
    pub async fn has_live_sender(&self, call: CallId) -> Result<bool> {
        let select = sqlx::query_scalar(
            "SELECT lease_until > (SELECT now FROM clock) FROM operations WHERE id = $1 AND state = 'sending'",
        );
        let alive: Option<bool> = select.bind(Text(call.operation())).fetch_optional(&self.db.read).await?;
        if alive != Some(false) {
            return Ok(alive.is_some());
        }
        let (mut tx, run) = self.begin_on(call.run).await?;
        tx.give_up_on_dead_senders(&run).await?;
        let sending = tx.is_sending(call).await?;
        tx.commit().await?;
        Ok(sending)
    }

    /// The writes to this tool in this session whose outcome nobody knows.
    pub async fn unknown_operations(
        &self,
        session: SessionId,
        server: &str,
        tool: &str,
    ) -> Result<Vec<UnknownOperation>> {
        let select = "SELECT id, arguments_digest FROM operations
                      WHERE session_id = $1 AND state = 'unknown' AND server = $2 AND tool = $3 ORDER BY captured_at, id";
        let rows: Vec<(Text<OperationId>, Text<Digest>)> =
            sqlx::query_as(select).bind(Text(session)).bind(server).bind(tool).fetch_all(&self.db.read).await?;
        Ok(rows.into_iter().map(|(id, arguments)| UnknownOperation { id: id.0, arguments: arguments.0 }).collect())
    }
}

impl Tx<'_> {
    pub async fn is_sending(&mut self, call: CallId) -> Result<bool> {
        let select = sqlx::query("SELECT 1 FROM operations WHERE id = $1 AND state = 'sending'");
        Ok(select.bind(Text(call.operation())).fetch_optional(self.db()).await?.is_some())
    }

    pub async fn give_up_on_dead_senders(&mut self, run: &LockedRun) -> Result<()> {
        let update = "UPDATE operations SET state = 'unknown'
                      WHERE run_id = $1 AND state = 'sending' AND lease_until <= (SELECT now FROM clock) RETURNING step, ordinal";
        let lost: Vec<(i64, i64)> = sqlx::query_as(update).bind(Text(run.id())).fetch_all(self.db()).await?;
        for (step, index) in lost {
            let call = CallId { run: run.id(), step: step as u32, index: index as u32 };
            self.settle_with(
                run,
                call,
                &ToolResult::unknown(call.operation(), "the worker that was sending it stopped"),
            )
            .await?;
        }
        Ok(())
    }
}
