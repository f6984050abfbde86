//! Follows a run until it ends, or waits for a person who is not at this terminal.

use std::collections::BTreeSet;

use abide_proto::{
    api::DecideRequest,
    event::View,
    id::ApprovalId,
    run::{Run, RunState},
};
use anyhow::{Context, Result};
use tokio::signal::unix::{SignalKind, signal};

use super::{
    Exit, Globals,
    door::Door,
    feed::{Feed, Update},
    output::{self, DIM, short},
    prompt::{Answer, Prompt},
    render::{self, Narrator},
};

pub async fn attach(globals: &Globals, door: &Door, run: String) -> Result<Exit> {
    let mut interrupts = signal(SignalKind::interrupt())?;
    let mut narrator = if globals.json { Narrator::new().quiet_stdout() } else { Narrator::new() };
    let following = async {
        let mut feed = Feed::open(globals, door, run.clone(), Some(View::Debug), true).await?;
        follow(globals, &mut feed, &mut narrator).await
    };
    tokio::select! {
        run = following => Ok(conclude(globals, &run?, narrator.is_live())),
        _ = interrupts.recv() => {
            let (attach, cancel) = (globals.suggest(format_args!("attach {}", short(&run))), globals.suggest(format_args!("cancel {}", short(&run))));
            output::note(format_args!("\nDetached. The run goes on: come back with `{attach}`, or stop it with `{cancel}`."));
            Ok(Exit::Interrupted)
        }
    }
}

async fn follow(globals: &Globals, feed: &mut Feed, narrator: &mut Narrator) -> Result<Run> {
    let interactive = Prompt::is_possible() && !globals.json;
    let mut prompt: Option<Prompt> = None;
    let mut latest: Option<Run> = None;
    // The approval on the screen, and those that were answered here and may still show in an update on its way.
    let (mut asking, mut answered): (Option<ApprovalId>, _) = (None, BTreeSet::new());
    // Events that come while a question is on the screen wait, so that they do not run through the typing.
    let mut held = Vec::new();
    loop {
        let open =
            latest.iter().flat_map(|run| &run.waiting.approvals).find(|approval| !answered.contains(&approval.id));
        if open.map(|approval| approval.id) != asking {
            if asking.is_some_and(|id| !answered.contains(&id)) {
                output::note("");
            }
            held.drain(..).for_each(|event| narrator.event(&event));
            asking = open.map(|approval| approval.id);
            open.into_iter().for_each(|approval| prompt.get_or_insert_with(Prompt::new).ask(approval));
        }
        let answer = async {
            match (&mut prompt, asking) {
                (Some(prompt), Some(id)) => (id, prompt.answer().await),
                _ => std::future::pending().await,
            }
        };
        tokio::select! {
            update = feed.next() => match update?.context("the worker ended the stream early")? {
                Update::Event(event) if asking.is_some() => held.push(*event),
                Update::Event(event) => narrator.event(&event),
                Update::Delta(delta) if asking.is_none() => narrator.delta(delta),
                Update::Delta(_) => {}
                Update::Interrupted => narrator.interrupt(),
                Update::Run(run) if run.state.is_final() || (run.state == RunState::Waiting && !interactive) => {
                    held.iter().for_each(|event| narrator.event(event));
                    return Ok(*run);
                }
                Update::Run(run) => {
                    run.stuck.iter().for_each(|why| output::warning(&format!("the run is stuck: {why}")));
                    latest = Some(*run);
                }
            },
            (id, answer) = answer => {
                let Answer::Decided(decision, comment) = answer else { return latest.context("a question comes from a run") };
                let request = DecideRequest { org: globals.org.clone(), approval: id.to_string(), decision: decision.to_string(), comment };
                match feed.api.decide(request).await {
                    Ok(_) => drop(answered.insert(id)),
                    Err(status) => {
                        output::warning(&format!("that was not recorded: {}", status.message()));
                        asking = None;
                    }
                }
            }
        }
    }
}

/// Prints where the run stands, and gives the exit status for that.
pub fn conclude(globals: &Globals, run: &Run, answer_shown: bool) -> Exit {
    let id = short(run.id);
    if globals.json {
        output::json(run);
    } else if let Some(answer) = run.output.as_ref().filter(|_| !answer_shown) {
        output::answer(answer);
    }
    match (run.state, &run.reason) {
        (RunState::Completed, _) => {
            let next = globals.suggest(format_args!("run {} --session {} \"…\"", run.agent, short(run.session)));
            output::note(format_args!(
                "{DIM}Run {id} completed: {}. Continue with `{next}`.{DIM:#}",
                render::usage(run.usage)
            ));
            Exit::Done
        }
        (RunState::Waiting, _) => {
            run.waiting.approvals.iter().for_each(|approval| output::note(render::approval(approval)));
            let first = run.waiting.approvals.first().map(|approval| short(approval.id)).unwrap_or_default();
            let (approve, attach) =
                (globals.suggest(format_args!("approve {first}")), globals.suggest(format_args!("attach {id}")));
            output::note(format_args!(
                "The run waits, for as long as it takes. Decide with `{approve}` (or reject, or skip), then `{attach}`."
            ));
            Exit::Waiting
        }
        (RunState::Failed, Some(reason)) => {
            output::error(&format!("run {id} failed ({}): {}", reason.code, reason.message));
            Exit::Failed
        }
        (state, _) => {
            output::error(&format!("run {id} {} {state}", if state.is_final() { "was" } else { "is still" }));
            Exit::Failed
        }
    }
}
