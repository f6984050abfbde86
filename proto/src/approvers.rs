//! Who has approved a call or a task's question that has a rule for its approvers, and who is missing.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ApprovalProgress {
    pub approved_by: Vec<String>,
    /// It has an item for each rule that is not met yet, and is empty once the wait is over.
    pub missing: Vec<MissingApprovals>,
    /// For a task's question, this is the answer so far, as JSON. The others have to give the same.
    pub answer: Option<String>,
}

/// What one rule still needs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MissingApprovals {
    pub count: u32,
    /// The names and groups from which they may come.
    pub approvers: Vec<String>,
    /// Whether they may come from any member of staff who may approve.
    pub anybody: bool,
    /// Whether the run's end user may give it.
    pub end_user: bool,
    /// The requesters, if the rule excludes them.
    pub excluded: Vec<String>,
}

/// What has happened to a wait that has a rule for its approvers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::EnumString)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum ApprovalChange {
    /// The wait has begun, or has got another rule.
    Asked,
    Approved,
    /// Somebody has changed the arguments or the answer, which voids the earlier approvals.
    Edited,
    Reminded,
    Widened,
}

impl ApprovalProgress {
    pub fn is_pending(&self) -> bool {
        !self.missing.is_empty()
    }

    pub fn awaits_end_user(&self) -> bool {
        self.missing.iter().any(|missing| missing.end_user)
    }

    /// Words a change for a log.
    pub fn describe(&self, change: ApprovalChange, by: Option<&str>) -> String {
        match (change, by) {
            (ApprovalChange::Edited, Some(by)) => format!("changed by {by}, which voids earlier approvals; {self}"),
            (ApprovalChange::Reminded, _) => format!("reminder: {self}"),
            (ApprovalChange::Widened, _) => format!("open to more approvers: {self}"),
            _ => self.to_string(),
        }
    }
}

impl fmt::Display for ApprovalProgress {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut parts = Vec::new();
        if !self.approved_by.is_empty() {
            parts.push(format!("approved by {}", self.approved_by.join(", ")));
        }
        parts.extend(self.missing.iter().map(|missing| format!("needs {missing}")));
        formatter.write_str(&parts.join("; "))
    }
}

impl fmt::Display for MissingApprovals {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut sources = Vec::new();
        if self.end_user {
            sources.push("the end user");
        }
        if self.anybody {
            sources.push("any member of staff");
        }
        sources.extend(self.approvers.iter().map(String::as_str));
        write!(formatter, "{} {}", self.count, if self.count == 1 { "approval" } else { "approvals" })?;
        if sources.is_empty() {
            formatter.write_str(", which nobody can give now")?;
        } else {
            write!(formatter, " from {}", sources.join(" or "))?;
        }
        if !self.excluded.is_empty() {
            write!(formatter, " (not from the requester: {})", self.excluded.join(", "))?;
        }
        Ok(())
    }
}
