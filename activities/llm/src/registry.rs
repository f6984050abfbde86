//! Finds models by name, in the built-in `models.toml` and in the user's.

use std::collections::BTreeMap;

use abide_proto::{
    failure::{Code, Failure},
    names::did_you_mean,
    placeholders::Values,
};
use serde::Deserialize;

use crate::{Format, Model, Provider, Proxy, model::HARNESS, model_info::ModelInfo, provider};

#[derive(Clone, Debug)]
pub struct Registry {
    catalogs: BTreeMap<String, ProviderCatalog>,
    providers: BTreeMap<String, Provider>,
    proxy: Option<Proxy>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ProviderCatalog {
    default: Option<String>,
    /// The cheap model that classifies tools.
    economy: Option<String>,
    models: BTreeMap<String, ModelInfo>,
}

impl Default for Registry {
    fn default() -> Self {
        let catalogs = toml::from_str(include_str!("../models.toml")).expect("models.toml is valid");
        Self {
            catalogs,
            providers: provider::built_in().map(|(name, provider)| (name.to_owned(), provider)).into(),
            proxy: None,
        }
    }
}

impl Registry {
    pub fn extended(mut self, toml: &str) -> Result<Self, toml::de::Error> {
        for (provider, more) in toml::from_str::<BTreeMap<String, ProviderCatalog>>(toml)? {
            let known = self.catalogs.entry(provider).or_default();
            known.default = more.default.or(known.default.take());
            known.economy = more.economy.or(known.economy.take());
            known.models.extend(more.models);
        }
        Ok(self)
    }

    /// Adds named providers, or changes the built-in ones.
    pub fn with_providers(
        mut self,
        providers: BTreeMap<String, Provider>,
        proxy: Option<Proxy>,
    ) -> Result<Self, String> {
        for (name, given) in providers {
            let known = self
                .providers
                .entry(name.clone())
                .or_insert(Provider { format: Some(Format::Chat), ..Provider::default() });
            known.format = given.format.or(known.format);
            known.base_url = given.base_url.or(known.base_url.take());
            known.api_key_env = given.api_key_env.or(known.api_key_env.take());
            if name == "script" || name.contains('/') || (known.base_url.is_none() && proxy.is_none()) {
                return Err(format!(
                    "the provider `{name}` needs a `base_url`, and a name other than `script` with no slash"
                ));
            }
        }
        Ok(Self { proxy, ..self })
    }

    /// Lists the environment variables that hold keys and addresses.
    pub fn variables(&self) -> Vec<String> {
        let own = self.providers.values().flat_map(|provider| [provider.api_key_env.as_deref(), provider.base_url_env]);
        own.flatten().chain(self.proxy.as_ref().map(|proxy| proxy.token_env.as_str())).map(Into::into).collect()
    }

    /// Without a name, this chooses the default model of the first provider that has a key.
    pub fn choose(&self, name: Option<&str>, caller: &Values, worker: &Values) -> Result<Model, Failure> {
        if let Some(name) = name {
            return self.model(name);
        }
        let has_key = |provider: &Provider| {
            self.proxy.is_some()
                || provider.api_key_env.as_ref().is_none_or(|key| caller.contains_key(key) || worker.contains_key(key))
        };
        let names =
            provider::built_in().map(|(name, _)| name).into_iter().chain(self.providers.keys().map(String::as_str));
        let mut usable = names.filter(|name| has_key(&self.providers[*name]));
        usable.find_map(|name| Some(self.look_up(name, self.catalogs.get(name)?.default.as_ref()?))).ok_or_else(|| {
            Code::LlmMissingApiKey.because(
                "no model is named and no key is set; export ANTHROPIC_API_KEY or OPENAI_API_KEY, or name a local model, as in \
                 `--model ollama/qwen3`",
            )
        })
    }

    /// Returns the model that classifies tools for an agent that uses `model`. A model that is not in the registry is
    /// probably the only one on its server, so it does that itself.
    pub fn economy_model(&self, model: &Model) -> Model {
        let economy = self.catalogs.get(&model.provider).and_then(|catalog| catalog.economy.as_ref());
        match economy {
            Some(name) if model.info.is_some() => self.look_up(&model.provider, name),
            _ => model.clone(),
        }
    }

    pub fn model(&self, text: &str) -> Result<Model, Failure> {
        let reasoning = |name: &str| matches!(name.as_bytes(), [b'o', b'0'..=b'9', ..]);
        let providers = "use `anthropic/…`, `openai/…` (with OPENAI_BASE_URL for any compatible server), `ollama/…` or `script/FILE`";
        let known = || self.providers.keys().map(String::as_str).chain(["script"]);
        let (provider, name) = match text.split_once('/').filter(|(_, name)| !name.is_empty()) {
            Some((provider, name)) if known().any(|known| known == provider) => (provider, name),
            Some((provider, _)) => {
                let hint = did_you_mean(provider, known()).unwrap_or(format!("; {providers}"));
                return Err(Code::LlmModelNotFound
                    .because(format!("the model `{text}` names the unknown provider `{provider}`{hint}")));
            }
            None if text.starts_with("claude-") => ("anthropic", text),
            None if text.starts_with("gpt-") || reasoning(text) => ("openai", text),
            _ => {
                return Err(Code::LlmModelNotFound.because(format!("cannot tell which model `{text}` is; {providers}")));
            }
        };
        let claude = provider == "anthropic" && name.starts_with("claude-");
        Ok(self.look_up(provider, &if claude { name.replace('.', "-") } else { name.to_owned() }))
    }

    /// Returns a placeholder for an outside harness. It has no limits or price, and cannot be sent a request.
    pub fn harness(&self, name: &str) -> Model {
        self.look_up(HARNESS, name)
    }

    /// Finds a model or a harness by the name that a run's plan stores.
    pub fn model_or_harness(&self, name: &str) -> Result<Model, Failure> {
        match name.split_once('/') {
            Some((HARNESS, harness)) => Ok(self.harness(harness)),
            _ => self.model(name),
        }
    }

    fn look_up(&self, provider: &str, name: &str) -> Model {
        let models = self.catalogs.get(provider).map(|catalog| &catalog.models);
        // A dated snapshot, such as `claude-haiku-4-5-20251001`, counts as its model.
        let undated = || Some(ModelInfo { api_id: None, ..models?.get(name.rsplit_once("-20")?.0)?.clone() });
        let info = models.and_then(|models| models.get(name).cloned()).or_else(undated);
        let hint = match models {
            Some(models) if info.is_none() => did_you_mean(name, models.keys().map(String::as_str)),
            _ => None,
        };
        let provider_settings = self.providers.get(provider).cloned().unwrap_or_default();
        Model {
            provider: provider.into(),
            provider_settings,
            proxy: self.proxy.clone(),
            name: name.to_owned(),
            info,
            hint,
        }
    }
}
