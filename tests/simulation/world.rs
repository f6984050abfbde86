//! All that outlives a crash, and the invariants over it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex, MutexGuard},
    task::Poll,
    time::Duration,
};

use abide_contract::{NextStep, RunEnding};
use abide_dispatch::Capture;
use abide_proto::{
    id::{ApprovalId, CallId, WaitId},
    run::{CallOutcome, Decision, Usage},
    run_limits::{Budget, LimitLevel},
};
use abide_rules::{
    approval::{ApprovalRequest, StoredApproval},
    ledger::{self, LedgerRow, State, Transition},
    throttling::Throttling,
};
use uuid::Uuid;

/// What the server asks for when it limits its rate.
pub const RETRY_AFTER: Duration = Duration::from_secs(2);

pub const KEY_WINDOW_MS: i64 = 60_000;

/// A guard that is switched off.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sabotage {
    Ledger,
    Gate,
    FirstResultStands,
    Budget,
    Outbox,
    OneStep,
    Steering,
    /// A keyed write is sent again, however long ago it was first sent.
    ResendDeadline,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Read,
    FreeWrite,
    GatedWrite,
    /// A gated write whose server remembers its key for `KEY_WINDOW_MS`.
    KeyedWrite,
    /// A gated write that a user's Temporal code carries out.
    HandedOverWrite,
}

/// How far the workflow has got that makes a call of a user's Temporal code.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RunnerPhase {
    Started,
    Taken,
    NotRun,
    TimedOut,
    Answered,
}

pub struct Row {
    pub id: CallId,
    pub kind: Kind,
    pub results: Vec<CallOutcome>,
    pub asked: Option<StoredApproval>,
    pub ledger_row: Option<LedgerRow>,
    pub captured: Option<Capture>,
    pub lost_at: i64,
    pub counted_errors: u32,
    pub awaited: bool,
    pub resolved: bool,
    pub throttling: Throttling,
    pub not_before: i64,
    /// The rest is what the person and the server know, and not what the store says.
    pub approved: bool,
    pub arrivals: u32,
    pub effects: u32,
    /// The open workflow of a call that was handed over, and how often it has been reset.
    pub runner: Option<(RunnerPhase, u32)>,
    /// The key that the server has stored with its effect, and since when.
    pub remembered_key: Option<(String, i64)>,
    /// When each attempt last asked whether it may send.
    pub cleared_at: BTreeMap<u64, i64>,
    /// The end of the last `Retry-After` whose sender has lived to store it.
    pub rate_limited_until: i64,
    pub came_too_early: bool,
}

pub struct World {
    pub rng: fastrand::Rng,
    pub sabotage: Option<Sabotage>,
    /// Whether faults are still being injected.
    pub injects_faults: bool,
    pub now: i64,
    pub has_observer: bool,
    pub ask_on_unknown: bool,
    pub budget: Budget,
    pub usage: Usage,
    pub steps: Vec<NextStep>,
    pub calls: Vec<Row>,
    pub pause: Option<WaitId>,
    pub stopping: bool,
    pub ended: Option<RunEnding>,
    pub outbox: Vec<WaitId>,
    /// The holds whose leases are being renewed, each with its attempt.
    pub renewals: BTreeMap<String, (CallId, u64)>,
    /// The steps by whose reply the budget was spent.
    pub overspent: BTreeSet<u32>,
    /// How many steering messages the store has accepted.
    pub steers: u32,
    /// How many of them the model was given for a reply that is stored.
    pub steers_given: u32,
}

/// One attempt's way to the world.
#[derive(Clone)]
pub struct Access {
    pub world: Arc<Mutex<World>>,
    pub attempt: u64,
}

impl Access {
    pub fn now(&self) -> MutexGuard<'_, World> {
        self.world.lock().unwrap()
    }

    /// One atomic step. Before it and after it, the attempt can die or be suspended, and others can act.
    pub async fn step<T>(&self, change: impl FnOnce(&mut World) -> T) -> T {
        let mut waited = false;
        let mut boundary = || {
            waited = !waited;
            if waited { Poll::Pending } else { Poll::Ready(()) }
        };
        std::future::poll_fn(|_| boundary()).await;
        let outcome = change(&mut self.now());
        std::future::poll_fn(|_| boundary()).await;
        outcome
    }

    pub async fn until(&self, mut holds: impl FnMut(&mut World) -> bool) {
        std::future::poll_fn(|_| if holds(&mut self.now()) { Poll::Ready(()) } else { Poll::Pending }).await
    }
}

impl World {
    pub fn mint<Id: From<Uuid>>(&mut self) -> Id {
        Uuid::from_u128(self.rng.u128(..)).into()
    }

    pub fn row(&mut self, id: CallId) -> &mut Row {
        self.calls.iter_mut().find(|row| row.id == id).expect("only stored calls are dispatched")
    }

    /// False if the ledger's rules do not allow it.
    pub fn apply_transition(&mut self, id: CallId, step: Transition<'_>) -> bool {
        let (now, unguarded) = (self.now, self.sabotage == Some(Sabotage::Ledger));
        let step = match step {
            Transition::ClaimKeyed(holder, _) if self.sabotage == Some(Sabotage::ResendDeadline) => {
                Transition::ClaimKeyed(holder, i64::MAX / 2)
            }
            step => step,
        };
        let row = self.row(id);
        let known = row.ledger_row.as_ref().filter(|_| !(unguarded && matches!(step, Transition::Claim(_))));
        let Some(ledger_row) = ledger::apply(known, step, now) else { return false };
        if ledger_row.state == State::Unknown {
            row.lost_at = now;
        }
        row.ledger_row = Some(ledger_row);
        true
    }

