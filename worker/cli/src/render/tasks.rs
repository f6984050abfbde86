//! Formats a workflow's tasks: as events of the log, and as a tree with a run's children.

use abide_dsl::problem::Problem;
use abide_proto::{
    event::{EventKind, TaskName},
    run::RunTreeNode,
    wording::length,
};

use super::units;
use crate::output::{BAD, BOLD, DIM, GOOD, NOTABLE, line, short};

/// Gives `None` for an event that is not about a task, a child run or a signal.
pub fn describe(event: &EventKind) -> Option<String> {
    let named = |task: &TaskName| format!("{BOLD}{}{BOLD:#}", line(&task.name));
    Some(match event {
        EventKind::TaskStarted { task } => format!("· {} {DIM}({}){DIM:#}", named(task), task.kind),
        EventKind::TaskSkipped { task } => format!("{DIM}- {} is skipped{DIM:#}", line(&task.name)),
        EventKind::TaskCompleted { task, duration_ms, usage } => {
            let usage = usage.map(|usage| format!(", {}", units::usage(usage))).unwrap_or_default();
            format!("{GOOD}✓{GOOD:#} {} {DIM}{}{usage}{DIM:#}", named(task), length(*duration_ms))
        }
        EventKind::TaskFailed { task, error, .. } => {
            format!("{BAD}✗{BAD:#} {} {}", named(task), line(&Problem(error.clone()).to_string()))
        }
        EventKind::TaskRetrying { task, wait_ms } => {
            format!(
                "{NOTABLE}trying {} again in {}{NOTABLE:#} (attempt {})",
                line(&task.name),
                length(*wait_ms),
                task.attempt
            )
        }
        EventKind::ChildStarted { run, name } => format!("{DIM}  {} works as run {}{DIM:#}", line(name), short(run)),
        EventKind::ChildEnded { run, name, state } => {
            format!("{DIM}  run {} of {}: {state}{DIM:#}", short(run), line(name))
        }
        EventKind::Signalled { event_type, by } => {
            format!("{DIM}  the event {} came from {}{DIM:#}", line(event_type), line(by))
        }
        _ => return None,
    })
}

/// Gives the lines of the tree, without its root.
pub fn tree(branch: &RunTreeNode, indent: &str) -> Vec<String> {
    let mut lines = Vec::from_iter((branch.more > 0).then(|| format!("{indent}├─ {DIM}{} more{DIM:#}", branch.more)));
    for (index, child) in branch.branches.iter().enumerate() {
        let (connector, child_indent) =
            if index + 1 == branch.branches.len() { ("└─", "   ") } else { ("├─", "│  ") };
        let style = match child.state.as_str() {
            "completed" => GOOD,
            "failed" | "terminated" => BAD,
            "skipped" | "cancelled" => DIM,
            _ => NOTABLE,
        };
        let run = child.run.map(|run| format!(", run {}", short(run))).unwrap_or_default();
        lines.push(format!(
            "{indent}{connector} {} {DIM}({}{run}){DIM:#} {style}{}{style:#}",
            line(&child.name),
            child.kind,
            child.state
        ));
        lines.extend(tree(child, &format!("{indent}{child_indent}")));
    }
    lines
}
