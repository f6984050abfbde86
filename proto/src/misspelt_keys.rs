//! Finds a misspelt key among those that a caller has set, as with `--env`.
//!
//! Ignoring such a key would leave the variable that was meant at its default, which may be production.

use crate::{caller::RESERVED_KEYS, names::did_you_mean};

/// Every run has the providers' variables, and they resemble any other `NAME_API_KEY`. So only a closer key counts.
const MOST_EDITS_FROM_PROVIDER_VARIABLE: usize = 2;

/// Refuses a key that nothing uses, if it is near to a variable that is not among the `given` ones.
pub fn check(given: &[&str], declared: &[&str], provider_variables: &[String]) -> Result<(), String> {
    let is_unset = |name: &&str| !given.contains(name) && !RESERVED_KEYS.contains(name);
    let providers = provider_variables.iter().map(String::as_str);
    let unset_declared: Vec<&str> = declared.iter().copied().filter(is_unset).collect();
    let unset_providers: Vec<&str> = providers.clone().filter(is_unset).collect();

    for key in given {
        if declared.contains(key) || providers.clone().any(|name| name == *key) {
            continue;
        }
        let near_providers = unset_providers.iter().filter(|name| is_near_provider_variable(key, name));
        if let Some(hint) = did_you_mean(key, unset_declared.iter().chain(near_providers).copied()) {
            return Err(format!("`{key}` is refused, since nothing declares it and it looks misspelt{hint}"));
        }
    }
    Ok(())
}

fn is_near_provider_variable(key: &str, name: &str) -> bool {
    key.len().abs_diff(name.len()) <= MOST_EDITS_FROM_PROVIDER_VARIABLE
        && strsim::osa_distance(&key.to_uppercase(), &name.to_uppercase()) <= MOST_EDITS_FROM_PROVIDER_VARIABLE
}

#[cfg(test)]
mod tests {
    fn check(given: &[&str]) -> Result<(), String> {
        super::check(given, &["SHOP_URL", "REGION"], &["OPENAI_API_KEY".into(), "OPENAI_BASE_URL".into()])
    }

    #[test]
    fn a_key_that_is_near_to_an_unset_variable_is_refused_with_that_name() {
        for (key, meant) in [("SHOP_ULR", "SHOP_URL"), ("region", "REGION"), ("OPENAI_BASEURL", "OPENAI_BASE_URL")] {
            let refusal = check(&[key]).unwrap_err();
            assert!(refusal.contains(key) && refusal.ends_with(&format!("did you mean `{meant}`?")), "{refusal}");
        }
    }

    #[test]
    fn keys_that_are_used_or_unrelated_pass() {
        assert_eq!(check(&["SHOP_URL", "OPENAI_BASE_URL", "COLOUR", "GEMINI_API_KEY", "API_KEY"]), Ok(()));
    }

    #[test]
    fn a_key_passes_if_the_variable_that_it_resembles_is_set_too() {
        assert_eq!(check(&["SHOP_URL", "SHOP_URL_OLD"]), Ok(()));
    }
}
