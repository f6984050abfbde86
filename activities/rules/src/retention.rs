//! When garbage collection deletes stored content.
//!
//! Workers go on during a sweep, so content is deleted in two steps. One sweep marks it as unused, which hides it from
//! writers. A sweep after the grace period deletes it, unless something has come to refer to it. Times are in milliseconds.

/// What a sweep does with one piece of content.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ContentAction {
    Keep,
    WaitForGracePeriod,
    /// A writer may renew the mark meanwhile. So the content is deleted only if its mark is still no newer than this.
    Delete {
        marked_by: i64,
    },
}

/// What a sweep has found out about one piece of content.
#[derive(Clone, Copy, Debug)]
pub struct ContentUse {
    pub is_referenced: bool,
    pub marked_unused_at: Option<i64>,
}

impl ContentUse {
    /// Whether the mark has to be set or removed.
    pub fn has_wrong_mark(self) -> bool {
        self.is_referenced == self.marked_unused_at.is_some()
    }

    pub fn action(self, grace_period: i64, sweep_began_at: i64) -> ContentAction {
        if self.is_referenced {
            return ContentAction::Keep;
        }
        if grace_period <= 0 {
            return ContentAction::Delete { marked_by: i64::MAX };
        }
        let marked_by = sweep_began_at - grace_period;
        match self.marked_unused_at {
            Some(marked_at) if marked_at <= marked_by => ContentAction::Delete { marked_by },
            _ => ContentAction::WaitForGracePeriod,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unused(marked_unused_at: Option<i64>) -> ContentUse {
        ContentUse { is_referenced: false, marked_unused_at }
    }

    #[test]
    fn unused_content_is_marked_first_and_deleted_after_the_grace_period() {
        assert!(unused(None).has_wrong_mark());
        assert!(!unused(Some(900)).has_wrong_mark());
        assert_eq!(unused(None).action(100, 1000), ContentAction::WaitForGracePeriod);
        assert_eq!(unused(Some(901)).action(100, 1000), ContentAction::WaitForGracePeriod);
        assert_eq!(unused(Some(900)).action(100, 1000), ContentAction::Delete { marked_by: 900 });
    }

    #[test]
    fn without_a_grace_period_one_sweep_deletes() {
        assert_eq!(unused(None).action(0, 1000), ContentAction::Delete { marked_by: i64::MAX });
    }

    #[test]
    fn content_that_is_referenced_again_is_kept_and_loses_its_mark() {
        let content = ContentUse { is_referenced: true, marked_unused_at: Some(0) };
        assert!(content.has_wrong_mark());
        assert_eq!(content.action(0, 1000), ContentAction::Keep);
    }
}
