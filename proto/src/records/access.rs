//! What a caller may do in a datastore. No role, or no grant, means no.

use serde_json::{Map, Value};

use super::{
    Record,
    query::{Filter, Op},
};
use crate::{
    caller::Caller,
    document::{BoundSubject, Collection, DatastoreSpec, Field, Provider, RoleGrant, Scope, Verb},
};

pub struct Access<'a> {
    pub datastore: &'a DatastoreSpec,
    pub role: Option<&'a str>,
    /// The caller, as `created_by` has them.
    pub owner: String,
}

impl<'a> Access<'a> {
    pub fn of(datastore: &'a DatastoreSpec, caller: &Caller) -> Self {
        let (owner, rules) = (caller.identity().map(|(kind, value)| owner(kind, value)), &datastore.authorization);
        let is_caller = |subject: &BoundSubject| match (&subject.channel_sender, &subject.principal) {
            (Some(sender), _) => owner == Some(self::owner(&sender.sender_kind, &sender.value)),
            (None, principal) => principal.as_ref().is_some_and(|principal| caller.is_person(&principal.id)),
        };
        let bound = rules.bindings.iter().find(|binding| is_caller(&binding.subject)).map(|binding| &binding.role);
        // Callers without a name would share their own rows.
        let role = bound.or(rules.default_role.as_ref()).filter(|_| owner.is_some());
        Self { datastore, role: role.map(String::as_str), owner: owner.unwrap_or_default() }
    }

    pub fn grant<'c>(&self, collection: &'c Collection, verb: Verb) -> Result<&'c RoleGrant, String> {
        let role = self.role.ok_or("this caller has no role in this datastore")?;
        let grant = collection.grants.iter().find(|grant| grant.role == role && grant.verbs.contains(&verb));
        grant.ok_or_else(|| format!("this caller's role, `{role}`, may not {verb} in `{}`", collection.name))
    }

    /// What every search for this verb has to be narrowed by.
    pub fn reach(&self, collection: &Collection, verb: Verb) -> Result<Vec<Filter>, String> {
        let is_own = self.grant(collection, verb)?.scope == Scope::Own;
        Ok(Vec::from_iter(is_own.then(|| Filter::new("created_by", Op::Eq, &self.owner.as_str().into()))))
    }

    pub fn visible(&self, collection: &Collection) -> Vec<Field> {
        columns(collection, self.grant(collection, Verb::Read).ok())
    }

    /// What the caller may see of a record. So a right to write is no way to read.
    pub fn shown(&self, collection: &Collection, record: &Record) -> Map<String, Value> {
        let covers = |grant: &&RoleGrant| grant.scope == Scope::All || *record.get("created_by") == *self.owner;
        let grant = self.grant(collection, Verb::Read).ok().filter(covers);
        record.shown(&columns(collection, grant), self.datastore.zone())
    }
}

fn columns(collection: &Collection, reading: Option<&RoleGrant>) -> Vec<Field> {
    let is_granted =
        |name| reading.is_some_and(|grant| grant.read_fields.is_empty() || grant.read_fields.contains(name));
    let columns = collection.columns();
    let is_seen = |field: &&'_ Field| ["id", "created_at", "updated_at"].contains(&field.name.as_str());
    columns.iter().filter(|field| is_seen(field) || is_granted(&field.name)).cloned().collect()
}

/// A number is the same person with its plus and without.
fn owner(kind: &str, value: &str) -> String {
    let spelt = Provider::of_sender(kind).and_then(|provider| provider.address(value).ok());
    format!("{kind}:{}", spelt.as_deref().unwrap_or(value))
}
