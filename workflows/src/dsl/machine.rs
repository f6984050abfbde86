//! The control flow of a declarative workflow, as a function from events to commands.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use abide_contract::{
    LanesOutcome, Readiness, RunEnding, RunIncarnation, TaskPosition, TaskProgress, TaskStep, UnixMillis,
};
use abide_proto::{
    failure::Code,
    id::{RunId, TaskId, WaitId},
    run::RunState,
};
use serde::{Deserialize, Serialize};

use super::body::{Body, LaneStep};
use crate::{
    CommonEvent,
    call_agent_status::{Children, Propagation},
};

const MAX_ACTIVITIES: usize = 64;
/// Beyond this, each task runs one lane at a time. So the machine stays far below the size of a payload.
const MAX_OPEN_TASKS: usize = 2000;

/// The tasks of a run that have begun and not ended. This is also the workflow's input, so it passes whole through
/// continue-as-new.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Machine {
    /// The version of this format, for a later build that has to convert it.
    version: u32,
    #[serde(rename = "life")]
    incarnation: RunIncarnation,
    phase: Phase,
    tasks: BTreeMap<TaskId, Task>,
    children: Children,
    /// The tasks that are `Due`, in order.
    #[serde(skip)]
    queue: VecDeque<TaskId>,
    /// The activities in flight, each with the waits that have ended since it began. It may be about to report that it
    /// waits for one of those.
    #[serde(skip)]
    in_flight: BTreeMap<TaskId, BTreeSet<WaitId>>,
    #[serde(skip)]
    timers: BTreeSet<UnixMillis>,
    /// This is set while activities get a moment to finish before continue-as-new.
    #[serde(skip)]
    draining: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Phase {
    /// The set holds the waits that have ended since setup began.
    SettingUp(BTreeSet<WaitId>),
    AwaitingSetUp(WaitId),
    Running,
    Finishing,
    Over,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Task {
    step: TaskStep,
    state: TaskState,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum TaskState {
    /// Its activity is to run, or is running.
    Due,
    Waiting {
        wait: Option<WaitId>,
        until: Option<UnixMillis>,
    },
    /// The tasks inside it are running.
    Open(Body),
}

/// What the driver tells the machine.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// An execution begins: the first, or a continuation.
    Started,
    SetUp(Readiness<()>),
    Progressed(TaskId, TaskProgress),
    /// The timer for this time has fired.
    Time(UnixMillis),
    DrainTimerFired,
    Failed(Code),
    Finished(RunState),
    Common(CommonEvent),
}

/// What the machine tells the driver to do.
#[derive(Clone, Debug, PartialEq)]
pub enum Command {
    SetUp(RunId),
    RunTask(TaskStep),
    /// Starts a timer that fires at this time.
    Wake(UnixMillis),
    Propagate(RunId, Propagation),
    /// Closes the run. The workflow stops waiting for the activities in flight, and the store stops them.
    Finish(RunIncarnation, RunEnding),
    /// Starts the timer that limits how long activities may drain, since a command may run for hours. An activity that
    /// is scheduled again after continue-as-new joins the attempt in flight.
    StartDrainTimer,
    ContinueAsNew(Box<Machine>),
    Close(RunState),
}

impl From<CommonEvent> for Event {
    fn from(news: CommonEvent) -> Self {
        Self::Common(news)
    }
}

impl Machine {
    pub fn new(incarnation: RunIncarnation) -> Self {
        Self {
            version: 1,
            incarnation,
            phase: Phase::SettingUp(BTreeSet::new()),
            tasks: BTreeMap::new(),
            children: Children::default(),
            queue: VecDeque::new(),
            in_flight: BTreeMap::new(),
            timers: BTreeSet::new(),
            draining: false,
        }
    }

    pub fn step(&mut self, event: Event) -> Vec<Command> {
        let run = self.incarnation.run;
        let mut commands = Vec::new();
        let propagate =
            |due: Vec<Propagation>| due.into_iter().map(move |propagation| Command::Propagate(run, propagation));
        match (&mut self.phase, event) {
            (Phase::Finishing, Event::Finished(state)) => {
                self.phase = Phase::Over;
                return vec![Command::Close(state)];
            }
            // Once the run is ending, no later event changes how it ends.
            (Phase::Finishing | Phase::Over, _) => return Vec::new(),
            (_, Event::Common(CommonEvent::Cancelled)) => return self.finish(RunEnding::Cancelled),
            (_, Event::Failed(code)) => return self.finish(RunEnding::Failed(code)),
            (_, Event::Common(CommonEvent::HistoryIsLong)) => {
                self.draining = true;
                commands.push(Command::StartDrainTimer);
            }
            (_, Event::DrainTimerFired) => return self.continue_as_new(),

            (Phase::SettingUp(_), Event::Started) => return vec![Command::SetUp(run)],
            (Phase::SettingUp(decided_waits), Event::Common(CommonEvent::Decided(wait))) => {
                decided_waits.insert(wait);
            }
            (Phase::SettingUp(decided_waits), Event::SetUp(Readiness::Waiting(wait))) => {
                if decided_waits.remove(&wait) {
                    return vec![Command::SetUp(run)];
                }
                self.phase = Phase::AwaitingSetUp(wait);
            }
            (Phase::AwaitingSetUp(awaited), Event::Common(CommonEvent::Decided(wait))) if *awaited == wait => {
                self.phase = Phase::SettingUp(BTreeSet::new());
                return vec![Command::SetUp(run)];
            }
            (Phase::SettingUp(_), Event::SetUp(Readiness::Ready(()))) => {
                self.phase = Phase::Running;
                self.add(run.root_task(), 0, None);
            }

            (_, Event::Started) => {
                self.queue =
                    self.tasks.iter().filter(|(_, task)| task.state == TaskState::Due).map(|(id, _)| *id).collect();
                commands.extend(propagate(self.children.unsaved()));
            }
            (_, Event::Progressed(id, progress)) => {
                if let Some(ending) = self.on_progress(id, progress) {
                    return self.finish(ending);
                }
            }
            (_, Event::Time(now)) => self.on_timer(now),
            (_, Event::Common(CommonEvent::Decided(wait))) => self.on_decided(wait),
            (_, Event::Common(CommonEvent::Child(status))) => {
                if status.ended {
                    self.on_decided(status.child.into());
                }
                commands.extend(propagate(self.children.apply_status(status)));
            }
            (_, Event::Common(CommonEvent::Propagated { topic, child, seq })) => {
                self.children.mark_saved(topic, child, seq)
            }
            (_, Event::SetUp(_) | Event::Finished(_)) => {}
        }
        self.advance(commands)
    }

    /// Starts the activities that there is room for, and the timer for the earliest time that matters.
    fn advance(&mut self, mut commands: Vec<Command>) -> Vec<Command> {
        if self.draining {
            let is_drained = self.in_flight.is_empty()
                && self.children.unsaved().is_empty()
                && !matches!(self.phase, Phase::SettingUp(_));
            return if is_drained { self.continue_as_new() } else { commands };
        }
        while self.in_flight.len() < MAX_ACTIVITIES
            && let Some(id) = self.queue.pop_front()
        {
            if let Some(task) = self.tasks.get(&id) {
                self.in_flight.insert(id, BTreeSet::new());
                commands.push(Command::RunTask(task.step));
            }
        }
        let times = self.tasks.values().flat_map(|task| match &task.state {
            TaskState::Due => [None, None],
            TaskState::Waiting { until, .. } => [*until, None],
            TaskState::Open(body) => [body.lanes.not_before, body.lanes.deadline],
        });
        if let Some(time) = times.flatten().min().filter(|time| self.timers.first().is_none_or(|set| time < set)) {
            self.timers.insert(time);
            commands.push(Command::Wake(time));
        }
        commands
    }

    fn add(&mut self, id: TaskId, node: u32, place: Option<TaskPosition>) {
        let step = TaskStep { run: self.incarnation.run, task: id, node, place, round: 0, report: None };
        self.tasks.insert(id, Task { step, state: TaskState::Due });
        self.queue.push_back(id);
    }

    fn add_inner(&mut self, node: u32, place: TaskPosition) {
        self.add(place.parent.child(place.round, place.lane, place.ordinal), node, Some(place));
    }

    fn reschedule(&mut self, id: TaskId) {
        self.tasks.entry(id).and_modify(|task| task.state = TaskState::Due);
        self.queue.push_back(id);
    }

    /// Applies the result of a task's activity. It returns the run's ending if the root task has ended.
    fn on_progress(&mut self, id: TaskId, progress: TaskProgress) -> Option<RunEnding> {
        let decided_waits = self.in_flight.remove(&id)?;
        // A task that has lost a race, or whose time is up, is no longer waited for.
        let task = self.tasks.get_mut(&id)?;
        match progress {
            TaskProgress::Waiting { wait: Some(wait), .. } if decided_waits.contains(&wait) => self.reschedule(id),
            TaskProgress::Waiting { wait, until } => task.state = TaskState::Waiting { wait, until },
            TaskProgress::Run(lanes) => {
                task.state = TaskState::Open(Body::new(lanes));
                self.start_lanes(id);
            }
            TaskProgress::Done(_) | TaskProgress::Faulted | TaskProgress::Refused | TaskProgress::Break => {
                let TaskStep { node, place, .. } = self.tasks.remove(&id)?.step;
                let Some(place) = place else {
                    return Some(if matches!(progress, TaskProgress::Faulted | TaskProgress::Refused) {
                        RunEnding::Failed(Code::TaskFailed)
                    } else {
                        RunEnding::Completed
                    });
                };
                match self.body(place.parent)?.on_task_ended(id, node, place, progress) {
                    LaneStep::Next(node, place) => self.add_inner(node, place),
                    LaneStep::LaneEnded => self.start_lanes(place.parent),
                    LaneStep::Over(report) => self.close_lanes(place.parent, report),
                }
            }
        }
        None
    }

    fn body(&mut self, id: TaskId) -> Option<&mut Body> {
        if let TaskState::Open(body) = &mut self.tasks.get_mut(&id)?.state { Some(body) } else { None }
    }

    fn start_lanes(&mut self, id: TaskId) {
        loop {
            let has_room = self.tasks.len() < MAX_OPEN_TASKS;
            let Some((node, place)) = self.body(id).and_then(|body| body.begin(id, has_room)) else { break };
            self.add_inner(node, place);
        }
        if let Some(report) = self.body(id).and_then(|body| body.report()) {
            self.close_lanes(id, report);
        }
    }

    /// Drops what is left inside the task, and tells its activity what came of its lanes.
    fn close_lanes(&mut self, id: TaskId, report: LanesOutcome) {
        let Some(round) = self.body(id).map(|body| body.lanes.round + 1) else { return };
        let mut emptied = BTreeSet::from([id]);
        while !emptied.is_empty() {
            let is_inside =
                |_: &TaskId, task: &mut Task| task.step.place.is_some_and(|place| emptied.contains(&place.parent));
            emptied = self.tasks.extract_if(.., is_inside).map(|(id, _)| id).collect();
        }
        self.tasks.entry(id).and_modify(|task| task.step = TaskStep { round, report: Some(report), ..task.step });
        self.reschedule(id);
    }

    fn on_decided(&mut self, ended: WaitId) {
        for decided_waits in self.in_flight.values_mut() {
            decided_waits.insert(ended);
        }
        let mut released = Vec::new();
        for (id, task) in &self.tasks {
            if matches!(task.state, TaskState::Waiting { wait: Some(wait), .. } if wait == ended) {
                released.push(*id);
            }
        }
        for id in released {
            self.reschedule(id);
        }
    }

    fn on_timer(&mut self, now: UnixMillis) {
        self.timers.retain(|time| *time > now);
        let has_come = |time: Option<UnixMillis>| time.is_some_and(|time| time <= now);
        for id in self.tasks.keys().copied().collect::<Vec<_>>() {
            match self.tasks.get_mut(&id).map(|task| &mut task.state) {
                Some(TaskState::Waiting { until, .. }) if has_come(*until) => self.reschedule(id),
                Some(TaskState::Open(body)) if has_come(body.lanes.deadline) => {
                    self.close_lanes(id, LanesOutcome::TimedOut)
                }
                Some(TaskState::Open(body)) if has_come(body.lanes.not_before) => {
                    body.lanes.not_before = None;
                    self.start_lanes(id);
                }
                _ => {}
            }
        }
    }

    fn continue_as_new(&mut self) -> Vec<Command> {
        let next_input = Self {
            queue: VecDeque::new(),
            in_flight: BTreeMap::new(),
            timers: BTreeSet::new(),
            draining: false,
            ..self.clone()
        };
        self.phase = Phase::Over;
        vec![Command::ContinueAsNew(Box::new(next_input))]
    }

    fn finish(&mut self, ending: RunEnding) -> Vec<Command> {
        self.phase = Phase::Finishing;
        vec![Command::Finish(self.incarnation, ending)]
    }
}
