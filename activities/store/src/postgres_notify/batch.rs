//! Packs the messages of one transaction into few notifications, and keeps those about each run in order.

use std::collections::{BTreeMap, HashSet};

use abide_proto::{event::Delta, id::RunId};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{from_json, to_json};

/// Every worker listens on this channel.
pub(super) const SHARED_CHANNEL: &str = "abide";
/// A payload has to stay under 8,000 bytes, with its header.
const MESSAGE_BYTES_PER_PAYLOAD: usize = 7800;
/// A character takes up to 6 bytes in JSON.
const PIECE_CHARS: usize = 1000;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Message {
    Changed(RunId),
    Delta(RunId, Delta),
    /// The sender wants the run's streamed text.
    Follows(RunId),
    /// The sender has begun to listen, and does not know what the others follow.
    Joined,
}

/// Returns the channel on which only this worker listens.
pub(super) fn channel_of(worker: Uuid) -> String {
    format!("{SHARED_CHANNEL}_{}", worker.simple())
}

/// Returns a payload's sender and its messages, or `None` if another release has sent it in another format.
pub(super) fn read(payload: &str) -> Option<(Uuid, Vec<Message>)> {
    let (sender, _index, messages): (Uuid, usize, _) = from_json(payload).ok()?;
    Some((sender, messages))
}

pub(super) struct Batch {
    sender: Uuid,
    /// Each has its channel and its payload.
    notifications: Vec<(String, String)>,
    /// The messages, as JSON, that have yet to be packed for each worker's own channel.
    for_each_worker: BTreeMap<Uuid, Vec<String>>,
    /// The same for the shared channel. They are packed last, so a change comes after the text that led to it.
    for_all: Vec<String>,
    /// The runs whose changes are in `for_all`.
    changed: HashSet<RunId>,
}

impl Batch {
    pub fn new(sender: Uuid) -> Self {
        Self {
            sender,
            notifications: Vec::new(),
            for_each_worker: BTreeMap::new(),
            for_all: Vec::new(),
            changed: HashSet::new(),
        }
    }

    pub fn add_for_all(&mut self, message: &Message) {
        self.for_all.push(to_json(message));
    }

    pub fn add_change(&mut self, run: RunId) {
        if self.changed.insert(run) {
            self.add_for_all(&Message::Changed(run));
        }
    }

    pub fn add_delta(&mut self, run: RunId, delta: Delta, workers: &[Uuid]) {
        // The next step's text must not overtake the end of the last one.
        if self.changed.contains(&run) {
            self.pack_pending();
        }
        for piece in pieces(delta) {
            let message = to_json(&Message::Delta(run, piece));
            for worker in workers {
                self.for_each_worker.entry(*worker).or_default().push(message.clone());
            }
        }
    }

    /// This sends a notification even for an empty list, which shows the listeners that their connections work.
    pub fn add_announcement(&mut self, followed: Vec<RunId>) {
        if followed.is_empty() {
            self.push_notification(SHARED_CHANNEL, &[]);
        }
        for run in followed {
            self.add_for_all(&Message::Follows(run));
        }
    }

    /// Returns each notification's channel and payload, in the order in which they have to be sent.
    pub fn finish(mut self) -> Vec<(String, String)> {
        self.pack_pending();
        self.notifications
    }

    fn pack_pending(&mut self) {
        for (worker, messages) in std::mem::take(&mut self.for_each_worker) {
            self.pack(&channel_of(worker), &messages);
        }
        let for_all = std::mem::take(&mut self.for_all);
        self.pack(SHARED_CHANNEL, &for_all);
        self.changed.clear();
    }

    fn pack(&mut self, channel: &str, messages: &[String]) {
        let mut first = 0;
        let mut bytes = 0;
        for (index, message) in messages.iter().enumerate() {
            if bytes + message.len() > MESSAGE_BYTES_PER_PAYLOAD {
                self.push_notification(channel, &messages[first..index]);
                first = index;
                bytes = 0;
            }
            bytes += message.len() + ",".len();
        }
        if first < messages.len() {
            self.push_notification(channel, &messages[first..]);
        }
    }

