//! The data in `models.toml`.

use std::{collections::BTreeMap, sync::LazyLock};

use serde::Deserialize;

use crate::Tokens;

#[derive(Deserialize)]
pub(crate) struct Catalogue {
    pub default: String,
    models: BTreeMap<String, Entry>,
}

#[derive(Deserialize)]
pub(crate) struct Entry {
    pub max_output: u32,
    price: Price,
}

/// Dollars for a million tokens, which is also micro-dollars for one.
#[derive(Deserialize)]
struct Price {
    input: f64,
    output: f64,
    cache_read: f64,
    cache_write: f64,
}

static REGISTRY: LazyLock<BTreeMap<String, Catalogue>> =
    LazyLock::new(|| toml::from_str(include_str!("../models.toml")).expect("models.toml is valid"));

pub(crate) fn catalogue(provider: &str) -> Option<&'static Catalogue> {
    REGISTRY.get(provider)
}

impl Catalogue {
    /// A dated snapshot, such as `claude-haiku-4-5-20251001`, counts as its model.
    pub fn entry(&self, name: &str) -> Option<&Entry> {
        self.models.get(name).or_else(|| self.models.get(name.rsplit_once("-20")?.0))
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.models.keys().map(String::as_str)
    }
}

impl Entry {
    pub fn cost_micros(&self, tokens: Tokens) -> u64 {
        let Price { input, output, cache_read, cache_write } = self.price;
        let items = [
            (tokens.input, input),
            (tokens.output, output),
            (tokens.cache_read, cache_read),
            (tokens.cache_write, cache_write),
        ];
        items.into_iter().map(|(count, price)| count as f64 * price).sum::<f64>().round() as u64
    }
}
