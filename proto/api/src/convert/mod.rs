//! Conversions between the domain's types and the generated messages, which keep the latter at the edge.
//!
//! A message has the same fields as its type, so [`message!`] needs only their names. The compiler refuses a field
//! that either side lacks.

use std::collections::{BTreeMap, BTreeSet};

use abide_documents::{plugin, trigger_status};
use abide_proto::{id, message::clip};
use jiff::Timestamp;
use serde_json::Value;

use crate::Json;

/// A value of the domain that crosses the API as an `Api`.
#[diagnostic::on_unimplemented(note = "list the type in `words!` or in a `message!`, in proto/api/src/convert")]
pub trait Convert<Api>: Sized {
    fn into_api(self) -> Api;

    fn from_api(api: Api) -> Result<Self>;
}

/// The other side sent a value that this build does not know.
#[derive(Debug, thiserror::Error)]
#[error("the worker sent {}, which this build of abide does not understand; use the same version on both sides", self.described())]
pub struct UnknownApiValue {
    /// It is empty if the value is missing.
    value: String,
    field: Option<&'static str>,
}

type Result<T> = std::result::Result<T, UnknownApiValue>;

impl UnknownApiValue {
    fn new(value: impl Into<String>) -> Self {
        Self { value: clip(value.into(), 200), field: None }
    }

    fn described(&self) -> String {
        let value = if self.value.is_empty() { "nothing".into() } else { format!("`{}`", self.value) };
        match self.field {
            Some(field) => format!("{value} as `{field}`"),
            None => value,
        }
    }

    /// The refusal of a request that had the value in its field `what`.
    pub fn in_request(self, what: &str) -> tonic::Status {
        tonic::Status::invalid_argument(format!("`{what}` cannot be read: it has {}", self.described()))
    }
}

/// Converts one field of a message. An error names the innermost field.
fn field<Domain: Convert<Api>, Api>(name: &'static str, api: Api) -> Result<Domain> {
    Domain::from_api(api).map_err(|error| UnknownApiValue { field: error.field.or(Some(name)), ..error })
}

/// Derives `From`, `TryFrom`, and the conversion of a field, from a type's `Convert` for its message.
macro_rules! standard_conversions {
    ($domain:ty => $api:ty) => {
        impl From<$domain> for $api {
            fn from(domain: $domain) -> Self {
                $crate::Convert::into_api(domain)
            }
        }

        impl TryFrom<$api> for $domain {
            type Error = $crate::UnknownApiValue;

            fn try_from(api: $api) -> $crate::convert::Result<Self> {
                $crate::Convert::from_api(api)
            }
        }

        // Protobuf lets any field that holds a message be absent.
        impl $crate::Convert<Option<$api>> for $domain {
            fn into_api(self) -> Option<$api> {
                Some(self.into())
            }

            fn from_api(api: Option<$api>) -> $crate::convert::Result<Self> {
                api.unwrap_or_default().try_into()
            }
        }
    };
}

/// Converts a struct field by field. The fields after `without` do not cross the API, and get their defaults.
macro_rules! message {
    ($domain:ty => $api:path { $($field:ident),* $(,)? } $(without $($local:ident),+)?) => {
        impl $crate::Convert<$api> for $domain {
            fn into_api(self) -> $api {
                $api { $($field: $crate::Convert::into_api(self.$field)),* }
            }

            fn from_api(api: $api) -> $crate::convert::Result<Self> {
                Ok(Self {
                    $($field: $crate::convert::field(stringify!($field), api.$field)?,)*
                    $($($local: Default::default(),)+)?
                })
            }
        }

        standard_conversions!($domain => $api);
    };
}

/// Converts an enum to a oneof. Each variant has a nested message and a member of its own name.
macro_rules! oneof {
    ($domain:ty => $module:ident::$oneof:ident { $($variant:ident { $($field:ident),* $(,)? }),* $(,)? }) => {
        impl $crate::Convert<Option<$crate::$module::$oneof>> for $domain {
            fn into_api(self) -> Option<$crate::$module::$oneof> {
                Some(match self {
                    $(Self::$variant { $($field),* } => $crate::$module::$oneof::$variant($crate::$module::$variant {
                        $($field: $crate::Convert::into_api($field)),*
                    }),)*
                })
            }

            fn from_api(api: Option<$crate::$module::$oneof>) -> $crate::convert::Result<Self> {
                Ok(match api.ok_or_else(|| $crate::UnknownApiValue::new(""))? {
                    $($crate::$module::$oneof::$variant($crate::$module::$variant { $($field),* }) => Self::$variant {
                        $($field: $crate::convert::field(stringify!($field), $field)?),*
                    },)*
                })
            }
        }
    };
}

// These come after the macros, which they use.
mod access;
mod events;
mod inbox;
mod peers;
mod resources;
mod review;
mod runs;

/// Converts ids and plain enums to the strings that they are in JSON.
macro_rules! words {
    ($($domain:ty),* $(,)?) => {$(
        impl Convert<String> for $domain {
            fn into_api(self) -> String {
                word(serde_json::to_value(self))
            }

            fn from_api(api: String) -> Result<Self> {
                serde::Deserialize::deserialize(Value::from(api.as_str())).map_err(|_| UnknownApiValue::new(api))
            }
        }
    )*};
}

