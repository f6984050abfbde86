//! Keeps an ignored database and its journals together, since taking back only one of them corrupts the database.

use std::collections::BTreeMap;

use abide_proto::review::{Change, FileDecision, RequestedDecision, database_of};

use crate::{Error, Result};

/// Extends an approval or a rejection of one of those files to the others. Opposite decisions are refused.
pub(super) fn decide_with_database(
    changes: &[Change],
    decisions: &mut BTreeMap<String, RequestedDecision>,
) -> Result<()> {
    let mut by_database = BTreeMap::<&str, Vec<&String>>::new();
    for change in changes.iter().filter(|change| change.protected) {
        if let Some(database) = database_of(&change.path) {
            by_database.entry(database).or_default().push(&change.path);
        }
    }
    for (database, paths) in by_database {
        let is_requested = |decision: FileDecision| {
            paths.iter().filter_map(|path| decisions.get(*path)).any(|requested| requested.decision == decision)
        };
        let decision = match (is_requested(FileDecision::Approved), is_requested(FileDecision::Rejected)) {
            (false, false) => continue,
            (true, false) => FileDecision::Approved,
            (false, true) => FileDecision::Rejected,
            (true, true) => {
                return Err(Error::invalid(format!(
                    "`{database}` is only consistent together with its journals, so approve or reject them all; nothing was decided"
                )));
            }
        };
        for path in paths {
            decisions.entry(path.clone()).or_insert(RequestedDecision { decision, is_named: false });
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use abide_proto::review::FileDecision::{Approved, Rejected};

    use super::*;

    fn decide(named: &[(&str, FileDecision)]) -> Result<Vec<String>> {
        let changes = ["a.db", "a.db-shm", "a.db-wal", "b.db"]
            .map(|path| Change { protected: true, ..Change::new(path.into(), None, None) });
        let mut decisions = BTreeMap::new();
        for &(path, decision) in named {
            decisions.insert(path.to_owned(), RequestedDecision { decision, is_named: true });
        }
        decide_with_database(&changes, &mut decisions)?;
        Ok(decisions.iter().map(|(path, requested)| format!("{path} {}", requested.decision)).collect())
    }

    #[test]
    fn a_database_and_its_journals_get_one_decision() {
        assert_eq!(decide(&[("a.db", Rejected)]).unwrap(), ["a.db rejected", "a.db-shm rejected", "a.db-wal rejected"]);
        let refusal = decide(&[("a.db", Rejected), ("a.db-wal", Approved)]).unwrap_err();
        assert!(refusal.to_string().contains("`a.db` is only consistent"), "{refusal}");
    }
}
