//! Handles a decision or an answer that comes after the approval or the question was closed.
//!
//! It succeeds only if what is in effect is exactly what the person asked for. Otherwise they are told what is in effect.

use abide_proto::{
    id::Digest,
    question::{Action, Answer, Question},
    run::{CallOutcome, Decision},
    wording::excerpt,
};
use jiff::Timestamp;
use serde_json::Value;

use super::ApprovalDecision;

const MAX_SHOWN_CHARS: usize = 500;

/// A closed approval, and what has become of its call and its run.
#[derive(Clone)]
pub struct ClosedApproval {
    pub decision: Decision,
    pub decided_by: String,
    pub decided_at: Timestamp,
    pub comment: Option<String>,
    /// The arguments that were decided on. They differ from `shown_arguments` after an edit.
    pub arguments: Digest,
    pub shown_arguments: Digest,
    pub outcome: Option<CallOutcome>,
    /// Whether the call has changed since, and so has a newer approval.
    pub is_replaced: bool,
    /// Whether a blanket approval has been given for the call's tool.
    pub has_blanket_approval: bool,
    pub is_run_stopping: bool,
}

/// What a late decision leads to.
#[derive(Debug, PartialEq, Eq)]
pub enum LateDecision {
    AlreadyInEffect,
    /// It equals the first decision, except that it adds a blanket approval.
    AddsBlanketApproval,
    Refused(Mismatch),
}

/// How a late decision differs from what is in effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mismatch {
    Withdrawn,
    OtherDecision,
    OtherArguments,
    AskedAgain,
    NotRun,
    OtherComment,
    TooLateForAll,
}

impl ClosedApproval {
    /// `edited_arguments` is the digest of the late decision's arguments, if it has any.
    pub fn compare(&self, late: &ApprovalDecision<'_>, edited_arguments: Option<&Digest>) -> LateDecision {
        use LateDecision::{AddsBlanketApproval, AlreadyInEffect, Refused};
        let wanted_arguments = edited_arguments.unwrap_or(&self.shown_arguments);
        let was_not_run =
            matches!(self.outcome, Some(CallOutcome::NotRun | CallOutcome::Skipped | CallOutcome::Rejected));
        if self.decision == Decision::Withdrawn {
            Refused(Mismatch::Withdrawn)
        } else if self.is_replaced {
            Refused(Mismatch::AskedAgain)
        } else if self.decision != late.decision {
            Refused(Mismatch::OtherDecision)
        } else if *wanted_arguments != self.arguments {
            Refused(Mismatch::OtherArguments)
        } else if self.decision == Decision::Approved && was_not_run {
            Refused(Mismatch::NotRun)
        } else if late.comment.is_some() && late.comment != self.comment.as_deref() {
            Refused(Mismatch::OtherComment)
        } else if !late.grants_blanket_approval || self.has_blanket_approval {
            // A second blanket approval would extend the first to tools that have changed since.
            AlreadyInEffect
        } else if self.is_run_stopping {
            Refused(Mismatch::TooLateForAll)
        } else {
            AddsBlanketApproval
        }
    }

    /// Says what is in effect in place of a late decision. `arguments` are those that were decided on.
    pub fn explain(&self, mismatch: Mismatch, arguments: &Value) -> String {
        let at = format!("{:.0}", self.decided_at);
        let mut first = format!("this call was already {} by {} at {at}", self.decision, self.decided_by);
        if self.arguments != self.shown_arguments || mismatch == Mismatch::OtherArguments {
            first += &format!(", with other arguments: {}", excerpt(&arguments.to_string(), MAX_SHOWN_CHARS));
        }
        match mismatch {
            Mismatch::Withdrawn => format!(
                "this approval was withdrawn at {at}, since its run was stopped or its call changed; `abide inbox` has the open ones"
            ),
            Mismatch::OtherDecision | Mismatch::OtherArguments => format!("{first}, and the first decision stands"),
            Mismatch::AskedAgain => format!(
                "{first}, but the call has changed since, so another approval decides it; `abide inbox` has the open ones"
            ),
            Mismatch::NotRun => format!("{first}, but it was not run; its run's log says why"),
            Mismatch::OtherComment => format!("{first}, so your comment was not passed on"),
            Mismatch::TooLateForAll => format!("{first}, and its run has ended, so no other call was approved"),
        }
    }
}

/// How a question was closed.
pub struct ClosedQuestion {
    pub answer: Answer,
    pub answered_by: String,
    pub answered_at: Timestamp,
    /// The output of the workflow task that asked it, if that task has completed.
    pub task_output: Option<Value>,
}

impl ClosedQuestion {
    /// Succeeds if the question was closed with this very answer. The error says what is in effect.
    pub fn check_late_answer(&self, question: &Question, late: &Answer) -> Result<(), String> {
        if self.answer == *late {
            return Ok(());
        }
        let by = &self.answered_by;
        let at = format!("{:.0}", self.answered_at);
        Err(match self.answer.action {
            Action::Cancel if question.is_from_task() => {
                let outcome = outcome_clause(self.task_output.as_ref());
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
                // What a person tells a server is for that server alone. A task's outcome is part of its run's log.
                let outcome =
                    if question.is_from_task() { outcome_clause(self.answer.content.as_ref()) } else { String::new() };
                format!("this question was already answered by {by} at {at}{outcome}, and the first answer stands")
            }
        })
    }
}

