//! From a model's name and the variables at hand to a provider, an address and a key.

use std::fmt;

use abide_proto::{
    document::did_you_mean,
    failure::{Code, Failure},
    run::Usage,
    variables::Values,
};
use reqwest::Url;

use crate::{Tokens, registry};

/// For a model that the registry lacks, on a wire format that insists on a limit.
const FALLBACK_MAX_OUTPUT: u32 = 8192;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Model {
    pub(crate) provider: Provider,
    pub(crate) name: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub(crate) enum Provider {
    Anthropic,
    OpenAi,
    Ollama,
    Script,
}

/// There is no `Debug`, because of the key.
pub struct Endpoint {
    pub(crate) url: Url,
    pub(crate) key: Option<String>,
}

impl Provider {
    pub(crate) fn key_variable(self) -> Option<&'static str> {
        match self {
            Self::Anthropic => Some("ANTHROPIC_API_KEY"),
            Self::OpenAi => Some("OPENAI_API_KEY"),
            Self::Ollama | Self::Script => None,
        }
    }

    /// The variable, its default, and the path that the provider's own clients add.
    pub(crate) fn address(self) -> (&'static str, &'static str, &'static str) {
        match self {
            Self::Anthropic => ("ANTHROPIC_BASE_URL", "https://api.anthropic.com", "/v1/messages"),
            Self::OpenAi => ("OPENAI_BASE_URL", "https://api.openai.com/v1", "/chat/completions"),
            Self::Ollama => ("OLLAMA_HOST", "http://127.0.0.1:11434", "/v1/chat/completions"),
            Self::Script => unreachable!("a script is played, not called"),
        }
    }
}

impl Model {
    /// With no name, the default of the first provider that has a key.
    pub fn choose(name: Option<&str>, caller: &Values, worker: &Values) -> Result<Self, Failure> {
        if let Some(name) = name {
            return name.parse();
        }
        let has_key = |provider: &Provider| {
            provider.key_variable().is_some_and(|key| caller.contains_key(key) || worker.contains_key(key))
        };
        let provider = [Provider::Anthropic, Provider::OpenAi].into_iter().find(has_key).ok_or_else(|| {
            Code::LlmMissingApiKey.because(
                "no model is named and no key is set; export ANTHROPIC_API_KEY or OPENAI_API_KEY, or name a local model, as in \
                 `--model ollama/qwen3`",
            )
        })?;
        let catalogue = registry::catalogue(&provider.to_string()).expect("hosted providers are in the registry");
        Ok(Self { provider, name: catalogue.default.clone() })
    }

    /// The file of a scripted model.
    pub fn script(&self) -> Option<&str> {
        (self.provider == Provider::Script).then_some(&self.name)
    }

    /// The caller's values win. The worker's key goes only to the worker's own address.
    pub fn endpoint(&self, caller: &Values, worker: &Values) -> Result<Endpoint, Failure> {
        let (variable, default, path) = self.provider.address();
        let workers = worker.get(variable).map_or(default, String::as_str).trim_end_matches('/');
        let address = caller.get(variable).map_or(workers, |address| address.trim_end_matches('/'));

        let key = self.provider.key_variable().map(|name| match (caller.get(name), worker.get(name)) {
            (Some(key), _) => Ok(key.trim().to_owned()),
            (None, Some(key)) if address == workers => Ok(key.trim().to_owned()),
            (None, Some(_)) => {
                Err(format!("the run sets {variable}, and the worker's key is not sent there; export {name} too"))
            }
            (None, None) if address == default => {
                Err(format!("the model {self} needs a key; export {name} and run again"))
            }
            (None, None) => {
                Err(format!("the model {self} needs a key; export {name} (any text, if the server checks none)"))
            }
        });
        let key = key.transpose().map_err(|message| Code::LlmMissingApiKey.because(message))?;
        if let Some(name) =
            self.provider.key_variable().filter(|_| key.iter().any(|key| !key.bytes().all(|b| b.is_ascii_graphic())))
        {
            return Err(Code::LlmAuthenticationError
                .because(format!("{name} holds a space or a character that no key has; copy it again")));
        }

        // Ollama's own clients take `host` and `host:port`.
        let url = match address {
            host if self.provider != Provider::Ollama || host.contains("://") => format!("{host}{path}"),
            host if host.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok()) => {
                format!("http://{host}{path}")
            }
            host => format!("http://{host}:11434{path}"),
        };
        let url = Url::parse(&url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url =
            url.ok_or_else(|| Code::LlmBadRequest.because(format!("{variable} must be a URL such as {default}")))?;
        Ok(Endpoint { url, key })
    }

    pub fn usage(&self, tokens: Tokens) -> Usage {
        let cost_micros = match self.provider {
            Provider::Ollama | Provider::Script => Some(0),
            Provider::Anthropic | Provider::OpenAi => self.entry().map(|entry| entry.cost_micros(tokens)),
        };
        Usage {
            input_tokens: tokens.input + tokens.cache_read + tokens.cache_write,
            output_tokens: tokens.output,
            cost_micros,
        }
    }

    pub(crate) fn max_output(&self) -> u32 {
        self.entry().map_or(FALLBACK_MAX_OUTPUT, |entry| entry.max_output)
    }

    /// Whether `other`, the name of a model, has the same provider. Opaque fields mean nothing to any other.
    pub(crate) fn is_kin_of(&self, other: &str) -> bool {
        other.split('/').next() == Some(&self.provider.to_string())
    }

    pub(crate) fn spelling_hint(&self) -> Option<String> {
        let known = registry::catalogue(&self.provider.to_string()).filter(|_| self.entry().is_none())?;
        did_you_mean(&self.name, known.names())
    }

    fn entry(&self) -> Option<&'static registry::Entry> {
        registry::catalogue(&self.provider.to_string())?.entry(&self.name)
    }
}

impl std::str::FromStr for Model {
    type Err = Failure;

    fn from_str(text: &str) -> Result<Self, Failure> {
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
        Ok(Self { provider, name: if claude { name.replace('.', "-") } else { name.to_owned() } })
    }
}

impl fmt::Display for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.provider, self.name)
    }
}
