//! Stores who may decide a wait, and who has approved it. [`abide_rules::approval::tally`] has the rules.
//!
//! Only an approval or a question with a rule for its approvers has a tally. It changes under its run's lock.

use std::collections::BTreeSet;

use abide_documents::{Document, Spec};
use abide_dsl::approver_rule::ApproverRule;
use abide_proto::{
    actor::{Actor, Staff},
    approvers::{ApprovalChange, ApprovalProgress},
    event::EventKind,
    id::RunId,
};
use abide_rules::approval::tally::{Deciders, Tally, TallyContext, rule_in_form};
use sqlx::types::Text;

use crate::{
    Result, Store, from_json,
    ownership::ownership,
    queue::skip_failure,
    sql,
    sql::{Query, Row},
    to_json,
    tokens::other_names,
    transaction::{LockedRun, Tx},
};

/// A change of a tally, as the run's log has it.
#[derive(Clone, Copy)]
pub(crate) struct TallyUpdate<'a> {
    pub change: ApprovalChange,
    pub by: Option<&'a str>,
    pub comment: Option<&'a str>,
}

impl From<ApprovalChange> for TallyUpdate<'_> {
    fn from(change: ApprovalChange) -> Self {
        Self { change, by: None, comment: None }
    }
}

/// Reads the column `progress`. Nothing is missing from a wait that is over.
pub(crate) fn read_progress(json: Option<String>, is_open: bool) -> Result<Option<ApprovalProgress>> {
    let mut progress: Option<ApprovalProgress> = json.map(from_json).transpose()?;
    if !is_open && let Some(progress) = &mut progress {
        progress.missing.clear();
    }
    Ok(progress)
}

/// Appends the condition that a wait has no rule, or that the person with these keys can still help to meet one.
///
/// `wait` is the statement's name for the wait's id. The keys are from [`abide_rules::approval::tally::keys_of`].
pub(crate) fn push_may_decide<R: Row, T>(
    select: Query<R, T>,
    wait: &'static str,
    keys: &BTreeSet<String>,
) -> Query<R, T> {
    let mut select = select.push(" AND (NOT EXISTS (SELECT 1 FROM approval_tallies WHERE wait_id = ").push(wait);
    select = select.push(") OR EXISTS (SELECT 1 FROM wait_deciders WHERE wait_id = ").push(wait);
    select = select.push(" AND decider IN (''");
    for key in keys {
        select = select.push_bind(", ", key);
    }
    select.push(") GROUP BY rule_number HAVING MAX(CASE WHEN is_barred THEN 1 ELSE 0 END) = 0))")
}

impl Store {
    /// Whether a rule of this approval or question asks the run's end user, or has asked them.
    pub async fn is_confirmed_by_end_user(&self, wait: &str) -> Result<bool> {
        let tally = stored_tally((&self.db.read).into(), wait).await?;
        Ok(tally.is_some_and(|tally| tally.rules.iter().any(|rule| rule.confirmed_by_end_user)))
    }

    /// Reminds and widens where that is due. The waits are picked at random, so that those which keep failing hide no others.
    pub async fn review_due_tallies(&self) -> Result<()> {
        let select = "SELECT run_id, wait_id FROM approval_tallies WHERE due_at <= (SELECT now FROM clock) ORDER BY random() LIMIT 100";
        let due: Vec<(Text<RunId>, String)> = sql::query_as(select).fetch_all(&self.db.read).await?;
        for (Text(run), wait) in due {
            skip_failure(run, "remind the approvers", self.review_tally(run, &wait).await)?;
        }
        Ok(())
    }

    async fn review_tally(&self, run: RunId, wait: &str) -> Result<()> {
        let (mut tx, run) = self.begin_on(run).await?;
        let select = "UPDATE approval_tallies SET due_at = NULL WHERE wait_id = $1 RETURNING progress";
        let shown: Option<Option<String>> = sql::query_scalar(select).bind(wait).fetch_optional(tx.db()).await?;
        if tx.is_wait_open(wait).await?
            && let Some(mut tally) = tx.tally(wait).await?
        {
            let context = tx.tally_context(&run).await?;
            let announcement = tally.take_announcement(&context);
            let has_changed = shown.flatten().is_some_and(|shown| shown != to_json(&tally.progress(&context)));
            let change = announcement.or(has_changed.then_some(ApprovalChange::Asked));
            tx.save_tally(&run, wait, &tally, &context, change.map(TallyUpdate::from)).await?;
            if announcement.is_some() {
                tx.remind_of_tree(run.id()).await?;
            }
        }
        tx.commit().await
    }
}

async fn stored_tally(db: sql::QueryTarget<'_>, wait: &str) -> Result<Option<Tally>> {
    let select = sql::query_scalar("SELECT tally FROM approval_tallies WHERE wait_id = $1").bind(wait);
    let json: Option<Option<String>> = select.fetch_optional(db).await?;
    json.flatten().map(from_json).transpose()
}

