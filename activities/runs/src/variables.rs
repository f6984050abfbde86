//! The values that a caller gives for a run's variables, and where each value came from.

use std::collections::{BTreeMap, BTreeSet};

use abide_documents::{EnvironmentSpec, Kind, Spec, variables::PROVIDER_ADDRESSES};
use abide_proto::{misspelt_keys, names::slugify, placeholders::Values};
use abide_rules::{plan::RunSpec, value_origins::ValueOrigins};

use crate::{Error, Result, Runs, signing_secret::without_signing_secret};

/// The sources of a run's values. Each field wins over those above it.
#[derive(Default)]
pub struct GivenValues {
    /// The names of stored environments, of which later ones win.
    pub environments: Vec<String>,
    /// What the caller's shell happens to hold.
    pub ambient: Values,
    /// What a parent run hands down. It is None for a run that no other run starts.
    pub inherited: Option<Values>,
    /// What was written for this very run: with `--env`, or in a workflow task's `env`.
    pub explicit: Values,
}

impl GivenValues {
    /// Keeps the environments of an earlier run. The shell does not replace a value that one of them has supplied.
    pub(crate) fn keep_environments_of(&mut self, earlier: &ValueOrigins) {
        self.environments = earlier.environments_with(&self.environments);
        earlier.drop_shell_overrides(&mut self.ambient);
    }

    /// Returns all values except those of the environments.
    pub(crate) fn merged(&self) -> Values {
        let all = self.ambient.iter().chain(self.inherited.iter().flatten()).chain(&self.explicit);
        all.map(|(key, value)| (key.clone(), value.clone())).collect()
    }

    /// Refuses an explicit key that nothing declares, and that is near to the name of a variable.
    ///
    /// A parent hands down all of its values, so an inherited key is never a mistake. A child's variable that has a value
    /// from the parent or from an environment does not take its default, so a key may resemble it.
    pub(crate) fn refuse_misspelt_keys(
        &self,
        declared: Vec<&str>,
        environments: &[EnvironmentSpec],
        provider_variables: &[String],
    ) -> Result<()> {
        let mut given: Vec<&str> = self.explicit.keys().map(String::as_str).collect();
        if let Some(inherited) = &self.inherited {
            let is_supplied = |key: &&str| {
                let mut entries = environments.iter().filter_map(|environment| environment.data.get(*key));
                inherited.contains_key(*key) || entries.any(|entry| entry.value.is_some())
            };
            let known = declared.iter().copied().chain(provider_variables.iter().map(String::as_str));
            given.extend(known.filter(is_supplied));
        }
        misspelt_keys::check(&given, &declared, provider_variables).map_err(Error::Refused)
    }
}

impl Runs {
    /// Returns one environment for each name, with its secrets except Slack's signing secret.
    pub(crate) async fn load_environments(&self, org: &str, names: &[String]) -> Result<Vec<EnvironmentSpec>> {
        let mut stored = Vec::new();
        for name in names {
            let resource = self.store.resource(org, Kind::Environment, name).await?;
            let Spec::Environment(environment) = self.store.reveal(&resource)?.spec else {
                unreachable!("it was found by its kind")
            };
            stored.push(without_signing_secret(environment));
        }
        Ok(stored)
    }

    /// Notes in the run spec which keys the caller and the environments have supplied, so that no later run falls back on a default.
    pub(crate) fn note_value_origins(&self, run_spec: &mut RunSpec, stored: &[EnvironmentSpec], values: &GivenValues) {
        let callers = &values.merged();
        let is_address = |key: &str| PROVIDER_ADDRESSES.contains(&key);
        let mut supplied = BTreeMap::new();
        for (name, environment) in run_spec.environments.iter().zip(stored) {
            for (key, entry) in &environment.data {
                if let Some(value) = &entry.value {
                    supplied.insert(key, (slugify(name), value));
                }
            }
        }
        let mut from_environments = BTreeMap::new();
        for (key, (slug, value)) in supplied {
            let is_overruled = callers.get(key).is_some_and(|given| given != value);
            if (run_spec.declares(key) || is_address(key)) && !is_overruled {
                from_environments.insert(key.clone(), slug);
            }
        }
        let mut given = Vec::new();
        for (key, value) in callers {
            let is_other_address = is_address(key) && self.providers.values.get(key) != Some(value);
            if run_spec.declares(key) || is_other_address {
                given.push(key.clone());
            }
        }
        let mut explicit_keys: BTreeSet<&String> = values.explicit.keys().collect();
        explicit_keys.extend(values.inherited.iter().flat_map(Values::keys));
        explicit_keys.retain(|key| run_spec.declares(key) || is_address(key));
        run_spec.given = given;
        run_spec.given_explicitly = explicit_keys.into_iter().cloned().collect();
        run_spec.from_environments = Some(from_environments);
    }
}
