//! Finds out whether a workflow's expressions read the outcome of a question, and whether that can have an effect.
//!
//! It goes by the names of fields, and does not tell one task's `.outcome` from another's.

use std::{collections::BTreeSet, ops::Range};

use super::{Action, Expr, Node, Program, expression::outside_strings};

const OUTCOME: &str = "outcome";
/// This stands in place of a field's name for a value that is stored or read as a whole.
const WHOLE_VALUE: &str = ".";

/// What a workflow does with the outcomes of its questions.
pub(super) enum OutcomeUse {
    Unread,
    OnlyStored,
    /// It reaches a condition, a call's arguments or the workflow's output.
    HasEffect,
}

/// A part of an expression that reads some names, and stores its result under others.
struct Assignment<'a> {
    sources: Vec<&'a str>,
    targets: Vec<&'a str>,
}

/// `is_last` says whether the workflow ends after the task at a node.
pub(super) fn outcome_use(program: &Program, is_last: impl Fn(u32) -> bool) -> OutcomeUse {
    let mut pending: Vec<_> = program.nodes.iter().flat_map(storing_code).flat_map(assignments).collect();
    let mut names = BTreeSet::from([OUTCOME]);
    let mut is_stored = false;
    while let Some(index) = pending.iter().position(|next| next.sources.iter().any(|name| names.contains(name))) {
        names.extend(pending.swap_remove(index).targets);
        is_stored = true;
    }
    let reads_outcome = |code: &str| names_read(code).iter().any(|(_, name)| names.contains(name));
    for (node, index) in program.nodes.iter().zip(0..) {
        let is_output = || storing_code(node).into_iter().any(reads_outcome) && is_last(index);
        if deciding_code(node).into_iter().any(reads_outcome) || is_output() {
            return OutcomeUse::HasEffect;
        }
    }
    if is_stored { OutcomeUse::OnlyStored } else { OutcomeUse::Unread }
}

fn code_of(expr: &Expr) -> Option<&str> {
    match expr {
        Expr::Jq(code) => Some(code),
        Expr::Literal(_) => None,
    }
}

/// The expressions of a task that only pass values on.
fn storing_code(node: &Node) -> Vec<&str> {
    let mut exprs: Vec<_> = [&node.input.expr, &node.output.expr, &node.export.expr].into_iter().flatten().collect();
    if let Action::Set(value) = &node.action {
        exprs.push(value);
    }
    exprs.into_iter().filter_map(code_of).collect()
}

/// The expressions of a task that decide what runs, or what is sent.
fn deciding_code(node: &Node) -> Vec<&str> {
    let mut exprs: Vec<&Expr> = node.condition.iter().collect();
    match &node.action {
        Action::Switch(cases) => exprs.extend(cases.iter().filter_map(|(when, _)| when.as_ref())),
        Action::For(each) => exprs.extend(each.condition.iter().chain([&each.items])),
        Action::Call { with, .. } | Action::Emit(with) => exprs.push(with),
        Action::Function { arguments, .. } => exprs.extend(arguments),
        Action::Extended { when, .. } => exprs.extend(when),
        Action::Try { catch, .. } => exprs.extend(catch.when.iter().chain(&catch.except_when)),
        _ => {}
    }
    exprs.into_iter().filter_map(code_of).collect()
}

/// What is read in an object's field is stored under that field's key. What is read elsewhere may end up anywhere.
fn assignments(code: &str) -> Vec<Assignment<'_>> {
    let fields = object_fields(code);
    let mut anywhere = Assignment { sources: Vec::new(), targets: words(code).map(|(_, word)| word).collect() };
    anywhere.targets.push(WHOLE_VALUE);
    let mut assignments = Vec::new();
    for (place, name) in names_read(code) {
        let targets: Vec<_> = fields.iter().filter(|(_, value)| value.contains(&place)).map(|(key, _)| *key).collect();
        if targets.is_empty() {
            anywhere.sources.push(name);
        } else {
            assignments.push(Assignment { sources: vec![name], targets });
        }
    }
    assignments.push(anywhere);
    assignments
}

/// The fields of the objects that this jq code makes, each with its key's last word and the place of its value.
fn object_fields(code: &str) -> Vec<(&str, Range<usize>)> {
    let mut open: Vec<(&str, usize, usize)> = Vec::new();
    let mut fields = Vec::new();
    for (place, character, depth) in outside_strings(code) {
        if character == ':' {
            let mut earlier_words = code[..place].rsplit(|character| !is_part_of_name(character));
            open.push((earlier_words.find(|word| !word.is_empty()).unwrap_or_default(), place, depth));
        } else if matches!(character, ',' | '}' | ')') {
            while let Some((key, start, _)) = open.pop_if(|(_, _, key_depth)| *key_depth >= depth) {
                fields.push((key, start..place));
            }
        }
    }
    fields
}

fn is_part_of_name(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

fn words(code: &str) -> impl Iterator<Item = (usize, &str)> {
    let starts = code
        .char_indices()
        .filter(move |(place, character)| is_part_of_name(*character) && !code[..*place].ends_with(is_part_of_name));
    starts.map(move |(place, _)| {
        let rest = &code[place..];
        (place, &rest[..rest.find(|character| !is_part_of_name(character)).unwrap_or(rest.len())])
    })
}

/// The names of the fields that this jq code reads, with their places. `{outcome: 1}` only makes a field.
fn names_read(code: &str) -> Vec<(usize, &str)> {
    let mut names = Vec::new();
    for (place, word) in words(code) {
        let before = &code[..place];
        let after = &code[place + word.len()..];
        let is_quoted = before.ends_with(['"', '-']) && after.starts_with('"') && !after.starts_with("\":");
        // `{outcome}` copies the field, and `{outcome: $name}` may bind it.
        let value = after.trim_start().strip_prefix(':');
        let is_pattern =
            before.trim_end().ends_with(['{', ',']) && value.is_none_or(|value| value.trim_start().starts_with('$'));
        if before.ends_with('.') || is_quoted || is_pattern {
            names.push((place, word));
        } else if before.ends_with('$') && matches!(word, "context" | "input") && !after.starts_with(['.', '[']) {
            names.push((place, WHOLE_VALUE));
        }
    }
    for (place, character, _) in outside_strings(code) {
        if character == '.' && !code[place + 1..].starts_with(|next| is_part_of_name(next) || next == '[') {
            names.push((place, WHOLE_VALUE));
        }
    }
    names
}
