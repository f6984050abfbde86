//! The parts of a compiled workflow that its history holds.

use serde::{Deserialize, Serialize};

/// A range of consecutive tasks in a compiled workflow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeRange {
    pub first: u32,
    pub len: u32,
}

impl NodeRange {
    pub fn has(self, node: u32) -> bool {
        (self.first..self.first + self.len).contains(&node)
    }
}

/// The DSL's flow directive, which says where the workflow continues after a task.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FlowDirective {
    #[default]
    Continue,
    Exit,
    End,
    Goto(u32),
}
