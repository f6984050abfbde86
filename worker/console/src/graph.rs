//! Draws a workflow as SVG. A sequence of tasks runs downwards, branches are side by side, and a jump runs along the
//! right edge.

use std::collections::BTreeMap;

use abide_dsl::{
    FlowDirective,
    graph::{Lane, Task},
};
use abide_proto::wording::{excerpt, line};
use maud::{Markup, html};

use crate::components::{number, tone};

const WIDTH: i32 = 208;
const HEIGHT: i32 = 48;
const GAP: i32 = 26;
const PADDING: i32 = 14;
const LABEL: i32 = 20;
/// The room for a jump's label, and between two jumps.
const JUMP: i32 = 100;
const TRACK: i32 = 10;

/// A drawn part of the graph, with its top left corner at the origin.
struct Shape {
    width: i32,
    height: i32,
    markup: Markup,
}

pub fn draw(tasks: &[Task]) -> Markup {
    let Shape { width, height, markup } = draw_branches(tasks, &tasks[0].lanes);
    html! { div.panel.graph tabindex="0" role="group" aria-label="The workflow's tasks, and their states" {
        svg width=(width + 4) height=(height + 4) {
            defs { marker #arrow viewBox="0 0 8 8" refX="7" refY="4" markerWidth="6" markerHeight="6" orient="auto" { path d="M0 0l8 4-8 4z" {} } }
            (translate(2, 2, markup))
        }
    } }
}

fn translate(x: i32, y: i32, markup: Markup) -> Markup {
    html! { g transform={ "translate(" (x) " " (y) ")" } { (markup) } }
}

fn draw_branches(tasks: &[Task], branches: &[Lane]) -> Shape {
    let top = if branches.iter().any(|branch| branch.label.is_some()) { LABEL } else { 0 };
    let mut left = 0;
    let mut height = 0;
    let mut drawn = Vec::new();
    for branch in branches {
        let shape = draw_sequence(tasks, &branch.tasks);
        drawn.push(html! {
            @if let Some(label) = &branch.label { text.note x=(left + 2) y="11" { (label) } }
            (translate(left, top, shape.markup))
        });
        left = left + shape.width + PADDING;
        height = height.max(top + shape.height);
    }
    Shape { width: (left - PADDING).max(0), height, markup: html! { @for branch in drawn { (branch) } } }
}

fn draw_sequence(tasks: &[Task], indices: &[u32]) -> Shape {
    let shapes: Vec<_> = indices.iter().map(|index| draw_task(tasks, &tasks[*index as usize])).collect();
    let width = shapes.iter().map(|shape| shape.width).max().unwrap_or_default();
    // `edges` holds the top, the bottom and the right edge of each task.
    let mut edges = BTreeMap::new();
    let mut top = 0;
    let mut drawn = Vec::new();
    for (index, shape) in indices.iter().zip(shapes) {
        edges.insert(*index, (top, top + shape.height, (width + shape.width) / 2));
        drawn.push(translate((width - shape.width) / 2, top, shape.markup));
        top += shape.height + GAP;
    }

    let mut jumps = 0;
    for (index, next) in indices.iter().zip(indices.iter().skip(1).map(Some).chain([None])) {
        let (_, bottom, right) = edges[index];
        let mut straight_on = None;
        let mut sideways = BTreeMap::new();
        for (label, flow) in &tasks[*index as usize].exits {
            let labels: &mut Vec<&str> = match flow {
                FlowDirective::Goto(target) if Some(target) != next && edges.contains_key(target) => {
                    sideways.entry(*target).or_default()
                }
                FlowDirective::Goto(target) if Some(target) != next => continue,
                FlowDirective::Goto(_) | FlowDirective::Continue => straight_on.get_or_insert_default(),
                FlowDirective::Exit | FlowDirective::End => continue,
            };
            labels.extend(label.as_deref());
        }
        if let Some(labels) = straight_on
            && next.is_some()
        {
            drawn.push(html! {
                path.edge d={ "M" (width / 2) " " (bottom) "v" (GAP - 1) } marker-end="url(#arrow)" {}
                text.note x=(width / 2 + 8) y=(bottom + 16) { (excerpt(&labels.join(", "), 14)) }
            });
        }
        for (nth, (target, labels)) in (0..).zip(sideways) {
            let (target_top, _, target_right) = edges[&target];
            let track = width + JUMP + jumps * TRACK;
            let from = bottom - 8 - nth.min(2) * 14;
            jumps += 1;
            drawn.push(html! {
                path.edge.jump d={ "M" (right) " " (from) "H" (track) "V" (target_top + 8) "H" (target_right + 1) } marker-end="url(#arrow)" {}
                text.note x=(right + 6) y=(from - 3) { (excerpt(&labels.join(", "), 15)) }
            });
        }
    }
    let beside = if jumps > 0 { JUMP + jumps * TRACK } else { 0 };
    Shape { width: width + beside, height: top - GAP, markup: html! { @for part in drawn { (part) } } }
}

fn draw_task(tasks: &[Task], task: &Task) -> Shape {
    let inside = if task.lanes.is_empty() { None } else { Some(draw_branches(tasks, &task.lanes)) };
    let (width, height) = inside
        .as_ref()
        .map_or((WIDTH, HEIGHT), |inside| (inside.width + 2 * PADDING, HEIGHT + inside.height + PADDING));
    // `exit` and `end` are shown as text, and not as arrows.
    let exit_note = task.exits.iter().find_map(|(_, flow)| match flow {
        FlowDirective::End => Some(" · can end"),
        FlowDirective::Exit => Some(" · can exit"),
        _ => None,
    });
    let state = task.state.as_deref().unwrap_or("not begun");
    let failed_before = task.failures > 0 && state != "failed";
    let markup = html! {
        g.task.(tone(state)).frame[inside.is_some()].ahead[task.state.is_none()] {
            title { (line(&task.name)) " (" (task.kind) "): " (state) }
            rect width=(width) height=(height) rx="9" {}
            circle cx="16" cy="17" r="4" {}
            text.name x="28" y="21" { (excerpt(&task.name, if task.times > 1 { 15 } else { 21 })) }
            @if task.times > 1 { text.note x=(width - 10) y="21" text-anchor="end" { "×" (number(task.times)) } }
            text.note x="28" y="37" { (task.kind) " · " (state) @if failed_before { " · " (number(task.failures)) " failed" } @else { (exit_note.unwrap_or_default()) } }
        }
        @if let Some(inside) = inside { (translate(PADDING, HEIGHT, inside.markup)) }
    };
    Shape { width, height, markup }
}
