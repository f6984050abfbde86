//! Erases a customer: everything of the sessions that have some metadata, and of the people in them.
//!
//! Whatever is found through the sessions is deleted before them, and whatever is deleted after them is found without them.
//! So an erasure that was interrupted is finished by asking again.

mod customer;
mod folders;
mod logs;

use std::collections::BTreeMap;

use abide_proto::{id::SessionId, placeholders::Values};
use abide_rules::tags::metadata_key;
use customer::Customer;
pub use customer::ErasureReport;

use crate::{Error, Result, Runs};

const SESSIONS_PER_TRANSACTION: usize = 20;
/// A run can begin while the customer's others are being ended. This limits how often abide looks again.
const MAX_ROUNDS: usize = 10;

pub struct ErasureRequest<'a> {
    pub org: &'a str,
    /// A session is the customer's if it has all of these pairs.
    pub metadata: Values,
    /// Without this, nothing is changed, and the report says what would go.
    pub is_confirmed: bool,
    pub by: &'a str,
}

impl Runs {
    /// `remove_sandboxes` removes the sandboxes that the store no longer knows.
    pub async fn forget(
        &self,
        request: ErasureRequest<'_>,
        remove_sandboxes: impl Future<Output = Result<(), String>>,
    ) -> Result<ErasureReport> {
        let ErasureRequest { org, metadata, is_confirmed, by } = request;
        if metadata.is_empty() {
            return Err(Error::invalid("say whom to forget, as in `--metadata customer=7` or `--end-user ann`"));
        }
        let given_pairs = metadata.len();
        let metadata: Values = metadata.into_iter().map(|(key, value)| (metadata_key(&key).into(), value)).collect();
        if metadata.len() < given_pairs {
            return Err(Error::invalid("two of these keys are the same one; forget one customer at a time"));
        }
        let mut customer = Customer::find(&self.store, org, &metadata).await?;
        let mut report = customer.report(&self.store, org, &metadata).await?;
        if !is_confirmed {
            return Ok(report);
        }
        for round in 0.. {
            if round == MAX_ROUNDS {
                return Err(Error::refused(
                    "new runs of this customer keep starting; stop what starts them, and ask again",
                ));
            }
            self.erase_records_and_people(org, &customer).await?;
            if customer.has_live_runs() {
                self.end_runs(&customer, by).await?;
            } else {
                // A write that was in flight at the termination may have joined them.
                report.unknown_writes = report.unknown_writes.max(customer.unknown_writes());
                self.erase_sessions(org, &metadata, &customer).await?;
            }
            customer = Customer::find(&self.store, org, &metadata).await?;
            if customer.sessions.is_empty() {
                break;
            }
        }
        self.store.erase_tags(org, &metadata).await?;
        remove_sandboxes.await.map_err(|why| unfinished(format!("a sandbox cannot be removed ({why})")))?;
        self.await_removal_of_orphaned_folders().await?;
        self.store.erase_unused_content().await.map_err(|error| unfinished(error.to_string()))?;
        let logs = self.workspace_root.home.join("logs");
        logs::empty_all_in(&logs)
            .map_err(|error| unfinished(format!("{} cannot be emptied ({error})", logs.display())))?;
        report.erased = true;
        Ok(report)
    }

    async fn end_runs(&self, customer: &Customer, by: &str) -> Result<()> {
        for run in customer.sessions.iter().flat_map(|session| &session.live_runs) {
            match self.store.terminate(*run, by).await {
                // It has ended by itself meanwhile.
                Ok(()) | Err(abide_store::Error::Refused(_) | abide_store::Error::NotFound(_)) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    /// The tokens go last, since an end user who has no session is found only through those.
    async fn erase_records_and_people(&self, org: &str, customer: &Customer) -> Result<()> {
        let store = &self.store;
        store.erase_records(&customer.records).await?;
        for person in &customer.people {
            match person.end_user() {
                Some(end_user) => store.erase_end_user(org, end_user).await?,
                None => store.erase_sender_addresses(org, person.id()).await?,
            }
        }
        Ok(store.delete_tokens(customer.tokens.iter().map(String::as_str)).await?)
    }

    async fn erase_sessions(&self, org: &str, metadata: &Values, customer: &Customer) -> Result<()> {
        let store = &self.store;
        let runs = customer.sessions.iter().flat_map(|session| session.runs.iter().copied()).collect();
        store.erase_listed_deliveries(org, &runs, metadata).await?;
        store.erase_audited_file_names(org, &runs).await?;

        // A child's session goes in one transaction with its parent's, and both are of one lineage.
        let mut lineages = BTreeMap::<&str, Vec<SessionId>>::new();
        for session in &customer.sessions {
            lineages.entry(&session.lineage).or_default().push(session.id);
        }
        let mut batch = Vec::new();
        let mut lineages = lineages.into_values().peekable();
        while let Some(sessions) = lineages.next() {
            batch.extend(sessions);
            if batch.len() >= SESSIONS_PER_TRANSACTION || lineages.peek().is_none() {
                store.erase_sessions(org, &std::mem::take(&mut batch)).await?;
            }
        }
        Ok(())
    }
}

fn unfinished(why: String) -> Error {
    Error::refused(format!("the customer's sessions are gone, but not yet all their files: {why}. Ask again to finish"))
}
