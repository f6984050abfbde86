//! Turns the paths on the command line into decisions on single files.

use std::collections::BTreeMap;

use abide_api::decide_review_request::File;
use abide_proto::{
    names::did_you_mean,
    review::{ChangeSet, FileDecision, ShownChange},
};
use anyhow::Result;

use crate::{exit::UsageError, file_review::file_decision};

/// A folder stands for the files in it, or for its conflicts if the decision is for those. Of two paths that cover a
/// file, the longer wins.
pub fn select_files(set: &ChangeSet, named: [(&Vec<String>, FileDecision); 4]) -> Result<Vec<File>, UsageError> {
    let mut chosen = BTreeMap::new();
    for (given, decision) in
        named.into_iter().flat_map(|(paths, decision)| paths.iter().map(move |path| (path, decision)))
    {
        let path = given.trim_start_matches("./").trim_end_matches('/');
        let is_itself = |change: &ShownChange| change.path == path || change.old_path.as_deref() == Some(path);
        let is_inside = |change: &ShownChange| path == "." || change.path.starts_with(&format!("{path}/"));
        if !set.changes.iter().any(|change| is_itself(change) || is_inside(change)) {
            let hint = match set.secrets.iter().any(|secret| secret == path) {
                true => Some("; there is no copy of this secret file to go back to".into()),
                false => did_you_mean(path, set.changes.iter().map(|change| change.path.as_str())),
            };
            return Err(UsageError(format!(
                "`{given}` is not among the changes{}",
                hint.unwrap_or("; give its path from the top of the workspace".into())
            )));
        }
        let resolves_conflicts = matches!(decision, FileDecision::Kept | FileDecision::Overwritten);
        let applies = |change: &ShownChange| change.conflict || !resolves_conflicts;
        if !set.changes.iter().any(|change| is_itself(change) || (is_inside(change) && applies(change))) {
            return Err(UsageError(format!(
                "no file in `{given}` is in conflict; `abide review` shows what was decided"
            )));
        }
        for change in set.changes.iter().filter(|change| is_itself(change) || (is_inside(change) && applies(change))) {
            let specificity = if is_itself(change) { usize::MAX } else { path.trim_matches('.').len() };
            let known = chosen.entry(&change.path).or_insert((specificity, decision, change));
            if known.0 == specificity && known.1 != decision {
                return Err(UsageError(format!("`{given}` is named for two different decisions")));
            } else if known.0 < specificity {
                *known = (specificity, decision, change);
            }
        }
    }
    Ok(chosen
        .into_values()
        .map(|(specificity, decision, change)| File {
            through_folder: specificity != usize::MAX,
            ..file_decision(change, decision)
        })
        .collect())
}