fn outcome_clause(fields: Option<&Value>) -> String {
    match fields.and_then(|fields| fields["outcome"].as_str()) {
        Some(outcome) => format!(", with the outcome `{}`", excerpt(outcome, MAX_SHOWN_CHARS)),
        None => String::new(),
    }
}

#[cfg(test)]
mod tests {
    use abide_proto::question::Request;
    use serde_json::json;
    use uuid::Uuid;

    use super::{LateDecision::*, *};

    const APPROVE: ApprovalDecision<'static> = ApprovalDecision {
        decision: Decision::Approved,
        by: &abide_proto::actor::Actor::EndUser(String::new()),
        edit: None,
        comment: None,
        arguments: None,
        grants_blanket_approval: false,
    };

    fn approved() -> ClosedApproval {
        ClosedApproval {
            decision: Decision::Approved,
            decided_by: "ada".into(),
            decided_at: Timestamp::UNIX_EPOCH,
            comment: None,
            arguments: Digest::of_bytes(b"shown"),
            shown_arguments: Digest::of_bytes(b"shown"),
            outcome: Some(CallOutcome::Ok),
            is_replaced: false,
            has_blanket_approval: false,
            is_run_stopping: false,
        }
    }

    #[test]
    fn a_late_decision_succeeds_only_if_all_of_it_is_in_effect() {
        assert_eq!(approved().compare(&APPROVE, None), AlreadyInEffect);
        let cases = [
            (ClosedApproval { decision: Decision::Withdrawn, ..approved() }, APPROVE, Mismatch::Withdrawn),
            (ClosedApproval { is_replaced: true, ..approved() }, APPROVE, Mismatch::AskedAgain),
            (ClosedApproval { outcome: Some(CallOutcome::NotRun), ..approved() }, APPROVE, Mismatch::NotRun),
            (approved(), ApprovalDecision { decision: Decision::Rejected, ..APPROVE }, Mismatch::OtherDecision),
            (approved(), ApprovalDecision { comment: Some("fine"), ..APPROVE }, Mismatch::OtherComment),
        ];
        for (closed, late, mismatch) in cases {
            assert_eq!(closed.compare(&late, None), Refused(mismatch));
        }
    }

    #[test]
    fn after_an_edit_only_the_same_edit_succeeds() {
        let edit = Digest::of_bytes(b"edited");
        let edited = ClosedApproval { arguments: edit.clone(), ..approved() };
        assert_eq!(edited.compare(&APPROVE, Some(&edit)), AlreadyInEffect);
        assert_eq!(edited.compare(&APPROVE, None), Refused(Mismatch::OtherArguments));
        assert_eq!(approved().compare(&APPROVE, Some(&edit)), Refused(Mismatch::OtherArguments));
        assert!(
            edited.explain(Mismatch::OtherArguments, &json!({"n": 2})).contains(r#"with other arguments: {"n":2}"#)
        );
    }

    #[test]
    fn a_late_blanket_approval_is_given_once_and_only_while_the_run_goes_on() {
        let approve_all = ApprovalDecision { grants_blanket_approval: true, ..APPROVE };
        assert_eq!(approved().compare(&approve_all, None), AddsBlanketApproval);
        let given = ClosedApproval { has_blanket_approval: true, ..approved() };
        assert_eq!(given.compare(&approve_all, None), AlreadyInEffect);
        let ended = ClosedApproval { is_run_stopping: true, ..approved() };
        assert_eq!(ended.compare(&approve_all, None), Refused(Mismatch::TooLateForAll));
    }

    #[test]
    fn a_late_answer_is_shown_a_tasks_outcome_but_not_what_a_server_was_told() {
        let question = |server: String| Question {
            for_staff: false,
            progress: None,
            id: Uuid::nil().into(),
            run: Uuid::nil().into(),
            agent: "clerk".into(),
            path: "clerk".into(),
            server,
            request: Request::Form { message: "Pay?".into(), schema: json!({}) },
            asked_at: Timestamp::UNIX_EPOCH,
        };
        let closed = ClosedQuestion {
            answer: Answer { action: Action::Accept, content: Some(json!({"outcome": "pay"})) },
            answered_by: "ada".into(),
            answered_at: Timestamp::UNIX_EPOCH,
            task_output: None,
        };
        let refusal = |server| closed.check_late_answer(&question(server), &Action::Decline.into()).unwrap_err();
        assert!(refusal(Question::asker_for("review")).contains("`pay`"));
        assert!(!refusal("shop".into()).contains("`pay`"));
        assert_eq!(closed.check_late_answer(&question("shop".into()), &closed.answer), Ok(()));
    }
}
