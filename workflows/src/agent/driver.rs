//! Turns the machine's commands into SDK calls, and their outcomes into events.

use std::{collections::VecDeque, future::poll_fn, pin::pin, task::Poll};

use abide_proto::{
    contract::{CallModel, CallTool, Finish, Review, SetUp},
    id::WaitId,
    run::RunState,
};
use futures::{FutureExt, future::LocalBoxFuture};
use temporalio_common::{data_converters::RawValue, error::ApplicationFailure};
use temporalio_macros::{workflow, workflow_methods};
use temporalio_workflow::{
    ContinueAsNewOptions, SyncWorkflowContext, WaitConditionOptions, WorkflowCancellationToken, WorkflowContext,
    WorkflowResult, WorkflowTermination,
};

use super::{Command, Event, Machine};
use crate::schedule::{Halt, Scheduler};

/// Half of where Temporal starts to suggest it, since waking a run replays all of its history.
const CONTINUE_AT_EVENTS: u32 = 2_000;

#[workflow]
#[derive(Default)]
pub struct ExecuteAgent {
    decided: VecDeque<WaitId>,
}

#[workflow_methods]
impl ExecuteAgent {
    #[run(name = "abide.ExecuteAgent")]
    pub async fn run(ctx: &mut WorkflowContext<Self>, machine: Machine) -> WorkflowResult<RunState> {
        drive(ctx, machine).await
    }

    /// Takes raw bytes, because a signal that fails to decode would wedge the run for good.
    #[signal(name = "decided")]
    pub fn decided(&mut self, _: &mut SyncWorkflowContext<Self>, approval: RawValue) {
        let id = |data: &[u8]| str::from_utf8(data).ok()?.trim_matches('"').parse::<WaitId>().ok();
        self.decided.extend(approval.payloads.first().and_then(|payload| id(&payload.data)));
    }
}

async fn drive(ctx: &WorkflowContext<ExecuteAgent>, mut machine: Machine) -> WorkflowResult<RunState> {
    let scheduler = Scheduler::new(ctx);
    let mut under_way: Vec<LocalBoxFuture<'_, Event>> = Vec::new();
    let mut cancelled = pin!(ctx.cancelled());
    let mut told_long = false;
    let mut event = Event::Started;
    loop {
        for command in machine.step(event) {
            let activity = match command {
                Command::SetUp(run) => {
                    scheduler.run(SetUp, run, "set up".into()).map(report(Event::SetUp)).boxed_local()
                }
                Command::CallModel(step) => {
                    let summary = format!("model call {}", step.id.ordinal);
                    scheduler.run(CallModel, step, summary).map(report(Event::Replied)).boxed_local()
                }
                Command::CallTool { id, tool } => {
                    let called = move |progress| Event::Called { index: id.index, progress };
                    scheduler.run(CallTool, id, tool).map(report(called)).boxed_local()
                }
                Command::Review(run) => {
                    scheduler.run(Review, run, "review".into()).map(report(Event::Reviewed)).boxed_local()
                }
                Command::Finish(life, ending) => {
                    // Should even this fail, the workflow does too, and the reconciler closes the record.
                    let finished = |state: Result<_, _>| Event::Finished(state.unwrap_or(RunState::Failed));
                    scheduler.run(Finish, (life, ending), "finish".into()).map(finished).boxed_local()
                }
                Command::Abandon => {
                    scheduler.abandon();
                    under_way.clear();
                    continue;
                }
                Command::ContinueAsNew(carried) => {
                    match ctx.continue_as_new(*carried, ContinueAsNewOptions::default())? {}
                }
                Command::Close(state) => return close(state),
            };
            under_way.push(activity);
        }

        let never = WaitConditionOptions::builder().cancellation_token(WorkflowCancellationToken::new()).build();
        let mut signalled = pin!(ctx.wait_condition_with_options(|state| !state.decided.is_empty(), never));
        // The order is fixed, for replay. Signals come first, so that none is left behind by continue-as-new.
        event = poll_fn(|task| {
            if cancelled.as_mut().poll(task).is_ready() {
                return Poll::Ready(Event::Cancelled);
            }
            if signalled.as_mut().poll(task).is_ready() {
                let approval = ctx.state_mut(|state| state.decided.pop_front());
                return Poll::Ready(Event::Decided(approval.expect("the condition held")));
            }
            if !told_long && (ctx.continue_as_new_suggested() || ctx.history_length() >= CONTINUE_AT_EVENTS) {
                told_long = true;
                return Poll::Ready(Event::HistoryIsLong);
            }
            for index in 0..under_way.len() {
                if let Poll::Ready(event) = under_way[index].poll_unpin(task) {
                    drop(under_way.remove(index));
                    return Poll::Ready(event);
                }
            }
            Poll::Pending
        })
        .await;
    }
}

fn report<T>(done: impl FnOnce(T) -> Event) -> impl FnOnce(Result<T, Halt>) -> Event {
    |outcome| match outcome {
        Ok(value) => done(value),
        Err(Halt::Failed(code)) => Event::Failed(code),
        Err(Halt::Stopped) => Event::Cancelled,
    }
}

fn close(state: RunState) -> WorkflowResult<RunState> {
    match state {
        RunState::Completed => Ok(state),
        RunState::Cancelled => Err(WorkflowTermination::cancelled()),
        _ => Err(ApplicationFailure::non_retryable(format!("the run is {state}; `abide show` has the reason")).into()),
    }
}
