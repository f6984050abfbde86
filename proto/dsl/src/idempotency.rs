//! The declaration that a write takes an idempotency key: where the key goes, and how long the server remembers it.
//!
//! A task makes it in `metadata.idempotent`, and a server or a toolset in `idempotent_tools`.

use abide_proto::{id::OperationId, names::did_you_mean};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    Action, Callee, duration,
    fields::{JsonCursor, Reader},
};

const METADATA_KEY: &str = "idempotent";
const FIELDS: [&str; 6] = ["argument", "header", "meta", "quoted", "replays_errors", "window"];
const MIN_WINDOW_MS: i64 = 1000;
/// A key in one of these would replace what the request needs there.
const RESERVED_HEADERS: [&str; 7] =
    ["accept", "authorization", "content-length", "content-type", "cookie", "host", "mcp-session-id"];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Idempotency {
    pub place: KeyPlace,
    /// How long the server remembers a key.
    pub window_ms: i64,
    /// The server answers a repeated key with the error that it has stored, and does not mark that answer.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub replays_errors: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum KeyPlace {
    /// The name of an argument, or a path to one with dots.
    Argument(String),
    Header {
        name: String,
        is_quoted: bool,
    },
    /// The `_meta` of an MCP request.
    Meta,
}

impl KeyPlace {
    /// The field that declares this place.
    pub fn field(&self) -> &'static str {
        match self {
            Self::Argument(_) => "argument",
            Self::Header { .. } => "header",
            Self::Meta => "meta",
        }
    }
}

/// Returns an operation's key. An operation's id is derived from its run's, which is random, so no other run has the same key.
pub fn key_of(operation: OperationId) -> String {
    operation.to_string()
}

impl Idempotency {
    /// Reads a declaration such as `{header: Idempotency-Key, window: 24h}`.
    pub fn parse(declaration: &Value) -> Result<Self, String> {
        let fields = declaration.as_object().ok_or("give a map such as `{header: Idempotency-Key, window: 24h}`")?;
        if let Some(unknown) = fields.keys().find(|field| !FIELDS.contains(&field.as_str())) {
            return Err(format!("`{unknown}` has no effect{}", did_you_mean(unknown, FIELDS).unwrap_or_default()));
        }
        let flag = |name: &str| match &declaration[name] {
            Value::Null => Ok(false),
            value => value.as_bool().ok_or(format!("`{name}` must be `true` or `false`")),
        };
        let is_quoted = flag("quoted")?;
        let replays_errors = flag("replays_errors")?;
        let place = match (&declaration["argument"], &declaration["header"], flag("meta")?) {
            (Value::String(path), Value::Null, false) if !path.split('.').any(str::is_empty) => {
                KeyPlace::Argument(path.clone())
            }
            (Value::Null, Value::String(name), false) if can_carry_key(name) => {
                KeyPlace::Header { name: name.clone(), is_quoted }
            }
            (Value::Null, Value::String(name), false) => return Err(format!("`{name}` is no header for a key")),
            (Value::Null, Value::Null, true) => KeyPlace::Meta,
            _ => {
                return Err(
                    "say where the key goes, with one of `argument: NAME`, `header: NAME` and `meta: true`".into()
                );
            }
        };
        if is_quoted && !matches!(place, KeyPlace::Header { .. }) {
            return Err("`quoted` is only for a `header`".into());
        }
        match duration::millis(&declaration["window"]) {
            Ok(window_ms) if window_ms >= MIN_WINDOW_MS => Ok(Self { place, window_ms, replays_errors }),
            _ => {
                Err("`window` must say how long the server remembers a key, such as `24h`, and be at least `1s`".into())
            }
        }
    }

    /// How long after its first send a write may be sent again. The other half of the window is for a send that is slow to arrive.
    pub fn resend_period_ms(&self) -> i64 {
        self.window_ms / 2
    }

    /// Puts the key into the arguments, if it is one of them. It replaces whatever is in its place.
    pub fn fill(&self, arguments: &mut Value, key: &str) {
        let KeyPlace::Argument(path) = &self.place else { return };
        let mut place = arguments;
        for name in path.split('.') {
            if !place.is_object() {
                *place = json!({});
            }
            place = &mut place[name];
        }
        *place = key.into();
    }

    /// Whether the arguments have a value in the key's place.
    pub fn is_given_in(&self, arguments: &Value) -> bool {
        let KeyPlace::Argument(path) = &self.place else { return false };
        !path.split('.').fold(arguments, |value, name| &value[name]).is_null()
    }

    /// Returns the header that carries the key, if there is one.
    pub fn header(&self, key: &str) -> Option<(&str, String)> {
        match &self.place {
            KeyPlace::Header { name, is_quoted: true } => Some((name, format!("\"{key}\""))),
            KeyPlace::Header { name, is_quoted: false } => Some((name, key.to_owned())),
            KeyPlace::Argument(_) | KeyPlace::Meta => None,
        }
    }

    /// Returns a tool's schema without the key. Returns None if the key is an argument that the schema does not have.
    ///
    /// A workflow's own request has no schema, and so nothing to take out.
    pub fn schema_without_key(&self, schema: &Value) -> Option<Value> {
        let mut schema = schema.clone();
        match &self.place {
            KeyPlace::Argument(path) if !schema.is_null() => {
                let names: Vec<_> = path.split('.').collect();
                let (name, parents) = names.split_last()?;
                let mut owner = &mut schema;
                for parent in parents {
                    owner = owner.get_mut("properties")?.get_mut(parent)?;
                }
                remove_property(owner, name)?;
            }
            KeyPlace::Header { name, .. } => {
                let mut properties = schema["properties"].as_object().into_iter().flat_map(|map| map.keys());
                if let Some(property) = properties.find(|property| property.eq_ignore_ascii_case(name)).cloned() {
                    remove_property(&mut schema, &property);
                }
            }
            KeyPlace::Argument(_) | KeyPlace::Meta => {}
        }
        Some(schema)
    }
}

