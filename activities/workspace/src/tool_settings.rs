//! The user's settings for git and for package managers. Builds need these, for a mirror or a name to commit under, but
//! the same files hold logins. So commands are pointed at copies from which the logins are left out.

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use abide_executor::Confinement;
use abide_proto::placeholders::Values;
use regex::Regex;

use crate::cache::Cache;

/// The variable that names a tool's settings, the copy's name, and the files in the home that the tool would read.
const SETTINGS: [(&str, &str, &[&str]); 4] = [
    ("GIT_CONFIG_GLOBAL", "gitconfig", &[".gitconfig", ".config/git/config"]),
    ("NPM_CONFIG_USERCONFIG", "npmrc", &[".npmrc"]),
    ("PIP_CONFIG_FILE", "pip.conf", &[".config/pip/pip.conf", ".pip/pip.conf"]),
    ("GOENV", "goenv", &[".config/go/env"]),
];

/// Git's other sections can hold commands and addresses with anything in them.
const HARMLESS_GIT_SECTIONS: [&str; 7] = ["user", "core", "init", "safe", "color", "diff", "filter"];

static LOGIN_NAME: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new("(?i)token|secret|pass|pwd|cred|auth|key|otp|username|command|header").expect("it is valid")
});
static LOGIN_IN_URL: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"://[^/\s]*@").expect("it is valid"));

/// The copies that a workspace has made.
pub(crate) struct ToolSettings(Vec<SettingsCopy>);

struct SettingsCopy {
    variable: &'static str,
    /// This path is canonical.
    original: PathBuf,
    path: PathBuf,
}

impl ToolSettings {
    /// Commands must not be able to write to `folder`.
    pub fn copy(home: &Path, folder: &Path) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        let mut copies = Vec::new();
        for (variable, name, originals) in SETTINGS {
            let Some(original) = originals.iter().find_map(|name| home.join(name).canonicalize().ok()) else {
                continue;
            };
            let Ok(text) = fs::read_to_string(&original) else { continue };
            let text = if name == "gitconfig" { harmless_git_sections(&text) } else { text };
            let path = folder.join(name);
            fs::write(&path, without_logins(&text))?;
            copies.push(SettingsCopy { variable, original, path });
        }
        Ok(Self(copies))
    }

    /// A command that may read an original uses that, with its logins.
    pub fn variables(&self, confinement: &Confinement) -> Values {
        let needed = self.0.iter().filter(|copy| confinement.hides(&copy.original));
        needed.map(|copy| (copy.variable.to_owned(), copy.path.display().to_string())).collect()
    }
}

/// Cargo has no variable for its settings, so the copy goes into the commands' `CARGO_HOME`.
pub(crate) fn copy_cargo_settings(user_cargo_home: &Path, cache: &Cache) -> io::Result<()> {
    let text = fs::read_to_string(user_cargo_home.join("config.toml")).unwrap_or_default();
    let mut settings: toml::Table = text.parse().unwrap_or_default();
    remove_logins(&mut settings);
    cache.write("cargo/config.toml", settings.to_string().as_bytes())
}

fn remove_logins(table: &mut toml::Table) {
    // A table's name is the user's own choice, such as that of a registry.
    table.retain(|name, value| (value.is_table() && value.get("value").is_none()) || !LOGIN_NAME.is_match(name));
    for (_, value) in table.iter_mut() {
        match value {
            toml::Value::Table(inner) => remove_logins(inner),
            toml::Value::String(text) => *text = LOGIN_IN_URL.replace_all(text, "://").into_owned(),
            _ => {}
        }
    }
}

fn harmless_git_sections(text: &str) -> String {
    let mut kept = String::new();
    let mut is_harmless = false;
    for line in text.lines() {
        if let Some(header) = line.trim_start().strip_prefix('[') {
            let section = header.split([' ', ']']).next().unwrap_or_default();
            is_harmless = HARMLESS_GIT_SECTIONS.contains(&section.to_lowercase().as_str());
        }
        if is_harmless {
            kept += line;
            kept.push('\n');
        }
    }
    kept
}

/// Filters a file of `name = value` lines. Comments are removed too, since people leave old tokens in them.
fn without_logins(text: &str) -> String {
    let mut kept = String::new();
    for line in text.lines() {
        let name = line.split('=').next().unwrap_or_default().trim();
        // npm writes a registry's login as `//host/:name`. A section's header and a scope have names of the user's choice.
        let is_login = name.starts_with("//") || (LOGIN_NAME.is_match(name) && !name.starts_with(['[', '@']));
        if !is_login && !name.starts_with(['#', ';']) {
            kept += &LOGIN_IN_URL.replace_all(line, "://");
            kept.push('\n');
        }
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copies_keep_mirrors_and_names_and_lose_logins() {
        let folder = tempfile::tempdir().unwrap();
        let home = folder.path().canonicalize().unwrap();
        let originals = [
            (
                ".npmrc",
                "registry=https://a:CANARY@kept.example/\n//kept.example/:_authToken=CANARY\n_auth=CANARY\n; CANARY",
            ),
            (".pip/pip.conf", "[global]\nextra-index-url =\n  https://CANARY@kept.example/simple\n"),
            (".config/go/env", "GOPROXY=https://a:CANARY@kept.example,direct\nGOAUTH=CANARY\n"),
            (
                ".gitconfig",
                "[user]\nemail = ada@kept.example\n[url \"https://CANARY@a.example\"]\ninsteadOf = a\n[alias]\nup = !CANARY\n\
                 [core]\nsshCommand = CANARY\n",
            ),
            (
                ".cargo/config.toml",
                "registry.token = 'CANARY'\n[registries.auth]\nindex = 'https://a:CANARY@kept.example'\ntoken = 'CANARY'\n\
                 [env]\nAPI_KEY = {value = 'CANARY'}\n",
            ),
        ];
        for (name, text) in originals {
            fs::create_dir_all(home.join(name).parent().unwrap()).unwrap();
            fs::write(home.join(name), text).unwrap();
        }
        let settings = ToolSettings::copy(&home, &home.join("copies")).unwrap();
        let cache = Cache::open(home.join("copies")).unwrap();
        copy_cargo_settings(&home.join(".cargo"), &cache).unwrap();

        let mut confinement = Confinement { hidden: vec![home.clone()], ..Default::default() };
        let copies = settings.variables(&confinement).into_values().map(PathBuf::from);
        let copies: Vec<_> = copies.chain([home.join("copies/cargo/config.toml")]).collect();
        assert_eq!(copies.len(), originals.len());
        for copy in copies {
            let text = fs::read_to_string(copy).unwrap();
            assert!(text.contains("kept.example") && !text.contains("CANARY"), "{text}");
        }
        confinement.allow_reading(&home.join(".npmrc")).unwrap();
        assert!(!settings.variables(&confinement).contains_key("NPM_CONFIG_USERCONFIG"));
    }
}
