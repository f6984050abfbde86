//! Which version of a plugin a rollback goes to.

use abide_documents::plugin::Version;

const SHORTEST_DIGEST: usize = 8;

/// `versions` has the newest first. `wanted` is a version's name or the start of its digest.
/// If it is empty, the version before the current one is meant.
pub fn rollback_version<'a>(versions: &'a [Version], wanted: &str) -> Option<&'a Version> {
    if wanted.is_empty() {
        return versions.iter().skip_while(|version| !version.current).nth(1);
    }
    versions.iter().find(|version| {
        let has_digest = wanted.len() >= SHORTEST_DIGEST && version.digest.as_str().starts_with(wanted);
        version.version.as_deref() == Some(wanted) || has_digest
    })
}

#[cfg(test)]
mod tests {
    use abide_proto::id::Digest;

    use super::*;

    #[test]
    fn a_rollback_goes_to_the_named_version_or_to_the_one_before_the_current() {
        let versions = [3_u32, 2, 1].map(|number| Version {
            number,
            version: Some(format!("{number}.0")),
            digest: Digest::of_bytes(&number.to_be_bytes()),
            current: number == 2,
            pushed_by: "ada".into(),
            pushed_at: jiff::Timestamp::UNIX_EPOCH,
        });
        let number = |wanted: &str| rollback_version(&versions, wanted).map(|version| version.number);
        assert_eq!(number(""), Some(1));
        assert_eq!(number("3.0"), Some(3));
        assert_eq!(number("4.0"), None);
        assert_eq!(number(&versions[0].digest.as_str()[..8]), Some(3));
        assert_eq!(number(&versions[0].digest.as_str()[..7]), None);
        assert_eq!(rollback_version(&versions[..2], ""), None);
    }
}
