//! Applies files.

use std::collections::BTreeSet;

use abide_proto::{
    api::{Applied, ApplyRequest, ApplyResponse},
    document::{self, API_VERSION, Diagnostic, Kind, Located, Severity, Spec, default_skills, did_you_mean, slugify},
    workspace::is_secret,
};
use abide_store::{Resource, Store};
use serde_json::json;

use super::{Result, org};

pub(super) async fn apply(store: &Store, request: ApplyRequest, by: &str) -> Result<ApplyResponse> {
    let org = org(&request.org);
    let (mut documents, mut folders, mut diagnostics) = (Vec::new(), Vec::new(), Vec::new());
    let mut warnings = Vec::new();
    let files = request.files.iter().map(|file| (document::read(&file.name, &file.content), file.folder.as_str()));
    // A skill has no path that could be relative, so it is the same from whichever folder it comes.
    for (reading, folder) in files.chain(request.skills.iter().map(|skill| (skill.read(), ""))) {
        folders.extend(reading.documents.iter().map(|_| folder.to_owned()));
        documents.extend(reading.documents);
        diagnostics.extend(reading.errors);
        warnings.extend(reading.warnings);
    }
    diagnostics.extend(document::duplicates(&documents, org));

    if diagnostics.is_empty() {
        let blobs: Vec<_> = request
            .skills
            .into_iter()
            .flat_map(|skill| skill.files)
            .filter(|file| !is_secret(&file.path))
            .map(|file| file.content)
            .collect();
        store.put_blobs(blobs).await?;
        for located in &documents {
            diagnostics.extend(absent_files(store, located).await?);
        }
    }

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

async fn absent_files(store: &Store, located: &Located) -> Result<Option<Diagnostic>> {
    let Spec::Skill(skill) = &located.document.spec else { return Ok(None) };
    let wanted: BTreeSet<_> = skill.files.values().filter_map(|file| file.sha256.parse().ok()).collect();
    let message = "this worker does not have these files; apply the skill's folder".into();
    let has_all = wanted.len() <= document::MAX_SKILL_FILES && store.known_blobs(&wanted).await?.len() == wanted.len();
    Ok((!has_all).then(|| located.diagnose(Severity::Error, "/spec/files", message)))
}

async fn absent_references(store: &Store, org: &str, located: &Located) -> Result<Vec<Diagnostic>> {
    let Spec::Agent(agent) = &located.document.spec else { return Ok(Vec::new()) };
    let servers = (agent.mcp_server_usages.iter().enumerate()).map(|(index, usage)| {
        (Kind::McpServer, format!("mcp_server_usages/{index}/mcp_server_ref"), &usage.mcp_server_ref)
    });
    let skills =
        agent.skill_refs.iter().enumerate().map(|(index, skill)| (Kind::Skill, format!("skill_refs/{index}"), skill));
    let (references, mut warnings) = (servers.chain(skills).collect::<Vec<_>>(), Vec::new());
    for (kind, at, reference) in references {
        let slug = slugify(&reference.slug);
        let is_default = kind == Kind::Skill && default_skills().contains_key(&slug);
        let message = if !reference.is_within(org) {
            format!(
                "a reference cannot reach into another organisation; apply `{slug}` in `{org}`, and remove `org` here"
            )
        } else if is_default || store.find_resource(org, kind, &slug).await?.is_some() {
            continue;
        } else {
            let known = store.resources(org, kind).await?;
            let hint = did_you_mean(&slug, known.iter().map(|known| known.document.metadata.slug.as_str()));
            format!(
                "there is no {kind} `{slug}` in the organisation `{org}`{}",
                hint.unwrap_or("; apply it before running this agent".into())
            )
        };
        warnings.push(located.diagnose(Severity::Warning, &format!("/spec/{at}/slug"), message));
    }
    Ok(warnings)
}

/// The resource as a document that can be applied again.
pub(super) fn as_applied(Resource { id, version, mut document, .. }: Resource) -> String {
    (document.metadata.id, document.metadata.version) = (Some(id), Some(version.into()));
    if let Spec::Skill(skill) = &document.spec {
        document.metadata.annotations.insert("digest".into(), skill.digest().to_string());
    }
    let fields = json!(document);
    json!({"apiVersion": API_VERSION, "kind": fields["kind"], "metadata": fields["metadata"], "spec": fields["spec"]})
        .to_string()
}