/// Returns the schema of the property that was removed.
fn remove_property(schema: &mut Value, name: &str) -> Option<Value> {
    let removed = schema.get_mut("properties")?.as_object_mut()?.shift_remove(name)?;
    if let Some(Value::Array(required)) = schema.get_mut("required") {
        required.retain(|required| required != name);
    }
    Some(removed)
}

fn can_carry_key(header: &str) -> bool {
    let is_legal = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_';
    !header.is_empty() && header.bytes().all(is_legal) && !RESERVED_HEADERS.contains(&header.to_lowercase().as_str())
}

impl Reader {
    /// Reads a task's `metadata.idempotent`.
    pub(crate) fn idempotency(&mut self, task: &JsonCursor<'_>, action: &Action) -> Option<Idempotency> {
        let metadata = task.get("metadata");
        let declaration = metadata.get(METADATA_KEY);
        declaration.given()?;
        let checked = Idempotency::parse(declaration.value).and_then(|idempotency| match action {
            _ if metadata.get("repeatable").value == &Value::Bool(true) => {
                Err("a task is `repeatable` or has a key, not both".into())
            }
            Action::Call { callee: Callee::Http | Callee::Openapi, .. } if idempotency.place == KeyPlace::Meta => {
                Err("only `call: mcp` has `meta`; give `header` or `argument`".into())
            }
            Action::Call { callee: Callee::Http | Callee::Openapi | Callee::Mcp, .. } => Ok(idempotency),
            _ => Err("only a task that is itself a `call: http`, `openapi` or `mcp` can have a key".into()),
        });
        if let Err(why) = &checked
            && self.checks_code
        {
            self.fault(&declaration, format!("`{METADATA_KEY}`: {why}"));
        }
        checked.ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::compile;

    fn argument(path: &str) -> Idempotency {
        Idempotency::parse(&json!({"argument": path, "window": "24h"})).unwrap()
    }

    #[test]
    fn a_declaration_has_one_place_and_a_window() {
        assert_eq!(argument("key").resend_period_ms(), 12 * 3_600_000);
        for (declaration, complaint) in [
            (json!(true), "give a map"),
            (json!({"window": "1h"}), "say where"),
            (json!({"argument": "key", "meta": true, "window": "1h"}), "say where"),
            (json!({"argument": "body.", "window": "1h"}), "say where"),
            (json!({"header": "Authorization", "window": "1h"}), "no header for a key"),
            (json!({"header": "a b", "window": "1h"}), "no header for a key"),
            (json!({"meta": true, "quoted": true, "window": "1h"}), "only for a `header`"),
            (json!({"meta": true}), "`window`"),
            (json!({"meta": true, "window": "0s"}), "`window`"),
            (json!({"meta": true, "windows": "1h"}), "did you mean `window`"),
        ] {
            assert!(Idempotency::parse(&declaration).unwrap_err().contains(complaint), "{declaration}");
        }
    }

    #[test]
    fn an_argument_is_taken_out_of_the_schema_and_filled_in() {
        let body = json!({"properties": {"key": {}, "amount": {}}, "required": ["key", "amount"]});
        let rest = json!({"properties": {"amount": {}}, "required": ["amount"]});
        assert_eq!(argument("key").schema_without_key(&body), Some(rest.clone()));
        assert_eq!(argument("key").schema_without_key(&rest), None);
        let nested = argument("body.key");
        assert_eq!(
            nested.schema_without_key(&json!({"properties": {"body": body}})),
            Some(json!({"properties": {"body": rest}}))
        );

        let mut arguments = json!({"body": {"amount": 5, "key": "the model's"}});
        assert!(nested.is_given_in(&arguments));
        nested.fill(&mut arguments, "ours");
        assert_eq!(arguments, json!({"body": {"amount": 5, "key": "ours"}}));
    }

    #[test]
    fn a_header_is_bare_unless_it_is_declared_as_quoted() {
        let header = |quoted| Idempotency::parse(&json!({"header": "Key", "quoted": quoted, "window": 60})).unwrap();
        assert_eq!(header(false).header("k"), Some(("Key", "k".into())));
        assert_eq!(header(true).header("k"), Some(("Key", "\"k\"".into())));
    }

    #[test]
    fn only_a_call_that_can_carry_the_key_declares_one() {
        let compiled = |mut task: Value, declaration: Value| {
            task["metadata"] = json!({"idempotent": declaration});
            let (program, faults) = compile(&json!({"do": [{"pay": task}]}), true, false);
            (program.nodes[1].idempotency.is_some(), faults.len())
        };
        let post = json!({"call": "http", "with": {"method": "post", "endpoint": "https://shop.example"}});
        let header = json!({"header": "Idempotency-Key", "window": "24h"});
        assert_eq!(compiled(post.clone(), header.clone()), (true, 0));
        assert_eq!(compiled(post, json!({"meta": true, "window": "24h"})), (false, 1));
        assert_eq!(compiled(json!({"set": 1}), header), (false, 1));
    }
}
