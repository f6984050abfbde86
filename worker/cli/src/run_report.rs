//! Prints the state of a run that has ended or waits, and gives the exit status for it.

use abide_proto::run::{Run, RunKind, RunState};

use crate::{
    exit::Exit,
    globals::Globals,
    output,
    output::{DIM, short},
    render,
};

/// Calls [`report_state`], and says how to continue if the run has completed.
pub fn report_with_next_steps(globals: &Globals, run: &Run, answer_shown: bool) -> Exit {
    let exit = report_state(globals, run, answer_shown);
    if exit == Exit::Done && !run.artifacts.is_empty() {
        let download = globals.suggest(format_args!("download {}", short(run.id)));
        output::note(format_args!(
            "It has published {}. Save with `{download}`.",
            render::count(run.artifacts.len(), "file")
        ));
    }
    if exit == Exit::Done {
        let next = globals.suggest(format_args!("run {} --session {} \"…\"", run.agent, short(run.session)));
        let continuation = if run.kind == RunKind::Agent && run.parent.is_none() {
            format!(" Continue with `{next}`.")
        } else {
            String::new()
        };
        output::note(format_args!(
            "{DIM}Run {} completed: {}.{continuation}{DIM:#}",
            short(run.id),
            render::usage(run.usage)
        ));
    }
    exit
}

/// Prints the run's state, and gives the exit status for it.
pub fn report_state(globals: &Globals, run: &Run, answer_shown: bool) -> Exit {
    let id = short(run.id);
    if globals.json {
        output::json(run);
    } else if !answer_shown && let Some(answer) = run.output_text() {
        output::answer(&answer);
    }
    match (run.state, &run.reason) {
        (RunState::Completed, _) => Exit::Done,
        (RunState::Paused, _) => {
            render::waiting(&run.waiting).for_each(output::note);
            output::note(format_args!(
                "The run is paused. Let it go on with `{}`.",
                globals.suggest(format_args!("resume {id}"))
            ));
            Exit::Waiting
        }
        (state, _) if !run.waiting.is_empty() => {
            render::waiting(&run.waiting).for_each(output::note);
            let who = if state == RunState::Pending { "The run ahead of this one in its session" } else { "The run" };
            let next = render::next_step(globals, &run.waiting);
            let attach = globals.suggest(format_args!("attach {id}"));
            let then = if run.waiting.reviews.iter().all(|review| review.run != run.id) || state == RunState::Pending {
                format!(", then `{attach}`")
            } else {
                String::new()
            };
            output::note(format_args!("{who} waits for you. {next}{then}."));
            Exit::Waiting
        }
        (RunState::Failed, Some(reason)) => {
            output::error(&format!("run {id} failed ({}): {}", reason.code, reason.message));
            output::note(format_args!(
                "{DIM}Once that is mended, `{}` goes on from there.{DIM:#}",
                globals.suggest(format_args!("recover {}", short(run.parent.unwrap_or(run.id))))
            ));
            Exit::Failed
        }
        (state, _) => {
            output::error(&format!("run {id} {} {state}", if state.is_final() { "was" } else { "is still" }));
            Exit::Failed
        }
    }
}
