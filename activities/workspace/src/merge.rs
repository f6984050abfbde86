//! A three-way merge of text, by lines.

use std::{ops::Range, time::Duration};

use similar::{DiffTag, TextDiff};

/// Lines of the base, and what takes their place.
#[derive(PartialEq)]
struct Hunk {
    replaced: Range<usize>,
    text: String,
}

/// The base with the edits of both sides. Returns None if they change the same lines, or lines next to each other, as in git.
pub(crate) fn merge(base: &str, one: &str, other: &str) -> Option<String> {
    let base: Vec<&str> = base.split_inclusive('\n').collect();
    let mut all = hunks(&base, one);
    let mut others = hunks(&base, other);
    others.retain(|hunk| !all.contains(hunk));
    let touch = |a: &Hunk, b: &Hunk| a.replaced.start <= b.replaced.end && b.replaced.start <= a.replaced.end;
    if all.iter().any(|a| others.iter().any(|b| touch(a, b))) {
        return None;
    }
    all.extend(others);
    all.sort_by_key(|hunk| hunk.replaced.start);

    let mut merged = String::new();
    let mut position = 0;
    for hunk in all {
        merged += &base.get(position..hunk.replaced.start)?.concat();
        merged += &hunk.text;
        position = hunk.replaced.end;
    }
    Some(merged + &base[position..].concat())
}

fn hunks(base: &[&str], edited: &str) -> Vec<Hunk> {
    let edited: Vec<&str> = edited.split_inclusive('\n').collect();
    let mut config = TextDiff::configure();
    config.timeout(Duration::from_secs(2));
    let diff = config.diff_slices(base, &edited);

    // The places are counted here from the lengths, so that they always follow each other.
    let mut hunks = Vec::new();
    let mut in_base = 0;
    let mut in_edited = 0;
    for op in diff.ops() {
        let replaced = in_base..in_base + op.old_range().len();
        let inserted = in_edited..in_edited + op.new_range().len();
        in_base = replaced.end;
        in_edited = inserted.end;
        if op.tag() != DiffTag::Equal {
            hunks.push(Hunk { replaced, text: edited[inserted].concat() });
        }
    }
    hunks
}

#[cfg(test)]
mod tests {
    use super::merge;

    #[test]
    fn edits_of_separate_lines_are_combined() {
        assert_eq!(merge("a\nb\nc\n", "A\nb\nc\n", "a\nb\nc\nd").as_deref(), Some("A\nb\nc\nd"));
        assert_eq!(merge("a\r\nb\r\nc\r\n", "b\r\nc\r\n", "a\r\nb\r\n").as_deref(), Some("b\r\n"));
        assert_eq!(merge("a\nb\nc\n", "A\nb\nc\n", "A\nb\nC\n").as_deref(), Some("A\nb\nC\n"));
    }

    #[test]
    fn edits_that_overlap_or_touch_are_not_combined() {
        assert_eq!(merge("a\nb\n", "x\nb\n", "y\nb\n"), None);
        assert_eq!(merge("a\nb\n", "x\nb\n", "a\ny\n"), None);
        assert_eq!(merge("a\n", "a\nx\n", "a\ny\n"), None);
    }

    #[test]
    fn a_side_that_changes_nothing_leaves_the_other_side_as_it_is() {
        let texts = ["", "a\n", "a\na\nb\na\n", "b\na\na\nb", "a\nb\nb\na\nb\n"];
        for base in texts {
            for edited in texts {
                assert_eq!(merge(base, base, edited).as_deref(), Some(edited));
                assert_eq!(merge(base, edited, base).as_deref(), Some(edited));
            }
        }
    }
}
