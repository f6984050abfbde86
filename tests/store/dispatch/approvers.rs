//! Rules for approvers at the gate, whatever the use cases have or have not told the store.

use abide_documents::Document;
use abide_proto::{actor::Actor, approvers::ApprovalChange, run::Approval};
use serde_json::from_value;

use super::*;

impl Fixture {
    /// Applies the server `shop` with this rule for `charge`, after the run has begun.
    async fn apply_rule(&self, mut rule: Value) {
        rule["tool_name"] = "charge".into();
        let spec = json!({"http": {"url": "http://shop.example"}, "pinned_tool_approvals": [rule]});
        let document = json!({"kind": "McpServer", "metadata": {"name": "shop", "slug": "shop"}, "spec": spec});
        let document: Document = from_value(document).unwrap();
        self.store.apply("o", vec![(document, "/".into())], "ada").await.unwrap();
    }

    async fn gated_approval(&self) -> Approval {
        assert!(matches!(self.dispatch().await.unwrap(), DispatchOutcome::Progress(CallProgress::Gated(_))));
        self.store.run(self.call.run).await.unwrap().waiting.approvals.remove(0)
    }

    async fn approve_as(&self, name: &str, approval: &Approval) -> Result<(), Error> {
        self.store.decide(approval, ApprovalDecision { by: &Actor::staff(name), ..approved() }).await.map(drop)
    }

    async fn changes(&self) -> Vec<ApprovalChange> {
        let events = self.store.events(self.call.run, 0).await.unwrap();
        let change = |kind| if let EventKind::ApprovalUpdated { change, .. } = kind { Some(change) } else { None };
        events.into_iter().filter_map(|event| change(event.kind)).collect()
    }
}

#[tokio::test]
async fn a_rule_from_after_the_start_stops_a_call_that_was_free_or_approved() {
    for approve_all in [true, false] {
        let fixture = Fixture::new(approve_all).await;
        if !approve_all {
            let for_all = ApprovalDecision { grants_blanket_approval: true, ..approved() };
            fixture.store.decide(&fixture.gated_approval().await, for_all).await.unwrap();
        }
        fixture.apply_rule(json!({"quorum": 2, "exclude_requester": true})).await;
        let approval = fixture.gated_approval().await;
        assert!(matches!(fixture.approve_as("ada", &approval).await, Err(Error::Denied(_))));
        for _ in 0..2 {
            fixture.approve_as("bob", &approval).await.unwrap();
        }

        // Taking the rule out does not weaken what waits.
        fixture.apply_rule(json!({})).await;
        assert_eq!(fixture.gated_approval().await.progress.unwrap().approved_by, ["bob"]);
        assert_eq!(fixture.server.calls(), 0);
        fixture.approve_as("cy", &approval).await.unwrap();
        fixture.dispatch().await.unwrap();
        assert_eq!(fixture.server.calls(), 1);
    }
}

#[tokio::test]
async fn a_reminder_comes_once_and_a_requester_from_later_loses_their_vote() {
    let fixture = Fixture::new(true).await;
    fixture.apply_rule(json!({"quorum": 2, "exclude_requester": true, "remind_after": "1ms"})).await;
    let approval = fixture.gated_approval().await;
    fixture.approve_as("bob", &approval).await.unwrap();
    let has_reminded = async || {
        fixture.store.review_due_tallies().await.unwrap();
        fixture.changes().await.contains(&ApprovalChange::Reminded)
    };
    eventually("the reminder", has_reminded).await;
    fixture.store.review_due_tallies().await.unwrap();
    assert_eq!(fixture.changes().await, [ApprovalChange::Asked, ApprovalChange::Approved, ApprovalChange::Reminded]);

    fixture.store.steer(fixture.call.run, "Make it quick.".into(), "bob").await.unwrap();
    fixture.store.review_due_tallies().await.unwrap();
    assert!(fixture.gated_approval().await.progress.unwrap().approved_by.is_empty());
    fixture.approve_as("cy", &approval).await.unwrap();
    assert_eq!(fixture.gated_approval().await.progress.unwrap().approved_by, ["cy"]);
}