impl Tx<'_> {
    /// Returns None if the wait has no rule.
    pub async fn tally(&mut self, wait: &str) -> Result<Option<Tally>> {
        if let Some(tally) = stored_tally(self.db(), wait).await? {
            return Ok(Some(tally));
        }
        let select = sql::query_as("SELECT request, asked_at FROM questions WHERE id = $1").bind(wait);
        let question: Option<(String, i64)> = select.fetch_optional(self.db()).await?;
        let Some((request, asked_at)) = question else { return Ok(None) };
        Ok(rule_in_form(&from_json(request)?).map(|rule| Tally::new(vec![rule], asked_at)))
    }

    pub async fn is_wait_open(&mut self, wait: &str) -> Result<bool> {
        let select = "SELECT 1 FROM approvals WHERE id = $1 AND decision IS NULL
                      UNION ALL SELECT 1 FROM questions WHERE id = $1 AND answer IS NULL";
        Ok(sql::query(select).bind(wait).fetch_optional(self.db()).await?.is_some())
    }

    pub async fn tally_context(&mut self, run: &LockedRun) -> Result<TallyContext> {
        let mut requesters = Vec::new();
        let mut names = self.requesters(run.id()).await?;
        names.sort();
        for name in names {
            let other_names = other_names(self.db(), &run.org, &name).await?;
            requesters.push(Actor::Staff(Staff { name, other_names, groups: BTreeSet::new() }));
        }
        let end_user = ownership(self.db(), run.id()).await?.end_user().map(str::to_owned);
        Ok(TallyContext { requesters, end_user, now: self.now().await? })
    }

    /// Gives a wait that has just begun its rules.
    pub async fn open_tally(&mut self, run: &LockedRun, wait: &str, rules: Vec<ApproverRule>) -> Result<()> {
        let context = self.tally_context(run).await?;
        let tally = Tally::new(rules, context.now);
        self.save_tally(run, wait, &tally, &context, Some(ApprovalChange::Asked.into())).await
    }

    /// Stores the tally with all that is derived from it, and logs the update.
    pub async fn save_tally(
        &mut self,
        run: &LockedRun,
        wait: &str,
        tally: &Tally,
        context: &TallyContext,
        update: Option<TallyUpdate<'_>>,
    ) -> Result<()> {
        let progress = tally.progress(context);
        let upsert =
            "INSERT INTO approval_tallies (wait_id, run_id, tally, progress, due_at) VALUES ($1, $2, $3, $4, $5)
                      ON CONFLICT (wait_id) DO UPDATE SET tally = $3, progress = $4, due_at = $5";
        let upsert = sql::query(upsert).bind(wait).bind(Text(run.id())).bind(to_json(tally)).bind(to_json(&progress));
        upsert.bind(tally.next_announcement(context)).defer(self.db()).await?;

        sql::query("DELETE FROM wait_deciders WHERE wait_id = $1").bind(wait).defer(self.db()).await?;
        for (rule_number, Deciders { admitted, barred }) in (0_i64..).zip(tally.deciders(context)) {
            for decider in admitted.union(&barred) {
                let insert =
                    sql::query("INSERT INTO wait_deciders VALUES ($1, $2, $3, $4)").bind(wait).bind(rule_number);
                insert.bind(decider).bind(barred.contains(decider)).defer(self.db()).await?;
            }
        }

        Box::pin(self.update_inbox_for(run, wait)).await?;

        let Some(TallyUpdate { change, by, comment }) = update else { return Ok(()) };
        match change {
            ApprovalChange::Reminded | ApprovalChange::Widened => self.remind_in_slack(wait).await?,
            _ => self.update_approval_posts(wait).await?,
        }
        let updated = EventKind::ApprovalUpdated {
            wait: wait.parse().expect("the store minted it"),
            change,
            by: by.map(str::to_owned),
            comment: comment.map(str::to_owned),
            progress,
        };
        self.log(run, updated, None).await?;
        // A run shows its descendants' waits, so its followers have to read it again.
        if run.parent_id.is_some() {
            let select = sql::query_scalar("SELECT ancestor_id FROM ancestors WHERE run_id = $1 AND ancestor_id <> $1");
            let ancestors: Vec<Text<RunId>> = select.bind(Text(run.id())).fetch_all(self.db()).await?;
            self.changed.extend(ancestors.into_iter().map(|ancestor| ancestor.0));
        }
        Ok(())
    }

    /// Has the tallies of a tree reviewed, since it has a new requester.
    pub async fn outdate_tallies(&mut self, run: RunId) -> Result<()> {
        let update = "UPDATE approval_tallies SET due_at = 0 WHERE run_id IN (
                          SELECT a.run_id FROM runs r JOIN ancestors a ON a.ancestor_id = r.root_id WHERE r.id = $1)";
        sql::query(update).bind(Text(run)).defer(self.db()).await
    }

    /// Keeps a copy of a server's or a toolset's rules for approvers, which the gate reads for every call.
    pub async fn save_approver_pins(&mut self, resource: &str, org: &str, document: &Document) -> Result<()> {
        let pins = match &document.spec {
            Spec::McpServer(server) => &server.pinned_tool_approvals,
            Spec::Toolset(toolset) => &toolset.pinned_tool_approvals,
            _ => return Ok(()),
        };
        sql::query("DELETE FROM approver_pins WHERE resource_id = $1").bind(resource).defer(self.db()).await?;
        let pins: Vec<_> = pins.iter().filter(|pin| pin.rule.is_set()).collect();
        if pins.is_empty() {
            return Ok(());
        }
        let insert = sql::query("INSERT INTO approver_pins VALUES ($1, $2, $3, $4)").bind(resource).bind(org);
        insert.bind(&document.metadata.slug).bind(to_json(&pins)).defer(self.db()).await
    }
}
