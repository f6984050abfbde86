//! A plugin's files, on this machine's disk.

use std::path::PathBuf;

use abide_proto::id::Digest;
use abide_workspace_storage::BlobStore;
use serde_json::Value;

use crate::{Result, Store};

impl Store {
    /// Where an organisation's servers have a package. They may write there, as some install what they need.
    pub fn package_folder(&self, org: &str, package: &Digest) -> PathBuf {
        self.folder_of(org).join(package.as_str())
    }

    /// It outlives a plugin's versions.
    pub fn data_folder(&self, org: &str, plugin: &str) -> PathBuf {
        self.folder_of(org).join("data").join(&Digest::of_bytes(plugin.as_bytes()).as_str()[..16])
    }

    /// Has [`Self::package_folder`] exist, whole.
    pub async fn mount(&self, org: &str, package: &Digest) -> Result<PathBuf> {
        let folder = self.package_folder(org, package);
        (self as &dyn BlobStore).unpack(package, &folder).await.map(|()| folder)
    }

    /// The same on every worker, wherever its home is.
    pub fn without_home(&self, value: &Value) -> Value {
        let folder = crate::to_json(&self.unpacked.to_string_lossy());
        value.to_string().replace(folder.trim_matches('"'), "$PLUGINS").into()
    }

    fn folder_of(&self, org: &str) -> PathBuf {
        self.unpacked.join(&Digest::of_bytes(org.as_bytes()).as_str()[..16])
    }
}
