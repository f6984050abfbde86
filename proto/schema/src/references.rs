//! Follows the keywords that apply another schema to the same value, such as `$ref` and `allOf`.
//!
//! A long chain of them overflows the validator's stack, and a schema that refers twice to one that refers twice to a
//! third doubles its work at each step. Both are refused here, before any value is checked. A cycle is not refused,
//! because schemas made from OpenAPI's inheritance have them. The limits of the helper process bound what this misses.

use std::collections::HashMap;

use abide_proto::json::items;
use percent_encoding::percent_decode_str;
use serde_json::Value;

use super::descendants;

const MAX_CHAIN: usize = 64;
const MAX_APPLICATIONS: usize = 100_000;

/// What applying one schema to one value leads to.
#[derive(Clone, Copy, Default)]
struct Expansion {
    longest_chain: usize,
    applications: usize,
}

struct Walk<'a> {
    root: &'a Value,
    /// The schemas that have an identifier or an anchor.
    named: HashMap<&'a str, &'a Value>,
    expansions: HashMap<*const Value, Expansion>,
}

pub(super) fn check(root: &Value) -> Result<(), String> {
    let mut walk = Walk { root, named: HashMap::new(), expansions: HashMap::new() };
    for schema in descendants(root) {
        for keyword in ["$id", "$anchor", "$dynamicAnchor"] {
            if let Some(name) = schema[keyword].as_str() {
                walk.named.insert(name.trim_matches('#'), schema);
            }
        }
    }
    for schema in descendants(root).filter(|value| value.is_object()) {
        walk.expand(schema, 1)?;
    }
    Ok(())
}

impl<'a> Walk<'a> {
    /// `position` is the schema's place in the chain that has led to it.
    fn expand(&mut self, schema: &'a Value, position: usize) -> Result<Expansion, String> {
        let too_long = || format!("has a chain of `$ref`, `allOf` or the like over the limit of {MAX_CHAIN} links");
        let address = std::ptr::from_ref(schema);
        if let Some(known) = self.expansions.get(&address) {
            return Ok(*known);
        }
        if position > MAX_CHAIN {
            return Err(too_long());
        }
        // A cycle finds this entry, and so adds nothing.
        self.expansions.insert(address, Expansion::default());
        let mut expansion = Expansion { longest_chain: 1, applications: 1 };
        for applied in self.applied_to_same_value(schema) {
            let inner = self.expand(applied, position + 1)?;
            expansion.longest_chain = expansion.longest_chain.max(inner.longest_chain + 1);
            expansion.applications += inner.applications;
        }
        if expansion.longest_chain > MAX_CHAIN {
            return Err(too_long());
        }
        if expansion.applications > MAX_APPLICATIONS {
            return Err("has references that multiply past the limit of 100,000 checks of one value".into());
        }
        self.expansions.insert(address, expansion);
        Ok(expansion)
    }

    fn applied_to_same_value(&self, schema: &'a Value) -> Vec<&'a Value> {
        let mut applied = Vec::new();
        for (keyword, argument) in schema.as_object().into_iter().flatten() {
            match keyword.as_str() {
                "$ref" | "$dynamicRef" => applied.extend(argument.as_str().and_then(|target| self.resolve(target))),
                "allOf" | "anyOf" | "oneOf" => applied.extend(items(argument)),
                "not" | "if" | "then" | "else" => applied.push(argument),
                "dependentSchemas" | "dependencies" => {
                    applied.extend(argument.as_object().into_iter().flat_map(|by_name| by_name.values()));
                }
                _ => {}
            }
        }
        applied
    }

    fn resolve(&self, reference: &str) -> Option<&'a Value> {
        let (identifier, fragment) = reference.split_once('#').unwrap_or((reference, ""));
        if !fragment.is_empty() && !fragment.starts_with('/') {
            return self.named.get(fragment).copied();
        }
        let document: &'a Value =
            if identifier.is_empty() { self.root } else { self.named.get(identifier).copied()? };
        document.pointer(&percent_decode_str(fragment).decode_utf8_lossy())
    }
}
