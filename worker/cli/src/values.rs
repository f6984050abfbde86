//! Collects the variables that a command sends to the worker.

use abide_api as api;
use abide_api::ListVariablesRequest;
use abide_documents::Kind;
use abide_proto::{names::did_you_mean, placeholders::Values};
use anyhow::Result;
use clap::Args;

use crate::{connection::Api, endpoint::ApiEndpoint, exit::UsageError, globals::Globals, output};

#[derive(Args)]
pub struct ValueArgs {
    /// Set a variable that is declared in `env`
    #[arg(long, value_name = "KEY=VALUE")]
    pub env: Vec<String>,
    /// Take variables from this Environment; later ones win
    #[arg(long, value_name = "NAME")]
    pub environment: Vec<String>,
}

impl ValueArgs {
    /// Takes from this shell only the variables that the resource declares, and the providers' keys and addresses.
    pub async fn gather(
        &self,
        globals: &Globals,
        endpoint: &ApiEndpoint,
        api: &mut Api,
        kind: Kind,
        name: &str,
    ) -> Result<api::Values> {
        let request = ListVariablesRequest {
            org: globals.org.clone(),
            kind: kind.to_string(),
            name: name.to_owned(),
            ..Default::default()
        };
        let explicit = pairs("--env", &self.env)?;
        let names = abide_api::list_all!(api.list_variables(request).names)?;
        for key in explicit.keys().filter(|key| !names.contains(key)) {
            let hint = did_you_mean(key, names.iter().map(String::as_str)).unwrap_or_default();
            output::warning(&format!("nothing here declares `{key}` in `env`, so it is not used{hint}"));
        }
        Ok(api::Values { environments: self.environment.clone(), ambient: endpoint.ambient(names), explicit })
    }
}

pub fn pairs(flag: &str, pairs: &[String]) -> Result<Values, UsageError> {
    let split = |pair: &String| pair.split_once('=').map(|(key, value)| (key.to_owned(), value.to_owned()));
    // The text is not quoted back, since it may be a secret.
    pairs.iter().map(|pair| split(pair).ok_or(UsageError(format!("{flag} takes KEY=VALUE")))).collect()
}

/// A key has one value. Taking the last of two would find, or erase, only one of two customers without a word.
pub fn metadata_pairs(given: &[String]) -> Result<Values, UsageError> {
    let metadata = pairs("--metadata", given)?;
    if metadata.len() < given.len() {
        return Err(UsageError("--metadata takes each key only once".into()));
    }
    Ok(metadata)
}

pub fn json_or_text(text: String) -> serde_json::Value {
    text.parse().unwrap_or(text.into())
}
