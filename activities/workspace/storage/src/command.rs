//! What is recorded about a command that an agent has started.

use abide_proto::id::Digest;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Command {
    pub id: String,
    pub state: CommandState,
    /// Only a command that has exited has stored output.
    pub output: Option<Digest>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CommandState {
    Running,
    Exited(i32),
    /// The command's worker has stopped. The command is not started again.
    Lost,
}
