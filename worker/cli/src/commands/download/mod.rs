//! `abide download`.

mod args;
mod overwritten;

use std::{fs, io::Write, os::unix::fs::PermissionsExt, path::Path};

use abide_api::GetArtifactRequest;
use abide_proto::{
    id::HashingWriter,
    workspace::{Artifact, is_file_name},
};
use anyhow::{Context, Result, bail, ensure};
pub use args::DownloadArgs;
use serde_json::json;

use crate::{
    exit::{Exit, UsageError},
    globals::Globals,
    output,
    output::{line, short},
    queries::fetch_run,
};

pub async fn download(globals: &Globals, args: DownloadArgs) -> Result<Exit> {
    if args.overwritten {
        return overwritten::download(globals, args).await;
    }
    let DownloadArgs { run, names, output: folder, force, .. } = args;
    let mut api = globals.api().await?;
    let mut run = fetch_run(&mut api, globals, run.run).await?;
    if let Some(unknown) = names.iter().find(|name| run.artifacts.iter().all(|artifact| artifact.name != **name)) {
        bail!(UsageError(format!(
            "run {0} has published no `{unknown}`; `abide show {0}` lists what it has",
            short(run.id)
        )));
    }
    run.artifacts.retain(|artifact| names.is_empty() || names.contains(&artifact.name));
    for artifact in &run.artifacts {
        ensure!(is_file_name(&artifact.name), "the worker sent a name that no file may have");
        let path = folder.join(&artifact.name);
        let would_replace = !force && path.symlink_metadata().is_ok() && !has_content_of(&path, artifact);
        ensure!(
            !would_replace,
            "{} exists already, so nothing was saved; use `--output FOLDER` or `--force`",
            path.display()
        );
    }

    let mut saved = Vec::new();
    for artifact in &run.artifacts {
        let request =
            GetArtifactRequest { org: globals.org.clone(), run: run.id.to_string(), name: artifact.name.clone() };
        let mut pieces = api.get_artifact(request).await?.into_inner();
        let path = folder.join(&artifact.name);
        let unwritable = || format!("cannot write {}", path.display());
        let temporary = fs::create_dir_all(&folder).and_then(|()| {
            tempfile::Builder::new().permissions(fs::Permissions::from_mode(0o666)).tempfile_in(&folder)
        });
        let mut temporary = HashingWriter::new(temporary.with_context(unwritable)?);
        while let Some(response) = pieces.message().await? {
            temporary.write_all(&response.piece).with_context(unwritable)?;
        }
        ensure!(
            temporary.digest() == artifact.sha256,
            "`{}` did not arrive as it was published; try again",
            artifact.name
        );
        temporary.inner.persist(&path).with_context(unwritable)?;
        if !globals.json {
            output::out(line(&path.display().to_string()));
        }
        saved.push(json!({"name": artifact.name, "sha256": artifact.sha256, "size": artifact.size, "path": path.to_string_lossy()}));
    }
    if globals.json {
        output::json(&saved);
    } else if saved.is_empty() {
        output::note("The run has published no file.");
    }
    Ok(Exit::Done)
}

fn has_content_of(path: &Path, artifact: &Artifact) -> bool {
    let mut hashing = HashingWriter::new(std::io::sink());
    path.is_file()
        && fs::File::open(path).and_then(|mut file| std::io::copy(&mut file, &mut hashing)).is_ok()
        && hashing.digest() == artifact.sha256
}
