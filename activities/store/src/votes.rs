//! Stores one person's approval of a call, or answer to a question, where rules say who has to agree.

use abide_dsl::approver_rule::ApproverRule;
use abide_proto::{
    actor::Actor,
    approvers::ApprovalChange,
    id::{ApprovalId, CallId, Digest},
    question::{Answer, Question},
    run::{Approval, Decision, PolicySource},
};
use abide_rules::approval::{
    ApprovalDecision, ApprovalRequest, EditedCall, source_under_rule,
    tally::{ProposedAnswer, Tally, TallyContext, is_rejection},
};
use serde_json::json;
use sqlx::types::Text;

use crate::{
    Error, Result, Store,
    approvers::TallyUpdate,
    sql,
    transaction::{LockedRun, Tx},
};

/// What has come of a decision on an open approval.
pub(crate) enum VoteOutcome {
    /// The decision settles the approval.
    Decisive,
    /// This approval, which is a new one after an edit, waits for others.
    Pending(ApprovalId),
}

impl Store {
    /// Adds rules to an approval that is open, and keeps those that it has.
    pub async fn add_approver_rules(&self, approval: &Approval, rules: &[ApproverRule]) -> Result<()> {
        let (mut tx, run) = self.begin_on(approval.run).await?;
        let id = approval.id.to_string();
        let context = tx.tally_context(&run).await?;
        let mut tally = tx.tally(&id).await?.unwrap_or_else(|| Tally::new(Vec::new(), context.now));
        if !tx.is_wait_open(&id).await? || !tally.add_rules(rules) {
            return Ok(());
        }
        let update = sql::query("UPDATE approvals SET source = $2 WHERE id = $1").bind(&id);
        update.bind(Text(source_under_rule(approval.source))).defer(tx.db()).await?;
        tx.save_tally(&run, &id, &tally, &context, Some(ApprovalChange::Asked.into())).await?;
        tx.commit().await
    }

    /// Answers a task's question. `shown` is the answer's content as the other approvers get to see it.
    pub async fn answer_as_approver(
        &self,
        question: &Question,
        answer: &Answer,
        by: &Actor,
        shown: String,
    ) -> Result<()> {
        let (mut tx, run) = self.begin_on(question.run).await?;
        let id = question.id.to_string();
        let agrees = !is_rejection(&question.request, answer);
        if let Some((mut tally, context)) = tx.admit_decider(&run, &id, by, agrees).await?
            && agrees
            && tx.is_wait_open(&id).await?
        {
            let is_changed = tally.propose(ProposedAnswer { digest: self.keyed_digest(&json!(answer)), shown });
            let change = if is_changed { ApprovalChange::Edited } else { ApprovalChange::Approved };
            tally.add_vote(by, &context);
            let update = TallyUpdate { change, by: Some(&by.name()), comment: None };
            tx.save_tally(&run, &id, &tally, &context, Some(update)).await?;
            if !tally.is_met(&context) {
                return tx.commit().await;
            }
        }
        self.answer_in(tx, &run, question, answer, &by.name()).await
    }
}

impl Tx<'_> {
    /// Denies whoever may not decide. Returns None if the wait has no rule.
    pub async fn admit_decider(
        &mut self,
        run: &LockedRun,
        wait: &str,
        by: &Actor,
        approves: bool,
    ) -> Result<Option<(Tally, TallyContext)>> {
        let Some(tally) = self.tally(wait).await? else {
            Tally::default().require_approver(by, &TallyContext::default()).map_err(Error::Denied)?;
            return Ok(None);
        };
        let context = self.tally_context(run).await?;
        let admitted =
            if approves { tally.require_vote_counts(by, &context) } else { tally.require_approver(by, &context) };
        admitted.map_err(Error::Denied)?;
        Ok(Some((tally, context)))
    }

    /// Counts an approval. `counted` is from [`Self::admit_decider`], and `edited` is the digest of changed arguments.
    pub async fn count_approval(
        &mut self,
        run: &LockedRun,
        approval: &Approval,
        decision: &ApprovalDecision<'_>,
        counted: Option<(Tally, TallyContext)>,
        edited: Option<&Digest>,
    ) -> Result<VoteOutcome> {
        let edit = edited.zip(decision.edit);
        let (mut tally, context) = match counted {
            Some(counted) => counted,
            None if edit.is_some_and(|(_, edit)| !edit.rules.is_empty()) => {
                let context = self.tally_context(run).await?;
                (Tally::new(Vec::new(), context.now), context)
            }
            None => return Ok(VoteOutcome::Decisive),
        };
        let mut change = ApprovalChange::Approved;
        if edited.is_some() {
            let rules = edit.map_or_else(|| tally.rules.clone(), |(_, edit)| edit.rules.clone());
            tally = tally.restarted(rules);
            change = ApprovalChange::Edited;
        }
        tally.add_vote(decision.by, &context);
        let is_met = tally.is_met(&context);
        let id = match edited {
            Some(arguments) if !is_met => self.ask_about_edit(run, approval, arguments, decision.edit).await?,
            _ => approval.id,
        };
        let update = TallyUpdate { change, by: Some(&decision.by.name()), comment: decision.comment };
        self.save_tally(run, &id.to_string(), &tally, &context, Some(update)).await?;
        if id != approval.id {
            self.announce_wait(run).await?;
        }
        Ok(if is_met { VoteOutcome::Decisive } else { VoteOutcome::Pending(id) })
    }

    /// Puts a new approval in the place of this one, so that nobody who has seen the old arguments approves the new.
    async fn ask_about_edit(
        &mut self,
        run: &LockedRun,
        approval: &Approval,
        arguments: &Digest,
        edit: Option<&EditedCall>,
    ) -> Result<ApprovalId> {
        let id = approval.id.to_string();
        let select = sql::query_as("SELECT step, ordinal, source, fingerprint, binding FROM approvals WHERE id = $1");
        let row: (i64, i64, Text<PolicySource>, Text<Digest>, Text<Digest>) =
            select.bind(&id).fetch_one(self.db()).await?;
        let (step, index, Text(source), Text(fingerprint), Text(binding)) = row;
        self.settle_approval(run, &id, Decision::Withdrawn, "abide", None).await?;
        self.replace_arguments_of_call(run, &id, arguments).await?;

        let message = edit.map_or(&approval.message, |edit| &edit.message).clone();
        let request =
            ApprovalRequest { source: source_under_rule(source), message, fingerprint, binding, rules: Vec::new() };
        let call = CallId { run: run.id(), step: step as u32, index: index as u32 };
        let row = self.call(call).await?;
        self.insert_approval(run, call, &row, &request).await
    }
}
