//! Writes whose outcome is unknown, and how they are resolved. Their rows stay `unknown`, so none is ever sent again.

use std::time::Duration;

use abide_dispatch::{Capture, SendLease, UnknownOutcome};
use abide_proto::{
    event::EventKind,
    id::{CallId, Digest, OperationId, RunId, SessionId},
    message::{Part, text_of},
    operation::{Operation, Resolution},
    run::CallOutcome,
    tool::ToolResult,
};
use abide_rules::{
    ledger::State,
    repeats::{EarlierWrite, UnknownOperation},
};
use jiff::Timestamp;
use sqlx::types::Text;

use crate::{
    Error, Result, Store,
    content::Packed,
    only, prefix_range, sql, timestamp,
    transaction::{LockedRun, Tx},
};

pub(crate) async fn load_unknown_outcome<'e>(
    db: impl Into<sql::QueryTarget<'e>>,
    call: CallId,
) -> Result<Option<UnknownOutcome>> {
    let select =
        "SELECT cause, arguments_digest, destination_digest, authority_digest, observer, now - lost_at, awaited
                  FROM operations, clock WHERE id = $1 AND state = 'unknown'";
    type Row = (String, Text<Digest>, Text<Digest>, Text<Digest>, Option<String>, i64, bool);
    let row: Option<Row> = sql::query_as(select).bind(Text(call.operation())).fetch_optional(db).await?;
    Ok(row.map(|(cause, Text(arguments), Text(destination), Text(authority), observer, since, awaited)| {
        UnknownOutcome {
            cause,
            captured: Capture { arguments, destination, authority, observer, keyed: None, round: 0 },
            since: Duration::from_millis(since.max(0) as u64),
            awaited,
        }
    }))
}

sql::row! {
    struct EarlierWriteRow {
        id: Text<OperationId>,
        server: String,
        destination_digest: Text<Digest>,
        arguments: Text<Digest>,
        state: Text<State>,
        happened: Option<bool>,
        outcome: Option<Text<CallOutcome>>,
        is_of_this_session: bool,
    }
}

sql::row! {
    struct Row {
        run_id: Text<RunId>,
        step: i64,
        ordinal: i64,
        agent: String,
        server: String,
        tool: String,
        arguments: Text<Digest>,
        captured_at: i64,
        cause: String,
        sender_missing: bool,
        late_reply: Option<Text<Digest>>,
        happened: Option<bool>,
        resolved_by: Option<String>,
    }
}

macro_rules! operations_where {
    ($condition:literal) => {
        operations_where!($condition, limit "1000")
    };
    ($condition:literal, limit $limit:literal) => {
        concat!(
            "SELECT o.*, r.agent, c.arguments FROM operations o JOIN runs r ON r.id = o.run_id
             JOIN calls c ON c.run_id = o.run_id AND c.step = o.step AND c.ordinal = o.ordinal
             WHERE o.state = 'unknown' AND ",
            $condition,
            " ORDER BY o.captured_at DESC, o.id DESC LIMIT ",
            $limit
        )
    };
}

impl Store {
    /// Returns the writes whose outcome the model does not know, in this session and those that it shares a beginning with.
    /// They are those of every server's tool of this name, since one server can have several names and addresses.
    pub async fn unknown_operations(&self, session: SessionId, tool: &str) -> Result<Vec<UnknownOperation>> {
        let select = "SELECT o.id, o.server, o.destination_digest, c.arguments, o.state, o.happened, c.outcome,
                             r.root_id IN (SELECT root_id FROM runs WHERE session_id = $1) AS is_of_this_session
                      FROM (SELECT * FROM operations WHERE state = 'unknown' UNION ALL SELECT * FROM operations WHERE state = 'sending') o
                      JOIN calls c ON c.run_id = o.run_id AND c.step = o.step AND c.ordinal = o.ordinal JOIN runs r ON r.id = o.run_id
                      WHERE o.lineage = (SELECT lineage FROM sessions WHERE id = $1) AND o.tool = $2
                      ORDER BY o.captured_at, o.id";
        let rows = sql::query_as::<EarlierWriteRow>(select).bind(Text(session)).bind(tool).fetch_all(&self.db.read);
        let (rows, mut operations) =
            self.read_together(async { tokio::try_join!(rows, self.erased_writes(session, tool)) }).await?;
        for row in rows {
            let write = EarlierWrite {
                state: row.state.0,
                happened: row.happened,
                reported_outcome: row.outcome.map(|outcome| outcome.0),
                is_of_this_session: row.is_of_this_session,
            };
            let Some(doubt) = write.doubt() else { continue };
            operations.push(UnknownOperation {
                id: row.id.0,
                server: row.server,
                destination: row.destination_digest.0,
                arguments: self.content(&row.arguments).await?,
                doubt,
            });
        }
        Ok(operations)
    }

