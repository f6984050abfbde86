//! Reads the files of an `Apply` request, checks that the caller may apply them, and audits what has changed.

use std::collections::BTreeMap;

use abide_api::{Applied, ApplyRequest, ApplyResponse};
use abide_documents::{Document, Severity, Spec, plugin::RESERVED_LABELS, read_in_project, workspace_folder};
use abide_proto::{access::Permission, workspace::is_secret};
use abide_runs::{ApplyOutcome, DocumentBatch};

use super::{Api, Result};

pub(super) async fn apply(api: &Api, request: ApplyRequest) -> Result<ApplyResponse> {
    let bearer = &api.bearer;
    let org = request.org.as_str();
    let mut batch = DocumentBatch::default();
    let home = std::env::home_dir().unwrap_or_default();
    let home = home.canonicalize().unwrap_or(home);
    let files = request.files.iter().map(|file| {
        // A folder of the caller's means nothing to a worker that does not use its machine's folders.
        let project = if api.runs.allows_local_access { workspace_folder(&file.folder, &home) } else { None };
        (read_in_project(&file.name, &file.content, project), file.folder.as_str())
    });
    // A skill has no path that could be relative, so it is the same from whichever folder it comes.
    for (reading, folder) in files.chain(request.skills.iter().map(|skill| (skill.read(), ""))) {
        batch.folders.extend(reading.documents.iter().map(|located| located.base_folder(folder).to_owned()));
        batch.documents.extend(reading.documents);
        batch.errors.extend(reading.errors);
        batch.warnings.extend(reading.warnings);
    }
    let openapi_documents = request.openapi_documents.into_iter();
    batch.openapi_documents = openapi_documents.map(|file| ((file.folder, file.path), file.content)).collect();
    let skill_files = request.skills.into_iter().flat_map(|skill| skill.files);
    batch.blobs = skill_files.filter(|file| !is_secret(&file.path)).map(|file| file.content).collect();
    for document @ Document { metadata, spec } in batch.documents.iter().map(|located| &located.document) {
        bearer.require_org(metadata.org.as_deref().unwrap_or(org))?;
        if matches!(spec, Spec::Trigger(trigger) if trigger.names_sender()) {
            bearer.require(Permission::Channel, &format!("the sender in the metadata of `{}`", metadata.slug))?;
        }
        if let Spec::Organization(settings) = spec
            && settings.keeps_less_than(&api.store.organization(metadata.org.as_deref().unwrap_or(org)).await?)
        {
            bearer.require(Permission::Forget, "setting or shortening `retention`")?;
        }
        if !bearer.may(Permission::Admin)
            && let Some(change) = api.runs.change_of_trust_in_slack(org, document).await?
        {
            bearer.require(Permission::Admin, &change)?;
        }
        if let Some(label) = metadata.labels.keys().find(|label| label.starts_with(RESERVED_LABELS)) {
            bearer.require(Permission::ReservedLabels, &format!("the label `{label}` of `{}`", metadata.slug))?;
        }
    }

    for diagnostic in api.activities.registry().check_documents(&batch.documents) {
        match diagnostic.severity {
            Severity::Error => batch.errors.push(diagnostic),
            Severity::Warning => batch.warnings.push(diagnostic),
        }
    }

    let receives_webhooks = api.worker.receives_webhooks();
    let ApplyOutcome { applied, diagnostics } = api.runs.apply(org, batch, &bearer.name, receives_webhooks).await?;
    for resource in &applied {
        api.runs
            .apply_rules_to_waiting_calls(api.activities.evaluator(), &resource.org, resource.kind, &resource.slug)
            .await;
    }

    let mut changes_by_org = BTreeMap::<_, Vec<_>>::new();
    for resource in &applied {
        let change = format!("{} {} {} (version {})", resource.kind, resource.slug, resource.change, resource.version);
        changes_by_org.entry(resource.org.as_str()).or_default().push(change);
    }
    bearer.set_audit_subject(
        changes_by_org.remove(org).map_or("nothing in this organisation".into(), |changes| changes.join(", ")),
    );
    // Only the owner can apply to other organisations.
    for (other, changes) in changes_by_org {
        let entry = api.store.audit(other, &bearer.name, None, "Apply", &changes.join(", ")).await?;
        api.store.conclude_audit(entry, "done", None).await?;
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
