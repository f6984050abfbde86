//! Approvals of calls, their decisions, and blanket approvals. `abide_rules::approval` has the rules.
//!
//! Blanket approvals are stored in the table `leases`.

use abide_documents::{ToolPin, builtin::blanket_approval_scope};
use abide_proto::{
    event::EventKind,
    id::{ApprovalId, CallId, Digest, RunId},
    run::{Approval, Decision, PolicySource},
};
use abide_rules::approval::{
    ApprovalDecision, ApprovalRequest, PriorApprovals, StoredApproval, blanket_approval_covers, late::LateDecision,
    tally::Tally,
};
use sqlx::types::Text;

use crate::{
    Error, OutboxMessage, Result, Store,
    approvers::read_progress,
    calls::CallRow,
    from_json, mint, only, prefix_range,
    queue::skip_failure,
    sql, timestamp,
    transaction::{LockedRun, Tx},
    votes::VoteOutcome,
};

/// Who is recorded as having skipped an approval whose time is up.
const TIMEOUT: &str = "approval_timeout";

sql::row! {
    struct DecisionRow {
        id: Text<ApprovalId>,
        arguments: Text<Digest>,
        binding: Text<Digest>,
        decision: Option<Text<Decision>>,
        comment: Option<String>,
        decided_by: Option<String>,
        tally: Option<String>,
    }
}

pub(crate) async fn load_approval<'e>(db: impl Into<sql::QueryTarget<'e>>, id: &str) -> Result<StoredApproval> {
    let select = sql::fields("FROM approvals LEFT JOIN approval_tallies ON wait_id = id WHERE id = $1");
    let row: DecisionRow = select.bind(id).fetch_one(db).await?;
    let tally: Option<Tally> = row.tally.map(from_json).transpose()?;
    Ok(StoredApproval {
        id: row.id.0,
        arguments: row.arguments.0,
        binding: row.binding.0,
        decision: row.decision.map(|decision| decision.0),
        comment: row.comment,
        timed_out: row.decided_by.as_deref() == Some(TIMEOUT),
        rules: tally.unwrap_or_default().rules,
    })
}

sql::row! {
    struct Row {
        id: Text<ApprovalId>,
        run_id: Text<RunId>,
        agent: String,
        path: String,
        server: String,
        tool: String,
        arguments: Text<Digest>,
        source: Text<PolicySource>,
        message: String,
        asked_at: i64,
        progress: Option<String>,
        is_open: bool,
    }
}

macro_rules! approvals_where {
    ($condition:literal) => {
        concat!(
            "SELECT a.id, a.run_id, r.agent, r.path, c.server, c.tool, a.arguments, a.source, a.message, a.asked_at,
                    (SELECT progress FROM approval_tallies WHERE wait_id = a.id) AS progress, a.decision IS NULL AS is_open
             FROM approvals a JOIN runs r ON r.id = a.run_id
             JOIN calls c ON c.run_id = a.run_id AND c.step = a.step AND c.ordinal = a.ordinal
             WHERE ",
            $condition,
            " ORDER BY a.asked_at, a.ordinal LIMIT 1000"
        )
    };
}

impl Store {
    pub(crate) async fn approval_if_open(&self, id: &str) -> Result<Vec<Approval>> {
        self.approvals(approvals_where!("a.id = $1 AND a.decision IS NULL"), id).await
    }

