//! Finds models by name, in the built-in `models.toml` and in the user's.

mod key_variables;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, sync::LazyLock};

use abide_proto::{
    failure::{Code, Failure},
    names::did_you_mean,
    placeholders::Values,
};
use reqwest::Url;
use serde::Deserialize;

use crate::{
    Family, Model, Provider, Proxy, Service,
    credentials::Identities,
    family::BaseName,
    model::{HARNESS, Serving},
    model_info::ModelInfo,
    provider,
};

/// The catalogs are keyed by the provider's name.
type Catalogs = BTreeMap<String, ProviderCatalog>;

/// This catalog has the models that their makers have retired, and that a cloud still serves.
const CLOUD_ONLY: &str = "cloud_only";

/// This is parsed when the first model is looked up, which most commands never do.
static BUILT_IN: LazyLock<Catalogs> =
    LazyLock::new(|| toml::from_str(include_str!("../../models.toml")).expect("models.toml is valid"));

#[derive(Clone, Debug)]
pub struct Registry {
    users_catalogs: Catalogs,
    providers: BTreeMap<String, Provider>,
    proxy: Option<Proxy>,
    pub(crate) identities: Identities,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ProviderCatalog {
    default: Option<String>,
    /// The cheap model that classifies tools.
    economy: Option<String>,
    models: BTreeMap<String, ModelInfo>,
}

impl ProviderCatalog {
    fn find(&self, name: &str) -> Option<ModelInfo> {
        // A dated snapshot, such as `claude-haiku-4-5-20251001`, counts as its model.
        let undated = || Some(ModelInfo { api_id: None, ..self.models.get(name.rsplit_once("-20")?.0)?.clone() });
        self.models.get(name).cloned().or_else(undated)
    }
}

impl Default for Registry {
    fn default() -> Self {
        Self {
            users_catalogs: Catalogs::new(),
            providers: provider::built_in().map(|(name, provider)| (name.to_owned(), provider)).into(),
            proxy: None,
            identities: Identities::default(),
        }
    }
}

impl Registry {
    pub fn extended(mut self, toml: &str) -> Result<Self, toml::de::Error> {
        for (provider, more) in toml::from_str::<Catalogs>(toml)? {
            let known = self.users_catalogs.entry(provider).or_default();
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
            let known = self.providers.entry(name.clone()).or_default();
            known.change(given);
            let has_address = known.base_url.is_some() || known.cloud.is_some() || proxy.is_some();
            if name == "script" || name.contains('/') || !has_address {
                return Err(format!(
                    "the provider `{name}` needs a `base_url`, and a name other than `script` with no slash"
                ));
            }
        }
        Ok(Self { proxy, ..self })
    }

    /// In cloud mode, runs come from tenants. They may use the worker's credentials only where the worker would.
    pub fn for_tenants(self) -> Self {
        Self { identities: self.identities.for_tenants(), ..self }
    }

    /// Lists the environment variables that hold keys and addresses, which both a worker and a run may set.
    pub fn variables(&self) -> Vec<String> {
        let mut names = Vec::new();
        for provider in self.providers.values() {
            names.extend(provider.api_key_env.as_deref());
            names.extend(provider.base_url_env);
            names.extend(provider.cloud.iter().flat_map(|cloud| cloud.location_variables()));
        }
        names.extend(self.proxy.as_ref().map(|proxy| proxy.token_env.as_str()));
        names.into_iter().map(Into::into).collect()
    }

    /// Adds the variables by which a run brings its own cloud identity. The worker's identity is never copied into a run.
    pub fn run_variables(&self) -> Vec<String> {
        let clouds = self.providers.values().filter_map(|provider| provider.cloud);
        let identity_variables = clouds.flat_map(|cloud| cloud.identity_variables()).map(|name| name.to_string());
        self.variables().into_iter().chain(identity_variables).collect()
    }

    /// Without a name, this chooses the default model of the first provider that has a key.
    pub fn choose(&self, name: Option<&str>, caller: &Values, worker: &Values) -> Result<Model, Failure> {
        if let Some(name) = name {
            return self.model(name);
        }
        let is_usable = |name: &&str| {
            let provider = &self.providers[*name];
            let has_key =
                provider.api_key_env.as_ref().is_none_or(|key| caller.contains_key(key) || worker.contains_key(key));
            has_key || provider.cloud.is_some() || self.proxy.is_some()
        };
        // After the first three, a default that the user has written goes before a built-in one.
        let built_in = provider::built_in().map(|(name, _)| name);
        let (first, rest) = built_in.split_at(3);
        let with_users_default = self
            .providers
            .keys()
            .map(String::as_str)
            .filter(|name| self.users_catalogs.get(*name).is_some_and(|catalog| catalog.default.is_some()));
        let names = first.iter().copied().chain(with_users_default).chain(rest.iter().copied());
        let default_of = |name| {
            let default = self.catalogs_of(name).find_map(|catalog| catalog.default.as_ref())?;
            Some(self.look_up(name, default))
        };
        names.filter(is_usable).find_map(default_of).ok_or_else(|| {
            Code::LlmMissingApiKey.because(format!(
                "no model is named and no key is set; export ANTHROPIC_API_KEY or OPENAI_API_KEY, or name a local model, as in \
                 `--model ollama/qwen3`. {}",
                crate::endpoint::WORKERS_KEY_ADVICE
            ))
        })
    }

