//! Who may call abide, what a run may reach, and where secrets go.

mod access;
mod console;
mod egress;
pub mod secrets;