    /// After a lease that has run out is noticed.
    pub fn state(&mut self, id: CallId) -> Option<State> {
        self.apply_transition(id, Transition::Expire);
        self.row(id).ledger_row.as_ref().map(|ledger_row| ledger_row.state)
    }

    pub fn settle(&mut self, id: CallId, outcome: CallOutcome) {
        let unguarded = self.sabotage == Some(Sabotage::FirstResultStands);
        let row = self.row(id);
        if row.results.is_empty() || unguarded {
            row.results.push(outcome);
            let awaited = std::mem::take(&mut row.awaited).then(|| id.operation().into());
            let withdrawn = row.asked.as_mut().filter(|asked| asked.decision.is_none()).map(|asked| {
                asked.decision = Some(Decision::Withdrawn);
                asked.id.into()
            });
            awaited.into_iter().chain(withdrawn).for_each(|wait| self.post(wait));
        }
    }

    pub fn settle_unsent(&mut self, id: CallId, outcome: CallOutcome) -> bool {
        if self.state(id) == Some(State::AwaitingResend) {
            self.apply_transition(id, Transition::GiveUp);
        }
        match self.state(id) {
            Some(State::Sending | State::HandedOver) => return false,
            Some(State::Unknown) => self.settle(id, CallOutcome::Unknown),
            _ => self.settle(id, outcome),
        }
        true
    }

    pub fn postpone(&mut self, id: CallId, wait: Duration) {
        let now = self.now;
        let row = self.row(id);
        row.throttling = row.throttling.after(wait);
        row.not_before = now + wait.as_millis() as i64;
        row.rate_limited_until = now + RETRY_AFTER.as_millis() as i64;
    }

    pub fn resolve(&mut self, id: CallId, happened: bool) {
        if !std::mem::replace(&mut self.row(id).resolved, true) {
            self.settle(id, if happened { CallOutcome::Ok } else { CallOutcome::NotRun });
        }
    }

    pub fn ask(&mut self, id: CallId, gating: &ApprovalRequest) -> Option<ApprovalId> {
        let (new, unguarded) = (self.mint(), self.sabotage == Some(Sabotage::Gate));
        let row = Some(self.row(id)).filter(|row| row.results.is_empty())?;
        if row
            .asked
            .as_ref()
            .is_none_or(|asked| asked.binding != gating.binding || asked.decision == Some(Decision::Withdrawn))
        {
            let (binding, decision) = (gating.binding.clone(), unguarded.then_some(Decision::Approved));
            let replaced = row.asked.replace(StoredApproval {
                id: new,
                arguments: binding.clone(),
                binding,
                decision,
                comment: None,
                timed_out: false,
                rules: Vec::new(),
            });
            // The store withdraws an open request when it asks anew, and tells the workflow.
            if let Some(open) = replaced.filter(|asked| asked.decision.is_none()) {
                self.post(open.id.into());
            }
        }
        self.row(id).asked.as_ref().map(|asked| asked.id)
    }

    pub fn post(&mut self, wait: WaitId) {
        if self.sabotage != Some(Sabotage::Outbox) || self.rng.bool() {
            self.outbox.push(wait);
        }
    }

    pub fn is_spent(&self) -> bool {
        self.budget.level(self.usage) == LimitLevel::Stop
    }

    /// What a person would find in the inbox.
    pub fn waits_for(&self) -> Option<&'static str> {
        let open = |row: &Row| row.asked.as_ref().is_some_and(|asked| asked.decision.is_none());
        let waits = [
            (self.pause.is_some(), "a resume"),
            (self.calls.iter().any(open), "an approval"),
            (self.calls.iter().any(|row| row.awaited), "a resolution"),
        ];
        waits.into_iter().find(|(holds, _)| *holds).map(|(_, what)| what)
    }

    pub fn check(&self) -> Result<(), String> {
        for row in &self.calls {
            let (is_write, is_past) =
                (row.kind != Kind::Read, self.ended.is_some() || (row.id.step as usize) < self.steps.len());
            let fault = match row.results[..] {
                [_, _, ..] => "has two results",
                _ if is_write && row.kind != Kind::KeyedWrite && row.arrivals > 1 => "was sent twice",
                _ if is_write && row.effects > 1 => "took effect twice",
                _ if is_write && row.came_too_early => "was sent before its Retry-After had passed",
                _ if !matches!(row.kind, Kind::Read | Kind::FreeWrite) && row.arrivals > 0 && !row.approved => {
                    "ran unapproved"
                }
                _ if row.arrivals > 0 && self.overspent.contains(&row.id.step) => "started after the budget was spent",
                [] if is_past => "has no result, and the run has gone on",
                [CallOutcome::Ok] if row.effects == 0 => "is said to have happened, and did not",
                [CallOutcome::Error] if is_write && row.effects > 0 => "is said to have failed, and took effect",
                [CallOutcome::NotRun | CallOutcome::Rejected | CallOutcome::Skipped] if is_write && row.effects > 0 => {
                    "is said not to have run, and did"
                }
                _ => continue,
            };
            return Err(format!("call {} of step {} {fault}", row.id.index, row.id.step));
        }
        if self.ended == Some(RunEnding::Completed) && self.steers_given < self.steers {
            return Err("the run has completed, and the model was never given a steering message".into());
        }
        match self.overspent.first().filter(|step| (**step as usize) < self.steps.len()) {
            Some(step) => Err(format!("the model was called after the budget was spent in step {step}")),
            None => Ok(()),
        }
    }
}
