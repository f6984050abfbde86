//! The real binary on a real dev server, with stand-ins for the model and the tools. One test binary, since linking is slow.
//!
//! Tests print how long a recovery took, and never assert it.

mod approvals;
mod architecture;
mod client;
mod connect;
mod conversation;
mod crashes;
mod documents;
mod drift;
mod errors;
mod hostile;
mod identity;
mod ledger;
mod local_stack;
mod oauth;
mod policy;
mod questions;
mod replay;
mod secrets;
mod shop;
