//! The lifecycle of a client's identity, as a pure state machine. It turns events and the time into commands.

use std::time::Duration;

use serde_json::{Value, json};

pub const DEADLINE: Duration = Duration::from_secs(20);

#[derive(Clone, Debug, PartialEq)]
pub enum State {
    Disabled,
    Pending {
        phase: Phase,
        deadline: Duration,
    },
    Ready,
    Failed(IdentityError),
    /// The MCP host has closed the transport.
    Closed,
}

/// The phases of an attempt, in order. The last three are the activation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Phase {
    Key,
    Worker,
    Presence,
    Signer,
    Readiness,
}

/// Why an attempt has failed. `identity_status` shows these names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Cause {
    IdentityTimeout,
    StorageReadonly,
    StoragePermissionDenied,
    IdentityStorageFailed,
    IdentityWorkerFailed,
    IdentityProofFailed,
    SessionOpenFailed,
    ReadinessAckFailed,
}

#[derive(Clone, Debug, PartialEq)]
pub struct IdentityError {
    pub cause: Cause,
    pub message: String,
}

impl Cause {
    pub fn because(self, message: impl Into<String>) -> IdentityError {
        IdentityError { cause: self, message: message.into() }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// The process has started, or somebody asks for another attempt.
    Begin,
    Finished {
        attempt: u32,
        phase: Phase,
        outcome: Result<(), IdentityError>,
    },
    /// Only time has passed.
    Tick,
    TransportClosed,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Command {
    Perform(u32, Phase),
    /// From now on the attempt's identity is the client's.
    Activate(u32),
    /// Undoes whatever the attempt has done so far. This command may be given more than once.
    Undo(u32),
}

#[derive(Clone, Debug)]
pub struct Machine {
    /// The number of the current attempt, counted from 1.
    pub attempt: u32,
    pub state: State,
}

impl Machine {
    pub fn new() -> Self {
        Self { attempt: 0, state: State::Disabled }
    }

    /// `now` is monotonic.
    pub fn step(&mut self, event: Event, now: Duration) -> Vec<Command> {
        use {Command::*, Event::*, State::*};
        let current = self.attempt;
        let mut commands = Vec::new();
        // The deadline is checked first, so that a late result is rejected even if the timer has not fired yet.
        if let Pending { phase, deadline } = self.state
            && now >= deadline
        {
            let message = format!("the phase `{phase}` had not ended after {} s", DEADLINE.as_secs());
            self.state = Failed(Cause::IdentityTimeout.because(message));
            commands.push(Undo(current));
        }
        let (next, command) = match (self.state.clone(), event) {
            (Disabled | Failed(_), Begin) => {
                self.attempt += 1;
                (Pending { phase: Phase::Key, deadline: now + DEADLINE }, Some(Perform(self.attempt, Phase::Key)))
            }
            (Pending { phase: due, deadline }, Finished { attempt, phase, outcome })
                if (attempt, phase) == (current, due) =>
            {
                match (outcome, phase.next()) {
                    (Err(error), _) => (Failed(error), Some(Undo(attempt))),
                    (Ok(()), Some(phase)) => (Pending { phase, deadline }, Some(Perform(attempt, phase))),
                    (Ok(()), None) => (Ready, Some(Activate(attempt))),
                }
            }
            (state @ (Pending { .. } | Ready), Finished { attempt, .. }) if attempt == current => (state, None),
            // This attempt was abandoned, and may have done more since it was undone.
            (state, Finished { attempt, .. }) => (state, Some(Undo(attempt))),
            (Pending { .. } | Ready, TransportClosed) => (Closed, Some(Undo(current))),
            (Disabled | Failed(_) | Closed, TransportClosed) => (Closed, None),
            (state @ (Pending { .. } | Ready | Closed), Begin) | (state, Tick) => (state, None),
        };
        self.state = next;
        commands.extend(command.filter(|command| commands.last() != Some(command)));
        commands
    }

    /// Returns the answer of `identity_status`. Every other tool gives the same answer while there is no identity.
    pub fn status(&self) -> Value {
        let mut status = match &self.state {
            State::Disabled | State::Closed => json!({"code": "identity_disabled", "retryable": false}),
            State::Pending { phase, .. } => {
                json!({"code": "identity_pending", "retryable": true, "retryAfterMs": 250, "phase": phase.to_string()})
            }
            State::Ready => json!({"code": "identity_ready"}),
            State::Failed(IdentityError { cause, message }) => json!({
                "code": "identity_failed",
                "cause": cause.to_string(),
                "retryable": false,
                "message": format!("{message}. Once that is mended, call identity_status with `retry`."),
            }),
        };
        status["attempt"] = self.attempt.into();
        status
    }

    /// Returns the log line for the current phase or final state. It holds no message, path or name.
    pub fn trace(&self, now: Duration) -> Value {
        let status = self.status();
        let phase = status.get("phase").unwrap_or(&status["code"]);
        json!({"attempt": self.attempt, "phase": phase, "cause": status["cause"], "monotonic_ms": now.as_millis() as u64})
    }
}

impl Phase {
    fn next(self) -> Option<Self> {
        match self {
            Self::Key => Some(Self::Worker),
            Self::Worker => Some(Self::Presence),
            Self::Presence => Some(Self::Signer),
            Self::Signer => Some(Self::Readiness),
            Self::Readiness => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use strum::VariantArray;

    use super::{Command::*, Phase::*, *};

    const PHASES: [Phase; 5] = [Key, Worker, Presence, Signer, Readiness];
    const SOON: Duration = Duration::from_secs(1);

    fn done(attempt: u32, phase: Phase) -> Event {
        Event::Finished { attempt, phase, outcome: Ok(()) }
    }

    fn pending_at(wanted: Phase) -> Machine {
        let mut machine = Machine::new();
        assert_eq!(machine.status()["code"], "identity_disabled");
        assert_eq!(machine.step(Event::Begin, Duration::ZERO), [Perform(1, Key)]);
        for pair in PHASES.windows(2).take_while(|pair| pair[0] != wanted) {
            assert_eq!(machine.step(done(1, pair[0]), SOON), [Perform(1, pair[1])]);
        }
        machine
    }

    #[test]
    fn it_becomes_ready_once() {
        let mut machine = pending_at(Readiness);
        assert_eq!(machine.step(Event::Begin, SOON), []);
        assert_eq!(machine.step(done(1, Readiness), DEADLINE - Duration::from_nanos(1)), [Activate(1)]);
        for event in [done(1, Readiness), Event::Begin, Event::Tick] {
            assert_eq!((machine.step(event, DEADLINE * 2), &machine.state), (vec![], &State::Ready));
        }
        assert_eq!(machine.step(Event::TransportClosed, DEADLINE * 2), [Undo(1)]);
    }

    #[test]
    fn each_cause_is_final_undoes_the_attempt_and_is_named() {
        let causes = [
            (Key, "storage_readonly"),
            (Key, "storage_permission_denied"),
            (Signer, "identity_storage_failed"),
            (Worker, "identity_worker_failed"),
            (Presence, "identity_proof_failed"),
            (Presence, "session_open_failed"),
            (Readiness, "readiness_ack_failed"),
        ];
        for ((phase, name), cause) in causes.into_iter().zip(&Cause::VARIANTS[1..]) {
            let mut machine = pending_at(phase);
            let outcome = Err(cause.because("a path"));
            assert_eq!(machine.step(Event::Finished { attempt: 1, phase, outcome }, SOON), [Undo(1)]);
            assert_eq!(machine.step(Event::Tick, DEADLINE), []);
            assert_eq!((&machine.status()["cause"], &machine.status()["retryable"]), (&json!(name), &json!(false)));
            assert_eq!(
                machine.trace(SOON),
                json!({"attempt": 1, "phase": "identity_failed", "cause": name, "monotonic_ms": 1000})
            );
        }
    }

    #[test]
    fn a_result_after_the_deadline_never_activates() {
        for (phase, timer_fires) in PHASES.into_iter().flat_map(|phase| [(phase, true), (phase, false)]) {
            let mut machine = pending_at(phase);
            if timer_fires {
                assert_eq!(machine.step(Event::Tick, DEADLINE), [Undo(1)]);
            }
            assert_eq!(machine.step(done(1, phase), DEADLINE), [Undo(1)]);
            assert_eq!(machine.status()["cause"], "identity_timeout");
        }
    }

    #[test]
    fn a_result_after_the_transport_has_closed_never_activates() {
        for phase in PHASES {
            let mut machine = pending_at(phase);
            assert_eq!(machine.step(Event::TransportClosed, SOON), [Undo(1)]);
            assert_eq!(machine.step(done(1, phase), SOON), [Undo(1)]);
            assert_eq!((machine.step(Event::Begin, SOON), machine.state), (vec![], State::Closed));
        }
    }

    #[test]
    fn a_new_attempt_has_its_own_deadline_and_takes_no_result_of_the_old() {
        let mut machine = pending_at(Key);
        assert_eq!(machine.step(Event::Begin, DEADLINE), [Undo(1), Perform(2, Key)]);
        assert_eq!(machine.step(done(1, Key), DEADLINE), [Undo(1)]);
        assert_eq!(machine.state, State::Pending { phase: Key, deadline: DEADLINE * 2 });
    }
}
