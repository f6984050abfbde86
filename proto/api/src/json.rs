//! The one mapping between a message and JSON.
//!
//! It is proto3's own, except that fields keep their names, 64-bit integers are plain numbers, and a [`Json`] is
//! written in place. prost-reflect's implementation has no hook for the last, so this one walks the descriptors itself.

use std::sync::LazyLock;

use base64::{
    Engine,
    engine::general_purpose::{STANDARD, STANDARD_NO_PAD},
};
use jiff::Timestamp;
use prost::Name;
use prost_reflect::{
    DescriptorPool, DynamicMessage, FieldDescriptor, Kind, MapKey, MessageDescriptor, ReflectMessage,
    Value as FieldValue,
};
use serde_json::{Map, Value};

use crate::{Convert, DESCRIPTORS, Json};

const JSON: &str = "abide.v1.Json";
const TIMESTAMP: &str = "google.protobuf.Timestamp";

/// The descriptors of the API, with their comments. They are decoded at the first use.
pub fn pool() -> &'static DescriptorPool {
    static POOL: LazyLock<DescriptorPool> =
        LazyLock::new(|| DescriptorPool::decode(DESCRIPTORS).expect("the build has checked the descriptors"));
    &POOL
}

/// Why a value does not fit its message.
#[derive(Debug, thiserror::Error)]
#[error("{} {problem}", if path.is_empty() { "the message".into() } else { format!("`{}`", path.join(".")) })]
pub struct MappingError {
    /// The fields that lead to the value, from the outermost.
    path: Vec<String>,
    problem: String,
}

impl MappingError {
    fn new(problem: impl Into<String>) -> Self {
        Self { path: Vec::new(), problem: problem.into() }
    }

    fn within(mut self, field: &str) -> Self {
        self.path.insert(0, abide_proto::message::clip(field.to_owned(), 100));
        self
    }
}

type Result<T> = std::result::Result<T, MappingError>;

/// Writes one of the generated messages.
pub fn message_to_value<M: Name>(message: &M) -> Result<Value> {
    let descriptor = pool().get_message_by_name(&M::full_name()).ok_or(MappingError::new("is no part of the API"))?;
    to_value(&dynamic(descriptor, message))
}

/// Writes every field, except an optional field, a message or a member of a oneof that is not set.
pub fn to_value(message: &DynamicMessage) -> Result<Value> {
    let descriptor = message.descriptor();
    match descriptor.full_name() {
        JSON => {
            let text = message.get_field_by_name("text").expect("`Json` has this field");
            serde_json::from_str(text.as_str().unwrap_or_default()).map_err(|_| MappingError::new("is not JSON"))
        }
        TIMESTAMP => {
            let time: prost_types::Timestamp = message.transcode_to().expect("it has this type's descriptor");
            let time = Timestamp::from_api(time).map_err(|_| MappingError::new("is out of range"))?;
            Ok(time.to_string().into())
        }
        _ => {
            let mut object = Map::new();
            for field in descriptor.fields().filter(|field| !field.supports_presence() || message.has_field(field)) {
                let value = write_field(&message.get_field(&field)).map_err(|error| error.within(field.name()))?;
                object.insert(field.name().to_owned(), value);
            }
            Ok(object.into())
        }
    }
}

fn write_field(value: &FieldValue) -> Result<Value> {
    Ok(match value {
        FieldValue::Bool(flag) => (*flag).into(),
        FieldValue::I32(number) | FieldValue::EnumNumber(number) => (*number).into(),
        FieldValue::I64(number) => (*number).into(),
        FieldValue::U32(number) => (*number).into(),
        FieldValue::U64(number) => (*number).into(),
        FieldValue::F32(number) => (*number).into(),
        FieldValue::F64(number) => (*number).into(),
        FieldValue::String(text) => text.as_str().into(),
        FieldValue::Bytes(bytes) => STANDARD.encode(bytes).into(),
        FieldValue::Message(message) => to_value(message)?,
        FieldValue::List(items) => items.iter().map(write_field).collect::<Result<_>>()?,
        FieldValue::Map(entries) => {
            let mut object = Map::new();
            for (key, entry) in entries {
                object.insert(key.as_str().expect("the API's maps have strings as keys").into(), write_field(entry)?);
            }
            object.sort_keys();
            object.into()
        }
    })
}

/// Reads a message. Null leaves a field unset. An unknown field is refused, since it may be a misspelt one.
pub fn from_value(descriptor: MessageDescriptor, value: Value) -> Result<DynamicMessage> {
    match descriptor.full_name() {
        JSON => Ok(dynamic(descriptor, &Json::from(&value))),
        TIMESTAMP => {
            let time = value.as_str().and_then(|text| text.parse::<Timestamp>().ok());
            let time = time.ok_or(MappingError::new("must be a time such as 2030-01-31T12:00:00Z"))?;
            Ok(dynamic::<prost_types::Timestamp>(descriptor, &time.into_api()))
        }
        _ => {
            let mut message = DynamicMessage::new(descriptor);
            for (name, value) in object(value)? {
                set_field(&mut message, &name, value).map_err(|error| error.within(&name))?;
            }
            Ok(message)
        }
    }
}

