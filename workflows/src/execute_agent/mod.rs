//! The workflow that executes an agent: set up, then call the model and its tools in turn, then finish.

mod call;
mod driver;
mod machine;
#[cfg(test)]
mod tests;

pub use driver::ExecuteAgent;
pub use machine::{Command, Event, Machine};
