//! Who may call abide, what a run may reach, and where secrets go.

mod access;
mod console;
mod egress;
mod end_users;
mod http;
pub mod secrets;
