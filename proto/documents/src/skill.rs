//! `kind: Skill`: instructions and files that an agent loads when it needs them.

use std::{collections::BTreeMap, sync::LazyLock};

use abide_dsl::ValidationError;
use abide_proto::{
    id::Digest,
    workspace::{is_file_name, is_secret},
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{fields::is_default, front_matter::FrontMatter};

pub const MAX_DESCRIPTION_CHARS: usize = 2_000;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SkillSpec {
    /// When to use it. The prompt lists this.
    pub description: String,
    /// What `load_skill` brings.
    #[serde(default)]
    pub instructions: String,
    /// By path. Set by applying a skill's folder.
    #[serde(default, skip_serializing_if = "is_default")]
    pub files: BTreeMap<String, SkillFile>,
    /// In place of `files`. Set by pushing a plugin.
    #[serde(default, skip_serializing_if = "is_default")]
    pub package: Option<SkillPackage>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SkillPackage {
    pub digest: String,
    /// The skill's own, in the package. Empty for the top.
    pub folder: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SkillFile {
    pub sha256: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub executable: bool,
}

impl SkillSpec {
    pub fn digest(&self) -> Digest {
        Digest::of_json(&json!(self))
    }

    pub(super) fn check(&self) -> Vec<ValidationError> {
        let mut faults = Vec::new();
        if self.description.trim().is_empty() || self.description.chars().count() > MAX_DESCRIPTION_CHARS {
            faults
                .push(ValidationError::new("/description", "a skill's `description` must have 1 to 2,000 characters"));
        }
        let is_valid = |package: &SkillPackage| {
            package.digest.parse::<Digest>().is_ok() && package.folder.split_terminator('/').all(is_file_name)
        };
        if !self.package.iter().all(is_valid) {
            faults.push(ValidationError::new(
                "/package",
                "this names no folder of a package; leave `package` to `abide plugin push`",
            ));
        }
        for (path, file) in &self.files {
            if !path.split('/').all(is_file_name) || is_secret(path) || file.sha256.parse::<Digest>().is_err() {
                faults.push(ValidationError::new(
                    format!("/files/{path}"),
                    format!("`{path}` cannot be a file of a skill; apply the skill's folder"),
                ));
            }
        }
        faults
    }
}

/// The skills that ship in the binary, by slug.
pub fn default_skills() -> &'static BTreeMap<String, SkillSpec> {
    static SKILLS: LazyLock<BTreeMap<String, SkillSpec>> = LazyLock::new(|| {
        let FrontMatter { mut fields, body, .. } =
            FrontMatter::read(include_bytes!("../skills/abide-yaml/SKILL.md")).expect("it is text");
        let mut field = |name| fields.remove(name).expect("a default skill has its front matter");
        [(field("name"), SkillSpec { description: field("description"), instructions: body, ..Default::default() })]
            .into()
    });
    &SKILLS
}
