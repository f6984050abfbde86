//! Finds all that belongs to a customer, and counts it.

use std::collections::{BTreeSet, HashSet};

use abide_proto::{
    actor::END_USER_KEY,
    caller::{Caller, END_USER_KIND},
    placeholders::Values,
};
use abide_rules::records::access::owner;
use abide_store::{CustomerRecord, CustomerSession, Store};
use uuid::Uuid;

use crate::Result;

/// What an erasure has removed, or would remove.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct ErasureReport {
    pub erased: bool,
    pub sessions: u64,
    pub runs: u64,
    /// These are among `runs`, and are terminated first.
    pub live_runs: u64,
    pub artifacts: u64,
    pub records: u64,
    pub logins: u64,
    pub tokens: u64,
    /// The writes of unknown outcome, which nobody can look up afterwards.
    pub unknown_writes: u64,
    /// The name by which the audit log knows the customer.
    pub audit_name: String,
}

/// An end user or a channel's sender. A member of staff is never a customer.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Person {
    kind: String,
    id: String,
}

impl Person {
    fn named_in(metadata: &Values) -> Option<Self> {
        let caller = Caller::of_session(Uuid::nil().into(), metadata, "");
        caller.sender().map(|(kind, id)| Self { kind: kind.into(), id: id.into() })
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn end_user(&self) -> Option<&str> {
        if self.kind == END_USER_KIND { Some(&self.id) } else { None }
    }

    /// Returns the pairs that each of their sessions has.
    fn metadata(&self) -> Values {
        match self.end_user() {
            Some(id) => [(END_USER_KEY.into(), id.into())].into(),
            None => Caller::claim(&self.kind, &self.id),
        }
    }
}

pub(super) struct Customer {
    pub sessions: Vec<CustomerSession>,
    /// Somebody who also has a session of another customer is not among them.
    pub people: Vec<Person>,
    pub records: BTreeSet<CustomerRecord>,
    pub tokens: BTreeSet<String>,
}

impl Customer {
    pub async fn find(store: &Store, org: &str, metadata: &Values) -> Result<Self> {
        let ids: HashSet<_> = store.sessions_with_metadata(org, metadata).await?.into_iter().collect();
        let mut customer =
            Self { sessions: Vec::new(), people: Vec::new(), records: BTreeSet::new(), tokens: BTreeSet::new() };
        let mut people = BTreeSet::from_iter(Person::named_in(metadata));
        for id in &ids {
            let Some(session) = store.customer_session(*id).await? else { continue };
            people.extend(Person::named_in(&session.metadata));
            customer.records.extend(store.records_inserted_in(org, *id).await?);
            customer.sessions.push(session);
        }
        for (token, end_user) in store.end_user_tokens_with(org, metadata).await? {
            customer.tokens.insert(token);
            people.insert(Person { kind: END_USER_KIND.into(), id: end_user });
        }
        for person in people {
            let their_sessions = store.sessions_with_metadata(org, &person.metadata()).await?;
            if their_sessions.iter().all(|session| ids.contains(session)) {
                customer.records.extend(store.records_created_by(org, &owner(&person.kind, &person.id)).await?);
                customer.people.push(person);
            }
        }
        Ok(customer)
    }

    pub fn has_live_runs(&self) -> bool {
        self.sessions.iter().any(|session| !session.live_runs.is_empty())
    }

    pub fn unknown_writes(&self) -> u64 {
        self.sessions.iter().map(|session| session.unknown_writes).sum()
    }

    pub async fn report(&self, store: &Store, org: &str, metadata: &Values) -> Result<ErasureReport> {
        let mut logins = 0;
        for end_user in self.people.iter().filter_map(Person::end_user) {
            logins += store.count_logins_of_end_user(org, end_user).await?;
        }
        let pairs = metadata.iter().map(|(key, value)| format!("{key}={}", store.pseudonym(org, value)));
        Ok(ErasureReport {
            erased: false,
            sessions: self.sessions.len() as u64,
            runs: self.sessions.iter().map(|session| session.runs.len() as u64).sum(),
            live_runs: self.sessions.iter().map(|session| session.live_runs.len() as u64).sum(),
            artifacts: self.sessions.iter().map(|session| session.artifacts).sum(),
            records: self.records.len() as u64,
            logins,
            tokens: self.tokens.len() as u64,
            unknown_writes: self.unknown_writes(),
            audit_name: pairs.collect::<Vec<_>>().join(" "),
        })
    }
}
