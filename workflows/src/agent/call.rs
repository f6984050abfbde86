//! The calls of one reply: the life of each, and which may run together.

use std::collections::BTreeSet;

use abide_proto::{
    contract::{CallProgress, TurnCall},
    id::WaitId,
};
use serde::{Deserialize, Serialize};

const MAX_PARALLEL_CALLS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum State {
    Ready,
    Running,
    Gated(WaitId),
    Settled,
}

pub(super) enum CallEvent {
    Started,
    Reported(CallProgress),
    Decided,
}

impl State {
    fn on(self, event: CallEvent) -> Self {
        use {CallEvent::*, State::*};
        match (self, event) {
            (Ready, Started) => Running,
            (Running, Reported(CallProgress::Settled)) => Settled,
            (Running, Reported(CallProgress::Gated(approval))) => Gated(approval),
            // Whatever the decision was, dispatch reads it from the store, and gates again if there is none.
            (Gated(_), Decided) => Ready,
            (state @ (Running | Gated(_) | Settled), Started) => state,
            (state @ (Ready | Gated(_) | Settled), Reported(_)) => state,
            (state @ (Ready | Running | Settled), Decided) => state,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Call {
    tool: String,
    repeatable: bool,
    state: State,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Batch(Vec<Call>);

impl Batch {
    pub fn new(calls: Vec<TurnCall>) -> Self {
        let call = |TurnCall { tool, repeatable, progress }| {
            let state = progress.map_or(State::Ready, |progress| State::Running.on(CallEvent::Reported(progress)));
            Call { tool, repeatable, state }
        };
        Self(calls.into_iter().map(call).collect())
    }

    pub fn on(&mut self, index: u32, event: CallEvent) {
        if let Some(call) = self.0.get_mut(index as usize) {
            call.state = call.state.on(event);
        }
    }

    /// Uses up each decision that a call waits for.
    pub fn release(&mut self, decided: &mut BTreeSet<WaitId>) {
        for call in &mut self.0 {
            if matches!(call.state, State::Gated(approval) if decided.remove(&approval)) {
                call.state = call.state.on(CallEvent::Decided);
            }
        }
    }

    /// Starts repeatable calls side by side, and the others one at a time in the model's order.
    pub fn start(&mut self) -> Vec<(u32, String)> {
        let running = |repeatable| {
            self.0.iter().filter(|call| call.state == State::Running && call.repeatable == repeatable).count()
        };
        let (mut room_for_reads, mut room_for_writes) = (MAX_PARALLEL_CALLS - running(true), 1 - running(false));
        let mut started = Vec::new();
        for (index, call) in (0..).zip(&mut self.0) {
            let room = if call.repeatable { &mut room_for_reads } else { &mut room_for_writes };
            if call.state == State::Ready && *room > 0 {
                *room -= 1;
                call.state = call.state.on(CallEvent::Started);
                started.push((index, call.tool.clone()));
            }
        }
        started
    }

    pub fn is_busy(&self) -> bool {
        self.0.iter().any(|call| call.state == State::Running)
    }

    pub fn is_settled(&self) -> bool {
        self.0.iter().all(|call| call.state == State::Settled)
    }
}
