//! From a model's name and the variables at hand to a provider, an address and a key.

use std::fmt;

use abide_proto::{
    failure::{Code, Failure},
    run::Usage,
    variables::Values,
};
use reqwest::Url;

use crate::{Tokens, registry::Entry};

/// For a model that the registry lacks, on a wire format that insists on a limit.
const FALLBACK_MAX_OUTPUT: u32 = 8192;

/// The most that OpenAI takes in one request.
const OPENAI_MAX_TOOLS: usize = 128;

#[derive(Clone, Debug, PartialEq)]
pub struct Model {
    pub(crate) provider: Provider,
    pub(crate) name: String,
    pub(crate) entry: Option<Entry>,
    /// A name in the registry that this one may be a misspelling of.
    pub(crate) hint: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Deserialize, strum::Display, strum::EnumString)]
#[serde(rename_all = "lowercase")]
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
        let free = matches!(self.provider, Provider::Ollama | Provider::Script).then_some(0);
        let cost_micros = self.entry.as_ref().and_then(|entry| entry.price).map(|price| price.of(tokens)).or(free);
        Usage {
            input_tokens: tokens.input + tokens.cache_read + tokens.cache_write,
            output_tokens: tokens.output,
            cost_micros,
        }
    }

    /// In tokens, where it is known.
    pub fn window(&self) -> Option<u32> {
        self.entry.as_ref()?.window
    }

    pub fn max_tools(&self) -> usize {
        if self.provider == Provider::OpenAi && self.entry.is_some() { OPENAI_MAX_TOOLS } else { usize::MAX }
    }

    pub(crate) fn api_id(&self) -> &str {
        self.entry.as_ref().and_then(|entry| entry.api_id.as_ref()).unwrap_or(&self.name)
    }

    pub(crate) fn max_output(&self) -> u32 {
        self.entry.as_ref().and_then(|entry| entry.max_output).unwrap_or(FALLBACK_MAX_OUTPUT)
    }

    pub(crate) fn takes_temperature(&self) -> bool {
        self.entry.as_ref().is_none_or(|entry| entry.temperature)
    }

    /// A server whose model cannot see refuses the whole conversation over one image, so in doubt it gets none.
    pub(crate) fn takes_images(&self) -> bool {
        self.entry.as_ref().map_or(self.name.starts_with("claude-"), |entry| entry.images)
    }

    /// Whether `other`, the name of a model, has the same provider. Opaque fields mean nothing to any other.
    pub(crate) fn is_kin_of(&self, other: &str) -> bool {
        other.split('/').next() == Some(&self.provider.to_string())
    }
}

impl fmt::Display for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.provider, self.name)
    }
}
