//! What a child run tells its parent: what it and its descendants wait for, and whether it has ended.

use abide_proto::{
    history::ChildStatus,
    id::{Digest, RunId, WaitId},
    run::RunState,
};

/// A child's status before it has a number.
#[derive(Debug, Default)]
pub struct StatusReport {
    /// These are all waits except reviews: approvals, questions and unknown outcomes.
    pub approvals: Vec<WaitId>,
    pub reviews: Vec<WaitId>,
    pub final_state: Option<RunState>,
}

impl StatusReport {
    /// A report is sent only if its digest differs from the previous one's, which is stored with the run.
    ///
    /// An empty report has no digest, so a new child does not report that it waits for nothing.
    pub fn digest(&self) -> Option<Digest> {
        if self.approvals.is_empty() && self.reviews.is_empty() && self.final_state.is_none() {
            return None;
        }
        Some(Digest::of_json(&serde_json::json!([self.approvals, self.reviews, self.final_state])))
    }

    pub fn numbered(self, child: RunId, seq: u32) -> ChildStatus {
        ChildStatus { child, seq, approvals: self.approvals, reviews: self.reviews, ended: self.final_state.is_some() }
    }
}

/// Whether a report holds a wait that people have not been notified of.
pub fn has_new_wait(known: &[WaitId], reported: &[WaitId]) -> bool {
    reported.iter().any(|wait| !known.contains(wait))
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use uuid::Uuid;

    use super::*;

    fn wait(number: u128) -> WaitId {
        Uuid::from_u128(number).into()
    }

    #[test]
    fn the_stored_digest_covers_both_lists_and_the_final_state() {
        assert_eq!(StatusReport::default().digest(), None);
        let ended = StatusReport { final_state: Some(RunState::Failed), ..Default::default() };
        assert_eq!(ended.digest(), Some(Digest::of_json(&json!([[], [], "failed"]))));
        let waiting = StatusReport { approvals: vec![wait(1)], reviews: vec![wait(2)], final_state: None };
        assert_eq!(waiting.digest(), Some(Digest::of_json(&json!([[wait(1)], [wait(2)], null]))));
    }

    #[test]
    fn a_report_that_only_drops_waits_notifies_nobody() {
        assert!(!has_new_wait(&[wait(1), wait(2)], &[wait(2)]));
        assert!(has_new_wait(&[wait(1)], &[wait(2)]));
    }
}
