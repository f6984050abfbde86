//! Answers a person whose decision or answer comes after the approval or the question was closed.
//!
//! It succeeds only if what stands is exactly what the person asked for. Otherwise it is refused with what stands.

use abide_proto::{
    id::Digest,
    question::{Action, Answer, Question},
    run::{Approval, CallOutcome, Decision},
    wording::excerpt,
};
use serde::Deserialize;
use serde_json::Value;
use sqlx::types::Text;

use crate::{Error, Result, Ruling, Store, from_json, sql, timestamp, transaction::Tx};

const MAX_SHOWN_CHARS: usize = 500;

sql::record! {
    /// A closed approval, and what has become of its call.
    pub(crate) struct ClosedApproval {
        decision: Text<Decision>,
        decided_by: String,
        decided_at: i64,
        comment: Option<String>,
        arguments: Text<Digest>,
        outcome: Option<Text<CallOutcome>>,
        is_replaced: bool,
        shown_arguments: Text<Digest>,
    }
}

/// How a late decision differs from what stands.
pub(crate) enum Mismatch {
    Withdrawn,
    OtherDecision,
    OtherArguments,
    AskedAgain,
    NotRun,
    OtherComment,
    TooLateForAll,
}

impl Tx<'_> {
    pub async fn closed_approval(&mut self, approval: &Approval) -> Result<ClosedApproval> {
        // An edit replaces the approval's arguments. The event that announced the approval has those that were shown.
        let select = "SELECT a.decision, a.decided_by, a.decided_at, a.comment, a.arguments, c.outcome,
                             c.approval_id <> a.id AS is_replaced,
                             COALESCE((SELECT e.content FROM events e WHERE e.run_id = a.run_id AND e.kind LIKE $2
                                       ORDER BY e.seq LIMIT 1), a.arguments) AS shown_arguments
                      FROM approvals a JOIN calls c ON c.run_id = a.run_id AND c.step = a.step AND c.ordinal = a.ordinal
                      WHERE a.id = $1";
        let select = sql::query_as(select).bind(Text(approval.id)).bind(format!("%{}%", approval.id));
        select.fetch_one(self.db()).await
    }
}

impl ClosedApproval {
    /// `edited_arguments` is the digest of the ruling's arguments, if it has any.
    pub fn mismatch(&self, ruling: &Ruling<'_>, edited_arguments: Option<&Digest>) -> Option<Mismatch> {
        let wanted_arguments = edited_arguments.unwrap_or(&self.shown_arguments.0);
        let is_approved = self.decision.0 == Decision::Approved;
        let was_not_run =
            matches!(self.outcome.as_deref(), Some(CallOutcome::NotRun | CallOutcome::Skipped | CallOutcome::Rejected));
        if self.decision.0 == Decision::Withdrawn {
            Some(Mismatch::Withdrawn)
        } else if self.is_replaced {
            Some(Mismatch::AskedAgain)
        } else if self.decision.0 != ruling.decision {
            Some(Mismatch::OtherDecision)
        } else if *wanted_arguments != self.arguments.0 {
            Some(Mismatch::OtherArguments)
        } else if is_approved && was_not_run {
            Some(Mismatch::NotRun)
        } else if ruling.comment.is_some() && ruling.comment != self.comment.as_deref() {
            Some(Mismatch::OtherComment)
        } else {
            None
        }
    }
}

/// The part of a task's record that names its output.
#[derive(Deserialize)]
struct TaskRecord {
    output: Option<Digest>,
}

impl Store {
    /// Says what stands in place of a late decision.
    pub(crate) async fn explain_decision(&self, closed: &ClosedApproval, mismatch: Mismatch) -> Result<String> {
        let at = format!("{:.0}", timestamp(closed.decided_at));
        let mut stands = format!("this call was already {} by {} at {at}", closed.decision.0, closed.decided_by);
        if closed.arguments.0 != closed.shown_arguments.0 || matches!(mismatch, Mismatch::OtherArguments) {
            let arguments: Value = self.content(&closed.arguments).await?;
            stands += &format!(", with other arguments: {}", excerpt(&arguments.to_string(), MAX_SHOWN_CHARS));
        }
        Ok(match mismatch {
            Mismatch::Withdrawn => format!(
                "this approval was withdrawn at {at}, since its run was stopped or its call changed; `abide inbox` has the open ones"
            ),
            Mismatch::OtherDecision | Mismatch::OtherArguments => format!("{stands}, and the first decision stands"),
            Mismatch::AskedAgain => format!(
                "{stands}, but the call has changed since, so another approval decides it; `abide inbox` has the open ones"
            ),
            Mismatch::NotRun => format!("{stands}, but it was not run; its run's log says why"),
            Mismatch::OtherComment => format!("{stands}, so your comment was not passed on"),
            Mismatch::TooLateForAll => format!("{stands}, and its run has ended, so no other call was approved"),
        })
    }

    /// For a question that is closed. Succeeds if it was closed with this very answer.
    pub(crate) async fn check_late_answer(&self, question: &Question, answer: &Answer) -> Result<()> {
        let first = self.answer_to(question.id).await?.unwrap_or(Action::Cancel.into());
        if first == *answer {
            return Ok(());
        }
        let (by, at) = self.answerer(question.id).await?;
        let at = format!("{at:.0}");
        let stands = match first.action {
            Action::Cancel if question.is_a_tasks() => {
                let outcome = outcome_clause(self.task_output(question).await?.as_ref());
                format!("this question was withdrawn at {at}, since its task ended without an answer{outcome}")
            }
            Action::Cancel => {
                format!(
                    "this question was withdrawn at {at}, since its call has ended; `abide inbox` has the open ones"
                )
            }
            Action::Decline => {
                format!("this question was already declined by {by} at {at}, and the first answer stands")
            }
            Action::Accept => {
                // What a person tells a server is for that server alone. A task's outcome is part of its run's record.
                let outcome =
                    if question.is_a_tasks() { outcome_clause(first.content.as_ref()) } else { String::new() };
                format!("this question was already answered by {by} at {at}{outcome}, and the first answer stands")
            }
        };
        Err(Error::Refused(stands))
    }

    /// The output of the task that asked the question, if that task has completed.
    async fn task_output(&self, question: &Question) -> Result<Option<Value>> {
        let select = "SELECT record FROM tasks WHERE run_id = $1 AND question_id = $2 AND state = 'completed'";
        let select = sql::query_scalar(select).bind(Text(question.run)).bind(Text(question.id));
        let record: Option<String> = select.fetch_optional(&self.db.read).await?;
        let record: Option<TaskRecord> = record.map(from_json).transpose()?;
        match record.and_then(|record| record.output) {
            Some(output) => Ok(Some(self.content(&output).await?)),
            None => Ok(None),
        }
    }
}

fn outcome_clause(fields: Option<&Value>) -> String {
    match fields.and_then(|fields| fields["outcome"].as_str()) {
        Some(outcome) => format!(", with the outcome `{}`", excerpt(outcome, MAX_SHOWN_CHARS)),
        None => String::new(),
    }
}
