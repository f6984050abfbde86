//! Call-agent status: what each child of a run waits for. Both kinds of parent keep one of these.

use std::collections::{BTreeMap, BTreeSet};

use abide_contract::{ChildStatus, ChildWaits};
use abide_proto::id::{RunId, WaitId};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Children {
    entries: BTreeMap<RunId, ChildState>,
    /// The last report of each child that has left no entry. After continue-as-new, the store's own numbers refuse a late one.
    #[serde(skip)]
    cleared: BTreeMap<RunId, u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct ChildState {
    seq: u32,
    approvals: Vec<WaitId>,
    reviews: Vec<WaitId>,
    /// The topics whose latest change the store may not have.
    unsaved: BTreeSet<(Topic, u32)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Topic {
    /// With questions and unknown outcomes.
    Approvals,
    Reviews,
}

/// An activity that is due.
#[derive(Clone, Debug, PartialEq)]
pub struct Propagation(pub Topic, pub ChildWaits);

impl Children {
    /// Replaces that child's entry, and leaves its siblings alone.
    pub fn apply_status(
        &mut self,
        ChildStatus { child, seq, approvals, reviews, ended }: ChildStatus,
    ) -> Vec<Propagation> {
        let known = self.entries.get(&child).map(|entry| entry.seq).or(self.cleared.get(&child).copied());
        if child.is_nil() || known.is_some_and(|known| seq <= known) {
            return Vec::new();
        }
        let (entry, mut due) = (self.entries.entry(child).or_default(), Vec::new());
        entry.seq = seq;
        for (topic, current, waits) in
            [(Topic::Approvals, &mut entry.approvals, approvals), (Topic::Reviews, &mut entry.reviews, reviews)]
        {
            let waits = if ended { Vec::new() } else { waits };
            if *current != waits {
                current.clone_from(&waits);
                entry.unsaved.retain(|(other, _)| *other != topic);
                entry.unsaved.insert((topic, seq));
                due.push(Propagation(topic, ChildWaits { child, seq, waits }));
            }
        }
        self.remove_if_empty(child);
        due
    }

    pub fn mark_saved(&mut self, topic: Topic, child: RunId, seq: u32) {
        self.entries.get_mut(&child).map(|entry| entry.unsaved.remove(&(topic, seq)));
        self.remove_if_empty(child);
    }

    /// For an execution that continues another.
    pub fn unsaved(&self) -> Vec<Propagation> {
        let of = |(child, entry): (&RunId, &ChildState)| {
            let waits = |topic| if topic == Topic::Approvals { entry.approvals.clone() } else { entry.reviews.clone() };
            entry
                .unsaved
                .iter()
                .map(|&(topic, seq)| Propagation(topic, ChildWaits { child: *child, seq, waits: waits(topic) }))
                .collect::<Vec<_>>()
        };
        self.entries.iter().flat_map(of).collect()
    }

    fn remove_if_empty(&mut self, child: RunId) {
        let is_empty =
            |entry: &&ChildState| entry.approvals.is_empty() && entry.reviews.is_empty() && entry.unsaved.is_empty();
        if let Some(seq) = self.entries.get(&child).filter(is_empty).map(|entry| entry.seq) {
            self.entries.remove(&child);
            self.cleared.insert(child, seq);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id<Id: std::str::FromStr<Err: std::fmt::Debug>>(n: u32) -> Id {
        format!("{n:032}").parse().unwrap()
    }

    fn status(child: u32, seq: u32, approvals: &[u32], reviews: &[u32]) -> ChildStatus {
        let ids = |numbers: &[u32]| numbers.iter().map(|n| id(*n)).collect();
        ChildStatus { child: id(child), seq, approvals: ids(approvals), reviews: ids(reviews), ended: false }
    }

    fn due(topic: Topic, child: u32, seq: u32, waits: &[u32]) -> Propagation {
        Propagation(topic, ChildWaits { child: id(child), seq, waits: waits.iter().map(|n| id(*n)).collect() })
    }

    #[test]
    fn a_report_changes_only_its_own_childs_entry_and_only_what_differs() {
        let mut children = Children::default();
        assert_eq!(children.apply_status(status(1, 1, &[7], &[])), [due(Topic::Approvals, 1, 1, &[7])]);
        assert_eq!(
            children.apply_status(status(2, 1, &[8], &[9])),
            [due(Topic::Approvals, 2, 1, &[8]), due(Topic::Reviews, 2, 1, &[9])]
        );
        assert_eq!(children.apply_status(status(2, 2, &[], &[9])), [due(Topic::Approvals, 2, 2, &[])]);
        children.mark_saved(Topic::Approvals, id(2), 1);
        children.mark_saved(Topic::Reviews, id(2), 1);
        assert_eq!(children.unsaved(), [due(Topic::Approvals, 1, 1, &[7]), due(Topic::Approvals, 2, 2, &[])]);
    }

    #[test]
    fn an_end_clears_its_entry_and_nothing_late_repeated_or_nameless_brings_it_back() {
        let mut children = Children::default();
        children.apply_status(status(1, 2, &[7], &[]));
        for stale in [status(1, 2, &[], &[]), status(1, 1, &[6], &[]), status(0, 9, &[6], &[])] {
            assert_eq!(children.apply_status(stale), []);
        }
        assert_eq!(
            children.apply_status(ChildStatus { ended: true, ..status(1, 4, &[7], &[]) }),
            [due(Topic::Approvals, 1, 4, &[])]
        );
        children.mark_saved(Topic::Approvals, id(1), 4);
        assert_eq!((children.apply_status(status(1, 3, &[7], &[])), children.entries.len()), (vec![], 0));
    }
}
