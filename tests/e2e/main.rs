//! The real binary on a real dev server, with stand-ins for the model and the tools. One test binary, since linking is slow.
//!
//! Tests print how long a recovery took, and never assert it.

mod agents;
mod approvals;
mod channels;
mod durability;
mod fixtures;
mod mcp;
mod operating;
mod resources;
mod runs;
mod security;
mod workflows;
mod workspaces;

use fixtures::{clinic, coder, flows, http_api, shop};
