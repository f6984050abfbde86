//! Makes the OpenAPI document of the routes. Its descriptions are the comments of the .proto files.

mod schemas;

use std::sync::LazyLock;

use axum::http::Method;
use prost_reflect::FieldDescriptor;
use schemas::{Direction, Schemas, describe, reference, schema_name};
use serde_json::{Value, json};

use crate::routes::{self, ResponseForm, Route};

const ERROR_SCHEMA: &str = "HttpError";

pub fn document_text() -> &'static str {
    static TEXT: LazyLock<String> = LazyLock::new(|| document().to_string());
    &TEXT
}

/// The version is 3.0, since more generators read that than any later one.
fn document() -> Value {
    let mut schemas = Schemas::default();
    let error = json!({
        "type": "object",
        "properties": {"status": {"type": "integer"}, "code": {"type": "string"}, "message": {"type": "string"}},
        "required": ["status", "code", "message"],
    });
    schemas.define(ERROR_SCHEMA, error);
    let mut paths = json!({});
    for route in routes::all() {
        paths[&route.path][route.method.as_str().to_lowercase()] = operation(route, &mut schemas);
    }
    json!({
        "openapi": "3.0.3",
        "info": {
            "title": "abide",
            "version": env!("CARGO_PKG_VERSION"),
            "description": "Without `org`, a request is for the token's own organisation.",
        },
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
            "schemas": schemas.into_components(),
        },
    })
}

fn operation(route: &Route, schemas: &mut Schemas) -> Value {
    let mut operation = json!({
        "operationId": route.name,
        // Generators group operations by this, which is the path's segment after the version.
        "tags": [route.path.split('/').nth(2)],
        "parameters": parameters(route, schemas),
        "responses": {
            "200": success(route, schemas),
            "default": {"description": "An error.", "content": {"application/json": {"schema": reference(ERROR_SCHEMA)}}},
        },
    });
    describe(&mut operation, &route.rpc.parent_file(), route.rpc.path());
    if route.method == Method::POST {
        let fields = schemas.of_fields(route.free_fields(), Direction::Request);
        let body = schemas.define(&format!("{}Body", route.name), fields);
        operation["requestBody"] = json!({"required": false, "content": {"application/json": {"schema": body}}});
    }
    operation
}

fn parameters(route: &Route, schemas: &mut Schemas) -> Vec<Value> {
    let text = json!({"type": "string"});
    let header = |name: &str, description: &str| json!({"name": name, "in": "header", "description": description, "schema": text});
    let mut parameters = Vec::new();
    for name in route.path_fields() {
        parameters.push(json!({"name": name, "in": "path", "required": true, "schema": text}));
    }
    if route.method != Method::POST {
        parameters.extend(route.free_fields().iter().map(|field| query_parameter(route, field, schemas)));
    }
    if route.takes_idempotency_key() {
        parameters.push(header("Idempotency-Key", "The same as `request_id`."));
    }
    if route.response_form() == ResponseForm::RunEventStream {
        parameters.push(header("Last-Event-ID", "The stream resumes after the event with this id."));
    }
    parameters
}

fn query_parameter(route: &Route, field: &FieldDescriptor, schemas: &mut Schemas) -> Value {
    // Generators disagree on how to write an object in a query.
    let schema = if field.is_map() {
        json!({"type": "array", "items": {"type": "string", "example": "KEY=VALUE"}})
    } else {
        schemas.of_field(field, Direction::Request)
    };
    let mut parameter = json!({"name": field.name(), "in": "query", "schema": schema});
    describe(&mut parameter, &field.parent_file(), field.path());
    if let Some((_, default)) = route.defaults.iter().find(|(name, _)| name == field.name()) {
        let comment = parameter["description"].as_str().unwrap_or_default();
        parameter["description"] = format!("{comment} Over HTTP, the default is `{default}`.").trim().into();
    }
    parameter
}

fn success(route: &Route, schemas: &mut Schemas) -> Value {
    let response = route.rpc.output();
    let (description, media_type, schema) = match route.response_form() {
        ResponseForm::Json => {
            let schema = match &route.response_field {
                Some(field) => schemas.of_field(field, Direction::Response),
                None => schemas.of_message(&response, Direction::Response),
            };
            ("The answer.", "application/json", schema)
        }
        ResponseForm::Bytes => ("The file.", "application/octet-stream", json!({"type": "string", "format": "binary"})),
        ResponseForm::EventStream | ResponseForm::RunEventStream => {
            let mut data = schemas.of_fields(response.fields(), Direction::Response);
            data["properties"]["error"] = reference(ERROR_SCHEMA);
            data.as_object_mut().and_then(|data| data.remove("required"));
            let data = schemas.define(&schema_name(&response), data);
            // Some generated clients parse each event's data, and others return the text of the whole stream.
            let schema = json!({"anyOf": [data, {"type": "string"}]});
            (
                "Server-sent events, whose data is JSON. A stream that fails ends with `error`.",
                "text/event-stream",
                schema,
            )
        }
    };
    json!({"description": description, "content": {media_type: {"schema": schema}}})
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn no_two_schemas_share_a_name_and_every_reference_leads_to_one() {
        let mut names: BTreeSet<_> = routes::all().iter().map(|route| format!("{}Body", route.name)).collect();
        names.insert(ERROR_SCHEMA.into());
        for message in abide_api::json::pool().all_messages().filter(|message| message.package_name() == "abide.v1") {
            assert!(names.insert(schema_name(&message)), "{} needs another name", message.full_name());
        }
        let document = document();
        for rest in document_text().split(r##""$ref":"#"##).skip(1) {
            let pointer = rest.split('"').next().unwrap();
            assert!(document.pointer(pointer).is_some_and(Value::is_object), "{pointer}");
        }
    }

    #[test]
    fn a_run_is_described_as_it_is_sent() {
        let document = document();
        let start = &document["paths"]["/v1/runs"]["post"];
        assert_eq!(start["responses"]["200"]["content"]["application/json"]["schema"], reference("Run"));
        assert_eq!(start["parameters"][0]["name"], "Idempotency-Key");
        assert!(start["description"].is_string());

        let schemas = &document["components"]["schemas"];
        let required = schemas["Run"]["required"].as_array().unwrap();
        assert!(required.contains(&"state".into()) && !required.contains(&"output".into()));
        assert_eq!(schemas["Run"]["properties"]["created_at"]["format"], "date-time");
        assert!(schemas["Run"]["properties"]["output"].get("type").is_none());

        let decision = &schemas["ApproveBody"];
        assert!(decision.get("required").is_none());
        assert!(decision["properties"].get("comment").is_some() && decision["properties"].get("decision").is_none());
    }
}