fn word(serialised: serde_json::Result<Value>) -> String {
    let Ok(Value::String(word)) = serialised else { panic!("`words!` lists a type that is not a string in JSON") };
    word
}

words!(
    id::ApprovalId,
    id::ChangeSetId,
    id::Digest,
    id::OperationId,
    id::QuestionId,
    id::RunId,
    id::SessionId,
    id::WaitId,
    abide_proto::access::Permission,
    abide_proto::approvers::ApprovalChange,
    abide_proto::catalog::ToolChange,
    abide_proto::channel::SendOutcome,
    abide_proto::failure::Code,
    abide_proto::harness::HarnessPermission,
    abide_proto::question::Action,
    abide_proto::review::ChangeKind,
    abide_proto::review::FileDecision,
    abide_proto::review::HiddenReason,
    abide_proto::review::ReviewState,
    abide_proto::review::SharedEditReason,
    abide_proto::run::CallOutcome,
    abide_proto::run::Decision,
    abide_proto::run::PolicySource,
    abide_proto::run::RunKind,
    abide_proto::run::RunState,
    abide_proto::run_limits::Period,
    abide_documents::Kind,
    abide_documents::SignatureScheme,
    plugin::State,
    plugin::WarningKind,
    trigger_status::DeliveryOutcome,
);

macro_rules! unchanged {
    ($($scalar:ty),*) => {$(
        impl Convert<$scalar> for $scalar {
            fn into_api(self) -> Self {
                self
            }

            fn from_api(api: Self) -> Result<Self> {
                Ok(api)
            }
        }
    )*};
}

unchanged!(String, bool, i32, i64, u32, u64, f64);

impl Convert<u64> for usize {
    fn into_api(self) -> u64 {
        self as u64
    }

    fn from_api(api: u64) -> Result<Self> {
        api.try_into().map_err(|_| UnknownApiValue::new(api.to_string()))
    }
}

impl<Domain: Convert<Api>, Api> Convert<Option<Api>> for Option<Domain> {
    fn into_api(self) -> Option<Api> {
        self.map(Domain::into_api)
    }

    fn from_api(api: Option<Api>) -> Result<Self> {
        api.map(Domain::from_api).transpose()
    }
}

impl<Domain: Convert<Api>, Api> Convert<Vec<Api>> for Vec<Domain> {
    fn into_api(self) -> Vec<Api> {
        self.into_iter().map(Domain::into_api).collect()
    }

    fn from_api(api: Vec<Api>) -> Result<Self> {
        api.into_iter().map(Domain::from_api).collect()
    }
}

impl<Domain: Convert<Api> + Ord, Api> Convert<Vec<Api>> for BTreeSet<Domain> {
    fn into_api(self) -> Vec<Api> {
        Vec::from_iter(self).into_api()
    }

    fn from_api(api: Vec<Api>) -> Result<Self> {
        Vec::<Domain>::from_api(api).map(Self::from_iter)
    }
}

impl<Domain: Convert<Api>, Api> Convert<BTreeMap<String, Api>> for BTreeMap<String, Domain> {
    fn into_api(self) -> BTreeMap<String, Api> {
        self.into_iter().map(|(key, value)| (key, value.into_api())).collect()
    }

    fn from_api(api: BTreeMap<String, Api>) -> Result<Self> {
        api.into_iter().map(|(key, value)| Ok((key, Domain::from_api(value)?))).collect()
    }
}

impl Convert<prost_types::Timestamp> for Timestamp {
    fn into_api(self) -> prost_types::Timestamp {
        // Before 1970 jiff's fraction is negative, and protobuf's never is.
        prost_types::Timestamp { seconds: self.as_second(), nanos: self.subsec_nanosecond() }.normalized()
    }

    fn from_api(api: prost_types::Timestamp) -> Result<Self> {
        Self::new(api.seconds, api.nanos).map_err(|_| UnknownApiValue::new(api.seconds.to_string()))
    }
}

impl Convert<Option<prost_types::Timestamp>> for Timestamp {
    fn into_api(self) -> Option<prost_types::Timestamp> {
        Some(self).into_api()
    }

    fn from_api(api: Option<prost_types::Timestamp>) -> Result<Self> {
        Option::from_api(api)?.ok_or_else(|| UnknownApiValue::new(""))
    }
}

impl From<&Value> for Json {
    fn from(value: &Value) -> Self {
        Self { text: value.to_string() }
    }
}

impl TryFrom<Json> for Value {
    type Error = UnknownApiValue;

    fn try_from(json: Json) -> Result<Self> {
        json.text.parse().map_err(|_| UnknownApiValue::new(json.text))
    }
}

impl Convert<Json> for Value {
    fn into_api(self) -> Json {
        Json::from(&self)
    }

    fn from_api(api: Json) -> Result<Self> {
        api.try_into()
    }
}

/// For a field of the domain that holds the text of a JSON value.
impl Convert<Json> for String {
    fn into_api(self) -> Json {
        Json { text: self }
    }

    fn from_api(api: Json) -> Result<Self> {
        Ok(api.text)
    }
}

/// An absent value is null, since null in a request's JSON leaves its field unset.
impl Convert<Option<Json>> for Value {
    fn into_api(self) -> Option<Json> {
        Some(Json::from(&self))
    }

    fn from_api(api: Option<Json>) -> Result<Self> {
        api.map_or(Ok(Self::Null), Self::try_from)
    }
}
