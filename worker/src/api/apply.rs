//! Applies files.

use std::collections::BTreeSet;

use abide_proto::{
    api::{Applied, ApplyRequest, ApplyResponse},
    document::{self, API_VERSION, Diagnostic, Kind, Located, Severity, Spec, did_you_mean},
};
use abide_store::{Resource, Store};
use serde_json::json;

use super::{Result, org};

pub(super) async fn apply(store: &Store, request: ApplyRequest, by: &str) -> Result<ApplyResponse> {
    let org = org(&request.org);
    let (mut documents, mut folders, mut diagnostics) = (Vec::new(), Vec::new(), Vec::new());
    let mut warnings = Vec::new();
    for file in request.files {
        let reading = document::read(&file.name, &file.content);
        folders.extend(reading.documents.iter().map(|_| file.folder.clone()));
        documents.extend(reading.documents);
        diagnostics.extend(reading.errors);
        warnings.extend(reading.warnings);
    }
    diagnostics.extend(document::duplicates(&documents, org));

    let mut applied = Vec::new();
    if diagnostics.is_empty() {
        let stored = documents.iter().map(|located| located.document.clone()).zip(folders);
        applied = store.apply(org, stored.collect(), by).await?;
        diagnostics = warnings;
        for (located, applied) in documents.iter().zip(&applied) {
            diagnostics.extend(absent_references(store, &applied.org, located).await?);
        }
    }
    let applied = applied.into_iter().map(|applied| Applied {
        org: applied.org,
        kind: applied.kind.to_string(),
        slug: applied.slug,
        id: applied.id,
        version: applied.version,
        change: applied.change.to_string(),
    });
    Ok(ApplyResponse { applied: applied.collect(), diagnostics: diagnostics.into_iter().map(Into::into).collect() })
}

async fn absent_references(store: &Store, org: &str, located: &Located) -> Result<Vec<Diagnostic>> {
    let Spec::Agent(agent) = &located.document.spec else { return Ok(Vec::new()) };
    let servers = store.resources(org, Kind::McpServer).await?;
    let known: BTreeSet<_> = servers.iter().map(|server| server.document.metadata.slug.as_str()).collect();
    let warnings = agent.mcp_server_usages.iter().enumerate().filter_map(|(index, usage)| {
        let slug = usage.slug();
        let message = if !usage.mcp_server_ref.is_within(org) {
            format!(
                "a reference cannot reach into another organisation; apply `{slug}` in `{org}`, and remove `org` here"
            )
        } else if known.contains(slug.as_str()) {
            return None;
        } else {
            let hint =
                did_you_mean(&slug, known.iter().copied()).unwrap_or("; apply it before running this agent".into());
            format!("there is no McpServer `{slug}` in the organisation `{org}`{hint}")
        };
        Some(located.diagnose(
            Severity::Warning,
            &format!("/spec/mcp_server_usages/{index}/mcp_server_ref/slug"),
            message,
        ))
    });
    Ok(warnings.collect())
}

/// The resource as a document that can be applied again.
pub(super) fn as_applied(Resource { id, version, mut document, .. }: Resource) -> String {
    (document.metadata.id, document.metadata.version) = (Some(id), Some(version.into()));
    let fields = json!(document);
    json!({"apiVersion": API_VERSION, "kind": fields["kind"], "metadata": fields["metadata"], "spec": fields["spec"]})
        .to_string()
}
