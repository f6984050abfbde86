//! Finds and deletes what the store has of one customer. `abide_runs::forget` puts these steps in order.

mod people;
mod records;
mod sessions;

use abide_proto::id::Digest;
pub use records::CustomerRecord;
use serde_json::json;
pub use sessions::CustomerSession;

use crate::Store;

impl Store {
    /// Returns what stands for an erased id or name. It is the same each time, and needs the store's key to be checked against a guess.
    pub fn erased_key(&self, scope: &str, id: &str) -> Digest {
        self.keyed_digest(&json!(["erased", scope, id]))
    }

    /// Returns the short form of [`Self::erased_key`], for the audit log.
    pub fn pseudonym(&self, org: &str, name: &str) -> String {
        format!("erased-{}", &self.erased_key(org, name).as_str()[..16])
    }
}
