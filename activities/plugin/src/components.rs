//! Finds the files of a plugin's components, such as its skills, and warns of components that abide does not use.

use abide_documents::plugin::WarningKind;
use serde_json::{Value, json};

use crate::{reader::PackageReader, resolve};

/// The components that abide does not use, each with its key in the manifest and its usual path.
const IGNORED: [(&str, &str); 12] = [
    ("hooks", "hooks"),
    ("rules", "rules"),
    ("apps", ".app.json"),
    ("lspServers", ".lsp.json"),
    ("outputStyles", "output-styles"),
    ("monitors", "monitors"),
    ("themes", "themes"),
    ("channels", "channels"),
    ("settings", "settings.json"),
    ("workflows", "workflows"),
    ("dependencies", ".dependencies"),
    ("git submodules", ".gitmodules"),
];

impl<'a> PackageReader<'a> {
    /// Lists the files at a path that the manifest declares.
    pub fn declared(&mut self, key: &str, given: &Value) -> Vec<&'a str> {
        let manifest = self.manifest.path;
        let Some(text) = given.as_str().or(given["path"].as_str()) else {
            self.warn(
                WarningKind::SettingIgnored,
                self.manifest.path,
                format!("`{key}` has something that is no path"),
            );
            return Vec::new();
        };
        let Some(place) = resolve("", text.trim_start_matches("${CLAUDE_PLUGIN_ROOT}/").trim_end_matches('*')) else {
            self.refusal_reasons.push(format!("{manifest}: the path `{text}` of `{key}` leaves the package"));
            return Vec::new();
        };
        let files = self.package.files_under(&place);
        if files.is_empty() {
            self.warn(
                WarningKind::DeclaredPathMissing,
                manifest,
                format!("`{key}` names `{text}`, which the package does not have"),
            );
        }
        files
    }

    /// Lists the files in the folder of this name, and those that the manifest declares. A marketplace's entry that
    /// declares files gets only those, since several entries can share a folder.
    pub fn component(&mut self, key: &str) -> Vec<&'a str> {
        let given = self.manifest.values(key);
        let mut files = if self.manifest.is_marketplace_entry() && !given.is_empty() {
            Vec::new()
        } else {
            self.package.files_under(key)
        };
        given.iter().for_each(|given| files.extend(self.declared(key, given)));
        files.sort_by_key(|path| (path.matches('/').count(), *path));
        files.dedup();
        files
    }

    pub fn warn_of_ignored_components(&mut self) {
        for (key, place) in IGNORED {
            let given = &self.manifest.fields[key];
            let is_declared = !(given.is_null() || *given == json!({}) || *given == json!([]));
            match (self.package.files_under(place).is_empty(), is_declared) {
                (false, _) => {
                    self.warn(WarningKind::ComponentIgnored, place, format!("abide does not use a plugin's {key}"))
                }
                (true, true) => self.warn(
                    WarningKind::ComponentIgnored,
                    self.manifest.path,
                    format!("abide does not use a plugin's {key}"),
                ),
                (true, false) => {}
            }
        }
    }
}