fn set_field(message: &mut DynamicMessage, name: &str, value: Value) -> Result<()> {
    let descriptor = message.descriptor();
    let Some(field) = descriptor.get_field_by_name(name) else {
        let known: Vec<_> = descriptor.fields().map(|field| field.name().to_owned()).collect();
        let hint = abide_proto::names::did_you_mean(name, known.iter().map(String::as_str)).unwrap_or_default();
        return Err(MappingError::new(format!("is not a field of {}{hint}", descriptor.name())));
    };
    if value.is_null() {
        return Ok(());
    }
    if let Some(oneof) = field.containing_oneof()
        && let Some(other) = oneof.fields().find(|member| message.has_field(member))
    {
        return Err(MappingError::new(format!("cannot be given together with `{}`", other.name())));
    }
    message.set_field(&field, read_field(&field, value)?);
    Ok(())
}

fn read_field(field: &FieldDescriptor, value: Value) -> Result<FieldValue> {
    match field.kind() {
        Kind::Message(entry) if field.is_map() => {
            let kind = entry.map_entry_value_field().kind();
            let entries = object(value)?.into_iter().map(|(key, value)| {
                let value = read_single(&kind, value).map_err(|error| error.within(&key))?;
                Ok((MapKey::String(key), value))
            });
            Ok(FieldValue::Map(entries.collect::<Result<_>>()?))
        }
        kind if field.is_list() => {
            let Value::Array(items) = value else { return Err(MappingError::new("must be a list")) };
            let items = (items.into_iter().enumerate())
                .map(|(index, item)| read_single(&kind, item).map_err(|error| error.within(&index.to_string())));
            Ok(FieldValue::List(items.collect::<Result<_>>()?))
        }
        kind => read_single(&kind, value),
    }
}

fn read_single(kind: &Kind, value: Value) -> Result<FieldValue> {
    const SIGNED: &str = "a whole number that is in range";
    const UNSIGNED: &str = "a whole number that is in range and not negative";
    Ok(match kind {
        Kind::Message(descriptor) => FieldValue::Message(from_value(descriptor.clone(), value)?),
        Kind::Bool => FieldValue::Bool(value.as_bool().ok_or(MappingError::new("must be true or false"))?),
        Kind::String => FieldValue::String(string(value)?),
        Kind::Bytes => {
            // proto3 allows both alphabets, with or without padding.
            let standard = string(value)?.trim_end_matches('=').replace('-', "+").replace('_', "/");
            let bytes = STANDARD_NO_PAD.decode(standard).map_err(|_| MappingError::new("must be in base64"))?;
            FieldValue::Bytes(bytes.into())
        }
        Kind::Int32 | Kind::Sint32 | Kind::Sfixed32 => FieldValue::I32(number(&value, SIGNED)?),
        Kind::Int64 | Kind::Sint64 | Kind::Sfixed64 => FieldValue::I64(number(&value, SIGNED)?),
        Kind::Uint32 | Kind::Fixed32 => FieldValue::U32(number(&value, UNSIGNED)?),
        Kind::Uint64 | Kind::Fixed64 => FieldValue::U64(number(&value, UNSIGNED)?),
        Kind::Float => FieldValue::F32(number(&value, "a number")?),
        Kind::Double => FieldValue::F64(number(&value, "a number")?),
        Kind::Enum(_) => FieldValue::EnumNumber(number(&value, SIGNED)?),
    })
}

/// A string of digits is read too, which is how proto3 writes a 64-bit integer.
fn number<T: std::str::FromStr>(value: &Value, expected: &str) -> Result<T> {
    let digits = value.as_number().map(serde_json::Number::as_str).or(value.as_str());
    digits.and_then(|digits| digits.parse().ok()).ok_or_else(|| MappingError::new(format!("must be {expected}")))
}

fn string(value: Value) -> Result<String> {
    let Value::String(text) = value else { return Err(MappingError::new("must be a string")) };
    Ok(text)
}

fn object(value: Value) -> Result<Map<String, Value>> {
    let Value::Object(fields) = value else { return Err(MappingError::new("must be an object")) };
    Ok(fields)
}

fn dynamic<M: prost::Message>(descriptor: MessageDescriptor, message: &M) -> DynamicMessage {
    let mut dynamic = DynamicMessage::new(descriptor);
    dynamic.transcode_from(message).expect("the descriptor is that of the message");
    dynamic
}
