//! The inbox's pages, filters and index, and the queue of approvals' messages.

use std::time::Duration;

use abide_contract::TaskStep;
use abide_dsl::approver_rule::ApproverRule;
use abide_proto::{
    actor::{Actor, Staff},
    id::{ApprovalId, Digest},
    run::{Approval, PolicySource},
};
use abide_rules::{
    approval::{ApprovalDecision, ApprovalRequest},
    tasks::TaskState,
};
use abide_store::{InboxQuery, PostOutcome, RunLinks, Store, TaskChange};
use abide_store_tests::{TestHome, approved, plain_run};
use serde_json::json;

/// Starts a run of ada's, and has it wait for the approval of one call.
async fn ask(store: &Store, agent: &str, tool: &str, customer: &str, rules: Vec<ApproverRule>) -> Approval {
    let mut new = plain_run("o");
    new.run_spec.agent.slug = agent.into();
    let links = RunLinks { session_metadata: [("customer".into(), customer.into())].into(), ..RunLinks::default() };
    let run = store.create_run(new, links).await.unwrap();
    let step = TaskStep { run, task: run.root_task(), node: 0, place: None, round: 1, report: None };
    let revision = store.task_row(run, step.task).await.unwrap().revision;
    let change = TaskChange { state: TaskState::Open, checkpoint: "{}".into(), ..TaskChange::default() };
    store.save_task(&step, revision, change).await.unwrap();
    let call = store.open_call(&step, ("shop", tool), &json!({}), false).await.unwrap().unwrap();
    let request = ApprovalRequest {
        binding: Digest::of_bytes(b""),
        fingerprint: Digest::of_bytes(b""),
        source: PolicySource::Pinned,
        message: "May it?".into(),
        rules,
    };
    let id = store.ask(call, &request).await.unwrap().unwrap();
    store.find_approval("o", &id.to_string()).await.unwrap()
}

/// Reads all pages, two items at a time.
async fn listed(store: &Store, query: InboxQuery) -> Vec<ApprovalId> {
    let mut query = InboxQuery { limit: 2, ..query };
    let mut ids = Vec::new();
    loop {
        let page = store.inbox("o", &query).await.unwrap();
        assert!(page.waiting.len() <= 2);
        ids.extend(page.waiting.approvals.iter().map(|approval| approval.id));
        if page.next.is_none() {
            return ids;
        }
        query.after = page.next;
    }
}

fn ids_in_order<'a>(approvals: impl IntoIterator<Item = &'a Approval>) -> Vec<ApprovalId> {
    let mut approvals = Vec::from_iter(approvals);
    approvals.sort_by_key(|approval| (approval.asked_at, approval.id.to_string()));
    approvals.into_iter().map(|approval| approval.id).collect()
}

fn of_customer(customer: &str) -> InboxQuery {
    InboxQuery { metadata: [("customer".into(), customer.into())].into(), ..InboxQuery::default() }
}

#[tokio::test]
async fn pages_go_both_ways_and_every_filter_narrows_them() {
    let home = TestHome::new().await;
    let store = home.store().await;
    let mut all = Vec::new();
    for n in 0..8 {
        let customer = ["7", "8"][n / 4];
        all.push(ask(&store, ["clerk", "sales"][n % 2], ["refund", "mail"][n / 2 % 2], customer, Vec::new()).await);
    }
    let those = |indices: &[usize]| ids_in_order(indices.iter().map(|index| &all[*index]));
    let mut newest_first = listed(&store, InboxQuery { newest_first: true, ..InboxQuery::default() }).await;
    newest_first.reverse();
    assert_eq!(newest_first, ids_in_order(&all));
    let cases = [
        (InboxQuery::default(), ids_in_order(&all)),
        (InboxQuery { agent: Some("sales".into()), ..InboxQuery::default() }, those(&[1, 3, 5, 7])),
        (InboxQuery { tool: Some("shop/mail".into()), ..InboxQuery::default() }, those(&[2, 3, 6, 7])),
        (InboxQuery { agent: Some("clerk".into()), tool: Some("mail".into()), ..of_customer("8") }, those(&[6])),
        (InboxQuery { allowed_agents: Some(["clerk".into(), "x".into()].into()), ..of_customer("7") }, those(&[0, 2])),
        (of_customer("9"), Vec::new()),
    ];
    for (query, expected) in cases {
        assert_eq!(listed(&store, query.clone()).await, expected, "{query:?}");
    }
    assert_eq!(store.inbox_size("other", None).await.unwrap(), 0);
    assert_eq!(store.inbox_size("o", Some(["sales".into()].into())).await.unwrap(), 4);

    // A decision on the first page moves nothing past the cursor.
    let first = store.inbox("o", &InboxQuery { limit: 3, ..InboxQuery::default() }).await.unwrap();
    store.decide(&first.waiting.approvals[0], approved()).await.unwrap();
    assert_eq!(
        listed(&store, InboxQuery { after: first.next, ..InboxQuery::default() }).await,
        ids_in_order(&all)[3..]
    );
    assert_eq!(store.inbox_size("o", None).await.unwrap(), 7);
}

