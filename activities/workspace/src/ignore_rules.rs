//! What git would ignore. `.gitignore` counts in a folder that is no repository, too.

use std::{path::Path, sync::Arc};

use ignore::gitignore::{Gitignore, GitignoreBuilder};

use crate::layout::Root;

/// The rules of several ignore files, with the outermost first.
#[derive(Clone, Default)]
pub(crate) struct IgnoreRules(Vec<Arc<Gitignore>>);

impl IgnoreRules {
    /// Loads the rules from outside a root: the user's global ones, the repository's, and those of the folders above the
    /// root.
    pub fn around(root: &Root) -> Self {
        let mut rules = Self::default();
        if !root.local {
            return rules;
        }
        rules.0.extend(Some(Arc::new(Gitignore::global().0)).filter(|global| !global.is_empty()));
        let Some(repository) = root.path.ancestors().find(|folder| folder.join(".git").exists()) else { return rules };
        let parents: Vec<_> = root.path.ancestors().skip(1).filter(|folder| folder.starts_with(repository)).collect();
        let files = parents.into_iter().rev().map(|folder| (folder, ".gitignore"));
        for (folder, file) in [(repository, ".git/info/exclude")].into_iter().chain(files) {
            rules = rules.with(folder, &std::fs::read(folder.join(file)).unwrap_or_default());
        }
        rules
    }

    pub fn with(&self, folder: &Path, file: &[u8]) -> Self {
        let mut builder = GitignoreBuilder::new(folder);
        // Git skips a faulty line too.
        String::from_utf8_lossy(file)
            .trim_start_matches('\u{feff}')
            .lines()
            .for_each(|line| _ = builder.add_line(None, line));
        let more = builder.build().ok().filter(|rules| !rules.is_empty()).map(Arc::new);
        Self(self.0.iter().cloned().chain(more).collect())
    }

    pub fn ignore(&self, path: impl FnOnce() -> std::path::PathBuf, is_folder: bool) -> bool {
        if self.0.is_empty() {
            return false;
        }
        let path = path();
        self.0
            .iter()
            .rev()
            .map(|rules| rules.matched(&path, is_folder))
            .find(|rule| !rule.is_none())
            .is_some_and(|rule| rule.is_ignore())
    }
}
