//! What an erasure takes out of the rows that belong to no session, and how often retention sweeps.

use std::{collections::BTreeSet, time::Duration};

use abide_store_tests::{TestHome, plain_run};
use serde_json::json;

const RESOURCE: &str =
    "INSERT INTO resources (id, org, kind, slug, version, secrets) VALUES ('r', 'o', 'Any', 'r', 1, '')";

#[tokio::test]
async fn the_audit_log_loses_an_end_users_id_and_no_other() {
    let home = TestHome::new().await;
    let store = home.store().await;
    let subject = |name: &str| format!("approved by {name}, end-user:anna; needs 1 (not from: {name}); by {name}");
    for org in ["o", "other"] {
        store.audit(org, "end-user:ann", None, "Decide", &subject("end-user:ann")).await.unwrap();
    }
    store.erase_end_user("o", "ann").await.unwrap();
    for (org, id) in [("o", store.pseudonym("o", "ann")), ("other", "ann".into())] {
        let entry = store.audit_log(org, None, 1).await.unwrap().remove(0);
        let name = format!("end-user:{id}");
        assert_eq!((entry.subject, entry.who), (subject(&name), name));
    }
}

#[tokio::test]
async fn a_senders_arrivals_become_digests_once_even_without_their_runs() {
    let home = TestHome::new().await;
    let store = home.store().await;
    let run = store.create_run(plain_run("o"), Default::default()).await.unwrap();
    store.terminate(run, "ada").await.unwrap();
    let mut database = home.database().await;
    sqlx::query(RESOURCE).execute(&mut database).await.unwrap();
    for (id, sender, started) in
        [("a", "111", run.to_string()), ("b", "111", "gone".into()), ("c", "222", "gone".into())]
    {
        let insert = sqlx::query("INSERT INTO arrivals VALUES ('r', $1, $2, 0, $3)");
        insert.bind(id).bind(sender).bind(started).execute(&mut database).await.unwrap();
    }

    store.erase_sender_addresses("o", "111").await.unwrap();
    assert!(store.erase_sessions("o", &[store.run(run).await.unwrap().session]).await.unwrap());
    let select = sqlx::query_as::<_, (String, String)>("SELECT id, sender FROM arrivals");
    let erased = |id| (store.erased_key("r", id).to_string(), String::new());
    let left = BTreeSet::from_iter(select.fetch_all(&mut database).await.unwrap());
    assert_eq!(left, [erased("a"), erased("b"), ("c".into(), "222".into())].into());
}

#[tokio::test]
async fn a_refused_delivery_keeps_its_reason_only_if_it_is_another_customers() {
    let home = TestHome::new().await;
    let store = home.store().await;
    let mut database = home.database().await;
    sqlx::query(RESOURCE).execute(&mut database).await.unwrap();
    for (id, metadata) in
        [("nobody", json!({})), ("other", json!({"customer": "8"})), ("theirs", json!({"customer": "7"}))]
    {
        let delivery =
            json!({"at": "2027-01-01T00:00:00Z", "outcome": "refused", "reason": "Quoted", "metadata": metadata});
        let insert = sqlx::query("INSERT INTO trigger_deliveries VALUES ('r', 'refused', $1, 0, $2)");
        insert.bind(id).bind(delivery.to_string()).execute(&mut database).await.unwrap();
    }

    store.erase_listed_deliveries("o", &BTreeSet::new(), &[("customer".into(), "7".into())].into()).await.unwrap();
    let select = sqlx::query_as::<_, (String, String)>("SELECT id, delivery FROM trigger_deliveries ORDER BY id");
    let left = select.fetch_all(&mut database).await.unwrap();
    let left: Vec<_> = left.iter().map(|(id, delivery)| (id.as_str(), delivery.contains("Quoted"))).collect();
    assert_eq!(left, [("nobody", false), ("other", true)]);
}

#[tokio::test]
async fn each_organisations_sweep_and_that_of_the_content_are_claimed_once_in_an_interval() {
    let home = TestHome::new().await;
    let store = home.store().await;
    for is_first in [true, false] {
        for org in [Some("o"), Some("other"), None] {
            assert_eq!(store.claim_retention_sweep(org, Duration::from_secs(3600)).await.unwrap(), is_first);
        }
    }
}