#[tokio::test]
async fn mine_is_what_my_approval_would_still_count_for() {
    let home = TestHome::new().await;
    let store = home.store().await;
    let approvers = Some(["ada", "bob", "group:finance"].map(String::from).into());
    let rule = ApproverRule { approvers, quorum: Some(2), exclude_requester: true, ..ApproverRule::default() };
    let ruled = ask(&store, "clerk", "refund", "7", vec![rule]).await;
    let plain = ask(&store, "clerk", "mail", "7", Vec::new()).await;
    let bob = Actor::staff("bob");
    let in_finance = Actor::Staff(Staff { name: "cy".into(), groups: ["finance".into()].into(), ..Staff::default() });
    let of =
        async |actor: &Actor| listed(&store, InboxQuery { decider: Some(actor.clone()), ..Default::default() }).await;

    assert_eq!(of(&bob).await, ids_in_order([&ruled, &plain]));
    store.decide(&ruled, ApprovalDecision { by: &bob, ..approved() }).await.unwrap();
    for actor in [bob, Actor::staff("ada"), Actor::staff("dan")] {
        assert_eq!(of(&actor).await, [plain.id], "{actor:?}");
    }
    assert_eq!(of(&in_finance).await, ids_in_order([&ruled, &plain]));
}

#[tokio::test]
async fn what_an_earlier_version_has_opened_or_closed_is_indexed() {
    let home = TestHome::new().await;
    let store = home.store().await;
    let opened = ask(&store, "clerk", "refund", "7", Vec::new()).await;
    let closed = ask(&store, "clerk", "refund", "8", Vec::new()).await;
    let mut database = home.database().await;
    let forget = sqlx::query("DELETE FROM inbox_index WHERE wait_id = $1").bind(opened.id.to_string());
    forget.execute(&mut database).await.unwrap();
    let close = sqlx::query("UPDATE approvals SET decision = 'skipped' WHERE id = $1").bind(closed.id.to_string());
    close.execute(&mut database).await.unwrap();
    assert_eq!(listed(&store, InboxQuery::default()).await, []);

    store.repair_inbox().await.unwrap();
    assert_eq!(listed(&store, of_customer("7")).await, [opened.id]);
    assert_eq!(store.inbox_size("o", None).await.unwrap(), 1);
}

#[tokio::test]
async fn a_page_reads_only_part_of_a_large_inbox() {
    let home = TestHome::new().await;
    let store = home.store().await;
    let refund = ask(&store, "clerk", "refund", "7", Vec::new()).await;
    ask(&store, "sales", "mail", "8", Vec::new()).await;
    let queries = [
        InboxQuery::default(),
        InboxQuery { newest_first: true, ..of_customer("7") },
        InboxQuery { decider: Some(Actor::staff("bob")), ..InboxQuery::default() },
        // Each of these two finds half of the items, and no item meets both.
        InboxQuery { tool: Some("mail".into()), ..of_customer("7") },
    ];

    let copy = "WITH RECURSIVE copies (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM copies WHERE n + 1 < 2100)
                INSERT INTO inbox_index SELECT org, key, '1' || CAST(n AS TEXT) || position, wait_id, kind, run_id
                FROM copies, inbox_index WHERE position < '1'";
    sqlx::query(copy).execute(&mut home.database().await).await.unwrap();
    assert_eq!(store.inbox_size("o", None).await.unwrap(), 1001);
    for query in &queries {
        let page = store.inbox("o", &InboxQuery { limit: 25, ..query.clone() }).await.unwrap();
        assert!(page.next.is_some() && page.waiting.len() == if query.tool.is_some() { 0 } else { 25 });
    }
    let patient = InboxQuery { limit: 25, search_time: Duration::from_secs(600), ..queries[3].clone() };
    assert_eq!(store.inbox("o", &patient).await.unwrap().next, None);
    assert_eq!(
        store.inbox("o", &InboxQuery { limit: 1, ..of_customer("7") }).await.unwrap().waiting.approvals,
        [refund]
    );
}

#[tokio::test]
async fn a_change_during_a_send_has_the_message_updated_again() {
    let home = TestHome::new().await;
    let store = home.store().await;
    let approval = ask(&store, "clerk", "refund", "7", Vec::new()).await;
    assert!(store.channels_with_due_posts().await.unwrap().is_empty());
    let insert = sqlx::query("INSERT INTO approval_posts (approval_id, channel_id, due_at) VALUES ($1, 'c', 0)");
    insert.bind(approval.id.to_string()).execute(&mut home.database().await).await.unwrap();
    let take = async |lease| store.take_approval_post("c", Duration::from_secs(lease)).await.unwrap();

    // The first sender dies, and its lease runs out.
    assert!(take(0).await.is_some());
    let post = take(60).await.unwrap();
    store.decide(&approval, approved()).await.unwrap();
    assert!(take(60).await.is_none());
    store.save_posted_message(&post, "C1", "1.1").await.unwrap();
    store.put_approval_post_back(&post, PostOutcome::UpToDate).await.unwrap();

    let update = take(60).await.unwrap();
    assert_eq!(update.ts.as_deref(), Some("1.1"));
    store.put_approval_post_back(&update, PostOutcome::UpToDate).await.unwrap();
    assert!(store.channels_with_due_posts().await.unwrap().is_empty());
}
