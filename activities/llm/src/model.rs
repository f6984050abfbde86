//! A model, and what is known of it.

use std::fmt;

use abide_proto::run::Usage;

use crate::{Provider, Proxy, TokenCounts, model_info::ModelInfo};

/// An outside harness has this in place of a provider's name.
pub(crate) const HARNESS: &str = "harness";

/// This applies to a model that is not in the registry, if its wire format requires a limit.
const FALLBACK_MAX_OUTPUT: u32 = 8192;

/// The most that OpenAI takes in one request.
const OPENAI_MAX_TOOLS: usize = 128;

#[derive(Clone, Debug, PartialEq)]
pub struct Model {
    pub(crate) provider: String,
    pub(crate) provider_settings: Provider,
    pub(crate) proxy: Option<Proxy>,
    pub(crate) name: String,
    pub(crate) info: Option<ModelInfo>,
    /// A name in the registry that this one may be a misspelling of.
    pub(crate) hint: Option<String>,
}

impl Model {
    /// Returns the file's name if this is a scripted model.
    pub fn script(&self) -> Option<&str> {
        (self.provider == "script").then_some(&self.name)
    }

    pub fn is_harness(&self) -> bool {
        self.provider == HARNESS
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn usage(&self, tokens: TokenCounts) -> Usage {
        let free = ["ollama", "script"].contains(&self.provider.as_str()).then_some(0);
        let cost_micros = self.info.as_ref().and_then(|info| info.price).map(|price| price.of(tokens)).or(free);
        Usage {
            input_tokens: tokens.input + tokens.cache_read + tokens.cache_write,
            output_tokens: tokens.output,
            cost_micros,
        }
    }

    /// Returns the size of the context window in tokens, if it is known.
    pub fn window(&self) -> Option<u32> {
        self.info.as_ref()?.window
    }

    pub fn max_tools(&self) -> usize {
        if self.is_openai_model() { OPENAI_MAX_TOOLS } else { usize::MAX }
    }

    /// Whether it is OpenAI's own, and not some other server's that speaks the format.
    pub(crate) fn is_openai_model(&self) -> bool {
        self.provider == "openai" && self.info.is_some()
    }

    pub(crate) fn api_id(&self) -> &str {
        self.info.as_ref().and_then(|info| info.api_id.as_ref()).unwrap_or(&self.name)
    }

    pub(crate) fn max_output(&self) -> u32 {
        self.info.as_ref().and_then(|info| info.max_output).unwrap_or(FALLBACK_MAX_OUTPUT)
    }

    pub(crate) fn takes_temperature(&self) -> bool {
        self.info.as_ref().is_none_or(|info| info.temperature)
    }

    /// A server whose model cannot see refuses the whole conversation over one image, so in doubt it gets none.
    pub(crate) fn takes_images(&self) -> bool {
        self.info.as_ref().map_or(self.name.starts_with("claude-"), |info| info.images)
    }

    /// Whether `other`, the name of a model, has the same provider. Opaque fields mean nothing to any other.
    pub(crate) fn has_same_provider(&self, other: &str) -> bool {
        other.split('/').next() == Some(&self.provider)
    }
}

impl fmt::Display for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.provider, self.name)
    }
}
