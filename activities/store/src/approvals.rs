//! Questions to a person about calls, and their decisions.

use abide_proto::{
    event::EventKind,
    id::{ApprovalId, CallId, Digest, RunId},
    run::{Approval, Decision, Source},
};
use sqlx::types::Text;

use crate::{
    Error, Letter, Result, Store,
    engine::Db,
    mint, only, prefix_range, timestamp,
    transaction::{LockedRun, Tx},
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Question {
    pub source: Source,
    pub message: String,
    /// A digest of all that an approval would be good for.
    pub binding: Digest,
}

/// An approval as the gate sees it.
#[derive(Clone, Debug)]
pub struct Asked {
    pub id: ApprovalId,
    pub binding: Digest,
    pub decision: Option<Decision>,
    pub comment: Option<String>,
}

impl Asked {
    pub(crate) async fn load<'e>(db: impl sqlx::Executor<'e, Database = Db>, id: &str) -> Result<Self> {
        let select = sqlx::query_as("SELECT id, binding, decision, comment FROM approvals WHERE id = $1").bind(id);
        let (Text(id), Text(binding), decision, comment): (_, _, Option<Text<Decision>>, _) =
            select.fetch_one(db).await?;
        Ok(Self { id, binding, decision: decision.map(|decision| decision.0), comment })
    }
}

#[derive(sqlx::FromRow)]
struct Row {
    id: Text<ApprovalId>,
    run_id: Text<RunId>,
    agent: String,
    server: String,
    tool: String,
    arguments: Text<Digest>,
    source: Text<Source>,
    message: String,
    asked_at: i64,
}

macro_rules! approvals_where {
    ($condition:literal) => {
        concat!(
            "SELECT a.id, a.run_id, r.agent, c.server, c.tool, c.arguments, a.source, a.message, a.asked_at
             FROM approvals a JOIN runs r ON r.id = a.run_id
             JOIN calls c ON c.run_id = a.run_id AND c.step = a.step AND c.ordinal = a.ordinal
             WHERE ",
            $condition,
            " ORDER BY a.asked_at, a.ordinal LIMIT 1000"
        )
    };
}

impl Store {
    /// The oldest 1,000 approvals that are open.
    pub async fn inbox(&self, org: &str) -> Result<Vec<Approval>> {
        self.approvals(approvals_where!("a.org = $1 AND a.decision IS NULL"), org).await
    }

    pub(crate) async fn open_approvals(&self, run: RunId) -> Result<Vec<Approval>> {
        self.approvals(approvals_where!("a.run_id = $1 AND a.decision IS NULL"), &run.to_string()).await
    }

    pub async fn find_approval(&self, org: &str, prefix: &str) -> Result<Approval> {
        let (from, to) = prefix_range(prefix);
        let select = sqlx::query_scalar("SELECT id FROM approvals WHERE id >= $1 AND id < $2 AND org = $3 LIMIT 2");
        let id: ApprovalId =
            only("approval", prefix, select.bind(from).bind(to).bind(org).fetch_all(&self.db.read).await?)?;
        Ok(self.approvals(approvals_where!("a.id = $1"), &id.to_string()).await?.remove(0))
    }

    /// Opens an approval for a call, unless it has one for the same binding. None if the call has its result.
    pub async fn ask(&self, call: CallId, question: &Question) -> Result<Option<ApprovalId>> {
        let (mut tx, run) = self.begin_on(call.run).await?;
        run.may_go_on()?;
        let approval = tx.ask(&run, call, question).await?;
        tx.commit().await?;
        Ok(approval)
    }

    /// The first decision stands. The same one again succeeds, and another is refused.
    pub async fn decide(&self, approval: &Approval, decision: Decision, by: &str, comment: Option<&str>) -> Result<()> {
        let (mut tx, run) = self.begin_on(approval.run).await?;
        let id = approval.id.to_string();
        if tx.close_approval(&run, &id, decision, by, comment).await? {
            tx.post(run.id(), Letter::Decided(approval.id)).await?;
            return tx.commit().await;
        }
        let select = sqlx::query_as("SELECT decision, decided_by, decided_at FROM approvals WHERE id = $1");
        let (Text(first), by, at): (Text<Decision>, String, i64) = select.bind(&id).fetch_one(tx.db()).await?;
        let at = format!("{:.0}", timestamp(at));
        match first {
            first if first == decision => Ok(()),
            Decision::Withdrawn => Err(Error::Refused(format!(
                "this approval was withdrawn at {at}, since its run was stopped or its call changed; `abide inbox` has the open ones"
            ))),
            first => Err(Error::Refused(format!(
                "this call was already {first} by {by} at {at}, and the first decision stands"
            ))),
        }
    }

