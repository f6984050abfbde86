//! What goes out through WhatsApp and Slack: a run's own messages, and its answer.

pub(crate) mod delivery;
mod recipients;
mod repeats;
pub(crate) mod sending;
mod templates;

pub(crate) use templates::Templates;
