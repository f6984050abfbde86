//! Which other transactions have to wait for one. On SQLite all do, so this matters only on PostgreSQL.
//!
//! The advisory locks form a hierarchy: the store, an organisation, a request. A transaction takes them as it begins, from the
//! top down and before any row, so they cannot deadlock.

use abide_proto::id::Digest;

use super::{Statement, query};

/// Earlier releases take this lock exclusively in place of all the others, so both can work side by side during an upgrade.
const STORE_LOCK: i64 = 418_463_114_341;
const SHARED: &str = "SELECT pg_advisory_xact_lock_shared(CAST($1 AS INTEGER), CAST($2 AS INTEGER))";
const EXCLUSIVE: &str = "SELECT pg_advisory_xact_lock(CAST($1 AS INTEGER), CAST($2 AS INTEGER))";
/// Locks the lowest slot of the tag `t` that no other transaction has. It never waits, so it is outside the hierarchy.
///
/// Its classes begin above those of [`LockClass`]. Tags share 128 keys, since the server has room for only so many locks.
pub(super) const FREE_SLOT_OF_TAG: &str = "(SELECT slot FROM (SELECT generate_series(0, 99999) AS slot) slots
     WHERE pg_try_advisory_xact_lock(1000 + slot, CAST(t.id % 128 AS INTEGER)) LIMIT 1)";

#[derive(Clone, Copy)]
pub(crate) enum LockScope<'a> {
    /// Only transactions that need the same rows wait.
    Rows,
    /// The start of a run. It waits for the scope of its organisation, and for another start with the same request id.
    Start { org: &'a str, request_id: Option<&'a str> },
    /// The starts of this organisation's runs wait, and so do its other transactions with this scope.
    Organisation(&'a str),
    /// Transactions on the sandbox of this name wait.
    Sandbox(&'a str),
    /// Every scope except [`Self::Rows`] waits.
    Store,
}

/// The first half of an advisory lock's key. The second is a hash of a name, and two names with one hash only take turns.
#[derive(Clone, Copy)]
enum LockClass {
    Organisation = 1,
    Request = 2,
    Sandbox = 3,
}

impl LockScope<'_> {
    /// Returns the statements that take the scope's locks on PostgreSQL.
    pub(super) fn lock_statements(self) -> Vec<Statement> {
        let shared_store = || query("SELECT pg_advisory_xact_lock_shared($1)").bind(STORE_LOCK).statement;
        match self {
            Self::Rows => Vec::new(),
            Self::Start { org, request_id } => {
                let mut locks = vec![shared_store(), lock(SHARED, LockClass::Organisation, org)];
                if let Some(request_id) = request_id {
                    locks.push(lock(EXCLUSIVE, LockClass::Request, &format!("{org}/{request_id}")));
                }
                locks
            }
            Self::Organisation(org) => vec![shared_store(), lock(EXCLUSIVE, LockClass::Organisation, org)],
            Self::Sandbox(name) => vec![shared_store(), lock(EXCLUSIVE, LockClass::Sandbox, name)],
            Self::Store => vec![query("SELECT pg_advisory_xact_lock($1)").bind(STORE_LOCK).statement],
        }
    }
}

fn lock(sql: &'static str, class: LockClass, name: &str) -> Statement {
    // Seven hexadecimal digits fit into PostgreSQL's `integer`.
    let hash = i64::from_str_radix(&Digest::of_bytes(name.as_bytes()).as_str()[..7], 16);
    query(sql).bind(class as i64).bind(hash.expect("a digest is hexadecimal")).statement
}