    async fn approvals(&self, select: &'static str, key: &str) -> Result<Vec<Approval>> {
        let mut approvals = Vec::new();
        for row in sqlx::query_as::<_, Row>(select).bind(key).fetch_all(&self.db.read).await? {
            approvals.push(Approval {
                id: row.id.0,
                run: row.run_id.0,
                agent: row.agent,
                server: row.server,
                tool: row.tool,
                arguments: self.content(&row.arguments).await?,
                source: row.source.0,
                message: row.message,
                asked_at: timestamp(row.asked_at),
            });
        }
        Ok(approvals)
    }
}

impl Tx<'_> {
    pub async fn ask(&mut self, run: &LockedRun, call: CallId, question: &Question) -> Result<Option<ApprovalId>> {
        let row = self.call(call).await?;
        if row.is_settled() {
            return Ok(None);
        }
        if let Some(earlier) = &row.approval_id {
            let asked = Asked::load(self.db(), earlier).await?;
            if asked.binding == question.binding && asked.decision != Some(Decision::Withdrawn) {
                return Ok(Some(asked.id));
            }
            self.close_approval(run, earlier, Decision::Withdrawn, "abide", None).await?;
        }
        let id: ApprovalId = mint();
        let (run_id, step, index) = (Text(call.run), i64::from(call.step), i64::from(call.index));
        sqlx::query(
            "INSERT INTO approvals (id, org, run_id, step, ordinal, binding, source, message, asked_at)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, (SELECT now FROM clock))",
        )
        .bind(Text(id))
        .bind(&run.org)
        .bind(run_id)
        .bind(step)
        .bind(index)
        .bind(Text(&question.binding))
        .bind(Text(question.source))
        .bind(&question.message)
        .execute(self.db())
        .await?;
        let update = sqlx::query("UPDATE calls SET approval_id = $4 WHERE run_id = $1 AND step = $2 AND ordinal = $3");
        update.bind(run_id).bind(step).bind(index).bind(Text(id)).execute(self.db()).await?;
        let (source, message) = (question.source, question.message.clone());
        self.log(
            run,
            EventKind::ApprovalRequested { call: row.name(), approval: id, source, message },
            Some(&row.arguments),
        )
        .await?;
        self.refresh_waiting(run).await?;
        Ok(Some(id))
    }

    /// False if it was closed before.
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
        let closed: Option<(Text<ApprovalId>, i64, i64)> = sqlx::query_as(close)
            .bind(id)
            .bind(Text(decision))
            .bind(by)
            .bind(comment)
            .fetch_optional(self.db())
            .await?;
        let Some((Text(approval), step, index)) = closed else { return Ok(false) };
        let call = self.call(CallId { run: run.id(), step: step as u32, index: index as u32 }).await?.name();
        let (by, comment) = (by.to_owned(), comment.map(str::to_owned));
        self.log(run, EventKind::ApprovalDecided { call, approval, decision, by, comment }, None).await?;
        self.refresh_waiting(run).await?;
        Ok(true)
    }

    pub async fn withdraw_approvals(&mut self, run: &LockedRun) -> Result<()> {
        let select =
            sqlx::query_scalar("SELECT id FROM approvals WHERE run_id = $1 AND decision IS NULL ORDER BY ordinal");
        let open: Vec<String> = select.bind(Text(run.id())).fetch_all(self.db()).await?;
        for id in open {
            self.close_approval(run, &id, Decision::Withdrawn, "abide", None).await?;
        }
        Ok(())
    }

    /// A run is waiting exactly while it has an open approval.
    async fn refresh_waiting(&mut self, run: &LockedRun) -> Result<()> {
        let update =
            "UPDATE runs SET state = CASE WHEN EXISTS (SELECT 1 FROM approvals WHERE run_id = $1 AND decision IS NULL)
                                                   THEN 'waiting' ELSE 'running' END
                      WHERE id = $1 AND ended_at IS NULL";
        sqlx::query(update).bind(Text(run.id())).execute(self.db()).await?;
        Ok(())
    }
}
