//! One attempt of each activity.

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use abide_contract::{CallProgress, CallSummary, NextStep, Readiness, ReplySummary, RunEnding, RunLimits};
use abide_dispatch::{CallContext, DispatchOutcome, DispatchStore, assess, dispatch, hand_over};
use abide_dsl::idempotency::{Idempotency, KeyPlace};
use abide_proto::{
    catalog::Verdict,
    failure::Code,
    id::{CallId, Digest, StepId},
    run::{CallOutcome, RunState, Usage},
    tool::ToolDefinition,
};
use abide_rules::{
    approval::gate::GateDecision,
    hand_over::Runner,
    hosting::HostEpoch,
    lifecycle::reply::{ReplyFacts, next_step},
    plan::PlannedTool,
};
use abide_workflows::execute_agent::{Command, Event};
use serde_json::{Value, json};
use uuid::Uuid;

use super::{
    evaluator::InProcessEvaluator,
    hand_over::give_up,
    store::Server,
    world::{Access, KEY_WINDOW_MS, Kind, Row, Sabotage, World},
};

pub static DIGEST: LazyLock<Digest> = LazyLock::new(|| Digest::of_bytes(b""));

pub fn definition(kind: Kind) -> ToolDefinition {
    ToolDefinition { name: format!("{kind:?}"), read_only: (kind == Kind::Read).then_some(true), ..Default::default() }
}

pub fn arguments(call: CallId) -> Value {
    json!([call.step, call.index])
}

fn tool(kind: Kind, access: &Access) -> PlannedTool {
    let verdict = matches!(kind, Kind::Read | Kind::FreeWrite).then_some(Verdict::Cleared);
    let observer = access.now().has_observer.then(|| "status".into());
    PlannedTool {
        verdict,
        observer,
        idempotency: (kind == Kind::KeyedWrite).then_some(Idempotency {
            place: KeyPlace::Meta,
            window_ms: KEY_WINDOW_MS,
            replays_errors: false,
        }),
        ..PlannedTool::new("s", &Default::default(), definition(kind), &Default::default())
    }
}

fn context<'a>(tool: &'a PlannedTool, access: &Access) -> CallContext<'a> {
    let ask_on_unknown = access.now().ask_on_unknown;
    CallContext {
        tool,
        is_from_workflow: false,
        run: Uuid::nil().into(),
        session: Uuid::nil().into(),
        approve_all: false,
        unattended: false,
        ask_on_unknown,
        destination: DIGEST.clone(),
        authority: DIGEST.clone(),
        evaluator: Arc::new(InProcessEvaluator),
    }
}

pub async fn attempt(access: Access, command: Command) -> Event {
    match command {
        Command::SetUp(_) => Event::SetUp(
            access
                .step(|world| world.pause)
                .await
                .map_or(Readiness::Ready(RunLimits { max_tool_rounds: 0, edits: false }), Readiness::Waiting),
        ),
        Command::CallModel(step) => call_model(&access, step.id).await,
        Command::CallTool { id, .. } if access.now().row(id).kind == Kind::HandedOverWrite => {
            let tool = tool(Kind::HandedOverWrite, &access);
            match hand_over(&access, id, &context(&tool, &access), Runner::Temporal).await {
                Ok(progress) => Event::Called { index: id.index, progress },
                Err(_) => Event::Cancelled,
            }
        }
        Command::CallTool { id, .. } => {
            let kind = access.now().row(id).kind;
            let (tool, server) =
                (tool(kind, &access), Server { access: access.clone(), call: id, definition: definition(kind) });
            loop {
                match dispatch(&access, id, &context(&tool, &access), HostEpoch { epoch: 0 }, &server).await {
                    Ok(DispatchOutcome::Progress(progress)) => break Event::Called { index: id.index, progress },
                    Ok(DispatchOutcome::ToolChanged) => unreachable!("no tool changes"),
                    Ok(DispatchOutcome::ResendLater(wait)) => {
                        // Temporal's retry can be late by any time, as when there is no worker.
                        let is_late = access.step(|world| world.injects_faults && world.rng.u8(..12) == 0).await;
                        access.sleep(if is_late { Duration::from_millis(KEY_WINDOW_MS as u64) } else { wait }).await
                    }
                    Err(_) => break Event::Cancelled,
                }
            }
        }
        Command::Finish(_, ending) => {
            access.until(|world| close(world, ending)).await;
            Event::Finished(RunState::Completed)
        }
        other => unreachable!("{other:?} is no activity"),
    }
}

