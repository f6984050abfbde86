//! What is known of each model: the built-in `models.toml`, and the user's.

use std::collections::BTreeMap;

use abide_proto::{
    document::did_you_mean,
    failure::{Code, Failure},
    variables::Values,
};
use serde::Deserialize;

use crate::{Model, Tokens, model::Provider};

#[derive(Clone, Debug)]
pub struct Registry(BTreeMap<Provider, Catalogue>);

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Catalogue {
    default: Option<String>,
    /// The one that classifies tools.
    economy: Option<String>,
    models: BTreeMap<String, Entry>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Entry {
    /// What the provider's API calls it, where that is not its name.
    pub api_id: Option<String>,
    pub window: Option<u32>,
    pub max_output: Option<u32>,
    /// Whether a request may set one.
    pub temperature: bool,
    pub images: bool,
    pub price: Option<Price>,
}

/// Dollars for a million tokens, which is also micro-dollars for one.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Price {
    input: f64,
    output: f64,
    cache_read: Option<f64>,
    cache_write: Option<f64>,
}

impl Default for Entry {
    fn default() -> Self {
        Self { api_id: None, window: None, max_output: None, temperature: true, images: true, price: None }
    }
}

impl Default for Registry {
    fn default() -> Self {
        Self(toml::from_str(include_str!("../models.toml")).expect("models.toml is valid"))
    }
}

impl Registry {
    pub fn extended(mut self, toml: &str) -> Result<Self, toml::de::Error> {
        for (provider, more) in toml::from_str::<BTreeMap<Provider, Catalogue>>(toml)? {
            let known = self.0.entry(provider).or_default();
            known.default = more.default.or(known.default.take());
            known.economy = more.economy.or(known.economy.take());
            known.models.extend(more.models);
        }
        Ok(self)
    }

    /// With no name, the default of the first provider that has a key.
    pub fn choose(&self, name: Option<&str>, caller: &Values, worker: &Values) -> Result<Model, Failure> {
        if let Some(name) = name {
            return self.model(name);
        }
        let has_key = |provider: Provider| {
            provider.key_variable().is_none_or(|key| caller.contains_key(key) || worker.contains_key(key))
        };
        let mut usable = self.0.iter().filter(|(provider, _)| has_key(**provider));
        usable.find_map(|(provider, catalogue)| Some(self.look_up(*provider, catalogue.default.as_ref()?))).ok_or_else(|| {
            Code::LlmMissingApiKey.because(
                "no model is named and no key is set; export ANTHROPIC_API_KEY or OPENAI_API_KEY, or name a local model, as in \
                 `--model ollama/qwen3`",
            )
        })
    }

    /// The model that classifies tools beside this one. One that the registry lacks is most likely on a server that has
    /// no other, so it is its own.
    pub fn economy(&self, model: &Model) -> Model {
        let economy = self.0.get(&model.provider).and_then(|catalogue| catalogue.economy.as_ref());
        economy
            .filter(|_| model.entry.is_some())
            .map_or_else(|| model.clone(), |name| self.look_up(model.provider, name))
    }

    pub fn model(&self, text: &str) -> Result<Model, Failure> {
        let reasoning = |name: &str| matches!(name.as_bytes(), [b'o', b'0'..=b'9', ..]);
        let providers = "use `anthropic/…`, `openai/…` (with OPENAI_BASE_URL for any compatible server), `ollama/…` or `script/FILE`";
        let (provider, name) = match text.split_once('/') {
            Some((provider, name)) if !name.is_empty() => match provider.parse() {
                Ok(provider) => (provider, name),
                Err(_) => {
                    let hint = did_you_mean(provider, ["anthropic", "openai", "ollama", "script"])
                        .unwrap_or(format!("; {providers}"));
                    return Err(Code::LlmModelNotFound
                        .because(format!("the model `{text}` names the unknown provider `{provider}`{hint}")));
                }
            },
            None if text.starts_with("claude-") => (Provider::Anthropic, text),
            None if text.starts_with("gpt-") || reasoning(text) => (Provider::OpenAi, text),
            _ => {
                return Err(Code::LlmModelNotFound.because(format!("cannot tell which model `{text}` is; {providers}")));
            }
        };
        let claude = provider == Provider::Anthropic && name.starts_with("claude-");
        Ok(self.look_up(provider, &if claude { name.replace('.', "-") } else { name.to_owned() }))
    }

    fn look_up(&self, provider: Provider, name: &str) -> Model {
        let models = self.0.get(&provider).map(|catalogue| &catalogue.models);
        // A dated snapshot, such as `claude-haiku-4-5-20251001`, counts as its model.
        let undated = || Some(Entry { api_id: None, ..models?.get(name.rsplit_once("-20")?.0)?.clone() });
        let entry = models.and_then(|models| models.get(name).cloned()).or_else(undated);
        let hint =
            models.filter(|_| entry.is_none()).and_then(|models| did_you_mean(name, models.keys().map(String::as_str)));
        Model { provider, name: name.to_owned(), entry, hint }
    }
}

impl Price {
    pub fn of(self, tokens: Tokens) -> u64 {
        let items = [
            (tokens.input, self.input),
            (tokens.output, self.output),
            (tokens.cache_read, self.cache_read.unwrap_or(self.input)),
            (tokens.cache_write, self.cache_write.unwrap_or(self.input)),
        ];
        items.into_iter().map(|(count, price)| count as f64 * price).sum::<f64>().round() as u64
    }
}
