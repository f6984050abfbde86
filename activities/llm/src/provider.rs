//! The settings of model providers, and the built-in ones.

use serde::Deserialize;

/// The wire format of a provider's API.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    Anthropic,
    Chat,
    Responses,
}

/// `[providers.NAME]` in the settings.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Provider {
    pub format: Option<Format>,
    pub base_url: Option<String>,
    pub api_key_env: Option<String>,
    /// The variable that overrules `base_url`.
    #[serde(skip)]
    pub(crate) base_url_env: Option<&'static str>,
}

/// `[proxy]` in the settings: one endpoint and token for every provider.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Proxy {
    pub url: String,
    pub token_env: String,
}

pub(crate) const OPENAI: &str = "https://api.openai.com/v1";

pub(crate) fn built_in() -> [(&'static str, Provider); 3] {
    let provider = |format, base_url: &str, key: Option<&str>, base_url_env| Provider {
        format,
        base_url: Some(base_url.into()),
        api_key_env: key.map(Into::into),
        base_url_env: Some(base_url_env),
    };
    [
        (
            "anthropic",
            provider(
                Some(Format::Anthropic),
                "https://api.anthropic.com",
                Some("ANTHROPIC_API_KEY"),
                "ANTHROPIC_BASE_URL",
            ),
        ),
        ("openai", provider(None, OPENAI, Some("OPENAI_API_KEY"), "OPENAI_BASE_URL")),
        ("ollama", provider(Some(Format::Chat), "http://127.0.0.1:11434", None, "OLLAMA_HOST")),
    ]
}
