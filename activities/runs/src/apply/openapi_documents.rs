//! Reads and stores the operations of the toolsets that are being applied.

use std::collections::BTreeMap;

use abide_documents::{Diagnostic, Kind, LocatedDocument, OpenApiSource, Severity};
use abide_store::Store;

use crate::{Error, Result};

/// The contents of OpenAPI documents, keyed by the folder of a toolset's file and by the toolset's `document`.
pub type OpenApiDocuments = BTreeMap<(String, String), Vec<u8>>;

/// Completes a toolset that has `openapi`, and returns it with its error or its warning. Any other document is left as it is.
pub(super) async fn read_operations(
    store: &Store,
    org: &str,
    mut located: LocatedDocument,
    folder: &str,
    contents: &OpenApiDocuments,
) -> Result<(LocatedDocument, Option<Diagnostic>)> {
    let Some(source) = located.document.spec.openapi_source() else { return Ok((located, None)) };
    let Some(content) = contents.get(&(folder.to_owned(), source.document.clone())).cloned() else {
        let org = located.document.metadata.org.as_deref().unwrap_or(org);
        if has_operations(store, org, source).await? {
            return Ok((located, None));
        }
        let message = format!("`{}` was not found; put it beside this file, and use `abide apply`", source.document);
        let error = located.diagnose(Severity::Error, "/spec/openapi/document", message);
        return Ok((located, Some(error)));
    };
    let reading = tokio::task::spawn_blocking(move || {
        let read = abide_openapi::read_for_toolset(&mut located, &content);
        (located, read)
    });
    match reading.await.map_err(|panic| Error::Internal(panic.to_string()))? {
        (located, Ok(api)) => {
            store.holding_for(abide_store::ContentHolder::Documents).put_blobs(vec![api.json]).await?;
            Ok((located, api.warning))
        }
        (located, Err(error)) => Ok((located, Some(*error))),
    }
}

/// What `abide get` prints can be applied without the document. Whoever names a digest can read its content, so the
/// organisation must have it already.
async fn has_operations(store: &Store, org: &str, source: &OpenApiSource) -> Result<bool> {
    if source.operations_digest.is_none() || source.base_url.is_empty() {
        return Ok(false);
    }
    let is_same = |known: &OpenApiSource| {
        known.operations_digest == source.operations_digest && known.document == source.document
    };
    for resource in store.resources(org, Kind::Toolset).await? {
        if store.versions(&resource).await?.iter().filter_map(|version| version.spec.openapi_source()).any(is_same) {
            return Ok(true);
        }
    }
    Ok(false)
}
