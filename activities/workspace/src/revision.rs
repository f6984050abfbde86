//! Changes single paths of a tree, without a scan.

use std::collections::BTreeMap;

use abide_proto::review::SnapshotFile;

use crate::tree::{FileIdentity, Node, Tree};

pub(crate) enum Revision {
    /// None removes the file.
    Leaf(Option<SnapshotFile>),
    Ignored(FileIdentity),
    /// Makes a folder with this mode, unless there is one.
    Folder(u32),
}

impl Tree {
    /// Also returns the new folders' bytes, which have to be stored before the tree's digest is.
    pub fn revised(&self, revisions: &[(String, Revision)]) -> (Self, Vec<Vec<u8>>) {
        let mut stored = Vec::new();
        let revisions = revisions.iter().map(|(path, revision)| (path.as_str(), revision)).collect();
        let tree = revise(Node::clone(self), revisions, &mut stored);
        (tree, stored)
    }
}

fn revise(mut node: Node, revisions: Vec<(&str, &Revision)>, stored: &mut Vec<Vec<u8>>) -> Tree {
    let mut inner = BTreeMap::<&str, Vec<_>>::new();
    let mut new_modes = BTreeMap::new();
    for (path, revision) in revisions {
        match (path.split_once('/'), revision) {
            (Some((name, _)), Revision::Leaf(None)) if !node.folders.contains_key(name) => {}
            (Some((name, rest)), _) => inner.entry(name).or_default().push((rest, revision)),
            (None, Revision::Leaf(Some(leaf))) => drop(node.leaves.insert(path.to_owned(), (leaf.clone(), None))),
            (None, Revision::Leaf(None)) => drop(node.leaves.remove(path)),
            (None, Revision::Ignored(identity)) => drop(node.ignored.insert(path.to_owned(), *identity)),
            (None, Revision::Folder(mode)) => {
                new_modes.insert(path, *mode);
                inner.entry(path).or_default();
            }
        }
    }
    for (name, revisions) in inner {
        let folder = match node.folders.get(name) {
            Some(folder) => Node::clone(folder),
            None => Node { mode: new_modes.get(name).copied().unwrap_or(0o755), ..Node::default() },
        };
        node.folders.insert(name.to_owned(), revise(folder, revisions, stored));
    }
    // A file may have taken the place of a folder that has nothing left in it.
    node.folders.retain(|name, folder| {
        !node.leaves.contains_key(name) || folder.nodes("", None).iter().any(|(_, inner)| !inner.leaves.is_empty())
    });
    let (tree, bytes) = Tree::from_node(node);
    stored.push(bytes);
    tree
}
