//! A workflow's tasks and the edges between them, for drawing.

use serde::{Deserialize, Serialize};

use super::{Action, FlowDirective, Node, NodeRange, Program};

/// Tasks name one another by their places in the graph, which are those in the [`Program`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Task {
    pub name: String,
    pub kind: String,
    /// The tasks inside it. Lanes stand side by side.
    pub lanes: Vec<Lane>,
    /// Where it can go on, each with the case or the outcome that leads there.
    pub exits: Vec<(Option<String>, FlowDirective)>,
    /// This is `None` until the task has begun. If it has run several times, this is the state of an unfinished
    /// execution, or else of the last one.
    pub state: Option<String>,
    pub times: u64,
    /// How many of those executions have failed.
    pub failures: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lane {
    pub label: Option<String>,
    pub tasks: Vec<u32>,
}

impl Program {
    /// The graph before any task has begun.
    pub fn graph(&self) -> Vec<Task> {
        let task = |node: &Node| Task {
            name: node.name.clone(),
            kind: node.kind.clone(),
            lanes: lanes(&node.action),
            exits: self.exits(node),
            state: None,
            times: 0,
            failures: 0,
        };
        self.nodes.iter().map(task).collect()
    }

    fn exits(&self, node: &Node) -> Vec<(Option<String>, FlowDirective)> {
        let case_name = |place: usize| {
            self.definition.pointer(&format!("{}/switch/{place}", node.reference))?.as_object()?.keys().next().cloned()
        };
        let (mut exits, has_default) = match &node.action {
            Action::Switch(cases) => (
                cases.iter().enumerate().map(|(place, (_, flow))| (case_name(place), *flow)).collect(),
                cases.iter().any(|(when, _)| when.is_none()),
            ),
            Action::Call { routes, .. } => {
                (routes.iter().map(|(outcome, flow)| (Some(outcome.clone()), *flow)).collect(), false)
            }
            Action::Try { catch, .. } => (Vec::from_iter(catch.then.map(|flow| (Some("caught".into()), flow))), false),
            _ => (Vec::new(), false),
        };
        if !has_default {
            exits.push((None, node.then));
        }
        exits
    }
}

fn lanes(action: &Action) -> Vec<Lane> {
    let nodes = |list: &NodeRange| list.first..list.first + list.len;
    let lane = |label: Option<&str>, lists: &[&NodeRange]| Lane {
        label: label.map(Into::into),
        tasks: lists.iter().flat_map(|list| nodes(list)).collect(),
    };
    let lanes = match action {
        Action::Do(body) | Action::Function { body, .. } => vec![lane(None, &[body])],
        Action::For(each) => vec![lane(None, &[&each.body])],
        Action::Fork { branches, .. } => nodes(branches).map(|task| Lane { label: None, tasks: vec![task] }).collect(),
        Action::Try { body, catch } => vec![lane(None, &[body]), lane(Some("catch"), &[&catch.body])],
        Action::Listen(listen) => listen.foreach.iter().map(|(.., body)| lane(None, &[body])).collect(),
        Action::Extended { before, task, after, .. } => vec![lane(None, &[before, task, after])],
        _ => Vec::new(),
    };
    lanes.into_iter().filter(|lane| !lane.tasks.is_empty()).collect()
}
