//! Turns the arguments of a search into the keys that the store compares.

use abide_proto::names::did_you_mean;
use serde::Deserialize;
use serde_json::Value;

use super::key;
use crate::datastore::Field;

pub const DEFAULT_ROWS: u32 = 25;
pub const MAX_ROWS: u32 = 100;
pub const MAX_CONDITIONS: usize = 20;
pub const MAX_VALUES: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, strum::Display, strum::VariantNames)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Op {
    Eq,
    Neq,
    Gt,
    Gte,
    Lt,
    Lte,
    In,
    NotIn,
    IsNull,
    NotNull,
}

/// A condition, as the model writes it.
#[derive(Debug, Deserialize)]
pub struct Condition {
    pub field: String,
    pub op: Op,
    #[serde(default)]
    pub value: Value,
    #[serde(default)]
    pub values: Vec<Value>,
}

#[derive(Debug, Deserialize)]
pub struct OrderBy {
    pub field: String,
    #[serde(default)]
    pub direction: Direction,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Direction {
    #[default]
    Asc,
    Desc,
}

/// A condition on a field that exists, with as many keys as its operator takes.
#[derive(Clone, Debug, PartialEq)]
pub struct Filter {
    pub field: String,
    pub op: Op,
    pub keys: Vec<String>,
}

#[derive(Debug)]
pub struct Query {
    pub filters: Vec<Filter>,
    /// Otherwise, and among equals, the newest come first.
    pub order: Option<OrderBy>,
    pub limit: u32,
    pub offset: u32,
}

impl Filter {
    /// Takes a value as it is stored.
    pub fn new(field: &str, op: Op, value: &Value) -> Self {
        Self { field: field.into(), op, keys: vec![key(value)] }
    }

    pub fn written_since(time: jiff::Timestamp) -> Self {
        Self::new("updated_at", Op::Gte, &super::value::instant(time))
    }
}

impl Condition {
    /// `visible` are the fields that the caller may see. A search by another would give it away.
    pub fn filter(&self, visible: &[Field]) -> Result<Filter, String> {
        let Self { field, op, value, values } = self;
        let field = visible_field(visible, field)?;
        let operands = match op {
            Op::IsNull | Op::NotNull => &[][..],
            Op::In | Op::NotIn if values.is_empty() => return Err(format!("`{op}` needs `values`")),
            Op::In | Op::NotIn => values,
            _ if value.is_null() => return Err(format!("`{op}` needs `value`; for an empty field, use `is_null`")),
            _ => std::slice::from_ref(value),
        };
        let keys = operands.iter().map(|value| Ok(key(&field.comparable()?.check_value(value)?)));
        Ok(Filter { field: field.name.clone(), op: *op, keys: keys.collect::<Result<_, String>>()? })
    }
}

impl OrderBy {
    pub fn checked(self, visible: &[Field]) -> Result<Self, String> {
        visible_field(visible, &self.field)?.comparable().map(|_| self)
    }
}

fn visible_field<'a>(visible: &'a [Field], name: &str) -> Result<&'a Field, String> {
    visible.iter().find(|field| field.name == name).ok_or_else(|| {
        let names: Vec<_> = visible.iter().map(|field| field.name.as_str()).collect();
        let hint = did_you_mean(name, names.clone()).unwrap_or(format!("; there are {}", names.join(", ")));
        format!("there is no field `{}` that this caller may read{hint}", abide_proto::wording::excerpt(name, 70))
    })
}
