//! A mistake in a document, and its place.

/// A fault that a type's `check` found, at a JSON pointer below `spec`.
#[derive(Debug)]
pub struct ValidationError {
    pub at: String,
    pub message: String,
}

impl ValidationError {
    pub fn new(at: impl Into<String>, message: impl Into<String>) -> Self {
        Self { at: at.into(), message: message.into() }
    }
}