    /// Returns the writes of unknown outcome, newest first. `after` has the time and the id of the last of the page before.
    pub async fn operations(
        &self,
        org: &str,
        resolved_too: bool,
        after: Option<(Timestamp, OperationId)>,
        limit: u32,
    ) -> Result<Vec<Operation>> {
        let select = operations_where!(
            "r.org || '' = $1 AND ($2 OR o.happened IS NULL) AND (o.captured_at, o.id) < ($3, $4)",
            limit "$5"
        );
        let (time, id) = after.map_or((i64::MAX, String::new()), |(time, id)| (time.as_millisecond(), id.to_string()));
        let select = sql::query_as(select).bind(org).bind(resolved_too).bind(time).bind(id).bind(i64::from(limit));
        self.operations_in(select.fetch_all(&self.db.read).await?).await
    }

    pub(crate) async fn operation_if_awaited(&self, id: &str) -> Result<Vec<Operation>> {
        self.operations_of(operations_where!("o.id = $1 AND o.awaited"), id).await
    }

    pub(crate) async fn awaited_operations(&self, run: RunId) -> Result<Vec<Operation>> {
        self.operations_of(
            operations_where!(
                "o.awaited AND (o.run_id = $1 OR o.id IN (SELECT wait_id FROM child_waits WHERE run_id = $1))"
            ),
            &run.to_string(),
        )
        .await
    }

    pub async fn unknown_outcome(&self, call: CallId) -> Result<Option<UnknownOutcome>> {
        load_unknown_outcome(&self.db.read, call).await
    }

    pub async fn operation(&self, call: CallId) -> Result<Operation> {
        Ok(self.operations_of(operations_where!("o.id = $1"), &call.operation().to_string()).await?.remove(0))
    }

    /// Returns the result that an observer or a late reply has brought.
    pub async fn recovered_result(&self, call: CallId) -> Result<Option<Vec<Part>>> {
        let select = sql::query_scalar("SELECT COALESCE(result, late_reply) FROM operations WHERE id = $1")
            .bind(Text(call.operation()));
        match select.fetch_one(&self.db.read).await? {
            Some(Text::<Digest>(result)) => self.content(&result).await.map(Some),
            None => Ok(None),
        }
    }

    /// With a session, this searches only that session and those that it shares a beginning with.
    pub async fn find_operation(&self, org: &str, session: Option<SessionId>, prefix: &str) -> Result<CallId> {
        let select = "SELECT o.id, o.run_id, o.step, o.ordinal FROM operations o JOIN runs r ON r.id = o.run_id
                      WHERE o.id >= $1 AND o.id < $2 AND o.state = 'unknown' AND r.org || '' = $3
                      AND o.lineage = COALESCE((SELECT lineage FROM sessions WHERE id = $4), o.lineage) LIMIT 2";
        let (from, to) = prefix_range(prefix);
        let rows: Vec<(Text<OperationId>, Text<RunId>, i64, i64)> = sql::query_as(select)
            .bind(from)
            .bind(to)
            .bind(org)
            .bind(session.map(Text))
            .fetch_all(&self.db.read)
            .await?;
        only("operation with an unknown outcome", prefix, rows.iter().map(|row| row.0).collect())?;
        Ok(CallId { run: rows[0].1.0, step: rows[0].2 as u32, index: rows[0].3 as u32 })
    }

    /// Makes the run wait for a person. Returns false if the call has its result.
    pub async fn await_resolution(&self, call: CallId, cause: &str) -> Result<bool> {
        let (mut tx, run) = self.begin_on(call.run).await?;
        let row = tx.call(call).await?;
        if row.is_settled() {
            return Ok(false);
        }
        run.require_not_stopping()?;
        let update = sql::query("UPDATE operations SET awaited = TRUE, cause = $2 WHERE id = $1 AND NOT awaited");
        if update.bind(Text(call.operation())).bind(cause).execute(tx.db()).await?.rows_affected() == 1 {
            tx.log(
                &run,
                EventKind::OperationAwaited { call: row.name(), operation: call.operation(), cause: cause.into() },
                None,
            )
            .await?;
            tx.announce_wait(&run).await?;
        }
        tx.commit().await.map(|()| true)
    }

    /// Stores a person's resolution. The first is final: the same one again succeeds, and another is refused.
    pub async fn resolve(&self, call: CallId, happened: bool, by: &str) -> Result<()> {
        let (mut tx, run) = self.begin_on(call.run).await?;
        tx.resolve(&run, call, happened, by, None).await?;
        tx.commit().await?;
        match self.operation(call).await?.resolution {
            Some(first) if first.happened != happened => {
                let word = if first.happened { "happened" } else { "did not happen" };
                Err(Error::Refused(format!(
                    "this operation {word}, according to {}, and the first resolution stands",
                    first.by
                )))
            }
            _ => Ok(()),
        }
    }

