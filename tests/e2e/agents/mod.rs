//! The agent loop: models, guards, compaction, outside harnesses and peers.

mod compaction;
mod conversation;
mod guards;
mod harness;
mod peers;
mod providers;