    /// Without the index, PostgreSQL would merge equal notifications.
    fn push_notification(&mut self, channel: &str, messages: &[String]) {
        let payload = format!(r#"["{}",{},[{}]]"#, self.sender, self.notifications.len(), messages.join(","));
        self.notifications.push((channel.into(), payload));
    }
}

fn pieces(delta: Delta) -> Vec<Delta> {
    let Delta::Text { step, text, mut offset } = delta else { return vec![delta] };
    let chars: Vec<_> = text.chars().collect();
    let mut pieces = Vec::new();
    for piece in chars.chunks(PIECE_CHARS) {
        let text: String = piece.iter().collect();
        let bytes = text.len() as u32;
        pieces.push(Delta::Text { step, text, offset });
        offset += bytes;
    }
    pieces
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text(step: u32, text: &str) -> Delta {
        Delta::Text { step, text: text.into(), offset: 0 }
    }

    #[test]
    fn each_piece_of_a_long_text_has_its_own_offset() {
        let long = Delta::Text { step: 1, text: "é".repeat(PIECE_CHARS + 1), offset: 7 };
        assert_eq!(pieces(long)[1], Delta::Text { step: 1, text: "é".into(), offset: 7 + 2 * PIECE_CHARS as u32 });
    }

    fn heard_by(worker: Uuid, notifications: &[(String, String)]) -> Vec<Message> {
        let channels = [SHARED_CHANNEL.to_owned(), channel_of(worker)];
        let heard = notifications.iter().filter(|(channel, _)| channels.contains(channel));
        heard.flat_map(|(_, payload)| read(payload).unwrap().1).collect()
    }

    #[test]
    fn only_a_follower_hears_text_and_in_order_with_the_changes_of_its_run() {
        let run = RunId::from(Uuid::new_v4());
        let [follower, bystander] = [Uuid::new_v4(), Uuid::new_v4()];
        let mut batch = Batch::new(Uuid::new_v4());
        batch.add_delta(run, text(1, "a"), &[follower]);
        batch.add_change(run);
        batch.add_change(run);
        batch.add_delta(run, text(2, "b"), &[follower]);
        batch.add_change(run);
        let notifications = batch.finish();

        let changed = || Message::Changed(run);
        let expected = [Message::Delta(run, text(1, "a")), changed(), Message::Delta(run, text(2, "b")), changed()];
        assert_eq!(heard_by(follower, &notifications), expected);
        assert_eq!(heard_by(bystander, &notifications), [changed(), changed()]);
    }

    #[test]
    fn payloads_are_few_fit_the_limit_and_differ() {
        let run = RunId::from(Uuid::new_v4());
        let follower = Uuid::new_v4();
        let mut batch = Batch::new(Uuid::new_v4());
        batch.add_delta(run, text(1, &"\u{1}".repeat(3 * PIECE_CHARS)), &[follower]);
        for _ in 0..500 {
            batch.add_delta(run, text(1, "word "), &[follower]);
        }
        let notifications = batch.finish();

        assert!(notifications.len() < 20, "{} for 503 pieces", notifications.len());
        assert!(notifications.iter().all(|(_, payload)| payload.len() < 8000));
        assert_eq!(notifications.iter().collect::<HashSet<_>>().len(), notifications.len());
        assert_eq!(heard_by(follower, &notifications).len(), 503);
    }

    #[test]
    fn an_empty_announcement_is_still_sent() {
        let mut batch = Batch::new(Uuid::new_v4());
        batch.add_announcement(Vec::new());
        let notifications = batch.finish();
        assert_eq!(notifications.len(), 1);
        assert_eq!(heard_by(Uuid::new_v4(), &notifications), []);
    }
}
