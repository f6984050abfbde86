//! `kind: Datastore`: collections of records, their constraints, and who may do what.

use abide_dsl::Fault;
use abide_proto::names::{did_you_mean, slugify};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Reference, is_default};
use crate::records::{
    STAMPS,
    rule::{Rule, Sight},
};

const MOST_COLLECTIONS: usize = 50;
const MOST_FIELDS: usize = 100;
const MOST_CONSTRAINTS: usize = 80;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct DatastoreSpec {
    #[serde(skip_serializing_if = "is_default")]
    pub description: String,
    /// Such as `Asia/Kolkata`. Checks have it as `tz`, and timestamps are shown in it. Default UTC.
    #[serde(skip_serializing_if = "is_default")]
    pub timezone: Option<String>,
    pub authorization: Authorization,
    pub collections: Vec<Collection>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Authorization {
    pub roles: Vec<RoleSpec>,
    /// The first that matches the caller gives the role.
    #[serde(skip_serializing_if = "is_default")]
    pub bindings: Vec<Binding>,
    /// For every other caller. Without one, they may do nothing.
    #[serde(skip_serializing_if = "is_default")]
    pub default_role: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-shorthand" = "name"))]
pub struct RoleSpec {
    pub name: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Binding {
    pub subject: BoundSubject,
    pub role: String,
}

/// One of the two.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct BoundSubject {
    #[serde(skip_serializing_if = "is_default")]
    pub channel_sender: Option<ChannelSender>,
    #[serde(skip_serializing_if = "is_default")]
    pub principal: Option<Principal>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ChannelSender {
    /// `whatsapp_phone` or `slack_user_id`.
    pub sender_kind: String,
    pub value: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-shorthand" = "id"))]
pub struct Principal {
    /// `identity_account`, which is the only kind.
    #[serde(default, skip_serializing_if = "is_default")]
    pub kind: Option<String>,
    /// Whoever starts the session: their email, else their name.
    pub id: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Collection {
    pub name: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub description: String,
    pub fields: Vec<Field>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub uniques: Vec<Unique>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub checks: Vec<Check>,
    /// Another record has to fit.
    #[serde(default, skip_serializing_if = "is_default")]
    pub exists: Vec<Relation>,
    /// No other record may fit.
    #[serde(default, skip_serializing_if = "is_default")]
    pub not_exists: Vec<Relation>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub grants: Vec<RoleGrant>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Field {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: FieldType,
    #[serde(default, skip_serializing_if = "is_default")]
    pub required: bool,
    /// For an insert that leaves the field out.
    #[serde(default, skip_serializing_if = "is_default")]
    pub default: Value,
    #[serde(default, skip_serializing_if = "is_default")]
    pub enum_values: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub description: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum FieldType {
    String,
    Integer,
    Number,
    Bool,
    Timestamp,
    Date,
    Time,
    Json,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Unique {
    pub name: String,
    /// A record that lacks one of them clashes with none.
    pub fields: Vec<String>,
    /// Only among the records in which this holds.
    #[serde(default, rename = "where", skip_serializing_if = "is_default")]
    pub among: Option<Equality>,
    /// What the agent is told.
    pub message: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Equality {
    pub field: String,
    pub equals: Value,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Check {
    pub name: String,
    /// CEL over `this` and `tz`.
    pub expression: String,
    /// Likewise. Where it is false, the check does not apply.
    #[serde(default, skip_serializing_if = "is_default")]
    pub when: Option<String>,
    pub message: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Relation {
    pub name: String,
    pub collection: String,
    /// CEL over `this`, `that` and `tz`.
    #[serde(rename = "where")]
    pub fits: String,
    /// CEL over `this` and `tz`. Where it is false, the constraint does not apply.
    #[serde(default, skip_serializing_if = "is_default")]
    pub when: Option<String>,
    pub message: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RoleGrant {
    pub role: String,
    pub verbs: Vec<Verb>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub scope: Scope,
    /// With `read`: the only fields that the role sees, or can search by.
    #[serde(default, skip_serializing_if = "is_default")]
    pub read_fields: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Verb {
    Read,
    Insert,
    Update,
    Delete,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    #[default]
    All,
    Own,
}

/// A plain name stands for that datastore.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-shorthand" = "datastore_ref"))]
pub struct DatastoreUsage {
    pub datastore_ref: Reference,
}

impl DatastoreUsage {
    pub fn slug(&self) -> String {
        slugify(&self.datastore_ref.slug)
    }
}

impl DatastoreSpec {
    pub fn zone(&self) -> &str {
        self.timezone.as_deref().unwrap_or("UTC")
    }

    pub fn collection(&self, name: &str) -> Result<&Collection, String> {
        let names = self.collections.iter().map(|collection| collection.name.as_str());
        self.collections.iter().find(|known| known.name == name).ok_or_else(|| unknown("collection", name, names))
    }

    pub(super) fn check(&self) -> Vec<Fault> {
        let mut faults = Faults::default();
        faults.0.extend(super::zone_fault(self.timezone.as_deref()).map(|why| Fault::new("/timezone", why)));
        let Authorization { roles, bindings, default_role } = &self.authorization;
        faults
            .names(roles.iter().enumerate().map(|(index, role)| (format!("/authorization/roles/{index}"), &role.name)));
        for (index, Binding { subject, role }) in bindings.iter().enumerate() {
            let at = format!("/authorization/bindings/{index}");
            faults.note(format!("{at}/role"), self.role(role));
            faults.note(format!("{at}/subject"), subject.check());
        }
        default_role.iter().for_each(|role| faults.note("/authorization/default_role", self.role(role)));
        faults.note("/collections", count("collections", self.collections.len(), 1, MOST_COLLECTIONS));
        let placed = || self.collections.iter().enumerate().map(|(index, it)| (format!("/collections/{index}"), it));
        faults.names(placed().map(|(at, collection)| (at, &collection.name)));
        for (at, collection) in placed().take(MOST_COLLECTIONS) {
            collection.check_fields(&at, &mut faults);
            self.check_constraints(collection, &at, &mut faults);
            self.check_grants(collection, &at, &mut faults);
        }
        faults.0
    }

    fn role(&self, name: &str) -> Result<(), String> {
        let names = || self.authorization.roles.iter().map(|role| role.name.as_str());
        if names().any(|known| known == name) { Ok(()) } else { Err(unknown("role", name, names())) }
    }

    fn check_constraints(&self, this: &Collection, at: &str, faults: &mut Faults) {
        let mut names = Vec::new();
        let size = this.uniques.len() + this.checks.len() + this.exists.len() + this.not_exists.len();
        if let excess @ Err(_) = count("constraints", size, 0, MOST_CONSTRAINTS) {
            return faults.note(at, excess);
        }
        for (index, Unique { name, fields, among, .. }) in this.uniques.iter().enumerate() {
            let at = format!("{at}/uniques/{index}");
            faults.note(format!("{at}/fields"), count("fields", fields.len(), 1, 10));
            for (index, field) in fields.iter().enumerate() {
                faults.note(format!("{at}/fields/{index}"), this.field(field).and_then(Field::comparable));
            }
            if let Some(Equality { field, equals }) = among {
                let field = this.field(field).and_then(Field::comparable);
                faults.note(format!("{at}/where"), field.and_then(|field| field.authored(equals)));
            }
            names.push((at, name));
        }
        let mut rule = |at: String, source: Option<&String>, that| {
            faults.note(at, source.map(|source| Rule::compile(source, Sight { this, that })).transpose());
        };
        for (index, Check { name, expression, when, .. }) in this.checks.iter().enumerate() {
            let at = format!("{at}/checks/{index}");
            rule(format!("{at}/expression"), Some(expression), None);
            rule(format!("{at}/when"), when.as_ref(), None);
            names.push((at, name));
        }
        let mut strangers = Vec::new();
        for (list, relations) in [("exists", &this.exists), ("not_exists", &this.not_exists)] {
            for (index, Relation { name, collection, fits, when, .. }) in relations.iter().enumerate() {
                let at = format!("{at}/{list}/{index}");
                match self.collection(collection) {
                    Ok(that) => rule(format!("{at}/where"), Some(fits), Some(that)),
                    Err(why) => strangers.push(Fault::new(format!("{at}/collection"), why)),
                }
                rule(format!("{at}/when"), when.as_ref(), None);
                names.push((at, name));
            }
        }
        faults.0.extend(strangers);
        faults.names(names);
    }

    fn check_grants(&self, collection: &Collection, at: &str, faults: &mut Faults) {
        for (index, RoleGrant { role, verbs, read_fields, .. }) in collection.grants.iter().enumerate() {
            let at = format!("{at}/grants/{index}");
            faults.note(format!("{at}/role"), self.role(role));
            let earlier = collection.grants[..index].iter().filter(|grant| grant.role == *role);
            if let Some(verb) = earlier.flat_map(|grant| &grant.verbs).find(|verb| verbs.contains(verb)) {
                faults.add(format!("{at}/verbs"), format!("`{role}` has a grant for `{verb}` already; keep one"));
            }
            if !read_fields.is_empty() && !verbs.contains(&Verb::Read) {
                faults.add(format!("{at}/read_fields"), "`read_fields` belongs to the grant that has `read`");
            }
            for (index, name) in read_fields.iter().enumerate().filter(|(_, name)| !STAMPS.contains(&name.as_str())) {
                faults.note(format!("{at}/read_fields/{index}"), collection.field(name));
            }
        }
    }
}

impl BoundSubject {
    fn check(&self) -> Result<(), String> {
        match (&self.channel_sender, &self.principal) {
            (Some(ChannelSender { sender_kind, value }), None) => {
                abide_proto::channel::Provider::of_sender(sender_kind)
                    .map_or(Ok(()), |provider| provider.address(value).map(drop))
            }
            (None, Some(Principal { kind: Some(kind), .. })) if kind != "identity_account" => {
                Err("a principal is a person; write `kind: identity_account`, or leave it out".into())
            }
            (None, Some(_)) => Ok(()),
            _ => Err("a subject is either `channel_sender` or `principal`".into()),
        }
    }
}

impl Collection {
    pub fn field(&self, name: &str) -> Result<&Field, String> {
        let names = self.fields.iter().map(|field| field.name.as_str());
        self.fields.iter().find(|field| field.name == name).ok_or_else(|| unknown("field", name, names))
    }

    fn check_fields(&self, at: &str, faults: &mut Faults) {
        faults.note(format!("{at}/fields"), count("fields", self.fields.len(), 1, MOST_FIELDS));
        let placed = || self.fields.iter().enumerate().map(|(index, field)| (format!("{at}/fields/{index}"), field));
        faults.names(placed().map(|(at, field)| (at, &field.name)));
        for (at, field) in placed() {
            if STAMPS.contains(&field.name.as_str()) {
                faults.add(format!("{at}/name"), format!("every record gets its own `{}`; remove this", field.name));
            }
            if !field.enum_values.is_empty() && field.kind != FieldType::String {
                faults.add(format!("{at}/enum_values"), "only a `string` has `enum_values`");
            }
            if !field.default.is_null() {
                faults.note(format!("{at}/default"), field.authored(&field.default));
            }
        }
    }
}

#[derive(Default)]
struct Faults(Vec<Fault>);

impl Faults {
    fn add(&mut self, at: impl Into<String>, message: impl Into<String>) {
        self.0.push(Fault::new(at, message));
    }

    fn note<T>(&mut self, at: impl Into<String>, outcome: Result<T, String>) {
        self.0.extend(outcome.err().map(|why| Fault::new(at, why)));
    }

    /// Each with the pointer to what bears it.
    fn names<'a>(&mut self, names: impl IntoIterator<Item = (String, &'a String)>) {
        let mut seen = std::collections::BTreeSet::new();
        for (at, name) in names {
            let is_legal = name.starts_with(|c: char| c.is_ascii_lowercase())
                && name.len() <= 63
                && name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_');
            if !is_legal {
                self.add(at + "/name", "a name has up to 63 of a-z, 0-9 and `_`, and starts with a letter");
            } else if !seen.insert(name) {
                self.add(at + "/name", format!("the name `{name}` is taken already; rename one"));
            }
        }
    }
}

fn count(what: &str, count: usize, least: usize, most: usize) -> Result<(), String> {
    if (least..=most).contains(&count) { Ok(()) } else { Err(format!("give from {least} to {most} {what}")) }
}

fn unknown<'a>(what: &str, name: &str, known: impl Iterator<Item = &'a str>) -> String {
    let (name, known) = (abide_proto::wording::excerpt(name, 70), known.collect::<Vec<_>>());
    let list = if known.is_empty() { "none is declared".into() } else { format!("there are {}", known.join(", ")) };
    format!("there is no {what} `{name}`{}", did_you_mean(&name, known).unwrap_or(format!("; {list}")))
}
