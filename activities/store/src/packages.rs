//! A plugin's files, on this machine's disk.

use std::path::PathBuf;

use abide_proto::id::Digest;
use abide_workspace_storage::BlobStore;
use serde_json::Value;

use crate::{Result, Store};

impl Store {
    /// Returns the folder in which an organisation's servers find a package. They may write there, since some install what
    /// they need.
    pub fn package_folder(&self, org: &str, package: &Digest) -> PathBuf {
        self.folder_of(org).join(package.as_str())
    }

    /// Returns the folder for a plugin's data, which all of its versions share.
    pub fn data_folder(&self, org: &str, plugin: &str) -> PathBuf {
        self.folder_of(org).join("data").join(&Digest::of_bytes(plugin.as_bytes()).as_str()[..16])
    }

    /// Unpacks the package into [`Self::package_folder`], unless it is already there.
    pub async fn unpack_package(&self, org: &str, package: &Digest) -> Result<PathBuf> {
        let folder = self.package_folder(org, package);
        (self as &dyn BlobStore).unpack(package, &folder).await.map(|()| folder)
    }

    /// Replaces this machine's plugin folder with a placeholder, so that the value is the same on every worker.
    pub fn with_plugin_folder_placeholder(&self, value: &Value) -> Value {
        let folder = crate::to_json(&self.unpacked.to_string_lossy());
        value.to_string().replace(folder.trim_matches('"'), "$PLUGINS").into()
    }

    fn folder_of(&self, org: &str) -> PathBuf {
        self.unpacked.join(&Digest::of_bytes(org.as_bytes()).as_str()[..16])
    }
}
