//! `idempotent_tools`: the tools of a server or a toolset that take an idempotency key.

use std::collections::BTreeMap;

use abide_dsl::{ValidationError, idempotency::Idempotency};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::fields::is_default;

/// Where a tool takes its idempotency key. Give one of `argument`, `header` and `meta`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct IdempotentTool {
    /// The argument that takes the key, such as `idempotencyKey` or `body.idempotency_key`. The model does not see it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub argument: Option<String>,
    /// The HTTP header that takes the key, such as `Idempotency-Key`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub header: Option<String>,
    /// Put the header's value in double quotes, as the IETF's draft has it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub quoted: bool,
    /// Send the key as `abide/idempotencyKey` in the request's `_meta`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub meta: bool,
    /// The server answers a repeated key with the error that it has stored, as the IETF's draft has it. The model then gets
    /// an error that answers a resend, unless that is about credentials or a limit.
    #[serde(default, skip_serializing_if = "is_default")]
    pub replays_errors: bool,
    /// How long the server remembers a key, such as `24h`. abide sends a call again only in the first half of that.
    pub window: String,
}

impl IdempotentTool {
    pub fn parse(&self) -> Result<Idempotency, String> {
        Idempotency::parse(&json!(self))
    }
}

/// `places` are those of `argument`, `header` and `meta` that the tools' source can carry.
pub fn check_idempotent_tools(
    tools: &BTreeMap<String, IdempotentTool>,
    repeatable_tools: &[String],
    places: &[&str],
) -> Vec<ValidationError> {
    let mut faults = Vec::new();
    for (name, tool) in tools {
        let why = match tool.parse() {
            Err(why) => why,
            Ok(_) if repeatable_tools.contains(name) => {
                format!("`{name}` is also in `repeatable_tools`, which would send it again with no key; keep one")
            }
            Ok(Idempotency { place, .. }) if !places.contains(&place.field()) => {
                format!("these calls have no `{}`; give `{}`", place.field(), places.join("` or `"))
            }
            Ok(_) => continue,
        };
        let name_in_pointer = name.replace('~', "~0").replace('/', "~1");
        faults.push(ValidationError::new(format!("/idempotent_tools/{name_in_pointer}"), why));
    }
    faults
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use crate::McpServerSpec;

    #[test]
    fn a_key_needs_a_place_that_the_server_has_and_a_tool_that_is_not_repeatable() {
        let faults = |mut server: Value, declaration: Value| {
            server["idempotent_tools"] = json!({"pay": declaration});
            let faults = from_value::<McpServerSpec>(server).unwrap().check();
            faults.into_iter().map(|fault| fault.message).collect::<String>()
        };
        let header = json!({"header": "Idempotency-Key", "window": "24h"});
        let http = json!({"url": "https://shop.example"});
        assert_eq!(faults(json!({"http": http}), header.clone()), "");
        assert!(faults(json!({"stdio": {"command": "shop"}}), header.clone()).contains("no `header`"));
        assert!(faults(json!({"http": http, "repeatable_tools": ["pay"]}), header).contains("keep one"));
        assert!(faults(json!({"http": http}), json!({"meta": true, "window": "soon"})).contains("`window`"));
    }
}
