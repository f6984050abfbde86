//! Which decisions on files take effect, given those that stand already.
//!
//! A request is refused if its sender could otherwise believe that a file went their way when it went the opposite way.

use std::collections::BTreeMap;

use abide_proto::review::{FileDecision, FileDecisions, RequestedDecision};

use crate::FileRuling;

/// How many of the decisions that stand a refusal names.
const NAMED: usize = 10;

/// Gives the decisions to record, or a refusal that says what stands.
pub(super) fn new_rulings<'a>(
    request: &'a FileDecisions,
    standing: &BTreeMap<String, FileRuling>,
) -> Result<Vec<(&'a str, FileDecision)>, String> {
    let has_seen_all = request.decisions_seen == Some(standing.len() as u32);
    let mut new = Vec::new();
    let mut opposed = Vec::new();
    let mut passed_over = Vec::new();
    for (path, &RequestedDecision { decision, is_named }) in &request.files {
        let Some(first) = standing.get(path) else {
            if decision == FileDecision::Kept {
                return Err(format!("`{path}` has no conflict; approve or reject it"));
            }
            new.push((path.as_str(), decision));
            continue;
        };
        let agrees = first.decision == decision || (decision == FileDecision::Rejected && first.decision.takes_back());
        if !is_named && has_seen_all {
            if !agrees {
                passed_over.push((path, first));
            }
        } else if first.conflict && decision != FileDecision::Approved {
            new.push((path.as_str(), decision));
        } else if first.conflict && is_named {
            return Err(format!("`{path}` was rejected by {}, and is in conflict; keep it, or overwrite it", first.by));
        } else if agrees {
            continue;
        } else if !is_named && first.by == request.by && request.decisions_seen.is_none() {
            // A person who has decided some files may go on to decide all that are left.
            passed_over.push((path, first));
        } else {
            opposed.push((path, first));
        }
    }
    if !opposed.is_empty() {
        Err(what_stands(&opposed))
    } else if new.is_empty() && !passed_over.is_empty() {
        Err(what_stands(&passed_over))
    } else {
        Ok(new)
    }
}

fn what_stands(rulings: &[(&String, &FileRuling)]) -> String {
    let describe =
        |(path, ruling): &(&String, &FileRuling)| format!("`{path}` was already {} by {}", ruling.decision, ruling.by);
    let mut named: Vec<String> = rulings.iter().take(NAMED).map(describe).collect();
    if rulings.len() > NAMED {
        named.push(format!("{} more were decided otherwise too", rulings.len() - NAMED));
    }
    format!(
        "{}. The first decision stands, so nothing was decided; name the files that are still open",
        named.join(", ")
    )
}

#[cfg(test)]
mod tests {
    use abide_proto::review::FileDecision::*;

    use super::*;

    fn standing(rulings: &[(&str, FileDecision, &str)]) -> BTreeMap<String, FileRuling> {
        let ruling = |&(path, decision, by): &(&str, FileDecision, &str)| {
            (path.to_owned(), FileRuling { decision, by: by.into(), comment: None, conflict: false })
        };
        rulings.iter().map(ruling).collect()
    }

    /// Ada's decision on all of the files `a` and `b`.
    fn all(decision: FileDecision, decisions_seen: Option<u32>) -> FileDecisions {
        let files = ["a", "b"].map(|path| (path.to_owned(), RequestedDecision { decision, is_named: false }));
        FileDecisions { files: files.into(), decisions_seen, by: "ada".into(), comment: None }
    }

    #[test]
    fn all_is_refused_when_somebody_else_has_decided_one_file_the_opposite_way() {
        for (theirs, ours) in [(Approved, Rejected), (Rejected, Approved), (Kept, Rejected), (Overwritten, Approved)] {
            let refusal = new_rulings(&all(ours, None), &standing(&[("a", theirs, "bo")])).unwrap_err();
            assert!(refusal.contains(&format!("`a` was already {theirs} by bo")), "{refusal}");
        }
        assert_eq!(new_rulings(&all(Rejected, None), &standing(&[("a", Rejected, "bo")])), Ok(vec![("b", Rejected)]));
    }

    #[test]
    fn all_passes_over_the_senders_own_decisions_unless_nothing_is_left() {
        assert_eq!(new_rulings(&all(Rejected, None), &standing(&[("a", Approved, "ada")])), Ok(vec![("b", Rejected)]));
        let decided = standing(&[("a", Approved, "ada"), ("b", Rejected, "ada")]);
        assert!(new_rulings(&all(Rejected, None), &decided).unwrap_err().contains("`a` was already approved by ada"));
        let repeated = standing(&[("a", Rejected, "ada"), ("b", Overwritten, "ada")]);
        assert_eq!(new_rulings(&all(Rejected, None), &repeated), Ok(vec![]));
    }

    #[test]
    fn all_passes_over_just_the_decisions_that_the_page_showed() {
        for by in ["ada", "bo"] {
            let standing = standing(&[("a", Approved, by)]);
            assert_eq!(new_rulings(&all(Rejected, Some(1)), &standing), Ok(vec![("b", Rejected)]));
            assert!(new_rulings(&all(Rejected, Some(0)), &standing).is_err());
        }
    }

    #[test]
    fn a_conflict_takes_a_second_decision_except_approval() {
        let mut standing = standing(&[("a", Rejected, "bo")]);
        standing.get_mut("a").unwrap().conflict = true;
        for decision in [Kept, Overwritten, Rejected, Approved] {
            let files = [("a".to_owned(), RequestedDecision { decision, is_named: true })].into();
            let request = FileDecisions { files, ..all(decision, None) };
            assert_eq!(new_rulings(&request, &standing).ok(), (decision != Approved).then(|| vec![("a", decision)]));
        }
    }
}
