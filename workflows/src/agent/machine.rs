//! The agent loop, as a function from events to commands.

use std::collections::BTreeSet;

use abide_proto::{
    contract::{CallProgress, Ending, MAX_FAULTY_REPLIES, ModelStep, Readiness, Rounds, Turn},
    failure::Code,
    id::{CallId, RunId, StepId, WaitId},
    run::RunState,
};
use serde::{Deserialize, Serialize};

use super::call::{Batch, CallEvent};

/// All that the workflow knows. It is also the workflow's input, so it passes whole through continue-as-new.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Machine {
    /// Of this format, for a later build that has to convert it.
    version: u32,
    run: RunId,
    phase: Phase,
    /// The ordinal of the latest model call.
    step: u32,
    max_tool_rounds: u32,
    faulty_replies: u32,
    /// Decisions that overtook the activity which reports their approval.
    early: BTreeSet<WaitId>,
    /// Set while activities drain ahead of continue-as-new.
    #[serde(skip)]
    draining: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Phase {
    New,
    SettingUp,
    AwaitingLogin(WaitId),
    BetweenSteps,
    CallingModel,
    CallingTools(Batch),
    Finishing,
    Over,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// An execution begins: the first, or a continuation.
    Started,
    SetUp(Readiness),
    Replied(Turn),
    Called {
        index: u32,
        progress: CallProgress,
    },
    /// Somebody says that this approval or question was settled. Only the store knows whether it was, and how.
    Decided(WaitId),
    Failed(Code),
    Cancelled,
    HistoryIsLong,
    Finished(RunState),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Command {
    SetUp(RunId),
    CallModel(ModelStep),
    CallTool {
        id: CallId,
        tool: String,
    },
    /// Stop waiting for the activities under way. `Finish` accounts for them.
    Abandon,
    Finish(RunId, Ending),
    ContinueAsNew(Box<Machine>),
    Close(RunState),
}

impl Machine {
    pub fn new(run: RunId) -> Self {
        Self {
            version: 1,
            run,
            phase: Phase::New,
            step: 0,
            max_tool_rounds: 0,
            faulty_replies: 0,
            early: BTreeSet::new(),
            draining: false,
        }
    }

    pub fn step(&mut self, event: Event) -> Vec<Command> {
        match (&mut self.phase, event) {
            (Phase::Finishing, Event::Finished(state)) => {
                self.phase = Phase::Over;
                return vec![Command::Close(state)];
            }
            // The first ending stands.
            (Phase::Finishing | Phase::Over, _) => return Vec::new(),
            (_, Event::Cancelled) => return self.finish(Ending::Cancelled),
            (_, Event::Failed(code)) => return self.finish(Ending::Failed(code)),

            (Phase::SettingUp, Event::SetUp(Readiness::Waiting(login))) => self.phase = Phase::AwaitingLogin(login),
            (Phase::SettingUp, Event::SetUp(Readiness::Ready(limits))) => {
                self.max_tool_rounds = limits.max_tool_rounds;
                self.phase = Phase::BetweenSteps;
            }
            (Phase::CallingModel, Event::Replied(turn)) => {
                self.phase = Phase::BetweenSteps;
                if let Some(ending) = self.ending_after(&turn) {
                    return self.finish(ending);
                }
                self.phase = Phase::CallingTools(Batch::new(turn.calls));
            }
            (Phase::CallingTools(batch), Event::Called { index, progress }) => {
                batch.on(index, CallEvent::Reported(progress));
            }
            (_, Event::Decided(wait)) => {
                self.early.insert(wait);
            }
            (_, Event::HistoryIsLong) => self.draining = true,

            (_, Event::Started) => {}
            // The outcome of an activity that is no longer waited for.
            (_, Event::SetUp(_) | Event::Replied(_) | Event::Called { .. } | Event::Finished(_)) => {}
        }
        self.advance()
    }

    /// Starts whatever is due.
    fn advance(&mut self) -> Vec<Command> {
        if let Phase::CallingTools(batch) = &mut self.phase {
            batch.release(&mut self.early);
            if batch.is_settled() {
                self.phase = Phase::BetweenSteps;
            }
        }
        if matches!(self.phase, Phase::AwaitingLogin(login) if self.early.contains(&login)) {
            self.phase = Phase::New;
        }
        // What is left now was a repeated delivery, or a stranger's signal.
        if !self.is_busy() {
            self.early.clear();
        }
        if self.draining {
            if self.is_busy() {
                return Vec::new();
            }
            let carried = Self { draining: false, ..self.clone() };
            self.phase = Phase::Over;
            return vec![Command::ContinueAsNew(Box::new(carried))];
        }
        match &mut self.phase {
            Phase::New => {
                self.phase = Phase::SettingUp;
                vec![Command::SetUp(self.run)]
            }
            Phase::BetweenSteps => {
                self.phase = Phase::CallingModel;
                self.step += 1;
                let id = StepId { run: self.run, ordinal: self.step };
                vec![Command::CallModel(ModelStep { id, rounds: self.rounds() })]
            }
            Phase::CallingTools(batch) => {
                let step = StepId { run: self.run, ordinal: self.step };
                batch
                    .start()
                    .into_iter()
                    .map(|(index, tool)| Command::CallTool { id: step.call(index), tool })
                    .collect()
            }
            Phase::SettingUp | Phase::AwaitingLogin(_) | Phase::CallingModel | Phase::Finishing | Phase::Over => {
                Vec::new()
            }
        }
    }

    fn ending_after(&mut self, turn: &Turn) -> Option<Ending> {
        self.faulty_replies = if turn.faulty { self.faulty_replies + 1 } else { 0 };
        if turn.calls.is_empty() {
            Some(Ending::Completed)
        } else if self.rounds() == Rounds::Spent {
            Some(Ending::Failed(Code::MaxToolRounds))
        } else if self.faulty_replies > MAX_FAULTY_REPLIES {
            Some(Ending::Failed(Code::LlmInvalidToolCalls))
        } else {
            None
        }
    }

    fn finish(&mut self, ending: Ending) -> Vec<Command> {
        let abandon = self.is_busy().then_some(Command::Abandon);
        self.phase = Phase::Finishing;
        abandon.into_iter().chain([Command::Finish(self.run, ending)]).collect()
    }

    /// The model is warned once, when 80% of its rounds are used.
    fn rounds(&self) -> Rounds {
        let (used, max) = (self.step - 1, self.max_tool_rounds);
        let left_at_warning = max.div_ceil(5);
        match max.saturating_sub(used) {
            _ if max == 0 => Rounds::Enough,
            0 => Rounds::Spent,
            left if left == left_at_warning && used > 0 => Rounds::Few { left },
            _ => Rounds::Enough,
        }
    }

    fn is_busy(&self) -> bool {
        match &self.phase {
            Phase::SettingUp | Phase::CallingModel | Phase::Finishing => true,
            Phase::CallingTools(batch) => batch.is_busy(),
            Phase::New | Phase::AwaitingLogin(_) | Phase::BetweenSteps | Phase::Over => false,
        }
    }
}
