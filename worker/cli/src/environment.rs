//! Reads environment variables.

/// A variable that is set to nothing counts as not set.
pub fn env(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}
