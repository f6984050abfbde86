//! Reads workspaces, attachments and skills' folders from this machine, to send them to the worker.

use std::{
    io,
    io::Read,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use abide_api::{NamedFile, WorkspaceEntry, apply_request::Skill, workspace_entry::Origin};
use abide_documents::{MAX_SKILL_BYTES, MAX_SKILL_FILES, SKILL_FILE};
use abide_proto::workspace::{MAX_ATTACHMENT_BYTES, is_file_name};

use crate::exit::UsageError;

/// Parses `[NAME=]FOLDER` or `[NAME=]URL[#BRANCH]`. If there are several, the default name is the folder's or
/// repository's.
pub fn workspace(given: &[String]) -> Result<Vec<WorkspaceEntry>, UsageError> {
    let entry = |text: &String| {
        let named = text.split_once('=').filter(|(name, _)| is_file_name(name) && !Path::new(text).exists());
        let (name, place) = named.map_or((None, text.as_str()), |(name, place)| (Some(name), place));
        let (url, branch) = place.split_once('#').map_or((place, None), |(url, branch)| (url, Some(branch.to_owned())));
        let is_bare = |folder: &PathBuf| folder.join("HEAD").is_file() && folder.join("objects").is_dir();
        let is_remote = url.split_once(':').is_some_and(|(start, _)| !start.contains('/'));
        let (origin, branch) = match (Path::new(url).canonicalize(), Path::new(place).canonicalize()) {
            (Ok(bare), _) if is_bare(&bare) => (Origin::GitUrl(bare.display().to_string()), branch),
            (_, Ok(folder)) if folder.is_dir() => (Origin::Folder(folder.display().to_string()), None),
            (Ok(repository), _) if repository.join(".git").exists() => {
                (Origin::GitUrl(repository.display().to_string()), branch)
            }
            _ if is_remote => (Origin::GitUrl(url.into()), branch),
            _ => {
                return Err(UsageError(format!(
                    "--workspace takes a folder or a repository's address, and `{place}` is neither"
                )));
            }
        };
        let (Origin::Folder(place) | Origin::GitUrl(place)) = &origin;
        let last_part = place.trim_end_matches('/').trim_end_matches(".git").rsplit(['/', ':']).next();
        let own_name = if given.len() > 1 { last_part } else { None };
        Ok(WorkspaceEntry { name: name.or(own_name).unwrap_or_default().into(), origin: Some(origin), branch })
    };
    given.iter().map(entry).collect()
}

pub fn attachments(paths: &[PathBuf]) -> Result<Vec<NamedFile>, UsageError> {
    let mut remaining_bytes = MAX_ATTACHMENT_BYTES;
    let mut attach = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let file =
            read(path, name, &mut remaining_bytes, "attachments may have 64 MiB together; for more, use `--workspace`");
        file.map_err(|error| UsageError(format!("cannot attach {}: {error}", path.display())))
    };
    paths.iter().map(&mut attach).collect()
}

/// Gives the path's folder if that is a skill, and otherwise the skills directly under it.
pub fn skill_folders(path: &Path) -> Vec<PathBuf> {
    if path.file_name().is_some_and(|name| name == SKILL_FILE) {
        return vec![path.with_file_name(".")];
    } else if path.join(SKILL_FILE).is_file() {
        return vec![path.to_owned()];
    }
    let below = std::fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut folders: Vec<_> = below.filter(|folder| folder.join(SKILL_FILE).is_file()).collect();
    folders.sort();
    folders
}

/// Reads a skill's files, except those that the folder's own `.gitignore` names.
pub fn skill(folder: &Path, tags: &[String]) -> io::Result<Skill> {
    let top = folder.canonicalize()?;
    let mut files = Vec::new();
    let mut remaining_bytes = MAX_SKILL_BYTES;
    let mut walk = ignore::WalkBuilder::new(&top);
    walk.standard_filters(false).git_ignore(true).require_git(false).sort_by_file_name(Ord::cmp);
    for entry in walk.filter_entry(|entry| entry.file_name() != ".git" && entry.file_name() != ".DS_Store").build() {
        let path = entry.map_err(io::Error::other)?.into_path();
        let name = path.strip_prefix(&top).unwrap_or(&path).to_string_lossy().into_owned();
        if !path.canonicalize().is_ok_and(|real| real.starts_with(&top) && (real.is_file() || real == path)) {
            return Err(io::Error::other(format!(
                "the link `{name}` does not lead to a file in the skill; copy what it stands for"
            )));
        } else if files.len() == MAX_SKILL_FILES {
            return Err(io::Error::other("a skill may have at most 2,000 files"));
        } else if path.is_file() {
            files.push(read(&path, name, &mut remaining_bytes, "a skill may have at most 32 MiB")?);
        }
    }
    let name = folder.components().as_path().join(SKILL_FILE);
    let folder_name = top.file_name().unwrap_or_default();
    Ok(Skill {
        name: name.display().to_string(),
        folder_name: folder_name.to_string_lossy().into(),
        files,
        tags: tags.into(),
    })
}

fn read(path: &Path, name: String, remaining_bytes: &mut usize, limit: &str) -> io::Result<NamedFile> {
    let file = std::fs::File::open(path)?;
    let mut content = Vec::new();
    let executable = file.metadata()?.permissions().mode() & 0o100 != 0;
    file.take(*remaining_bytes as u64 + 1).read_to_end(&mut content)?;
    *remaining_bytes = remaining_bytes.checked_sub(content.len()).ok_or(io::Error::other(limit))?;
    Ok(NamedFile { path: name, content, executable })
}
