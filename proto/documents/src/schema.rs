//! JSON Schemas, generated from the types.

use heck::{ToLowerCamelCase, ToSnakeCase};
use schemars::{JsonSchema, Schema, generate::SchemaSettings, transform::RecursiveTransform};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use strum::VariantArray;

use crate::{
    agent::AgentSpec, channel::ChannelSpec, datastore::DatastoreSpec, environment::EnvironmentSpec, kind::Kind,
    mcp_server::McpServerSpec, metadata::Metadata, organization::OrganizationSpec, schedule::ScheduleSpec,
    skill::SkillSpec, toolset::ToolsetSpec, trigger::TriggerSpec, workflow::WorkflowSpec,
};

/// On an object's schema: the field that a plain scalar stands for.
pub(super) const SHORTHAND: &str = "x-shorthand";

#[derive(Deserialize, JsonSchema)]
pub(super) struct Envelope<Spec> {
    /// `agentic.stigmer.ai/v1`.
    pub api_version: Option<String>,
    pub metadata: Metadata,
    pub spec: Spec,
}

/// The schema of any document, for editors. It allows the spellings that the reader does.
pub fn schema() -> Value {
    let kinds = Kind::VARIANTS.iter().map(|kind| {
        let name = kind.to_string();
        let mut schema = of_kind(*kind);
        widen(&mut schema);
        let spellings = json!({"enum": [name, name.to_snake_case()]});
        json!({"if": {"properties": {"kind": spellings}, "required": ["kind"]}, "then": schema})
    });
    let names = Kind::VARIANTS.iter().flat_map(|kind| [kind.to_string(), kind.to_string().to_snake_case()]);
    json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "abide document",
        "type": "object",
        "required": ["kind"],
        "properties": {"kind": {"enum": names.collect::<Vec<_>>()}},
        "allOf": kinds.collect::<Vec<_>>(),
    })
}

pub(super) fn of_kind(kind: Kind) -> Value {
    let mut schema = match kind {
        Kind::Agent => of::<Envelope<AgentSpec>>(),
        Kind::McpServer => of::<Envelope<McpServerSpec>>(),
        Kind::Toolset => of::<Envelope<ToolsetSpec>>(),
        Kind::Environment => of::<Envelope<EnvironmentSpec>>(),
        Kind::Skill => of::<Envelope<SkillSpec>>(),
        Kind::Workflow => of::<Envelope<WorkflowSpec>>(),
        Kind::Schedule => of::<Envelope<ScheduleSpec>>(),
        Kind::Datastore => of::<Envelope<DatastoreSpec>>(),
        Kind::Trigger => of::<Envelope<TriggerSpec>>(),
        Kind::Organization => of::<Envelope<OrganizationSpec>>(),
        Kind::AgentChannel => of::<Envelope<ChannelSpec>>(),
    };
    schema["title"] = kind.to_string().into();
    schema["properties"]["kind"] = json!({"type": "string"});
    schema
}

pub(super) fn of<T: JsonSchema>() -> Value {
    let settings = SchemaSettings::draft07().with(|settings| {
        settings.inline_subschemas = true;
        settings.meta_schema = None;
    });
    let settings = settings.with_transform(RecursiveTransform(list_names_plainly));
    settings.into_generator().into_root_schema_for::<T>().into()
}

/// An enum with a comment on one of its variants is generated as alternatives. The reader knows names only as `enum`.
fn list_names_plainly(schema: &mut Schema) {
    let Some(alternatives) = schema.get("oneOf").and_then(Value::as_array) else { return };
    let mut names = Vec::new();
    for alternative in alternatives {
        match (alternative.get("const"), alternative["enum"].as_array()) {
            (Some(name), _) => names.push(name.clone()),
            (None, Some(listed)) => names.extend(listed.iter().cloned()),
            (None, None) => return,
        }
    }
    schema.remove("oneOf");
    schema.insert("type".into(), "string".into());
    schema.insert("enum".into(), names.into());
}

/// The one type that a schema asks for, null aside. None if it takes anything.
pub(super) fn type_of(schema: &Value) -> Option<&str> {
    schema["type"].as_str().or(schema["type"][0].as_str())
}

fn widen(schema: &mut Value) {
    if type_of(schema) == Some("string") && schema.get("enum").is_none() {
        schema["type"] = json!(["string", "number", "boolean", "null"]);
    }
    let Some(keywords) = schema.as_object_mut() else { return };
    for keyword in ["items", "additionalProperties"] {
        keywords.get_mut(keyword).map(widen);
    }
    if let Some(Value::Object(fields)) = keywords.get_mut("properties") {
        fields.values_mut().for_each(widen);
        // As patterns, the camelCase spellings are accepted without being offered twice in completions.
        let camel = fields.iter().filter(|(key, _)| key.contains('_'));
        let camel: Map<_, _> =
            camel.map(|(key, field)| (format!("^{}$", key.to_lower_camel_case()), field.clone())).collect();
        if !camel.is_empty() {
            keywords.insert("patternProperties".into(), camel.into());
        }
        keywords.insert("additionalProperties".into(), false.into());
        let shorthand = keywords.shift_remove(SHORTHAND).map(|_| "string");
        keywords.insert("type".into(), ["object", "null"].into_iter().chain(shorthand).collect());
    }
    if let Some(Value::Array(required)) = keywords.shift_remove("required") {
        let either = |key: &str| json!({"anyOf": [{"required": [key]}, {"required": [key.to_lower_camel_case()]}]});
        keywords.insert("allOf".into(), required.iter().filter_map(Value::as_str).map(either).collect());
    }
}
