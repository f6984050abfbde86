//! Keeps a sandbox to its own content. Any process in a sandbox may have taken its token, so nothing that it says is trusted.
//!
//! A sandbox may read a blob that it has uploaded, or that a worker has handed to it: its run's attachments, skills and
//! packages, its session's latest snapshot, and its commands' output. It may also name only such blobs in a snapshot, an
//! artifact or a change set, since its organisation can read what those name.

use std::collections::{BTreeMap, BTreeSet};

use abide_documents::plugin::Listing;
use abide_proto::{id::Digest, review::SnapshotFile};
use abide_store::{BlobGrant, Error, Result, Store};
use abide_workspace::WorkspaceRunInfo;
use abide_workspace_storage::{Snapshot, WorkspaceRequest};
use serde::Deserialize;
use serde_json::{Value, json};

pub(crate) struct ContentAccess<'a> {
    pub store: &'a Store,
    pub sandbox: &'a str,
}

/// What a folder of a snapshot refers to.
#[derive(Deserialize)]
struct Folder {
    folders: BTreeMap<String, Digest>,
    leaves: BTreeMap<String, SnapshotFile>,
}

/// What to do with content that the sandbox cannot read yet.
#[derive(Clone, Copy)]
enum IfNotGranted {
    Grant,
    Refuse,
}

impl ContentAccess<'_> {
    pub async fn grant(&self, digests: &BTreeSet<Digest>) -> Result<()> {
        self.store.grant_blobs(self.sandbox, digests, BlobGrant::Blob).await
    }

    /// Grants all that opening this workspace reads. The API has checked that the organisation owns what the run names.
    pub async fn grant_workspace(&self, run_info: &WorkspaceRunInfo) -> Result<()> {
        let run_spec = &run_info.run_spec;
        let mut files: BTreeSet<Digest> = run_spec.inputs.attachments.iter().map(|file| file.sha256.clone()).collect();
        let mut packages = BTreeSet::from_iter(run_spec.agent.package.clone());
        for skill in run_spec.skills.values().chain(run_spec.sub_agent_skills.values()).flatten() {
            files.extend(files_of_listing(&skill.files));
            packages.extend(skill.package.as_ref().and_then(|package| package.digest.parse::<Digest>().ok()));
        }
        self.grant(&files).await?;
        for package in &packages {
            self.grant_package(package).await?;
        }
        match self.store.latest_snapshot(run_info.session).await? {
            Some(snapshot) => self.walk_snapshot(&snapshot, IfNotGranted::Grant).await,
            None => Ok(()),
        }
    }

    pub async fn grant_package(&self, package: &Digest) -> Result<()> {
        let mut digests = files_of_listing(&self.store.content::<Listing>(package).await?);
        digests.insert(package.clone());
        self.grant(&digests).await
    }

    /// Returns those that the sandbox need not upload. Any other content is unknown to it, so that it cannot test a guess.
    pub async fn known(&self, digests: Vec<Digest>) -> Result<Vec<Digest>> {
        let digests = BTreeSet::from_iter(digests);
        let foreign = self.store.blobs_not_granted(self.sandbox, &digests, BlobGrant::Blob).await?;
        let store = self.store.holding_for(abide_store::ContentHolder::Sandbox(self.sandbox));
        store.known_blobs(digests.difference(&foreign).collect::<Vec<_>>()).await
    }

    /// The refusal is the same whether or not the store has the content.
    pub async fn check(&self, digests: &BTreeSet<Digest>) -> Result<()> {
        match self.store.blobs_not_granted(self.sandbox, digests, BlobGrant::Blob).await?.first() {
            Some(digest) => Err(Error::Refused(format!("the content {digest} is not this sandbox's own"))),
            None => Ok(()),
        }
    }

    /// Checks a request by its JSON and not by its variant, so that a new variant is checked too.
    pub async fn check_workspace_request(&self, request: &WorkspaceRequest) -> Result<()> {
        let request = json!(request);
        for payload in request.as_object().into_iter().flat_map(|fields| fields.values()) {
            if let Ok(snapshot) = Snapshot::deserialize(payload) {
                return self.walk_snapshot(&snapshot, IfNotGranted::Refuse).await;
            }
        }
        self.check(&files_named_in(&request)).await
    }

    /// Visits everything that the snapshot refers to, except the folders that an earlier walk has finished.
    async fn walk_snapshot(&self, snapshot: &Snapshot, action: IfNotGranted) -> Result<()> {
        let fields = json!(snapshot);
        if let Some(inventory) = as_digest(&fields["ignored"]["inventory"]) {
            self.walk_inventory(inventory, action).await?;
        }
        let mut files = files_named_in(&fields);
        let mut visited = BTreeSet::new();
        let mut level = BTreeSet::from([snapshot.head.clone(), snapshot.baseline.clone()]);
        while !level.is_empty() {
            let unfinished = self.store.blobs_not_granted(self.sandbox, &level, BlobGrant::WholeTree).await?;
            self.apply(action, &unfinished).await?;
            level.clear();
            for digest in unfinished {
                let folder: Folder = self.store.content(&digest).await?;
                files.extend(files_named_in(&json!(folder.leaves)));
                level.extend(folder.folders.into_values());
                visited.insert(digest);
            }
            level.retain(|digest| !visited.contains(digest));
        }
        self.apply(action, &files).await?;
        self.store.grant_blobs(self.sandbox, &visited, BlobGrant::WholeTree).await
    }

    /// An inventory lists the copies of a folder's ignored files.
    async fn walk_inventory(&self, inventory: Digest, action: IfNotGranted) -> Result<()> {
        // This is recorded under another digest, or a folder could be passed off as an inventory to skip its own walk.
        let marker = BTreeSet::from([Digest::of_bytes(format!("the inventory {inventory}").as_bytes())]);
        if self.store.blobs_not_granted(self.sandbox, &marker, BlobGrant::WholeTree).await?.is_empty() {
            return Ok(());
        }
        self.apply(action, &BTreeSet::from([inventory.clone()])).await?;
        let listed: Value = self.store.content(&inventory).await?;
        self.apply(action, &files_named_in(&listed)).await?;
        self.store.grant_blobs(self.sandbox, &marker, BlobGrant::WholeTree).await
    }

    async fn apply(&self, action: IfNotGranted, digests: &BTreeSet<Digest>) -> Result<()> {
        match action {
            IfNotGranted::Grant => self.grant(digests).await,
            IfNotGranted::Refuse => self.check(digests).await,
        }
    }
}

fn files_of_listing(listing: &Listing) -> BTreeSet<Digest> {
    listing.values().filter_map(|file| file.sha256.parse().ok()).collect()
}

fn as_digest(value: &Value) -> Option<Digest> {
    value.as_str()?.parse().ok()
}

/// Finds every stored file that a value names, at any depth. Snapshots, changes and artifacts all give a digest beside a size.
pub(crate) fn files_named_in(value: &Value) -> BTreeSet<Digest> {
    let mut files = BTreeSet::new();
    let mut pending = vec![value];
    while let Some(value) = pending.pop() {
        match value {
            Value::Array(items) => pending.extend(items),
            Value::Object(fields) => {
                for (digest, size) in [("sha256", "size"), ("blob", "blob_size")] {
                    if value[size].is_number() {
                        files.extend(as_digest(&value[digest]));
                    }
                }
                pending.extend(fields.values());
            }
            _ => {}
        }
    }
    files
}
