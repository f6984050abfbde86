//! Follows a run until it ends, or waits for a person who is not at this terminal.

use std::collections::BTreeSet;

use abide_api::{AnswerRequest, ResolveOperationRequest};
use abide_proto::{
    event::View,
    id::WaitId,
    run::{Run, RunKind},
};
use anyhow::{Context, Result};
use tokio::signal::unix::{SignalKind, signal};

use crate::{
    connection::Api,
    endpoint::ApiEndpoint,
    exit::Exit,
    file_review::ask_file_by_file,
    globals::Globals,
    output,
    output::short,
    progress::ProgressPrinter,
    prompt::Prompt,
    queries::fetch_change_set,
    run_report::report_with_next_steps,
    watch::{RunWatch, Update},
};

pub async fn attach(globals: &Globals, endpoint: &ApiEndpoint, run: String) -> Result<Exit> {
    let final_run = until_ended_or_waiting(globals, endpoint, run, &mut Prompt::new()).await?;
    Ok(final_run.map_or(Exit::Interrupted, |(run, answer_shown)| report_with_next_steps(globals, &run, answer_shown)))
}

/// Gives the run, and whether its answer has been shown. After Ctrl-C it gives `None`.
pub async fn until_ended_or_waiting(
    globals: &Globals,
    endpoint: &ApiEndpoint,
    run: String,
    prompt: &mut Prompt,
) -> Result<Option<(Run, bool)>> {
    let mut interrupts = signal(SignalKind::interrupt())?;
    let mut printer = if globals.json { ProgressPrinter::stderr_only() } else { ProgressPrinter::streaming() };
    let following = async {
        let mut watch = RunWatch::open(globals, endpoint, run.clone(), Some(View::Debug), true).await?;
        follow(globals, &mut watch, &mut printer, prompt).await
    };
    tokio::select! {
            run = following => run.map(|run| {
                let answer_shown = printer.streams_to_stdout() && run.kind == RunKind::Agent;
                Some((run, answer_shown))
            }),
            _ = interrupts.recv() => {
                let attach = globals.suggest(format_args!("attach {}", short(&run)));
    let cancel = globals.suggest(format_args!("cancel {}", short(&run)));
                output::note(format_args!("\nDetached. The run goes on: come back with `{attach}`, or stop it with `{cancel}`."));
                Ok(None)
            }
        }
}

async fn follow(
    globals: &Globals,
    watch: &mut RunWatch,
    printer: &mut ProgressPrinter,
    prompt: &mut Prompt,
) -> Result<Run> {
    let interactive = Prompt::is_possible() && !globals.json;
    let mut latest: Option<Run> = None;
    // What was answered here may still be listed as waiting in an update that was sent earlier.
    let mut answered_here = BTreeSet::new();
    loop {
        if let Some(run) =
            latest.as_ref().filter(|run| run.state.is_final() || (run.is_ended_or_blocked() && !interactive))
        {
            return Ok(run.clone());
        }
        let Some((run, id)) = latest
            .clone()
            .and_then(|run| waits(&run).find(|id| !answered_here.contains(id)).map(|id| (run.clone(), id)))
        else {
            latest = print_update(printer, next(watch).await?).or(latest);
            continue;
        };
        let is_review =
            run.waiting.reviews.iter().flat_map(|review| &review.change_sets).any(|set| id == (*set).into());
        // Events are held back while a question is on the screen, so that they do not interrupt the typing.
        let mut held_back = Vec::new();
        let mut api = watch.api.clone();
        let answered_elsewhere = async {
            loop {
                held_back.push(next(watch).await?);
                if matches!(held_back.last(), Some(Update::Run(run)) if waits(run).all(|open| open != id)) {
                    output::note("");
                    return anyhow::Ok(());
                }
            }
        };
        tokio::select! {
            outcome = answered_elsewhere => outcome?,
            outcome = ask_and_submit(globals, prompt, &mut api, &run, id) => match outcome {
                None => return Ok(run),
                // A review can come back under its id, with a conflict. An update that is out of date does no harm
                // there.
                Some(Ok(())) if is_review => latest = None,
                Some(Ok(())) => drop(answered_here.insert(id)),
                Some(Err(error)) => {
                    let why = error.downcast_ref().map_or(error.to_string(), |status: &tonic::Status| status.message().into());
                    output::warning(&format!("that was not recorded: {why}"));
                    // Somebody who is no approver would be asked again and again.
                    let is_denied = error.downcast_ref().is_some_and(|status: &tonic::Status| status.code() == tonic::Code::PermissionDenied);
                    if is_review || is_denied {
                        return Ok(run);
                    }
                }
            },
        }
        for update in held_back {
            latest = print_update(printer, update).or(latest);
        }
    }
}

async fn next(watch: &mut RunWatch) -> Result<Update> {
    watch.next().await?.context("the worker ended the stream early")
}

/// Gives the run back, if that is what the update holds.
fn print_update(printer: &mut ProgressPrinter, update: Update) -> Option<Run> {
    match update {
        Update::Event(event) => printer.event(&event),
        Update::Delta(delta) => printer.delta(delta),
        Update::Interrupted => printer.interrupt(),
        Update::Run(run) => {
            run.stuck.iter().for_each(|why| output::warning(&format!("the run is stuck: {why}")));
            return Some(*run);
        }
    }
    None
}

fn waits(run: &Run) -> impl Iterator<Item = WaitId> {
    let approvals =
        run.waiting.approvals.iter().filter(|approval| !approval.for_staff).map(|approval| approval.id.into());
    let operations = run.waiting.operations.iter().map(|operation| operation.id.into());
    approvals
        .chain(run.waiting.questions.iter().filter(|question| !question.for_staff).map(|question| question.id.into()))
        .chain(operations)
        .chain(run.waiting.reviews.iter().flat_map(|review| &review.change_sets).map(|id| (*id).into()))
}

/// Asks the person, and sends the answer to the worker. It gives `None` if they choose "later".
async fn ask_and_submit(
    globals: &Globals,
    prompt: &mut Prompt,
    api: &mut Api,
    run: &Run,
    id: WaitId,
) -> Option<Result<()>> {
    if let Some(review) =
        run.waiting.reviews.iter().find(|review| review.change_sets.iter().any(|set| id == (*set).into()))
    {
        let decide = async {
            let set = fetch_change_set(globals, api, &review.run.to_string(), false).await?;
            ask_file_by_file(globals, prompt, api, &set).await
        };
        return decide.await.map(|is_done| is_done.then_some(())).transpose();
    }
    if let Some(approval) = run.waiting.approvals.iter().find(|approval| id == approval.id.into()) {
        let approval_decision = prompt.decide(approval).await?;
        return Some(
            api.decide(approval_decision.into_request(globals, id.to_string())).await.map(drop).map_err(Into::into),
        );
    }
    if let Some(operation) = run.waiting.operations.iter().find(|operation| id == operation.id.into()) {
        let request = ResolveOperationRequest {
            org: globals.org.clone(),
            operation: id.to_string(),
            happened: prompt.resolve(operation).await?,
        };
        return Some(api.resolve_operation(request).await.map(drop).map_err(Into::into));
    }
    let content = prompt.answer(run.waiting.questions.iter().find(|question| id == question.id.into())?).await?;
    let decline = content.is_none();
    let content = content.as_ref().map(Into::into);
    Some(
        api.answer(AnswerRequest { org: globals.org.clone(), question: id.to_string(), decline, content })
            .await
            .map(drop)
            .map_err(Into::into),
    )
}
