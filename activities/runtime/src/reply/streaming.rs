//! Passes a model's text to watchers while it comes: the first piece at once, the rest in batches.

use std::time::Duration;

use abide_mask::Mask;
use abide_proto::{event::Delta, id::StepId};
use abide_store::Store;
use parking_lot::Mutex;
use tokio::sync::Notify;

/// A piece waits this long at most, and on a cluster for one batch of notifications too.
const BATCH: Duration = Duration::from_millis(5);

/// Collects the text of one model call, and publishes it with its secrets masked.
pub struct Streamer<'a> {
    store: &'a Store,
    step: StepId,
    mask: &'a Mask,
    pending: Mutex<String>,
    arrived: Notify,
}

impl<'a> Streamer<'a> {
    pub fn new(store: &'a Store, step: StepId, mask: &'a Mask) -> Self {
        Self { store, step, mask, pending: Mutex::default(), arrived: Notify::new() }
    }

    pub fn push(&self, text: &str) {
        if !text.is_empty() {
            self.pending.lock().push_str(text);
            self.arrived.notify_one();
        }
    }

    /// Streams until the call ends. What is pending then is in the stored reply, which watchers get next.
    pub async fn stream_during<T, E>(&self, call: impl Future<Output = Result<T, E>>) -> Result<T, E> {
        let mut streamed_bytes = 0;
        let batches = async {
            loop {
                self.arrived.notified().await;
                let text = self.mask.drain(&mut self.pending.lock());
                if !text.is_empty() {
                    let offset = streamed_bytes;
                    streamed_bytes += text.len() as u32;
                    self.store.stream(self.step.run, Delta::Text { step: self.step.ordinal, text, offset });
                    tokio::time::sleep(BATCH).await;
                }
            }
        };
        let result = tokio::select! {
            result = call => result,
            never = batches => never,
        };
        if streamed_bytes > 0 && result.is_err() {
            self.store.stream(self.step.run, Delta::Reset { step: self.step.ordinal });
        }
        result
    }
}

impl Drop for Streamer<'_> {
    fn drop(&mut self) {
        self.store.end_stream(self.step.run);
    }
}
