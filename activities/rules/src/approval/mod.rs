//! Which calls need a person's approval, and what a person's decision covers.
//!
//! - [`policy`] has the layers of rules, and their order.
//! - [`gate`] applies them to one call, and words the question.
//! - [`tally`] counts people's approvals, where a rule says who may approve.
//! - [`roster`] tells whether enough people could meet such a rule.
//! - [`late`] handles a decision or an answer that comes after the first.
//!
//! A person who chooses "approve all" gives a blanket approval. It covers one server, or one category of built-in tools,
//! for the rest of the run.

pub mod gate;
pub mod late;
pub mod policy;
pub mod roster;
pub mod tally;

use abide_documents::{ToolPin, builtin::blanket_approval_scope};
use abide_dsl::approver_rule::ApproverRule;
use abide_proto::{
    actor::Actor,
    id::{ApprovalId, Digest},
    run::{Decision, PolicySource},
};
use policy::overrules;
use serde_json::Value;

/// What a person is asked to approve.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ApprovalRequest {
    pub source: PolicySource,
    pub message: String,
    /// The digest of the tool's definition.
    pub fingerprint: Digest,
    /// A digest of everything that an approval is valid for, except the arguments.
    pub binding: Digest,
    /// Who has to approve. With no rule, any one member of staff is enough.
    pub rules: Vec<ApproverRule>,
}

/// What a call needs whose arguments a person has changed.
#[derive(Clone, Debug, Default)]
pub struct EditedCall {
    pub rules: Vec<ApproverRule>,
    /// What to ask the other approvers.
    pub message: String,
}

/// A person's decision on an approval.
#[derive(Clone, Copy)]
pub struct ApprovalDecision<'a> {
    pub decision: Decision,
    pub by: &'a Actor,
    pub comment: Option<&'a str>,
    /// The arguments to run in place of the model's.
    pub arguments: Option<&'a Value>,
    /// What the rules make of those arguments.
    pub edit: Option<&'a EditedCall>,
    /// Whether the person also gives a blanket approval.
    pub grants_blanket_approval: bool,
}

/// A stored approval, which is open or decided.
#[derive(Clone, Debug)]
pub struct StoredApproval {
    pub id: ApprovalId,
    pub arguments: Digest,
    pub binding: Digest,
    pub decision: Option<Decision>,
    pub comment: Option<String>,
    pub timed_out: bool,
    /// It is approved only once all of these are met.
    pub rules: Vec<ApproverRule>,
}

impl StoredApproval {
    /// Whether this approval already puts the question, so that no new one is needed.
    pub fn asks(&self, gating: &ApprovalRequest) -> bool {
        self.covers(gating) && self.decision != Some(Decision::Withdrawn)
    }

    pub fn approves(&self, gating: &ApprovalRequest) -> bool {
        self.covers(gating) && self.decision == Some(Decision::Approved)
    }

    fn covers(&self, gating: &ApprovalRequest) -> bool {
        self.binding == gating.binding && gating.rules.iter().all(|rule| self.rules.contains(rule))
    }
}

/// What people have approved in a run that bears on one tool. The times are in milliseconds.
#[derive(Clone, Debug, Default)]
pub struct PriorApprovals {
    pub blanket_approval_at: Option<i64>,
    /// The approved calls of the tool's current definition: each layer that gated one, with the time when it first did.
    pub first_asked_at: Vec<(PolicySource, i64)>,
    /// The pins with a rule for approvers that the tool's server has today. They hold beside those that the run froze.
    pub todays_pins: Vec<ToolPin>,
}

impl PriorApprovals {
    /// When a person was first shown the current definition as a change, in a call that they approved.
    fn change_shown_at(&self) -> Option<i64> {
        let showing_change = self.first_asked_at.iter().filter(|(source, _)| !overrules(PolicySource::Drift, *source));
        showing_change.map(|(_, asked_at)| *asked_at).min()
    }
}

/// Whether a new blanket approval for `scope` also approves a call that `source` has already gated.
///
/// It does not where the person has something new to consider, which is so for the layers that overrule it.
pub fn blanket_approval_covers(scope: &str, server: &str, tool: &str, source: PolicySource) -> bool {
    blanket_approval_scope(server, tool) == scope && !overrules(source, PolicySource::BlanketApproval)
}

/// Returns the source of an open approval that has got a rule for its approvers.
pub fn source_under_rule(source: PolicySource) -> PolicySource {
    if overrules(source, PolicySource::Approvers) { source } else { PolicySource::Approvers }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_blanket_approval_covers_one_server_or_one_category() {
        let covers = |scope, server, tool| blanket_approval_covers(scope, server, tool, PolicySource::Pinned);
        assert!(covers("shop", "shop", "refund"));
        assert!(!covers("shop", "till", "refund"));

        let file_writes = blanket_approval_scope("", "write_file");
        assert!(covers(file_writes, "", "edit_file"));
        assert!(!covers(file_writes, "", "delete_file"));
    }

    #[test]
    fn a_blanket_approval_leaves_open_what_is_new_to_the_person() {
        use PolicySource::*;
        for source in [Unclassified, Classifier, Annotation, Builtin, Workflow, Pinned, Override] {
            assert!(blanket_approval_covers("shop", "shop", "charge", source), "{source}");
        }
        for source in [Access, Drift, Approvers, UnknownOutcome] {
            assert!(!blanket_approval_covers("shop", "shop", "charge", source), "{source}");
        }
    }

    #[test]
    fn a_change_counts_as_shown_from_the_first_question_that_was_about_it() {
        let mut prior = PriorApprovals::default();
        prior.first_asked_at.extend([(PolicySource::Pinned, 1), (PolicySource::Access, 2)]);
        assert_eq!(prior.change_shown_at(), None);
        prior.first_asked_at.push((PolicySource::UnknownOutcome, 4));
        assert_eq!(prior.change_shown_at(), Some(4));
        prior.first_asked_at.push((PolicySource::Drift, 3));
        assert_eq!(prior.change_shown_at(), Some(3));
    }
}
