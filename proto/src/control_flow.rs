//! The parts of a compiled workflow that its history holds.

use serde::{Deserialize, Serialize};

/// Nodes that follow one another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct List {
    pub first: u32,
    pub len: u32,
}

impl List {
    pub fn has(self, node: u32) -> bool {
        (self.first..self.first + self.len).contains(&node)
    }
}

/// Where it goes on after a task.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Flow {
    #[default]
    Continue,
    Exit,
    End,
    Goto(u32),
}