async fn call_model(access: &Access, step: StepId) -> Event {
    let is_stored = |world: &World| world.steps.len() >= step.ordinal as usize;
    match access.step(|world| (is_stored(world), world.stopping, world.pause)).await {
        (true, ..) => return access.step(|world| turn(world, step)).await,
        (_, true, _) => return Event::Cancelled,
        (.., Some(pause)) => return Event::Replied(Readiness::Waiting(pause)),
        _ => {}
    }
    let steers_given = access.step(|world| world.steers).await;
    // Each attempt gets another reply, as from a real model.
    let reply = |world: &mut World| -> Vec<Kind> {
        let count = if world.rng.u32(1..5) < step.ordinal { 0 } else { world.rng.usize(1..4) };
        (0..count)
            .map(|_| {
                [Kind::Read, Kind::FreeWrite, Kind::GatedWrite, Kind::KeyedWrite, Kind::HandedOverWrite]
                    [world.rng.usize(..5)]
            })
            .collect()
    };
    let mut calls = Vec::new();
    for (index, kind) in (0..).zip(access.step(reply).await) {
        let (id, tool) = (step.call(index), tool(kind, access));
        calls.push((id, kind, assess(access, &context(&tool, access), &arguments(id)).await.unwrap()));
    }
    access
        .step(|world| {
            if world.stopping && !is_stored(world) {
                return Event::Cancelled;
            }
            if !is_stored(world) {
                world.usage = world.usage + Usage { input_tokens: 1, ..Usage::default() };
                if world.is_spent() {
                    world.overspent.insert(step.ordinal);
                }
                let mut facts = ReplyFacts {
                    has_tool_calls: !calls.is_empty(),
                    has_unread_steering: world.steers > steers_given && world.sabotage != Some(Sabotage::Steering),
                    ..ReplyFacts::default()
                };
                let stops = world.is_spent() && world.sabotage != Some(Sabotage::Budget);
                if stops && next_step(facts) == NextStep::Continue {
                    facts.stopped_by_guard = Some(Code::BudgetExceeded);
                }
                world.steps.push(next_step(facts));
                world.steers_given = steers_given;
                for (id, kind, decision) in calls {
                    world.calls.push(Row {
                        id,
                        kind,
                        results: Vec::new(),
                        asked: None,
                        ledger_row: None,
                        captured: None,
                        lost_at: 0,
                        counted_errors: 0,
                        awaited: false,
                        resolved: false,
                        throttling: Default::default(),
                        not_before: 0,
                        approved: false,
                        arrivals: 0,
                        effects: 0,
                        runner: None,
                        remembered_key: None,
                        cleared_at: Default::default(),
                        rate_limited_until: 0,
                        came_too_early: false,
                    });
                    if let GateDecision::Gated(gating) = decision {
                        world.ask(id, &gating);
                    }
                }
            }
            turn(world, step)
        })
        .await
}

fn turn(world: &World, step: StepId) -> Event {
    let call = |row: &Row| {
        let open = row
            .asked
            .as_ref()
            .filter(|asked| asked.decision.is_none())
            .map(|asked| CallProgress::Gated(asked.id.into()));
        CallSummary {
            tool: String::new(),
            repeatable: row.kind == Kind::Read,
            progress: row.results.first().map(|_| CallProgress::Settled).or(open),
        }
    };
    let calls = world.calls.iter().filter(|row| row.id.step == step.ordinal).map(call).collect();
    Event::Replied(Readiness::Ready(ReplySummary {
        calls,
        faulty: false,
        next_step: world.steps[step.ordinal as usize - 1],
    }))
}

/// False while a write is in flight.
fn close(world: &mut World, ending: RunEnding) -> bool {
    world.stopping = true;
    let open: Vec<_> = world.calls.iter().filter(|row| row.results.is_empty()).map(|row| row.id).collect();
    open.iter().for_each(|call| give_up(world, *call));
    let in_flight = open.into_iter().filter(|call| !world.settle_unsent(*call, CallOutcome::NotRun)).count();
    if in_flight == 0 {
        world.ended.get_or_insert(ending);
    }
    in_flight == 0
}
