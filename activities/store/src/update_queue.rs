//! The updates that one watcher has yet to take. The sender never waits, and a slow reader's text has no gaps.

use std::collections::VecDeque;

use abide_proto::event::Delta;

/// Beyond this many updates, a piece of text is added to the one before it.
const JOIN_AFTER: usize = 32;
const MAX_TEXT_BYTES: usize = 256 << 10;

/// What a run's watchers are told.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RunUpdate {
    /// The run may have changed.
    Changed,
    /// A piece of a reply that is being streamed.
    Delta(Delta),
}

#[derive(Default)]
pub(crate) struct UpdateQueue {
    updates: VecDeque<RunUpdate>,
    text_bytes: usize,
    /// The reader fell too far behind in this step, and gets its text only from the stored reply.
    dropped_step: Option<u32>,
    /// The reader has the stored replies up to this step, so pieces of them would repeat their text.
    pub last_read_step: Option<u32>,
}

impl UpdateQueue {
    pub fn push(&mut self, update: &RunUpdate) {
        match update {
            RunUpdate::Delta(Delta::Text { step, text, offset }) => self.push_text(*step, text, *offset),
            _ if self.updates.back() == Some(update) => {}
            _ => self.updates.push_back(update.clone()),
        }
    }

    fn push_text(&mut self, step: u32, text: &str, offset: u32) {
        if self.dropped_step == Some(step) {
            return;
        }
        self.text_bytes += text.len();
        if self.text_bytes > MAX_TEXT_BYTES {
            self.updates = [RunUpdate::Delta(Delta::Reset { step }), RunUpdate::Changed].into();
            self.text_bytes = 0;
            self.dropped_step = Some(step);
            return;
        }
        let is_behind = self.updates.len() >= JOIN_AFTER;
        match self.updates.back_mut() {
            Some(RunUpdate::Delta(Delta::Text { step: last_step, text: last, offset: last_offset }))
                if is_behind && *last_step == step && *last_offset + last.len() as u32 == offset =>
            {
                last.push_str(text)
            }
            _ => self.updates.push_back(RunUpdate::Delta(Delta::Text { step, text: text.into(), offset })),
        }
    }

    pub fn pop(&mut self) -> Option<RunUpdate> {
        loop {
            let update = self.updates.pop_front()?;
            let RunUpdate::Delta(delta) = &update else { return Some(update) };
            if let Delta::Text { text, .. } = delta {
                self.text_bytes -= text.len();
            }
            let (Delta::Text { step, .. } | Delta::Reset { step }) = *delta;
            if self.last_read_step.is_none_or(|last_read| step > last_read) {
                return Some(update);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text(step: u32, text: &str) -> RunUpdate {
        RunUpdate::Delta(Delta::Text { step, text: text.into(), offset: 0 })
    }

    #[test]
    fn a_slow_reader_gets_all_the_text_in_few_pieces() {
        let mut queue = UpdateQueue::default();
        let pieces: Vec<_> = (0..1000).map(|number| format!("{number} ")).collect();
        let mut offset = 0;
        for piece in &pieces {
            queue.push(&RunUpdate::Delta(Delta::Text { step: 1, text: piece.clone(), offset }));
            offset += piece.len() as u32;
        }
        assert_eq!(queue.updates.len(), JOIN_AFTER);
        let mut received = String::new();
        while let Some(RunUpdate::Delta(Delta::Text { text, .. })) = queue.pop() {
            received += &text;
        }
        assert_eq!(received, pieces.concat());
        assert_eq!(queue.text_bytes, 0);
    }

    #[test]
    fn no_piece_of_a_reply_comes_after_the_stored_reply() {
        let mut queue = UpdateQueue::default();
        let reset = RunUpdate::Delta(Delta::Reset { step: 1 });
        for update in [RunUpdate::Changed, text(1, "broken"), reset, text(1, "first"), text(2, "second")] {
            queue.push(&update);
        }
        assert_eq!(queue.pop(), Some(RunUpdate::Changed));
        queue.last_read_step = Some(1);
        queue.push(&text(1, "from another worker"));
        assert_eq!([queue.pop(), queue.pop()], [Some(text(2, "second")), None]);
        assert_eq!(queue.text_bytes, 0);
    }

    #[test]
    fn a_reader_that_is_too_far_behind_is_told_to_drop_the_step() {
        let mut queue = UpdateQueue::default();
        for update in [text(1, &"x".repeat(MAX_TEXT_BYTES)), text(1, "y"), text(1, "z"), text(2, "next")] {
            queue.push(&update);
        }
        assert_eq!(queue.updates, [RunUpdate::Delta(Delta::Reset { step: 1 }), RunUpdate::Changed, text(2, "next")]);
    }
}