    pub async fn prior_approvals(&self, run: RunId, scope: &str, fingerprint: &Digest) -> Result<PriorApprovals> {
        // The join with `clock` gives one row even if no call of this definition has been approved.
        let select = "SELECT (SELECT granted_at FROM leases WHERE run_id = (SELECT family_id FROM runs WHERE id = $1) AND scope = $2),
                             (SELECT pins FROM approver_pins WHERE org = (SELECT org FROM runs WHERE id = $1) AND server = $2),
                             a.source, MIN(a.asked_at)
                      FROM clock LEFT JOIN approvals a ON a.run_id = $1 AND a.decision = 'approved' AND a.fingerprint = $3
                      GROUP BY a.source";
        type Row = (Option<i64>, Option<String>, Option<Text<PolicySource>>, Option<i64>);
        let rows: Vec<Row> =
            sql::query_as(select).bind(Text(run)).bind(scope).bind(Text(fingerprint)).fetch_all(&self.db.read).await?;
        let mut prior = PriorApprovals::default();
        for (granted_at, pins, source, asked_at) in rows {
            prior.blanket_approval_at = granted_at;
            prior.todays_pins = pins.map(from_json).transpose()?.unwrap_or_default();
            if let (Some(Text(source)), Some(asked_at)) = (source, asked_at) {
                prior.first_asked_at.push((source, asked_at));
            }
        }
        Ok(prior)
    }

    /// Returns the pins with a rule for approvers that a server or a toolset has today.
    pub async fn approver_pins(&self, org: &str, server: &str) -> Result<Vec<ToolPin>> {
        let select = sql::query_scalar("SELECT pins FROM approver_pins WHERE org = $1 AND server = $2");
        let pins: Option<String> = select.bind(org).bind(server).fetch_optional(&self.db.read).await?;
        Ok(pins.map(from_json).transpose()?.unwrap_or_default())
    }

    /// Returns the ids of the open approvals of a server's calls.
    pub async fn open_approvals_of_server(&self, org: &str, server: &str) -> Result<Vec<String>> {
        let select = "SELECT a.id FROM approvals a JOIN calls c ON c.run_id = a.run_id AND c.step = a.step AND c.ordinal = a.ordinal
                      WHERE a.org = $1 AND a.decision IS NULL AND c.server = $2";
        sql::query_scalar(select).bind(org).bind(server).fetch_all(&self.db.read).await
    }

    /// Skips the approvals whose time is up. The runs are picked at random, so that those which keep failing hide no others.
    pub async fn expire_approvals(&self) -> Result<()> {
        let select = "SELECT run_id FROM approvals WHERE decision IS NULL AND expires_at <= (SELECT now FROM clock)
                      GROUP BY run_id ORDER BY random() LIMIT 100";
        for Text(run) in sql::query_scalar(select).fetch_all(&self.db.read).await? {
            skip_failure(run, "skip the approvals whose time is up", self.expire_approvals_of(run).await)?;
        }
        Ok(())
    }

    async fn expire_approvals_of(&self, run: RunId) -> Result<()> {
        let (mut tx, run) = self.begin_on(run).await?;
        tx.expire_approvals(&run).await?;
        tx.commit().await
    }

    pub(crate) async fn open_approvals(&self, run: RunId) -> Result<Vec<Approval>> {
        self.approvals(approvals_where!("a.id IN (SELECT id FROM approvals WHERE run_id = $1 AND decision IS NULL UNION ALL SELECT wait_id FROM child_waits WHERE run_id = $1) AND a.decision IS NULL"), &run.to_string()).await
    }

    pub async fn find_approval(&self, org: &str, prefix: &str) -> Result<Approval> {
        let (from, to) = prefix_range(prefix);
        let select = sql::query_scalar("SELECT id FROM approvals WHERE id >= $1 AND id < $2 AND org = $3 LIMIT 2");
        let id: ApprovalId =
            only("approval", prefix, select.bind(from).bind(to).bind(org).fetch_all(&self.db.read).await?)?;
        Ok(self.approvals(approvals_where!("a.id = $1"), &id.to_string()).await?.remove(0))
    }

    /// Opens an approval for a call, unless it has one for the same binding. None if the call has its result.
    pub async fn ask(&self, call: CallId, gating: &ApprovalRequest) -> Result<Option<ApprovalId>> {
        let (mut tx, run) = self.begin_on(call.run).await?;
        run.require_not_stopping()?;
        let approval = tx.ask(&run, call, gating).await?;
        tx.commit().await?;
        Ok(approval)
    }

