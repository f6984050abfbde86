//! A session's messages as the model gets them: a summary of the oldest, and long results without their middle.

use std::sync::Arc;

use abide_llm::CachedMessage;
use abide_proto::{
    id::{RunId, SessionId},
    message::{Part, Role, head_and_tail, text_of},
};
use abide_store::{Result, Store};

#[derive(Clone, Default)]
pub(crate) struct Transcript {
    /// How many of the session's first messages the summary stands for.
    pub summarised: usize,
    pub summary: String,
    /// This is the summary as a message. It repeats the run's task if that was summarised too.
    summary_message: Option<Arc<CachedMessage>>,
    pub messages: Vec<Arc<CachedMessage>>,
    /// Whether the model may have seen a handle for `result_read`.
    pub has_handles: bool,
}

impl Transcript {
    /// Brings the transcript up to date. Only what is new is read from the store.
    pub async fn catch_up(&mut self, store: &Store, session: SessionId, run: RunId, limit: usize) -> Result<()> {
        if let Some((summarised, summary)) =
            store.compaction(session).await?.filter(|(position, _)| *position > self.summarised)
        {
            self.messages.drain(..self.messages.len().min(summarised - self.summarised));
            let mut text =
                format!("[abide] The conversation so far was too long to keep. This is a summary of it.\n\n{summary}");
            if let (task, Some(position)) = store.message_of(run).await?
                && position <= summarised
            {
                text += &format!("\n\n[abide] Go on with the user's message, which was:\n\n{task}");
            }
            self.has_handles |= summary.contains("result_read");
            self.summarised = summarised;
            self.summary = summary;
            self.summary_message = Some(Arc::new(CachedMessage::user(text)));
        }
        let known = self.summarised + self.messages.len();
        for (position, mut message) in (known + 1..).zip(store.messages(session, known).await?) {
            let gap = |left_out, length| {
                format!(
                    "{left_out} of {length} characters are left out here; result_read with the handle {position} has them"
                )
            };
            if matches!(message.role, Role::Tool { .. })
                && let Some(short) = head_and_tail(&text_of(&message.parts), limit, gap)
            {
                message.parts.retain(|part| !matches!(part, Part::Text(_)));
                message.parts.insert(0, Part::Text(short));
                self.has_handles = true;
            }
            self.messages.push(Arc::new(message.into()));
        }
        Ok(())
    }

    pub fn iter(&self) -> impl Iterator<Item = &CachedMessage> {
        self.summary_message.iter().chain(&self.messages).map(|message| &**message)
    }
}
