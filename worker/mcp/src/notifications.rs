//! Delivers notifications at least once. Each round compares the current state with a snapshot. The snapshot advances
//! only if the host has accepted every notification.

use std::{collections::BTreeSet, time::Duration};

use abide_peers::{BlockedNotice, PeerSnapshot};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// How soon a message that is still unread is announced again.
const REMIND_EVERY: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::VariantArray)]
pub enum Topic {
    #[serde(rename = "presence.peer_joined")]
    Joined,
    #[serde(rename = "presence.peer_left")]
    Left,
    #[serde(rename = "inbox.envelope_arrived")]
    Arrived,
    #[serde(rename = "negotiation.event_appended")]
    Appended,
    #[serde(rename = "peer.blocked")]
    Blocked,
    #[serde(rename = "peer.unblocked")]
    Unblocked,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Subscription {
    pub topics: BTreeSet<Topic>,
    /// The scopes of the blockages to report. An empty set means all scopes.
    #[serde(default)]
    pub scopes: BTreeSet<String>,
}

/// The parameters of `notifications/abide`.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Push {
    pub topic: Topic,
    data: Value,
}

/// Sends the notifications of one subscription. Its first round reports the current state.
#[derive(Default)]
pub struct Dispatcher {
    subscription: Subscription,
    snapshot: Option<PeerSnapshot>,
    /// The state of a round that failed. Part of it may have been sent, so it is delivered before any later state.
    refused: Option<PeerSnapshot>,
    reminded_at: Duration,
}

impl Dispatcher {
    pub fn new(subscription: Subscription) -> Self {
        Self { subscription, ..Self::default() }
    }

    /// `push` sends one notification, and returns whether the host accepted it.
    pub async fn round<Accepted: Future<Output = bool>>(
        &mut self,
        news: PeerSnapshot,
        now: Duration,
        mut push: impl FnMut(Push) -> Accepted,
    ) {
        for news in self.refused.take().into_iter().chain([news]) {
            let reminds = now >= self.reminded_at + REMIND_EVERY;
            for due in self.due(&news, reminds) {
                if !push(due).await {
                    self.refused = Some(news);
                    return;
                }
            }
            if reminds || self.snapshot.as_ref().is_none_or(|known| known.unread.is_empty()) {
                self.reminded_at = now;
            }
            self.snapshot = Some(news);
        }
    }

    fn due(&self, news: &PeerSnapshot, reminds: bool) -> Vec<Push> {
        let nothing = PeerSnapshot::default();
        let mut due = Vec::new();
        let known = self.snapshot.as_ref().unwrap_or(&nothing);
        let mut add = |topic: Topic, data: Value| {
            if self.subscription.topics.contains(&topic) {
                due.push(Push { topic, data });
            }
        };
        for (topic, here, there) in [(Topic::Joined, news, known), (Topic::Left, known, news)] {
            for peer in here.peers.values() {
                if !there.peers.contains_key(&peer.peer) {
                    add(topic, json!(peer));
                }
            }
        }
        for (from, id) in news.unread.iter().filter(|message| reminds || !known.unread.contains(message)) {
            add(Topic::Arrived, json!({"from": from, "id": id}));
        }
        for (id, &length) in &news.negotiations {
            let last_reported =
                known.negotiations.get(id).copied().unwrap_or(if self.snapshot.is_some() { 0 } else { length - 1 });
            for seq in last_reported + 1..=length {
                add(Topic::Appended, json!({"negotiation": id, "seq": seq}));
            }
        }
        let scopes = &self.subscription.scopes;
        for (topic, here, there) in [(Topic::Unblocked, known, news), (Topic::Blocked, news, known)] {
            for (peer, blockage @ BlockedNotice { scope, reason, needs }) in &here.blockages {
                if there.blockages.get(peer) != Some(blockage) && (scopes.is_empty() || scopes.contains(scope)) {
                    add(topic, json!({"peer": peer, "scope": scope, "reason": reason, "needs": needs}));
                }
            }
        }
        due
    }
}

#[cfg(test)]
mod tests {
    use abide_peers::Peer;
    use strum::VariantArray;

    use super::{Topic::*, *};

    fn busy() -> PeerSnapshot {
        let blocked =
            |scope: &str| (scope.into(), BlockedNotice { scope: scope.into(), reason: "r".into(), needs: "n".into() });
        PeerSnapshot {
            peers: [("b".into(), Peer { peer: "b".into(), agent: None, name: None, can_sign: true })].into(),
            blockages: ["deploy", "person"].map(blocked).into(),
            unread: vec![("b".into(), "1".into())],
            negotiations: [("n".into(), 2)].into(),
        }
    }

    fn of_all() -> Dispatcher {
        Dispatcher::new(Subscription { topics: Topic::VARIANTS.iter().copied().collect(), scopes: [].into() })
    }

    /// Returns what was pushed to a client that accepts only `accepted` notifications.
    async fn round(dispatcher: &mut Dispatcher, news: PeerSnapshot, seconds: u64, accepted: usize) -> Vec<Topic> {
        let mut pushed = Vec::new();
        let push = |push: Push| {
            pushed.push(push.topic);
            std::future::ready(pushed.len() <= accepted)
        };
        dispatcher.round(news, Duration::from_secs(seconds), push).await;
        pushed
    }

    #[tokio::test]
    async fn a_refused_push_comes_again_in_the_next_round() {
        let all = [Joined, Arrived, Appended, Appended, Blocked, Blocked];
        for accepted in 0..all.len() {
            let mut dispatcher = of_all();
            assert_eq!(round(&mut dispatcher, PeerSnapshot::default(), 0, 0).await, []);
            assert_eq!(round(&mut dispatcher, busy(), 1, accepted).await, all[..=accepted]);
            assert_eq!(round(&mut dispatcher, busy(), 2, 9).await, all);
            assert_eq!(round(&mut dispatcher, busy(), 3, 9).await, []);
            assert_eq!(round(&mut dispatcher, PeerSnapshot::default(), 4, 9).await, [Left, Unblocked, Unblocked]);
        }
    }

    #[tokio::test]
    async fn what_a_refused_round_has_told_is_taken_back_when_it_no_longer_holds() {
        let mut dispatcher = Dispatcher::new(Subscription { topics: [Joined, Left].into(), scopes: [].into() });
        assert_eq!(round(&mut dispatcher, busy(), 0, 0).await, [Joined]);
        assert_eq!(round(&mut dispatcher, PeerSnapshot::default(), 1, 9).await, [Joined, Left]);
    }

    #[tokio::test]
    async fn an_inbox_left_unread_is_announced_again() {
        let mut dispatcher = of_all();
        round(&mut dispatcher, busy(), 100, 9).await;
        for (seconds, expected) in [(129, &[][..]), (130, &[Arrived]), (131, &[]), (160, &[Arrived])] {
            assert_eq!(round(&mut dispatcher, busy(), seconds, 9).await, expected, "{seconds}");
        }
    }

    #[tokio::test]
    async fn a_client_hears_only_of_its_topics_and_scopes() {
        let mut dispatcher =
            Dispatcher::new(Subscription { topics: [Blocked, Appended].into(), scopes: ["deploy".into()].into() });
        assert_eq!(round(&mut dispatcher, busy(), 0, 9).await, [Appended, Blocked]);
    }
}
