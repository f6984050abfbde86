//! The text that this process has streamed so far of each unfinished reply. A follower that comes late begins with it.

use std::collections::HashMap;

use abide_proto::{event::Delta, id::RunId};

#[derive(Default)]
pub(crate) struct Drafts(HashMap<RunId, Draft>);

struct Draft {
    step: u32,
    text: String,
}

impl Drafts {
    pub fn apply(&mut self, run: RunId, delta: &Delta) {
        match delta {
            Delta::Text { step, text, offset: 0 } => {
                self.0.insert(run, Draft { step: *step, text: text.clone() });
            }
            Delta::Text { step, text, offset } => match self.0.get_mut(&run) {
                Some(draft) if draft.step == *step && draft.text.len() == *offset as usize => draft.text += text,
                _ => self.remove(run),
            },
            Delta::Reset { .. } => self.remove(run),
        }
    }

    /// Returns the run's text so far as one piece.
    pub fn of(&self, run: RunId) -> Option<Delta> {
        let draft = self.0.get(&run)?;
        Some(Delta::Text { step: draft.step, text: draft.text.clone(), offset: 0 })
    }

    pub fn remove(&mut self, run: RunId) {
        self.0.remove(&run);
    }
}
