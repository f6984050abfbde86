//! Deletes the rows of sessions and their runs, for garbage collection and for an erasure.

use crate::{Result, sql, transaction::Tx};

/// The tables with rows of a run, in an order of deletion that the foreign keys allow.
const TABLES_OF_A_RUN: [&str; 23] = [
    "vigils",
    "deliveries",
    "steers",
    "events",
    "approvals",
    "calls",
    "steps",
    "model_calls",
    "leases",
    "questions",
    "operations",
    "notifications",
    "snapshots",
    "folder_claims",
    "changed_files",
    "change_sets",
    "commands",
    "artifacts",
    "ancestors",
    "child_reports",
    "child_waits",
    "tasks",
    "signals",
];
pub(crate) const SESSIONS_OF_LINEAGE: &str = "SELECT id FROM sessions WHERE lineage = $1";
pub(crate) const RUNS_OF_LINEAGE: &str =
    "SELECT id FROM runs WHERE session_id IN (SELECT id FROM sessions WHERE lineage = $1)";

impl Tx<'_> {
    /// Locks the lineage's runs, by an update that changes nothing, and returns their number.
    pub async fn lock_lineage(&mut self, lineage: &str) -> Result<u64> {
        let lock = sql::query("UPDATE runs SET events = events WHERE id IN (").push(RUNS_OF_LINEAGE).push(")");
        Ok(lock.bind(lineage).execute(self.db()).await?.rows_affected())
    }

    /// A sandbox without a row counts as leaked, so the reaper removes it.
    pub async fn delete_lineage(&mut self, lineage: &str) -> Result<()> {
        let of_runs = TABLES_OF_A_RUN.map(|table| format!("DELETE FROM {table} WHERE run_id IN ({RUNS_OF_LINEAGE})"));
        let of_sessions = ["messages", "compactions", "request_prefixes", "runs"]
            .map(|table| format!("DELETE FROM {table} WHERE session_id IN ({SESSIONS_OF_LINEAGE})"));
        let last = [
            format!("DELETE FROM sandboxes WHERE owner IN ({SESSIONS_OF_LINEAGE})"),
            "DELETE FROM sessions WHERE lineage = $1".into(),
        ];
        for delete in of_runs.into_iter().chain(of_sessions).chain(last) {
            sql::composed::<()>(delete).bind(lineage).execute(self.db()).await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_table_of_a_run_is_swept() {
        let tables = include_str!("../migrations/0001_initial.sql")
            .split("CREATE TABLE ")
            .filter(|table| table.contains("    run_id TEXT"));
        let unswept: Vec<_> = tables
            .filter_map(|table| table.split(' ').next())
            .filter(|table| !super::TABLES_OF_A_RUN.contains(table))
            .collect();
        assert_eq!(unswept, ["messages"]);
    }
}
