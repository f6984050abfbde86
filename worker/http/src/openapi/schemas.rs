//! Describes messages as schemas, in the JSON form that `abide_api::json` gives them.

use std::collections::{BTreeMap, BTreeSet};

use prost_reflect::{FieldDescriptor, FileDescriptor, Kind, MessageDescriptor};
use serde_json::{Map, Value, json};

/// Whether a message is sent to the worker or by it. The worker writes every field that has no presence, and a request
/// may leave any out.
#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Request,
    Response,
}

/// The named schemas that the document refers to.
#[derive(Default)]
pub struct Schemas {
    by_name: BTreeMap<String, Value>,
    /// These have no required fields, even if responses have them too.
    used_in_requests: BTreeSet<String>,
}

impl Schemas {
    pub fn into_components(self) -> Value {
        Value::Object(self.by_name.into_iter().collect())
    }

    /// Adds a schema, or replaces the one of that name, and returns a reference to it.
    pub fn define(&mut self, name: &str, schema: Value) -> Value {
        self.by_name.insert(name.into(), schema);
        reference(name)
    }

    pub fn of_message(&mut self, message: &MessageDescriptor, direction: Direction) -> Value {
        match message.full_name() {
            "abide.v1.Json" => return json!({}),
            "google.protobuf.Timestamp" => return json!({"type": "string", "format": "date-time"}),
            _ => {}
        }
        let name = schema_name(message);
        let needs_definition = match direction {
            Direction::Request => self.used_in_requests.insert(name.clone()),
            Direction::Response => !self.by_name.contains_key(&name),
        };
        if !needs_definition {
            return reference(&name);
        }
        // The name is taken first, since a message may contain itself.
        self.define(&name, Value::Null);
        let mut schema = self.of_fields(message.fields(), direction);
        describe(&mut schema, &message.parent_file(), message.path());
        self.define(&name, schema)
    }

    pub fn of_fields(&mut self, fields: impl IntoIterator<Item = FieldDescriptor>, direction: Direction) -> Value {
        let mut properties = Map::new();
        let mut required = Vec::new();
        for field in fields {
            let mut schema = self.of_field(&field, direction);
            // OpenAPI 3.0 allows nothing beside a reference.
            if schema.get("$ref").is_none() {
                describe(&mut schema, &field.parent_file(), field.path());
            }
            properties.insert(field.name().into(), schema);
            if direction == Direction::Response && !field.supports_presence() {
                required.push(field.name().to_owned());
            }
        }
        let mut schema = json!({"type": "object", "properties": properties});
        if !required.is_empty() {
            schema["required"] = required.into();
        }
        schema
    }

    pub fn of_field(&mut self, field: &FieldDescriptor, direction: Direction) -> Value {
        let single = match field.kind() {
            Kind::Message(entry) if field.is_map() => {
                let values = self.of_field(&entry.map_entry_value_field(), direction);
                return json!({"type": "object", "additionalProperties": values});
            }
            Kind::Message(message) => self.of_message(&message, direction),
            Kind::Enum(values) => {
                json!({"type": "string", "enum": values.values().map(|value| value.name().to_owned()).collect::<Vec<_>>()})
            }
            Kind::String => json!({"type": "string"}),
            Kind::Bytes => json!({"type": "string", "format": "byte"}),
            Kind::Bool => json!({"type": "boolean"}),
            Kind::Double | Kind::Float => json!({"type": "number"}),
            Kind::Int32 | Kind::Sint32 | Kind::Sfixed32 => json!({"type": "integer", "format": "int32"}),
            Kind::Int64 | Kind::Sint64 | Kind::Sfixed64 => json!({"type": "integer", "format": "int64"}),
            Kind::Uint32 | Kind::Fixed32 | Kind::Uint64 | Kind::Fixed64 => {
                json!({"type": "integer", "format": "int64", "minimum": 0})
            }
        };
        if field.is_list() { json!({"type": "array", "items": single}) } else { single }
    }
}

/// `abide.v1.Event.Call` becomes `EventCall`.
pub fn schema_name(message: &MessageDescriptor) -> String {
    message.full_name()[message.package_name().len()..].replace('.', "")
}

pub fn reference(name: &str) -> Value {
    json!({"$ref": format!("#/components/schemas/{name}")})
}

/// Sets the description to the comment above the element at this path of the file, if there is one.
pub fn describe(described: &mut Value, file: &FileDescriptor, path: &[i32]) {
    let mut locations = file.file_descriptor_proto().source_code_info.iter().flat_map(|info| &info.location);
    let location = locations.find(|location| location.path == path);
    if let Some(comment) = location.and_then(|location| location.leading_comments.as_deref()) {
        described["description"] = comment.split_whitespace().collect::<Vec<_>>().join(" ").into();
    }
}