    /// The first decision is final. A later one succeeds only if it is the same in every part.
    ///
    /// Under rules for approvers, an approval is only counted until they are met. Returns the approval that now stands for
    /// the call, which is a new one if an edit has left it waiting for others.
    pub async fn decide(&self, approval: &Approval, decision: ApprovalDecision<'_>) -> Result<ApprovalId> {
        let by = decision.by.name();
        let approves = decision.decision == Decision::Approved;
        let edited = match decision.arguments {
            Some(arguments) => Some(self.pack(arguments).await?),
            None => None,
        };
        let (mut tx, run) = self.begin_on(approval.run).await?;
        tx.expire_approvals(&run).await?;
        let id = approval.id.to_string();
        let scope = blanket_approval_scope(&approval.server, &approval.tool);
        let stored = load_approval(tx.db(), &id).await?;
        let counted = tx.admit_decider(&run, &id, decision.by, approves).await?;
        let edited = match &edited {
            Some(packed) => Some(tx.put(packed).await?),
            None => None,
        };
        if stored.decision.is_none() {
            tx.admit_verdict(run.id(), &id).await?;
            let edited = edited.filter(|arguments| *arguments != stored.arguments);
            let outcome = if approves {
                Box::pin(tx.count_approval(&run, approval, &decision, counted, edited.as_ref())).await?
            } else {
                VoteOutcome::Decisive
            };
            let current = match outcome {
                VoteOutcome::Pending(current) => current,
                VoteOutcome::Decisive => {
                    if let Some(arguments) = edited {
                        tx.replace_arguments(&run, &id, &arguments).await?;
                    }
                    tx.settle_approval(&run, &id, decision.decision, &by, decision.comment).await?;
                    approval.id
                }
            };
            if decision.grants_blanket_approval {
                tx.grant_blanket_approval(&run, scope, &by).await?;
            }
            return tx.commit().await.map(|()| current);
        }

        let closed = tx.closed_approval(&run, approval).await?;
        let late_decision = closed.compare(&decision, edited.as_ref());
        if late_decision == LateDecision::AddsBlanketApproval {
            tx.grant_blanket_approval(&run, scope, &by).await?;
        }
        tx.commit().await?;
        if let LateDecision::Refused(mismatch) = late_decision {
            let arguments = self.content(&closed.arguments).await?;
            return Err(Error::Refused(closed.explain(mismatch, &arguments)));
        }
        Ok(approval.id)
    }

    async fn approvals(&self, select: &'static str, key: &str) -> Result<Vec<Approval>> {
        let mut approvals = Vec::new();
        for row in sql::query_as::<Row>(select).bind(key).fetch_all(&self.db.read).await? {
            approvals.push(Approval {
                for_staff: false,
                id: row.id.0,
                run: row.run_id.0,
                agent: row.agent,
                path: row.path,
                server: row.server,
                tool: row.tool,
                arguments: self.content(&row.arguments).await?,
                source: row.source.0,
                message: row.message,
                asked_at: timestamp(row.asked_at),
                progress: read_progress(row.progress, row.is_open)?,
            });
        }
        Ok(approvals)
    }
}

