//! Applies files.

use std::collections::{BTreeMap, BTreeSet};

use abide_api::{Applied, ApplyRequest, ApplyResponse};
use abide_documents::{
    API_VERSION, Diagnostic, Document, Kind, Located, Severity, Spec, default_skills,
    plugin::RESERVED_LABELS,
    variables::{Providers, Variables, missing},
};
use abide_proto::{
    access::Permission,
    id::Digest,
    names::{did_you_mean, slugify},
    placeholders::Values,
    workspace::is_secret,
};
use abide_store::{Resource, Store};
use serde_json::json;

use super::{Api, Result, former_numbers::added_former_numbers};

pub(super) async fn apply(api: &Api, request: ApplyRequest) -> Result<ApplyResponse> {
    let (store, bearer, org) = (&api.store, &api.bearer, request.org.as_str());
    let (mut documents, mut folders, mut diagnostics) = (Vec::new(), Vec::new(), Vec::new());
    let mut warnings = Vec::new();
    let files =
        request.files.iter().map(|file| (abide_documents::read(&file.name, &file.content), file.folder.as_str()));
    // A skill has no path that could be relative, so it is the same from whichever folder it comes.
    for (reading, folder) in files.chain(request.skills.iter().map(|skill| (skill.read(), ""))) {
        folders.extend(reading.documents.iter().map(|_| folder.to_owned()));
        documents.extend(reading.documents);
        diagnostics.extend(reading.errors);
        warnings.extend(reading.warnings);
    }
    diagnostics.extend(abide_documents::duplicates(&documents, org));
    for Document { metadata, .. } in documents.iter().map(|located| &located.document) {
        bearer.require_org(metadata.org.as_deref().unwrap_or(org))?;
        if let Some(label) = metadata.labels.keys().find(|label| label.starts_with(RESERVED_LABELS)) {
            bearer.require(Permission::ReservedLabels, &format!("the label `{label}` of `{}`", metadata.slug))?;
        }
    }

    if diagnostics.is_empty() {
        let blobs: Vec<_> = request
            .skills
            .into_iter()
            .flat_map(|skill| skill.files)
            .filter(|file| !is_secret(&file.path))
            .map(|file| file.content)
            .collect();
        let uploaded = blobs.iter().map(|blob| Digest::of_bytes(blob).to_string()).collect();
        store.put_blobs(blobs).await?;
        for located in &documents {
            let org = located.document.metadata.org.as_deref().unwrap_or(org);
            diagnostics.extend(foreign_content(store, org, located, &uploaded).await?);
            diagnostics.extend(unsourced(store, org, &documents, located).await?);
            diagnostics.extend(added_former_numbers(store, org, located).await?);
        }
    }

    let mut applied = Vec::new();
    if diagnostics.is_empty() {
        let stored = documents.iter().map(|located| located.document.clone()).zip(folders);
        applied = store.apply(org, stored.collect(), &bearer.name).await?;
        diagnostics = warnings;
        for (located, applied) in documents.iter().zip(&applied) {
            diagnostics.extend(absent_references(store, &applied.org, located).await?);
            diagnostics.extend(api.channel_warnings(&applied.org, located).await?);
        }
    }
    let mut told = BTreeMap::<_, Vec<_>>::new();
    applied.iter().for_each(|it| {
        told.entry(it.org.as_str())
            .or_default()
            .push(format!("{} {} {} (version {})", it.kind, it.slug, it.change, it.version))
    });
    bearer.acts_on(told.remove(org).map_or("nothing in this organisation".into(), |told| told.join(", ")));
    // Only the owner reaches others.
    for (other, told) in told {
        store
            .conclude_audit(store.audit(other, &bearer.name, None, "Apply", &told.join(", ")).await?, "done", None)
            .await?;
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

/// A digest gives its content, so a document may name only what has come with it, or what its organisation has already.
async fn foreign_content(
    store: &Store,
    org: &str,
    located: &Located,
    uploaded: &BTreeSet<String>,
) -> Result<Option<Diagnostic>> {
    let skill = if let Spec::Skill(skill) = &located.document.spec { Some(skill) } else { None };
    let packages = [
        ("/metadata/labels", located.document.package().map(|digest| digest.to_string())),
        ("/spec/package", skill.and_then(|skill| Some(skill.package.as_ref()?.digest.clone()))),
    ];
    for (at, package) in packages {
        if let Some(package) = package
            && !store.has_package(org, &package).await?
        {
            return Ok(Some(located.diagnose(
                Severity::Error,
                at,
                "no plugin of this organisation has these files; push the plugin".into(),
            )));
        }
    }
    let mut wanted: BTreeSet<_> = skill
        .iter()
        .flat_map(|skill| skill.files.values())
        .map(|file| &file.sha256)
        .filter(|sha256| !uploaded.contains(*sha256))
        .collect();
    if !wanted.is_empty() {
        for resource in store.resources(org, Kind::Skill).await? {
            for document in store.versions(&resource).await? {
                let Spec::Skill(known) = document.spec else { continue };
                known.files.values().for_each(|file| _ = wanted.remove(&file.sha256));
            }
        }
    }
    let message = "this organisation does not have these files; apply the skill's folder".into();
    Ok((!wanted.is_empty()).then(|| located.diagnose(Severity::Error, "/spec/files", message)))
}

/// Nobody is there to give a scheduled run its variables.
async fn unsourced(store: &Store, org: &str, batch: &[Located], located: &Located) -> Result<Option<Diagnostic>> {
    let Some(schedule) = located.document.timetable() else { return Ok(None) };
    let find = async |kind: Kind, name: &str| -> Result<Option<Spec>> {
        let is_it = |new: &&Document| {
            new.kind() == kind
                && new.metadata.slug == slugify(name)
                && new.metadata.org.as_deref().is_none_or(|own| own == org)
        };
        Ok(match batch.iter().map(|located| &located.document).find(is_it) {
            Some(new) => Some(new.spec.clone()),
            None => store
                .find_resource(org, kind, name)
                .await?
                .map(|old| store.reveal(&old))
                .transpose()?
                .map(|old| old.spec),
        })
    };
    let (mut given, mut target, mut servers) = (Values::new(), None, Vec::new());
    if let Some(name) = &schedule.environment {
        let Some(Spec::Environment(environment)) = find(Kind::Environment, name).await? else {
            return Ok(Some(located.diagnose(
                Severity::Error,
                "/spec/environment",
                format!("there is no Environment `{name}`; apply it first"),
            )));
        };
        given.extend(environment.data.into_keys().map(|key| (key, "given".into())));
    }
    for kind in schedule.target_kinds() {
        target = target.or(find(kind, &schedule.target.slug).await?.and_then(|spec| spec.as_agent()));
    }
    let Some(target) = target else { return Ok(None) };
    for usage in target.mcp_server_usages.iter().filter(|usage| !usage.optional) {
        if let Some(Spec::McpServer(server)) = find(Kind::McpServer, &usage.slug()).await? {
            servers.push((usage.slug(), server));
        }
    }
    let declared = servers.iter().map(|(slug, server)| (slug.as_str(), &server.env));
    let variables = Variables::resolve(&target.env, declared, &[], &given, &Providers::default());
    let of_servers = servers.iter().flat_map(|(slug, server)| server.missing(&variables.servers[slug]));
    let lacking: BTreeSet<_> = missing(&target.env, &variables.agent).into_iter().chain(of_servers).collect();
    let (at, fix) = match located.document.kind() {
        Kind::Schedule => ("/spec/target", "name an Environment that has it in `environment`"),
        _ => ("/spec/schedule", "give it a `default`, or write a Schedule document with an `environment`"),
    };
    Ok(lacking.first().map(|key| {
        located.diagnose(Severity::Error, at, format!("a scheduled run would have no value for `{key}`; {fix}"))
    }))
}

async fn absent_references(store: &Store, org: &str, located: &Located) -> Result<Vec<Diagnostic>> {
    let mut warnings = Vec::new();
    for (kinds, reference, at) in located.document.spec.references() {
        let slug = slugify(&reference.slug);
        let mut exists = kinds == [Kind::Skill] && default_skills().contains_key(&slug);
        for kind in &kinds {
            exists |= store.find_resource(org, *kind, &slug).await?.is_some();
        }
        let message = if !reference.is_within(org) {
            format!(
                "a reference cannot reach into another organisation; apply `{slug}` in `{org}`, and remove `org` here"
            )
        } else if exists {
            continue;
        } else {
            let known = store.resources(org, kinds[0]).await?;
            let user = located.document.kind().to_string().to_lowercase().replace("agentchannel", "channel");
            let hint = did_you_mean(&slug, known.iter().map(|known| known.document.metadata.slug.as_str()));
            let kinds = kinds.iter().map(Kind::to_string).collect::<Vec<_>>().join(" or ");
            format!(
                "there is no {kinds} `{slug}` in the organisation `{org}`{}",
                hint.unwrap_or(format!("; apply it before running this {user}"))
            )
        };
        warnings.push(located.diagnose(Severity::Warning, &format!("/spec{at}"), message));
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
