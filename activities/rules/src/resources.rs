//! When applying a document makes a new version of its resource.

use std::path::Path;

use abide_documents::Document;
use abide_proto::placeholders::Values;

/// What applying a document does to its resource.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Change {
    Created,
    Updated,
    Unchanged,
}

/// All that one version of a resource consists of.
#[derive(Clone, Copy, PartialEq)]
pub struct VersionContent<'a> {
    /// The document, without its secrets' values.
    pub document: &'a Document,
    /// The folder that the document came from.
    pub origin: &'a Path,
    /// This is `None` if the stored secrets cannot be decrypted.
    pub secrets: Option<&'a Values>,
}

/// Returns the resource's version number after `applied`. `current` is its present number and content, if it exists.
pub fn next_version(current: Option<(u32, VersionContent<'_>)>, applied: VersionContent<'_>) -> (u32, Change) {
    match current {
        None => (1, Change::Created),
        Some((number, content)) if content == applied => (number, Change::Unchanged),
        Some((number, _)) => (number + 1, Change::Updated),
    }
}

#[cfg(test)]
mod tests {
    use abide_documents::Spec;

    use super::*;

    fn environment(slug: &str) -> Document {
        let mut document = Document { metadata: Default::default(), spec: Spec::Environment(Default::default()) };
        document.metadata.slug = slug.into();
        document
    }

    #[test]
    fn another_document_origin_or_secret_makes_a_new_version() {
        let document = environment("staging");
        let other_document = environment("production");
        let secrets = Values::default();
        let applied = VersionContent { document: &document, origin: Path::new("/a"), secrets: Some(&secrets) };
        assert_eq!(next_version(None, applied), (1, Change::Created));
        assert_eq!(next_version(Some((3, applied)), applied), (3, Change::Unchanged));
        for current in [
            VersionContent { document: &other_document, ..applied },
            VersionContent { origin: Path::new("/b"), ..applied },
            VersionContent { secrets: None, ..applied },
        ] {
            assert_eq!(next_version(Some((3, current)), applied), (4, Change::Updated));
        }
    }
}
