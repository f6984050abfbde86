//! Datastores and channels, as a run's tools. Their own rules decide what a call may do, and they act for the run's caller.

mod definitions;
mod discovery;
pub mod records;

pub use discovery::{Attached, discover};
