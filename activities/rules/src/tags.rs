//! Tags, by which runs are found, their usage is summed, and budgets cover them.
//!
//! A run has a tag for its organisation, for its own and its ancestors' agents, and for each pair of its session's metadata.

use std::{collections::BTreeSet, fmt};

use abide_proto::{actor::END_USER_KEY, id::Digest, placeholders::Values, wording::excerpt};
use serde_json::json;

/// Each key of a session's metadata has totals of its own, to which each model call adds.
pub const MAX_METADATA_KEYS: usize = 64;
/// What people write for the key that holds an end user's id.
const END_USER: &str = "end_user";
/// This marks a key whose name would otherwise mean something else, as in `metadata.agent`.
const KEY_PREFIX: &str = "metadata.";
const SHOWN_CHARS: usize = 80;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum TagKind {
    Organization,
    Agent,
    Metadata,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tag {
    pub kind: TagKind,
    /// It is empty except for metadata.
    pub key: String,
    pub value: String,
}

impl Tag {
    pub fn organization() -> Self {
        Self { kind: TagKind::Organization, key: String::new(), value: String::new() }
    }

    pub fn agent(slug: &str) -> Self {
        Self { kind: TagKind::Agent, key: String::new(), value: slug.into() }
    }

    pub fn metadata(key: &str, value: &str) -> Self {
        Self { kind: TagKind::Metadata, key: key.into(), value: value.into() }
    }

    /// Identifies the tag in an index, for which its value may be too long.
    pub fn digest(&self, org: &str) -> String {
        let digest = Digest::of_json(&json!([org, self.kind.to_string(), self.key, self.value]));
        // Garbage collection would take a whole digest for a reference to content.
        digest.as_str()[..32].into()
    }

    /// Returns a number that an organisation's tags share if they differ only in their values.
    pub fn dimension(&self, org: &str) -> i64 {
        let digest = Digest::of_json(&json!([org, self.kind.to_string(), self.key]));
        u64::from_str_radix(&digest.as_str()[..16], 16).expect("a digest is hexadecimal") as i64
    }
}

impl fmt::Display for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let value = excerpt(&self.value, SHOWN_CHARS);
        match self.kind {
            TagKind::Organization => write!(f, "the organisation"),
            TagKind::Agent => write!(f, "the agent {value}"),
            TagKind::Metadata if self.key == END_USER_KEY => write!(f, "the end user {value}"),
            TagKind::Metadata => write!(f, "{}={value}", excerpt(&self.key, SHOWN_CHARS)),
        }
    }
}

/// Returns the key of metadata that a person means by this name.
pub fn metadata_key(name: &str) -> &str {
    if name == END_USER {
        return END_USER_KEY;
    }
    name.strip_prefix(KEY_PREFIX).unwrap_or(name)
}

pub fn of_run<'a>(agents: impl IntoIterator<Item = &'a str>, metadata: &Values) -> BTreeSet<Tag> {
    let mut tags = BTreeSet::from([Tag::organization()]);
    tags.extend(agents.into_iter().map(Tag::agent));
    tags.extend(metadata.iter().map(|(key, value)| Tag::metadata(key, value)));
    tags
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tags_of_one_key_share_a_dimension_within_their_organisation() {
        let seven = Tag::metadata("customer", "7");
        let eight = Tag::metadata("customer", "8");
        assert_eq!(seven.dimension("acme"), eight.dimension("acme"));
        assert_ne!(seven.digest("acme"), eight.digest("acme"));
        assert_ne!(seven.dimension("acme"), seven.dimension("other"));
        assert_ne!(Tag::metadata("", "7").digest("acme"), Tag::agent("7").digest("acme"));
    }

    #[test]
    fn a_prefix_reaches_a_key_whose_name_is_taken() {
        let keys = ["customer", "end_user", "metadata.end_user"].map(metadata_key);
        assert_eq!(keys, ["customer", END_USER_KEY, "end_user"]);
    }
}