    /// Returns the model that classifies tools for an agent that uses `model`. A model that is not in the registry is
    /// probably the only one on its server, so it does that itself.
    pub fn economy_model(&self, model: &Model) -> Model {
        let economy = self.catalogs_of(&model.provider).find_map(|catalog| catalog.economy.as_ref());
        match economy {
            Some(name) if model.info.is_some() => self.look_up(&model.provider, name),
            _ => model.clone(),
        }
    }

    pub fn model(&self, text: &str) -> Result<Model, Failure> {
        let providers = "use `anthropic/…`, `openai/…` (with OPENAI_BASE_URL for any compatible server), `gemini/…`, \
                         `openrouter/…`, `groq/…`, `mistral/…`, `deepseek/…`, `bedrock/…`, `vertex/…`, `azure/…`, \
                         `ollama/…` or `script/FILE`";
        let known = || self.providers.keys().map(String::as_str).chain(["script"]);
        let (provider, name) = match text.split_once('/').filter(|(_, name)| !name.is_empty()) {
            Some((provider, name)) if known().any(|known| known == provider) => (provider, name),
            Some((provider, _)) => {
                let hint = did_you_mean(provider, known()).unwrap_or(format!("; {providers}"));
                return Err(Code::LlmModelNotFound
                    .because(format!("the model `{text}` names the unknown provider `{provider}`{hint}")));
            }
            None if text.starts_with("claude-") => ("anthropic", text),
            None if text.starts_with("gpt-") || matches!(text.as_bytes(), [b'o', b'0'..=b'9', ..]) => ("openai", text),
            None if text.starts_with("gemini-") => ("gemini", text),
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

    /// Returns the user's catalog before the built-in one.
    fn catalogs_of(&self, provider: &str) -> impl Iterator<Item = &ProviderCatalog> {
        self.users_catalogs.get(provider).into_iter().chain(BUILT_IN.get(provider))
    }

    fn look_up(&self, provider: &str, name: &str) -> Model {
        let provider_settings = self.providers.get(provider).cloned().unwrap_or_default();
        let users = self.users_catalogs.get(provider);
        let mut listed = self.catalogs_of(provider).find_map(|catalog| catalog.models.get(name).cloned());
        listed = listed.or_else(|| self.catalogs_of(provider).find_map(|catalog| catalog.find(name)));
        let has_own_price = listed.as_ref().is_some_and(|info| info.price.is_some());

        // A cloud or a router sells other makers' models with their limits, at their list prices.
        let mut makers = None;
        if provider_settings.cloud.is_some() || provider_settings.service == Service::OpenRouter {
            let api_id = listed.as_ref().and_then(|info| info.api_id.as_deref());
            makers = api_id.and_then(makers_info).or_else(|| makers_info(name));
        }
        let is_openais_price = provider == "openai" && users.is_none_or(|catalog| catalog.find(name).is_none());
        let has_makers_price = is_openais_price || (makers.is_some() && !has_own_price);
        let info = match (listed, makers) {
            (Some(listed), Some(makers)) => Some(listed.or(makers)),
            (listed, makers) => listed.or(makers),
        };

        let mut hint = None;
        if info.is_none() {
            let names = self.catalogs_of(provider).flat_map(|catalog| catalog.models.keys());
            hint = did_you_mean(name, names.map(String::as_str));
        }
        // An address that a variable can overrule is not known before the run.
        let fixed_address = match (&self.proxy, provider_settings.base_url_env) {
            (Some(proxy), _) => Some(&proxy.url),
            (None, None) => provider_settings.base_url.as_ref(),
            (None, Some(_)) => None,
        };
        let address = fixed_address.and_then(|address| Url::parse(address).ok());
        Model {
            serving: Serving::of(&provider_settings, name, info.as_ref(), address.as_ref()),
            provider: provider.into(),
            provider_settings,
            proxy: self.proxy.clone(),
            identities: self.identities.clone(),
            name: name.to_owned(),
            info,
            has_makers_price,
            settings_price_factor: Some(1.0),
            hint,
        }
    }
}

fn makers_info(id: &str) -> Option<ModelInfo> {
    let name = BaseName::of(id);
    let maker = match name.family() {
        Family::Claude => "anthropic",
        Family::Gpt => "openai",
        Family::Gemini => "gemini",
        _ => return None,
    };
    [maker, CLOUD_ONLY].into_iter().find_map(|catalog| BUILT_IN.get(catalog)?.find(name.as_str()))
}
