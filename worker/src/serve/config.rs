//! `config.toml` and `models.toml` in the home. A worker reads them when it starts.

use abide_activities::Settings;
use abide_llm::Registry;
use abide_proto::variables::provider_variables;
use anyhow::{Context, Result, anyhow};
use serde::Deserialize;

use crate::{env, local::home::Home};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    mode: Mode,
    allow_stdio: bool,
    classifier_model: Option<String>,
    email: String,
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum Mode {
    #[default]
    Local,
    Cloud,
}

impl Config {
    pub fn load(home: &Home) -> Result<Self> {
        read(home, "config.toml", |text| toml::from_str(text))
    }

    /// Whoever holds the home's token is the account that the worker runs under.
    pub fn owner(&self) -> String {
        let email = Some(self.email.trim().to_owned()).filter(|email| !email.is_empty());
        email.or(env("USER")).unwrap_or("owner".into())
    }

    pub fn settings(&self, home: &Home) -> Result<Settings> {
        let registry = read(home, "models.toml", |text| Registry::default().extended(text))?;
        if let Some(name) = &self.classifier_model {
            registry.model(name).context("`classifier_model` in config.toml cannot be used")?;
        }
        Ok(Settings {
            providers: provider_variables().filter_map(|name| Some((name.to_owned(), env(name)?))).collect(),
            registry,
            classifier_model: self.classifier_model.clone(),
            allow_stdio: self.mode == Mode::Local || self.allow_stdio,
        })
    }
}

/// A file that is absent counts as empty.
fn read<T>(home: &Home, name: &str, parse: impl FnOnce(&str) -> Result<T, toml::de::Error>) -> Result<T> {
    let path = home.path().join(name);
    let text = match std::fs::read_to_string(&path) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => String::new(),
        text => text.with_context(|| format!("cannot read {}; it has to be text in UTF-8", path.display()))?,
    };
    parse(&text).map_err(|error| anyhow!("{} cannot be used: {}", path.display(), error.to_string().trim_end()))
}
