//! What a caller may do in a datastore. No role, or no grant, means no.

use abide_documents::{
    BoundSubject, Collection, DatastoreSpec, Field, RoleGrant, Scope, Verb,
    records::{
        Record, key,
        query::{Filter, Op},
    },
};
use abide_proto::{caller::Caller, channel::Provider};
use serde_json::{Map, Value};

/// One caller's rights in one datastore.
pub struct Access<'a> {
    pub datastore: &'a DatastoreSpec,
    pub role: Option<&'a str>,
    /// The caller, as `created_by` has them.
    pub owner: String,
    /// Every `created_by` that means the caller. A WhatsApp sender can have had several addresses.
    owners: Vec<String>,
}

impl<'a> Access<'a> {
    pub fn of(datastore: &'a DatastoreSpec, caller: &Caller) -> Self {
        let owners: Vec<_> = caller.identities().map(|(kind, value)| owner(kind, value)).collect();
        let owner = owners.first().cloned();
        let rules = &datastore.authorization;
        let is_caller = |subject: &BoundSubject| match (&subject.channel_sender, &subject.principal) {
            (Some(sender), _) => owners.contains(&self::owner(&sender.sender_kind, &sender.value)),
            (None, principal) => principal.as_ref().is_some_and(|principal| caller.is_person(&principal.id)),
        };
        let bound = rules.bindings.iter().find(|binding| is_caller(&binding.subject)).map(|binding| &binding.role);
        // Callers without a name would share their own rows.
        let role = if owner.is_some() { bound.or(rules.default_role.as_ref()) } else { None };
        Self { datastore, role: role.map(String::as_str), owner: owner.unwrap_or_default(), owners }
    }

    pub fn grant<'c>(&self, collection: &'c Collection, verb: Verb) -> Result<&'c RoleGrant, String> {
        let role = self.role.ok_or("this caller has no role in this datastore")?;
        let grant = collection.grants.iter().find(|grant| grant.role == role && grant.verbs.contains(&verb));
        grant.ok_or_else(|| format!("this caller's role, `{role}`, may not {verb} in `{}`", collection.name))
    }

    /// Returns the filters that every search for this verb has to be narrowed by.
    pub fn required_filters(&self, collection: &Collection, verb: Verb) -> Result<Vec<Filter>, String> {
        if self.grant(collection, verb)?.scope == Scope::All {
            return Ok(Vec::new());
        }
        let keys: Vec<_> = self.owners.iter().map(|owner| key(&owner.as_str().into())).collect();
        let op = if keys.len() == 1 { Op::Eq } else { Op::In };
        Ok(vec![Filter { field: "created_by".into(), op, keys }])
    }

    pub fn visible(&self, collection: &Collection) -> Vec<Field> {
        columns(collection, self.grant(collection, Verb::Read).ok())
    }

    /// What the caller may see of a record. So a right to write is no way to read.
    pub fn shown(&self, collection: &Collection, record: &Record) -> Map<String, Value> {
        let is_own = self.owners.iter().any(|owner| *record.get("created_by") == **owner);
        let covers = |grant: &&RoleGrant| grant.scope == Scope::All || is_own;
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

/// A caller as `created_by` has them. A number is the same person with its plus and without.
pub fn owner(kind: &str, value: &str) -> String {
    let spelt = Provider::of_sender(kind).and_then(|provider| provider.address(value).ok());
    format!("{kind}:{}", spelt.as_deref().unwrap_or(value))
}
