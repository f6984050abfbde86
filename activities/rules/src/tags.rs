//! Tags, by which runs are found, their usage is summed, and budgets cover them.
//!
//! A run has a tag for its organisation, for its own and its ancestors' agents, and for each pair of its session's metadata.

use std::{collections::BTreeSet, fmt};

use abide_proto::{actor::END_USER_KEY, caller::Caller, id::Digest, placeholders::Values, wording::excerpt};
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
    tags.extend(of_metadata(metadata));
    tags
}

/// A session that acts for no end user can still be about one. With a plain `end_user` in its metadata, it counts as theirs.
pub fn of_metadata(metadata: &Values) -> Vec<Tag> {
    let mut tags: Vec<_> = metadata.iter().map(|(key, value)| Tag::metadata(key, value)).collect();
    if !metadata.contains_key(END_USER_KEY)
        && let Some(end_user) = metadata.get(END_USER)
    {
        tags.push(Tag::metadata(END_USER_KEY, end_user));
    }
    tags
}

/// Returns the metadata of a session that is told what was said in an earlier one. The pairs that it is given win.
///
/// It has the same customer's text, so it is theirs too. It must not act for the earlier one's sender or end user.
pub fn metadata_with_context(earlier: &Values, given: Values) -> Result<Values, String> {
    let mut metadata = earlier.clone();
    metadata.retain(|key, value| !Caller::is_claimed_in(&Values::from([(key.clone(), value.clone())])));
    if let Some(end_user) = earlier.get(END_USER_KEY) {
        metadata.insert(END_USER.into(), end_user.clone());
    }
    metadata.extend(given);
    // A session of an earlier release may have more keys.
    if metadata.len() > MAX_METADATA_KEYS.max(earlier.len()) {
        return Err(format!("with the earlier session's, the metadata would have over {MAX_METADATA_KEYS} keys"));
    }
    Ok(metadata)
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

    fn pairs(pairs: &[(&str, &str)]) -> Values {
        pairs.iter().map(|(key, value)| ((*key).into(), (*value).into())).collect()
    }

    #[test]
    fn a_plain_end_user_counts_unless_the_session_acts_for_one() {
        let ann = Tag::metadata(metadata_key("end_user"), "ann");
        assert!(of_metadata(&pairs(&[("end_user", "ann")])).contains(&ann));
        assert!(!of_metadata(&pairs(&[("end_user", "ann"), (END_USER_KEY, "bob")])).contains(&ann));
    }

    #[test]
    fn context_brings_the_customer_along_and_not_their_identity() {
        let mut earlier = pairs(&[("customer", "7"), ("ticket", "1"), (END_USER_KEY, "ann")]);
        earlier.extend(Caller::claim("slack_user", "U1"));
        let metadata = metadata_with_context(&earlier, pairs(&[("ticket", "2")])).unwrap();
        assert_eq!(metadata, pairs(&[("customer", "7"), ("end_user", "ann"), ("ticket", "2")]));
        let most = (0..MAX_METADATA_KEYS).map(|key| (key.to_string(), String::new())).collect();
        assert!(metadata_with_context(&earlier, most).is_err());
    }

    #[test]
    fn a_prefix_reaches_a_key_whose_name_is_taken() {
        let keys = ["customer", "end_user", "metadata.end_user"].map(metadata_key);
        assert_eq!(keys, ["customer", END_USER_KEY, "end_user"]);
    }
}
