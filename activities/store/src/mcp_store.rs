//! Implements the MCP client's traits for settings and packages. The others are in `logins` and `questions`.

use std::path::PathBuf;

use abide_dispatch::mcp_store::{McpStore, PackageStore};
use abide_proto::id::Digest;
use async_trait::async_trait;
use serde_json::Value;

use crate::{Result, Store};

#[async_trait]
impl McpStore for Store {
    async fn setting(&self, name: &str) -> Result<Option<String>> {
        Store::setting(self, name).await
    }

    async fn set_setting(&self, name: &str, value: &str) -> Result<()> {
        Store::set_setting(self, name, value).await
    }
}

#[async_trait]
impl PackageStore for Store {
    fn package_folder(&self, org: &str, package: &Digest) -> PathBuf {
        Store::package_folder(self, org, package)
    }

    fn data_folder(&self, org: &str, plugin: &str) -> PathBuf {
        Store::data_folder(self, org, plugin)
    }

    async fn unpack_package(&self, org: &str, package: &Digest) -> Result<()> {
        self.unpack_package(org, package).await?;
        Ok(())
    }

    fn with_plugin_folder_placeholder(&self, value: &Value) -> Value {
        Store::with_plugin_folder_placeholder(self, value)
    }
}
