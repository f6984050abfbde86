//! What a caller gives a run beside its message: its workspace, attachments and skills.

use std::path::PathBuf;

use abide_proto::workspace::{Artifact, INPUTS};
use serde::{Deserialize, Serialize};

use crate::{reference::Reference, workspace::GitSource};

/// What the caller gave a run, beside its message.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RunInputs {
    /// This is `None` for a run without a workspace. If the list is empty, the workspace begins as an empty folder.
    pub entries: Option<Vec<WorkspaceEntry>>,
    /// The machine on which the local folders are.
    pub machine: String,
    pub attachments: Vec<Artifact>,
    /// The session's skills, which win over the agent's.
    pub skills: Vec<Reference>,
    /// Plan mode: nothing may be changed.
    pub reads_only: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WorkspaceEntry {
    /// Its subfolder. Empty if it is the whole workspace.
    pub name: String,
    pub origin: EntrySource,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EntrySource {
    /// A local folder, which is edited in place.
    Folder(PathBuf),
    Git(GitSource),
    /// In a fork: what was a local folder, restored from a snapshot.
    Copy,
}

impl RunInputs {
    pub fn entries(&self) -> &[WorkspaceEntry] {
        self.entries.as_deref().unwrap_or_default()
    }

    /// The local folders, each with its name.
    pub fn folders(&self) -> impl Iterator<Item = (&str, &PathBuf)> {
        self.entries().iter().filter_map(|entry| match &entry.origin {
            EntrySource::Folder(folder) => Some((entry.name.as_str(), folder)),
            EntrySource::Git(_) | EntrySource::Copy => None,
        })
    }

    pub fn repositories(&self) -> impl Iterator<Item = (&str, &GitSource)> {
        self.entries().iter().filter_map(|entry| match &entry.origin {
            EntrySource::Git(source) => Some((entry.name.as_str(), source)),
            EntrySource::Folder(_) | EntrySource::Copy => None,
        })
    }

    /// Where an attachment is put. In a project it is kept out of the way, and out of git.
    pub fn path_of(&self, attachment: &Artifact) -> String {
        if self.entries().is_empty() { attachment.name.clone() } else { format!("{INPUTS}/{}", attachment.name) }
    }
}
