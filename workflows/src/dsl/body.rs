//! The tasks inside one task: which begins next, and when they are over.

use abide_contract::{Lanes, Place, Report, Spread, TaskProgress};
use abide_proto::{control_flow::Flow, id::TaskId};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Body {
    pub lanes: Lanes,
    /// How many lanes have begun, and how many of them have not ended.
    begun: u32,
    open: u32,
    /// The task that a lane last ended with.
    last: Option<TaskId>,
}

pub(super) enum LaneStep {
    /// The lane goes on with this node.
    Next(u32, Place),
    /// Other lanes may begin.
    LaneEnded,
    Over(Report),
}

impl Body {
    pub fn new(lanes: Lanes) -> Self {
        Self { lanes, begun: 0, open: 0, last: None }
    }

    /// How many lanes it has, and how many run at a time.
    fn size(&self) -> (u32, u32) {
        match self.lanes.spread {
            _ if self.lanes.list.len == 0 => (0, 0),
            Spread::Once => (1, 1),
            Spread::Chain { count } => (count, 1),
            Spread::Parallel { count, width, .. } => (count, width),
            Spread::Branches { .. } => (self.lanes.list.len, self.lanes.list.len),
        }
    }

    /// The first task of a lane that may begin. Without `room`, only if none is open.
    pub fn begin(&mut self, parent: TaskId, room: bool) -> Option<(u32, Place)> {
        let ((count, width), lane) = (self.size(), self.begun);
        if lane == count || self.open == width || (self.open > 0 && !room) || self.lanes.not_before.is_some() {
            return None;
        }
        (self.begun, self.open) = (lane + 1, self.open + 1);
        let node = self.lanes.list.first + if matches!(self.lanes.spread, Spread::Branches { .. }) { lane } else { 0 };
        let after = self.last.filter(|_| matches!(self.lanes.spread, Spread::Chain { .. }));
        Some((node, Place { parent, round: self.lanes.round, lane, ordinal: 0, after }))
    }

    pub fn report(&self) -> Option<Report> {
        let is_over = self.begun == self.size().0 && self.open == 0 && self.lanes.not_before.is_none();
        is_over.then_some(Report::Finished { last: self.last, flow: Flow::Continue })
    }

    /// One of its tasks has ended.
    pub fn on_task_ended(&mut self, task: TaskId, node: u32, place: Place, ending: TaskProgress) -> LaneStep {
        let (list, spread) = (self.lanes.list, self.lanes.spread);
        let is_branch = matches!(spread, Spread::Branches { .. });
        let next = |node| LaneStep::Next(node, Place { ordinal: place.ordinal + 1, after: Some(task), ..place });
        let finished = |flow| LaneStep::Over(Report::Finished { last: Some(task), flow });
        match (ending, spread) {
            (TaskProgress::Done(Flow::Continue), _) if !is_branch && list.has(node + 1) => return next(node + 1),
            (TaskProgress::Done(Flow::Goto(node)), _) if !is_branch && list.has(node) => return next(node),
            (TaskProgress::Done(flow @ (Flow::End | Flow::Goto(_))), _) => return finished(flow),
            (TaskProgress::Done(flow), Spread::Once | Spread::Branches { compete: true }) => return finished(flow),
            // A loop takes no more items, and lets those finish that have begun.
            (TaskProgress::Done(Flow::Exit), Spread::Chain { .. } | Spread::Parallel { .. }) => {
                (self.begun, self.last) = (self.size().0, Some(task))
            }
            (TaskProgress::Break, _) => self.begun = self.size().0,
            (TaskProgress::Done(_), _) => self.last = Some(task),
            (_, Spread::Parallel { tolerant: true, .. }) => {}
            // A race is lost only when all have lost it.
            (TaskProgress::Faulted, Spread::Branches { compete: true }) if self.open > 1 || self.begun < list.len => {}
            _ => return LaneStep::Over(Report::Faulted(task)),
        }
        self.open -= 1;
        LaneStep::LaneEnded
    }
}