    /// Stores an observer's receipt. The first is final.
    pub async fn confirm(&self, call: CallId, result: &ToolResult) -> Result<()> {
        let packed = self.pack(&result.parts).await?;
        let (mut tx, run) = self.begin_on(call.run).await?;
        tx.resolve(&run, call, true, "its observer", Some((result.outcome, &packed))).await?;
        tx.commit().await
    }

    async fn operations_of(&self, select: &'static str, key: &str) -> Result<Vec<Operation>> {
        self.operations_in(sql::query_as(select).bind(key).fetch_all(&self.db.read).await?).await
    }

    async fn operations_in(&self, rows: Vec<Row>) -> Result<Vec<Operation>> {
        let mut operations = Vec::new();
        for row in rows {
            let late_reply = match &row.late_reply {
                Some(reply) => Some(text_of(&self.content::<Vec<Part>>(reply).await?)),
                None => None,
            };
            operations.push(Operation {
                id: CallId { run: row.run_id.0, step: row.step as u32, index: row.ordinal as u32 }.operation(),
                run: row.run_id.0,
                agent: row.agent,
                server: row.server,
                tool: row.tool,
                arguments: self.content(&row.arguments).await?,
                captured_at: timestamp(row.captured_at),
                cause: row.cause,
                sender_missing: row.sender_missing,
                late_reply,
                resolution: row.happened.zip(row.resolved_by).map(|(happened, by)| Resolution { happened, by }),
            });
        }
        Ok(operations)
    }
}

impl Tx<'_> {
    /// Stores what a sender reports after its write was given up as unknown.
    pub async fn save_late_report(
        &mut self,
        run: &LockedRun,
        lease: &SendLease,
        state: State,
        result: Option<(CallOutcome, Packed)>,
    ) -> Result<()> {
        let reply = match &result {
            Some((_, packed)) => Some(self.put(packed).await?),
            None => None,
        };
        let update = sql::query(
            "UPDATE operations SET sender_missing = FALSE, late_reply = $3
             WHERE id = $1 AND state = 'unknown' AND CASE WHEN resends = 0 THEN holder = $2 ELSE $4 END",
        );
        // If a keyed write has had several senders, only a result says something about all of their sends.
        let update = update.bind(Text(lease.call.operation())).bind(&lease.holder).bind(reply.as_ref().map(Text));
        let update = update.bind(reply.is_some());
        match (update.execute(self.db()).await?.rows_affected(), &result) {
            (1, Some((outcome, packed))) => {
                let call = self.call(lease.call).await?.name();
                self.log(run, EventKind::LateReply { call, operation: lease.call.operation() }, reply.as_ref()).await?;
                // The server's own answer overrules whoever said that it had no effect.
                let reopen = sql::query("UPDATE operations SET happened = NULL WHERE id = $1 AND NOT happened");
                reopen.bind(Text(lease.call.operation())).execute(self.db()).await?;
                self.resolve(run, lease.call, true, "its late reply", Some((*outcome, packed))).await
            }
            (1, None) if state == State::NotSent => self.resolve(run, lease.call, false, "its sender", None).await,
            _ => Ok(()),
        }
    }

    /// Stores a resolution, and gives the call its result if it has none yet.
    async fn resolve(
        &mut self,
        run: &LockedRun,
        call: CallId,
        happened: bool,
        by: &str,
        result: Option<(CallOutcome, &Packed)>,
    ) -> Result<()> {
        let stored = match result {
            Some((_, packed)) => Some(Text(self.put(packed).await?)),
            None => None,
        };
        let update = sql::query(
            "UPDATE operations SET happened = $2, resolved_by = $3, result = $4 WHERE id = $1 AND happened IS NULL",
        );
        let operation = call.operation();
        let name = self.call(call).await?.name();
        if update.bind(Text(operation)).bind(happened).bind(by).bind(stored).execute(self.db()).await?.rows_affected()
            == 0
        {
            return Ok(());
        }
        self.log(run, EventKind::OperationResolved { call: name, operation, happened, by: by.into() }, None).await?;
        match result {
            Some((outcome, packed)) => self.settle(run, call, outcome, packed).await?,
            None if happened => {
                let text =
                    "No answer came to this call, but a person has confirmed that it took effect. Do not repeat it.";
                self.settle_with(run, call, &ToolResult::text(CallOutcome::Ok, text)).await?;
            }
            None => {
                self.settle_with(
                    run,
                    call,
                    &ToolResult::not_run("no answer came, and it has been found to have had no effect."),
                )
                .await?
            }
        }
        Ok(())
    }
}