impl Tx<'_> {
    pub async fn ask(&mut self, run: &LockedRun, call: CallId, gating: &ApprovalRequest) -> Result<Option<ApprovalId>> {
        let row = self.call(call).await?;
        if row.is_settled() {
            return Ok(None);
        }
        if let Some(earlier) = &row.approval_id {
            let stored = load_approval(self.db(), earlier).await?;
            if stored.asks(gating) {
                return Ok(Some(stored.id));
            }
            // This may be an attempt that Temporal has given up, while the workflow waits for the earlier approval.
            self.settle_approval(run, earlier, Decision::Withdrawn, "abide", None).await?;
        }
        let id = self.insert_approval(run, call, &row, gating).await?;
        if !gating.rules.is_empty() {
            Box::pin(self.open_tally(run, &id.to_string(), gating.rules.clone())).await?;
        }
        self.announce_wait(run).await?;
        Ok(Some(id))
    }

    /// Stores and logs an approval. The caller gives it its tally, and announces it.
    pub async fn insert_approval(
        &mut self,
        run: &LockedRun,
        call: CallId,
        row: &CallRow,
        gating: &ApprovalRequest,
    ) -> Result<ApprovalId> {
        let id: ApprovalId = mint();
        let run_id = Text(call.run);
        let step = i64::from(call.step);
        let index = i64::from(call.index);
        sql::query(
            "INSERT INTO approvals (id, org, run_id, step, ordinal, binding, source, message, arguments, fingerprint, expires_at, asked_at)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, (SELECT now FROM clock) + $11, (SELECT now FROM clock))",
        )
        .bind(Text(id))
        .bind(&run.org)
        .bind(run_id)
        .bind(step)
        .bind(index)
        .bind(Text(&gating.binding))
        .bind(Text(gating.source))
        .bind(&gating.message)
        .bind(&row.arguments)
        .bind(Text(&gating.fingerprint))
        .bind(run.approval_timeout_ms)
        .execute(self.db())
        .await?;
        let update = sql::query("UPDATE calls SET approval_id = $4 WHERE run_id = $1 AND step = $2 AND ordinal = $3");
        update.bind(run_id).bind(step).bind(index).bind(Text(id)).execute(self.db()).await?;
        self.log(
            run,
            EventKind::ApprovalRequested {
                call: row.name(),
                approval: id,
                source: gating.source,
                message: gating.message.clone(),
            },
            Some(&row.arguments),
        )
        .await?;
        self.queue_approval_posts(run, id).await?;
        Ok(id)
    }

    /// Returns false if it was closed before.
    pub async fn close_approval(
        &mut self,
        run: &LockedRun,
        id: &str,
        decision: Decision,
        by: &str,
        comment: Option<&str>,
    ) -> Result<bool> {
        let close =
            "UPDATE approvals SET decision = $2, decided_by = $3, comment = $4, decided_at = (SELECT now FROM clock)
                     WHERE id = $1 AND decision IS NULL RETURNING id, step, ordinal";
        let closed: Option<(Text<ApprovalId>, i64, i64)> =
            sql::query_as(close).bind(id).bind(Text(decision)).bind(by).bind(comment).fetch_optional(self.db()).await?;
        let Some((Text(approval), step, index)) = closed else { return Ok(false) };
        let call = self.call(CallId { run: run.id(), step: step as u32, index: index as u32 }).await?;
        let decided = EventKind::ApprovalDecided {
            call: call.name(),
            approval,
            decision,
            by: by.to_owned(),
            comment: comment.map(str::to_owned),
        };
        self.log(run, decided, call.edited.then_some(&call.arguments.0)).await?;
        self.update_approval_posts(id).await?;
        self.refresh_state(run).await?;
        Ok(true)
    }

    pub async fn withdraw_approvals(&mut self, run: &LockedRun) -> Result<()> {
        let select =
            sql::query_scalar("SELECT id FROM approvals WHERE run_id = $1 AND decision IS NULL ORDER BY ordinal");
        let open: Vec<String> = select.bind(Text(run.id())).fetch_all(self.db()).await?;
        for id in open {
            self.close_approval(run, &id, Decision::Withdrawn, "abide", None).await?;
        }
        Ok(())
    }

    /// Withdraws the open approvals of a tool that has changed.
    pub async fn withdraw_approvals_of_tool(&mut self, run: &LockedRun, server: &str, tool: &str) -> Result<()> {
        let select = "SELECT a.id FROM approvals a JOIN calls c ON c.run_id = a.run_id AND c.step = a.step AND c.ordinal = a.ordinal
                      WHERE a.run_id = $1 AND a.decision IS NULL AND c.server = $2 AND c.tool = $3";
        let open: Vec<String> =
            sql::query_scalar(select).bind(Text(run.id())).bind(server).bind(tool).fetch_all(self.db()).await?;
        self.settle_approvals(run, open, Decision::Withdrawn, "abide").await
    }

    async fn replace_arguments(&mut self, run: &LockedRun, approval: &str, arguments: &Digest) -> Result<()> {
        let update = sql::query("UPDATE approvals SET arguments = $2 WHERE id = $1");
        update.bind(approval).bind(Text(arguments)).execute(self.db()).await?;
        self.replace_arguments_of_call(run, approval, arguments).await
    }

    pub async fn replace_arguments_of_call(
        &mut self,
        run: &LockedRun,
        approval: &str,
        arguments: &Digest,
    ) -> Result<()> {
        let update =
            sql::query("UPDATE calls SET arguments = $3, edited = TRUE WHERE run_id = $1 AND approval_id = $2");
        update.bind(Text(run.id())).bind(approval).bind(Text(arguments)).execute(self.db()).await?;
        Ok(())
    }

    /// The blanket approval holds for the run and its sub-agents. This also approves the open calls that it covers.
    async fn grant_blanket_approval(&mut self, run: &LockedRun, scope: &str, by: &str) -> Result<()> {
        let insert = sql::query(
            "INSERT INTO leases VALUES ($1, $2, (SELECT now FROM clock)) ON CONFLICT (run_id, scope) DO UPDATE SET granted_at = excluded.granted_at",
        );
        insert.bind(run.family_id).bind(scope).execute(self.db()).await?;
        let select = "SELECT a.run_id, a.id, c.server, c.tool, a.source FROM runs r JOIN approvals a ON a.run_id = r.id
                      JOIN calls c ON c.run_id = a.run_id AND c.step = a.step AND c.ordinal = a.ordinal
                      WHERE r.family_id = $1 AND a.decision IS NULL ORDER BY a.ordinal";
        type Row = (Text<RunId>, String, String, String, Text<PolicySource>);
        let open: Vec<Row> = sql::query_as(select).bind(run.family_id).fetch_all(self.db()).await?;
        for (Text(member), id, server, tool, Text(source)) in open {
            if !blanket_approval_covers(scope, &server, &tool, source) {
                continue;
            }
            let member = self.lock(member).await?;
            self.expire_approvals(&member).await?;
            match self.admit_verdict(member.id(), &id).await {
                Ok(()) => self.settle_approval(&member, &id, Decision::Approved, by, None).await?,
                // The call's task is being stopped, which withdraws its approval.
                Err(Error::Refused(_)) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    async fn expire_approvals(&mut self, run: &LockedRun) -> Result<()> {
        let select = "SELECT id FROM approvals WHERE run_id = $1 AND decision IS NULL AND expires_at <= (SELECT now FROM clock) ORDER BY ordinal";
        let due: Vec<String> = sql::query_scalar(select).bind(Text(run.id())).fetch_all(self.db()).await?;
        self.settle_approvals(run, due, Decision::Skipped, TIMEOUT).await
    }

    async fn settle_approvals(
        &mut self,
        run: &LockedRun,
        ids: Vec<String>,
        decision: Decision,
        by: &str,
    ) -> Result<()> {
        for id in ids {
            self.settle_approval(run, &id, decision, by, None).await?;
        }
        Ok(())
    }

    /// Closes an approval, and has the workflow dispatch its call again.
    pub async fn settle_approval(
        &mut self,
        run: &LockedRun,
        id: &str,
        decision: Decision,
        by: &str,
        comment: Option<&str>,
    ) -> Result<()> {
        if self.close_approval(run, id, decision, by, comment).await? {
            self.enqueue(run.id(), OutboxMessage::Decided(id.parse().expect("the store minted it"))).await?;
        }
        Ok(())
    }
}
