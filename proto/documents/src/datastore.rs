//! `kind: Datastore`: collections of records, their constraints, and who may do what.

use abide_proto::names::{did_you_mean, slugify};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{fields::is_default, reference::Reference};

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

/// Gives a role to a caller.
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
    /// `whatsapp_phone`, `slack_user_id` or `end_user`.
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

/// A condition that holds where a field has this value.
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
}

impl Collection {
    pub fn field(&self, name: &str) -> Result<&Field, String> {
        let names = self.fields.iter().map(|field| field.name.as_str());
        self.fields.iter().find(|field| field.name == name).ok_or_else(|| unknown("field", name, names))
    }
}

/// The error for a name that is not among the `known` ones.
pub(crate) fn unknown<'a>(what: &str, name: &str, known: impl Iterator<Item = &'a str>) -> String {
    let name = abide_proto::wording::excerpt(name, 70);
    let known = known.collect::<Vec<_>>();
    let list = if known.is_empty() { "none is declared".into() } else { format!("there are {}", known.join(", ")) };
    format!("there is no {what} `{name}`{}", did_you_mean(&name, known).unwrap_or(format!("; {list}")))
}
