//! Stores a snapshot's folders as a Merkle tree. A change costs only its file and the folders above it.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use abide_proto::{id::Digest, review::SnapshotFile, store_error::StoreResult};
use abide_workspace_storage::BlobStore;
use serde::{Deserialize, Serialize};

use crate::paths::join;

#[derive(Clone)]
pub(crate) struct Tree(Arc<(Digest, Node)>);

#[derive(Clone, Default)]
pub(crate) struct Node {
    pub folders: BTreeMap<String, Tree>,
    /// A stamp is the file's metadata on this machine when it was read. It is not stored.
    pub leaves: BTreeMap<String, (SnapshotFile, Option<Stamp>)>,
    /// The entries that were ignored. They stay ignored however `.gitignore` changes, so no review can offer to remove one as
    /// if the agent had added it.
    pub ignored: BTreeMap<String, FileIdentity>,
    pub mode: u32,
}

/// A file with the same stamp has the same content.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Stamp {
    pub inode: u64,
    pub size: u64,
    /// Unlike the time of modification, no program can set this one back.
    pub changed: Duration,
    pub modified: i64,
}

/// An inode and a time of modification, which moving a file or a folder leaves as they are.
pub(crate) type FileIdentity = (u64, i64, u32);

#[derive(Serialize, Deserialize)]
struct StoredFolder<Name: Ord, D, L> {
    folders: BTreeMap<Name, D>,
    leaves: BTreeMap<Name, L>,
    ignored: BTreeMap<Name, FileIdentity>,
    mode: u32,
}

/// A path, what one tree has there, and what another has.
pub(crate) type Difference = (String, Option<SnapshotFile>, Option<SnapshotFile>);

impl Default for Tree {
    fn default() -> Self {
        Self::from_node(Node::default()).0
    }
}

impl std::ops::Deref for Tree {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.0.1
    }
}

impl Tree {
    /// Also returns the bytes that are to be stored.
    pub fn from_node(node: Node) -> (Self, Vec<u8>) {
        let stored = StoredFolder {
            folders: node.folders.iter().map(|(name, folder)| (name, folder.digest())).collect(),
            leaves: node.leaves.iter().map(|(name, (leaf, _))| (name, leaf)).collect(),
            ignored: node.ignored.iter().map(|(name, identity)| (name, *identity)).collect(),
            mode: node.mode,
        };
        let bytes = serde_json::to_vec(&stored).expect("a folder serialises");
        (Self(Arc::new((Digest::of_bytes(&bytes), node))), bytes)
    }

    /// Loads a tree from the store. Folders that it shares with `like` are not read again.
    pub async fn load(store: &dyn BlobStore, digest: &Digest, like: Option<&Self>) -> StoreResult<Self> {
        if let Some(same) = like.filter(|like| like.digest() == digest) {
            return Ok(same.clone());
        }
        let stored: StoredFolder<String, Digest, SnapshotFile> = store.content(digest).await?;
        let leaves = stored.leaves.into_iter().map(|(name, leaf)| (name, (leaf, None))).collect();
        let mut node = Node { folders: BTreeMap::new(), leaves, ignored: stored.ignored, mode: stored.mode };
        for (name, digest) in stored.folders {
            let folder = Box::pin(Self::load(store, &digest, like.and_then(|like| like.folders.get(&name)))).await?;
            node.folders.insert(name, folder);
        }
        Ok(Self(Arc::new((digest.clone(), node))))
    }

    pub fn digest(&self) -> &Digest {
        &self.0.0
    }

    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub fn folder(&self, path: &str) -> Option<&Self> {
        path.split('/').filter(|name| !name.is_empty()).try_fold(self, |tree, name| tree.folders.get(name))
    }

    pub fn leaf(&self, path: &str) -> Option<&SnapshotFile> {
        let (folder, name) = path.rsplit_once('/').unwrap_or(("", path));
        Some(&self.folder(folder)?.leaves.get(name)?.0)
    }

    pub fn ignores(&self, path: &str) -> bool {
        let (name, rest) = path.split_once('/').unwrap_or((path, ""));
        self.ignored.contains_key(name) || self.folders.get(name).is_some_and(|folder| folder.ignores(rest))
    }

    /// Lists this folder and all folders in it, parents first. Those that `like` has too are left out.
    pub fn nodes(&self, path: &str, like: Option<&Self>) -> Vec<(String, &Self)> {
        if like.is_some_and(|like| like.digest() == self.digest()) {
            return Vec::new();
        }
        let inner = self
            .folders
            .iter()
            .flat_map(|(name, folder)| folder.nodes(&join(path, name), like.and_then(|like| like.folders.get(name))));
        [(path.to_owned(), self)].into_iter().chain(inner).collect()
    }

    /// Lists the ignored paths, except in folders that `like` has too.
    pub fn all_ignored(&self, like: Option<&Self>) -> Vec<(String, FileIdentity)> {
        let each = |(path, node): (String, &Self)| {
            node.ignored.iter().map(|(name, identity)| (join(&path, name), *identity)).collect::<Vec<_>>()
        };
        self.nodes("", like).into_iter().flat_map(each).collect()
    }

    pub fn differences(&self, other: &Self) -> Vec<Difference> {
        let mut found = Vec::new();
        compare("", self, other, &mut found);
        found
    }

    /// The folders that the other lacks, each before those in it.
    pub fn folders_missing_from(&self, other: &Self) -> Vec<String> {
        self.nodes("", Some(other))
            .into_iter()
            .map(|(path, _)| path)
            .filter(|path| other.folder(path).is_none())
            .collect()
    }
}

fn compare(path: &str, old: &Node, new: &Node, found: &mut Vec<Difference>) {
    for name in old.leaves.keys().chain(new.leaves.keys().filter(|name| !old.leaves.contains_key(*name))) {
        let [was, is] = [old, new].map(|node| node.leaves.get(name).map(|(leaf, _)| leaf));
        if was != is {
            found.push((join(path, name), was.cloned(), is.cloned()));
        }
    }
    let empty = Node::default();
    for name in old.folders.keys().chain(new.folders.keys().filter(|name| !old.folders.contains_key(*name))) {
        let [was, is] = [old, new].map(|node| node.folders.get(name));
        if was.map(Tree::digest) != is.map(Tree::digest) {
            compare(&join(path, name), was.map_or(&empty, |tree| tree), is.map_or(&empty, |tree| tree), found);
        }
    }
}
