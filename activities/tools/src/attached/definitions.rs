//! The attached tools, as the model is told of them.

use abide_documents::{
    McpServerSpec,
    records::query::{DEFAULT_ROWS, MAX_CONDITIONS, MAX_ROWS, MAX_VALUES, Op},
};
use abide_proto::{
    attached::{AttachedTool, AttachedTool::*},
    channel::MAX_TEXT_CHARS,
    tool::ToolDefinition,
};
use abide_rules::plan::PlannedTool;
use serde_json::{Value, json};
use strum::VariantNames;

/// `places` are the datastores or the channels that it can reach.
pub(super) fn plan(tool: AttachedTool, places: &[&str]) -> PlannedTool {
    let text = json!({"type": "string"});
    let object = |properties: Value, required: &[&str]| json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false});
    let (description, mut properties, mut required): (_, Value, Vec<&str>) = match tool {
        DescribeDatastore => (
            "Get a datastore's collections, their fields and rules, what this caller may do there, and the time now.",
            json!({}),
            vec![],
        ),
        FindRecords => {
            let scalar = json!({"type": ["string", "number", "boolean"]});
            let condition = json!({
                "field": text,
                "op": {"type": "string", "enum": Op::VARIANTS},
                "value": scalar,
                "values": {"type": "array", "items": scalar, "maxItems": MAX_VALUES, "description": "For `in` and `not_in`."},
            });
            let order = json!({"field": text, "direction": {"type": "string", "enum": ["asc", "desc"]}});
            (
                "Find the records that meet all conditions, newest first, and their total.",
                json!({
                    "collection": text,
                    "conditions": {"type": "array", "items": object(condition, &["field", "op"]), "maxItems": MAX_CONDITIONS},
                    "order_by": object(order, &["field"]),
                    "limit": {"type": "integer", "minimum": 1, "maximum": MAX_ROWS, "description": format!("Default {DEFAULT_ROWS}.")},
                    "offset": {"type": "integer", "minimum": 0, "maximum": u32::MAX},
                }),
                vec!["collection"],
            )
        }
        InsertRecord => (
            "Add a record. It gets its `id`, `created_at`, `updated_at` and `created_by` by itself.",
            json!({"collection": text, "record": {"type": "object", "description": "Its fields, by name."}}),
            vec!["collection", "record"],
        ),
        UpdateRecord => (
            "Change some fields of a record.",
            json!({"collection": text, "id": text, "fields": {"type": "object", "description": "The new values. Null clears a field."}}),
            vec!["collection", "id", "fields"],
        ),
        DeleteRecord => {
            ("Delete a record for good.", json!({"collection": text, "id": text}), vec!["collection", "id"])
        }
        SendChannelMessage => {
            let template = json!({
                "name": text,
                "language": {"type": "string", "description": "Needed if it has several."},
                "parameters": {"type": "object", "description": "Each text by the name or the number of its placeholder."},
                "header_image_link": text,
            });
            (
                "Send somebody a message: either `text` or a WhatsApp `template`. WhatsApp takes text only within 24 hours of the \
                 recipient's last message. It answers `accepted`, `refused` with the reason, or `queued`: then it is sent later, \
                 and you must not send it again.",
                json!({
                    "recipient": {"type": "string", "description": "A phone number with its country code, or the id of a Slack user or conversation."},
                    "text": {"type": "string", "minLength": 1, "maxLength": MAX_TEXT_CHARS},
                    "template": object(template, &["name"]),
                }),
                vec!["recipient"],
            )
        }
    };
    let place = if tool == SendChannelMessage { "channel" } else { "datastore" };
    properties[place] = json!({"type": "string", "enum": places});
    if places.len() > 1 {
        required.push(place);
    }
    let definition = ToolDefinition {
        name: tool.to_string(),
        description: description.into(),
        input_schema: object(properties, &required),
        read_only: Some(!tool.writes()),
        destructive: None,
        built_in: true,
    };
    PlannedTool::new("", &McpServerSpec::default(), definition, &Default::default())
}
