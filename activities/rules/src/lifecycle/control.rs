//! Whether a run may be paused, resumed, steered, cancelled or terminated, and what that does.

use abide_proto::run::{RunKind, RunState};

use super::RunFacts;

/// Who pauses or resumes a run, by the name that the run's log shows.
#[derive(Clone, Copy, Debug)]
pub enum Requester<'a> {
    /// A person, or an MCP client that acts for one.
    Person(&'a str),
    Agent(&'a str),
}

impl<'a> Requester<'a> {
    pub fn name(self) -> &'a str {
        match self {
            Self::Person(name) | Self::Agent(name) => name,
        }
    }
}

pub fn require_live(run: &RunFacts<'_>) -> Result<(), String> {
    if run.state.is_final() {
        return Err(already_ended(run));
    }
    if run.is_stopping {
        return Err(format!("run {} is ending", run.id));
    }
    Ok(())
}

/// Whether a request to pause changes this run.
///
/// A person takes over a pause that is there already, so that the agent who began it cannot lift it.
pub fn pause_applies(run: &RunFacts<'_>, requester: Requester<'_>) -> bool {
    match requester {
        Requester::Person(name) => !run.has_pause || run.paused_by != Some(name),
        Requester::Agent(_) => !run.has_pause,
    }
}

/// Whether a request to resume changes this run. A person lifts any pause, and an agent only its own.
pub fn resume_applies(run: &RunFacts<'_>, requester: Requester<'_>) -> bool {
    match requester {
        Requester::Person(_) => run.has_pause,
        Requester::Agent(name) => run.has_pause && run.paused_by == Some(name),
    }
}

/// Refuses an agent that is paused itself, or that names a run which somebody else has paused.
pub fn require_agent_may_resume(run: &RunFacts<'_>, agent_run: &RunFacts<'_>, agent_name: &str) -> Result<(), String> {
    let is_paused_by_another = run.has_pause && run.paused_by != Some(agent_name);
    if agent_run.has_pause || is_paused_by_another {
        return Err("you can resume only what you have paused, and not yourself".into());
    }
    Ok(())
}

/// A run can be steered only if its model will be called again. `has_answered` says that its latest reply is its answer.
pub fn require_steerable(run: &RunFacts<'_>, has_answered: bool) -> Result<(), String> {
    require_live(run)?;
    if run.kind == RunKind::Workflow {
        return Err("a workflow cannot be steered; steer one of its agents, or use `abide send`".into());
    }
    if has_answered {
        return Err(format!("run {} has just answered; send the message with `--session {}`", run.id, run.session));
    }
    Ok(())
}

/// A run may be cancelled twice, but not after it has ended in another way.
pub fn require_cancellable(run: &RunFacts<'_>) -> Result<(), String> {
    if run.state.is_final() && run.state != RunState::Cancelled {
        return Err(already_ended(run));
    }
    Ok(())
}

/// What a request to cancel a run does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cancellation {
    /// The run is ending already.
    Ignore,
    CancelWorkflow,
    /// The run is still queued, so it has no workflow that would close it.
    CloseAtOnce,
}

pub fn cancellation(run: &RunFacts<'_>) -> Cancellation {
    if run.is_stopping {
        Cancellation::Ignore
    } else if run.is_launched {
        Cancellation::CancelWorkflow
    } else {
        Cancellation::CloseAtOnce
    }
}

/// Returns false for a run that is terminated already, and refuses one that has ended in another way.
pub fn needs_termination(run: &RunFacts<'_>) -> Result<bool, String> {
    match run.state {
        RunState::Terminated => Ok(false),
        RunState::Completed | RunState::Failed | RunState::Cancelled => Err(already_ended(run)),
        RunState::Pending | RunState::Running | RunState::Waiting | RunState::Paused => Ok(true),
    }
}

fn already_ended(run: &RunFacts<'_>) -> String {
    format!("run {} has already ended as {}", run.id, run.state)
}

#[cfg(test)]
mod tests {
    use super::{
        Requester::{Agent, Person},
        *,
    };

    fn running() -> RunFacts<'static> {
        RunFacts::in_state(RunState::Running)
    }

    fn paused_by(name: &str) -> RunFacts<'_> {
        RunFacts { has_pause: true, paused_by: Some(name), ..RunFacts::in_state(RunState::Paused) }
    }

    #[test]
    fn a_person_takes_over_a_pause_and_an_agent_does_not() {
        assert!(pause_applies(&running(), Agent("lead")));
        assert!(pause_applies(&paused_by("lead"), Person("ann")));
        assert!(!pause_applies(&paused_by("ann"), Person("ann")));
        assert!(!pause_applies(&paused_by("ann"), Agent("lead")));
        assert!(pause_applies(&RunFacts { paused_by: Some("ann"), ..running() }, Person("ann")));
    }

    #[test]
    fn an_agent_lifts_only_its_own_pause() {
        assert!(resume_applies(&paused_by("lead"), Person("ann")));
        assert!(resume_applies(&paused_by("lead"), Agent("lead")));
        assert!(!resume_applies(&paused_by("ann"), Agent("lead")));
        assert!(!resume_applies(&running(), Person("ann")));

        assert!(require_agent_may_resume(&paused_by("lead"), &running(), "lead").is_ok());
        assert!(require_agent_may_resume(&running(), &running(), "lead").is_ok());
        assert!(require_agent_may_resume(&paused_by("ann"), &running(), "lead").is_err());
        assert!(require_agent_may_resume(&paused_by("lead"), &paused_by("lead"), "lead").is_err());
    }

    #[test]
    fn a_run_is_steered_only_if_its_model_will_be_called_again() {
        assert_eq!(require_steerable(&paused_by("ann"), false), Ok(()));
        for (run, has_answered, expected) in [
            (running(), true, "has just answered"),
            (RunFacts { kind: RunKind::Workflow, ..running() }, false, "a workflow cannot be steered"),
            (RunFacts { is_stopping: true, ..running() }, false, "is ending"),
            (RunFacts::in_state(RunState::Completed), true, "has already ended as completed"),
        ] {
            let refusal = require_steerable(&run, has_answered).unwrap_err();
            assert!(refusal.contains(expected), "{refusal}");
        }
    }

    #[test]
    fn a_queued_run_is_cancelled_without_temporal() {
        assert_eq!(cancellation(&running()), Cancellation::CancelWorkflow);
        assert_eq!(cancellation(&RunFacts { is_launched: false, ..running() }), Cancellation::CloseAtOnce);
        assert_eq!(cancellation(&RunFacts { is_stopping: true, ..running() }), Cancellation::Ignore);
    }

    #[test]
    fn a_stop_can_be_repeated_but_cannot_replace_another_ending() {
        assert!(require_cancellable(&RunFacts::in_state(RunState::Cancelled)).is_ok());
        assert!(require_cancellable(&RunFacts::in_state(RunState::Terminated)).is_err());
        assert_eq!(needs_termination(&RunFacts { is_stopping: true, ..running() }), Ok(true));
        assert_eq!(needs_termination(&RunFacts::in_state(RunState::Terminated)), Ok(false));
        assert!(needs_termination(&RunFacts::in_state(RunState::Cancelled)).is_err());
    }
}
