//! `abide apply`, `validate`, `get` and `delete`.

use std::path::PathBuf;

use abide_api::{Applied, DeleteResourceRequest, GetResourcesRequest, Resource, list_all};
use abide_documents::{Kind, Severity};
use anyhow::Result;
use clap::Args;
use serde_json::{Value, json};

use crate::{
    exit::Exit,
    globals::Globals,
    output, render,
    sources::{Sources, print_diagnostics, report_diagnostics},
    worker_commands::WorkerCommands,
};

#[derive(Args)]
pub struct Files {
    /// A YAML or JSON file, a folder of them, a skill's folder, or - for stdin
    #[arg(short, long = "file", value_name = "PATH", required = true, num_args = 1..)]
    pub files: Vec<PathBuf>,
}

#[derive(Args)]
pub struct ApplyArgs {
    #[command(flatten)]
    files: Files,
    /// Tag this version of the skills, for a reference's `version`
    #[arg(long, value_name = "TAG")]
    tag: Vec<String>,
}

#[derive(Args)]
pub struct GetArgs {
    /// agent, mcp-server, toolset, environment, skill, workflow, schedule, trigger, datastore or channel
    kind: Kind,
    name: Option<String>,
}

#[derive(Args)]
pub struct DeleteArgs {
    /// agent, mcp-server, toolset, environment, skill, workflow, schedule, trigger, datastore or channel
    kind: Kind,
    name: String,
}

pub fn validate(globals: &Globals, files: Files, worker: &dyn WorkerCommands) -> Result<Exit> {
    let mut sources = Sources::read(&files.files, &[], globals)?;
    let mut model_uses = sources.documents.iter().flat_map(|located| located.document.spec.model_uses());
    // Other documents are valid or not whatever this machine's settings are, so those are not read for them.
    if model_uses.any(|model_use| model_use.has_settings_or_fallbacks()) {
        for diagnostic in worker.check_models(&sources.documents)? {
            match diagnostic.severity {
                Severity::Error => sources.errors.push(diagnostic),
                Severity::Warning => sources.warnings.push(diagnostic),
            }
        }
    }
    if !sources.errors.is_empty() {
        return Ok(report_diagnostics(globals, &sources.errors));
    }
    let warnings = [sources.warnings, abide_documents::misspelt_references(&sources.documents, &globals.org)].concat();
    print_diagnostics(&warnings);
    let documents = sources.documents.iter().map(|located| (located.document.kind(), &located.document.metadata.slug));
    if globals.json {
        let documents: Vec<_> = documents.map(|(kind, slug)| json!({"kind": kind, "slug": slug})).collect();
        output::json(&json!({"documents": documents, "diagnostics": warnings}));
    } else {
        documents.for_each(|(kind, slug)| output::out(format_args!("{kind} {slug} is valid")));
    }
    Ok(Exit::Done)
}

pub async fn apply(globals: &Globals, args: ApplyArgs) -> Result<Exit> {
    let ApplyArgs { files, tag: tags } = args;
    let sources = Sources::read(&files.files, &tags, globals)?;
    if !sources.errors.is_empty() {
        let exit = report_diagnostics(globals, &sources.errors);
        output::note(format_args!("Nothing was applied, because of {}.", render::count(sources.errors.len(), "error")));
        return Ok(exit);
    }
    let (applied, warnings) = sources.apply(&mut globals.api().await?, globals).await?;
    print_diagnostics(&warnings);
    if globals.json {
        let entry = |Applied { org, kind, slug, id, version, change }| json!({"org": org, "kind": kind, "slug": slug, "id": id, "version": version, "change": change});
        output::json(&json!({"applied": applied.into_iter().map(entry).collect::<Vec<_>>(), "diagnostics": warnings}));
        return Ok(Exit::Done);
    }
    for Applied { org, kind, slug, version, change, .. } in applied {
        let elsewhere =
            if globals.is_in(&org) { String::new() } else { format!(" in the organisation {}", output::line(&org)) };
        output::out(format_args!("{kind} {slug} {change}{elsewhere} (version {version})"));
    }
    Ok(Exit::Done)
}

pub async fn get(globals: &Globals, args: GetArgs) -> Result<Exit> {
    let GetArgs { kind, name } = args;
    let one = name.is_some();
    let api = globals.api().await?;
    let request = GetResourcesRequest { org: globals.org.clone(), kind: kind.to_string(), name, ..Default::default() };
    let resources = list_all!(api.get_resources(request).resources)?;
    let documents = resources.into_iter().map(Resource::into_document).collect::<Result<Vec<_>, _>>()?;
    match &documents[..] {
        [document] if one && globals.json => output::json(document),
        [document] if one => output::answer(&crate::yaml::to_string(document)?),
        all if globals.json => output::json(&all),
        [] => output::note(format_args!("There is no {kind} yet. Add one with `abide apply -f FILE`.")),
        all => {
            let text = |value: &Value| output::excerpt(value.as_str().unwrap_or_default(), 70);
            let row = |found: &Value| {
                [
                    text(&found["metadata"]["slug"]),
                    found["metadata"]["version"].to_string(),
                    text(&found["spec"]["description"]),
                ]
            };
            output::table(["NAME", "VERSION", "DESCRIPTION"], all.iter().map(row));
        }
    }
    Ok(Exit::Done)
}

pub async fn delete(globals: &Globals, args: DeleteArgs) -> Result<Exit> {
    let DeleteArgs { kind, name } = args;
    let request = DeleteResourceRequest { org: globals.org.clone(), kind: kind.to_string(), name };
    let slug = globals.api().await?.delete_resource(request).await?.into_inner().slug;
    if globals.json {
        output::json(&json!({"kind": kind, "slug": slug, "change": "deleted"}))
    } else {
        output::out(format_args!("{kind} {slug} deleted"))
    }
    Ok(Exit::Done)
}
