//! A model's limits, abilities and price, as `models.toml` gives them.

use serde::Deserialize;

use crate::TokenCounts;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct ModelInfo {
    /// The model's id in the provider's API, if that differs from its name.
    pub api_id: Option<String>,
    pub window: Option<u32>,
    pub max_output: Option<u32>,
    /// Whether a request may set a temperature.
    pub temperature: bool,
    pub images: bool,
    pub price: Option<Price>,
}

impl Default for ModelInfo {
    fn default() -> Self {
        Self { api_id: None, window: None, max_output: None, temperature: true, images: true, price: None }
    }
}

/// Prices are in dollars per million tokens, which equals micro-dollars per token.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Price {
    input: f64,
    output: f64,
    cache_read: Option<f64>,
    cache_write: Option<f64>,
}

impl Price {
    pub fn of(self, tokens: TokenCounts) -> u64 {
        let items = [
            (tokens.input, self.input),
            (tokens.output, self.output),
            (tokens.cache_read, self.cache_read.unwrap_or(self.input)),
            (tokens.cache_write, self.cache_write.unwrap_or(self.input)),
        ];
        items.into_iter().map(|(count, price)| count as f64 * price).sum::<f64>().round() as u64
    }
}
