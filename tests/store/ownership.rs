//! Tokens of staff and of end users, whose a run is, and which runs a token reaches.

use std::time::Duration;

use abide_proto::{access::Permission, id::RunId};
use abide_rules::plan::{Frozen, RunSpec};
use abide_store::{Error, Findable, NewRun, NewToken, Parent, Reach, RunLinks, Store};
use abide_store_tests::TestHome;

async fn start(store: &Store, agent: &str, by: &str, links: RunLinks) -> RunId {
    let agent = Frozen {
        slug: agent.into(),
        version: 1,
        origin: "/".into(),
        package: None,
        plugin: None,
        spec: Default::default(),
    };
    store.create_run(NewRun::plain("o", RunSpec::of(agent), "hi", by), links).await.unwrap()
}

fn child_of(run: RunId) -> RunLinks {
    RunLinks { parent: Some(Parent { run, key: "k".into(), task: None, is_sub_agent: false }), ..Default::default() }
}

fn staff(person: &str, email: Option<&str>) -> NewToken {
    let permissions = [Permission::Run].into();
    NewToken { org: "o".into(), person: person.into(), email: email.map(Into::into), permissions, ..Default::default() }
}

fn end_user(id: &str, lifetime: Duration) -> NewToken {
    NewToken { org: "o".into(), person: id.into(), end_user: true, lifetime: Some(lifetime), ..Default::default() }
}

#[tokio::test]
async fn a_limited_token_finds_only_the_trees_within_its_reach() {
    let home = TestHome::new().await;
    let store = home.store().await;
    let anns = start(&store, "support", "end-user:ann", RunLinks::default()).await;
    let child = start(&store, "billing", "the agent support", child_of(anns)).await;
    let bobs = start(&store, "support", "end-user:bob", RunLinks::default()).await;
    let namesakes = start(&store, "billing", "ann", RunLinks::default()).await;

    let support = Reach { owner: None, agents: Some(["support".into()].into()) };
    let ann = Reach { owner: Some("end-user:ann".into()), ..support.clone() };
    for (reach, expected) in [(&ann, vec![anns]), (&support, vec![anns, child, bobs])] {
        for run in [anns, child, bobs, namesakes] {
            let session = store.run(run).await.unwrap().session.to_string();
            for (what, id) in [(Findable::Run, run.to_string()), (Findable::Session, session)] {
                match store.find_within("o", reach, what, &id[..30]).await {
                    Ok(found) => assert!(found == id && expected.contains(&run), "{reach:?} {what:?}"),
                    Err(error) => assert!(matches!(error, Error::NotFound(_)) && !expected.contains(&run), "{error}"),
                }
                assert!(store.find_within("elsewhere", reach, what, &id).await.is_err());
            }
        }
    }
    assert_eq!(store.ownership(child).await.unwrap().end_user(), Some("ann"));
    assert_eq!(store.ownership(namesakes).await.unwrap().end_user(), None);
}

#[tokio::test]
async fn whoever_starts_or_steers_any_run_of_a_tree_is_its_requester_and_that_of_a_detached_run() {
    let home = TestHome::new().await;
    let store = home.store().await;
    let root = start(&store, "support", "ada", RunLinks::default()).await;
    let child = start(&store, "billing", "the agent support", child_of(root)).await;
    for _ in 0..2 {
        store.steer(child, "More.".into(), "bob").await.unwrap();
    }
    let links = RunLinks { detached_from: Some(child), ..Default::default() };
    let detached = start(&store, "billing", "the workflow x", links).await;
    for run in [root, child, detached] {
        let mut requesters = store.requesters(run).await.unwrap();
        requesters.sort();
        assert_eq!(requesters, ["ada", "bob"]);
    }
}

#[tokio::test]
async fn a_later_run_of_a_session_has_the_requesters_of_the_earlier_ones() {
    let home = TestHome::new().await;
    let store = home.store().await;
    let first = start(&store, "support", "ada", RunLinks::default()).await;
    let session = Some(store.run(first).await.unwrap().session);
    let second = start(&store, "support", "bob", RunLinks { session, ..Default::default() }).await;
    store.steer(first, "More.".into(), "cy").await.unwrap();
    for (run, expected) in [(first, &["ada", "cy"][..]), (second, &["ada", "bob", "cy"])] {
        let mut requesters = store.requesters(run).await.unwrap();
        requesters.sort();
        assert_eq!(requesters, expected);
    }
}

#[tokio::test]
async fn tokens_that_share_an_id_or_an_email_are_one_persons() {
    let home = TestHome::new().await;
    let store = home.store().await;
    for grant in [staff("ada", None), staff("ada", Some("a@x")), staff("u7", Some("a@x")), staff("bob", Some("b@x"))] {
        store.create_token(grant).await.unwrap();
    }
    assert_eq!(store.other_names("o", "ada").await.unwrap(), ["a@x".to_owned(), "u7".to_owned()].into());
    assert_eq!(store.other_names("elsewhere", "ada").await.unwrap(), [].into());
}

#[tokio::test]
async fn end_users_tokens_leave_nothing_behind_and_end_with_their_maker() {
    let home = TestHome::new().await;
    let store = home.store().await;
    let hour = Duration::from_secs(3600);
    let (backend, _) = store.create_token(NewToken { lifetime: Some(hour), ..staff("backend", None) }).await.unwrap();
    let (expired, _) = store.create_token(end_user("ann", Duration::ZERO)).await.unwrap();
    let made_with = Some(backend.id.clone());
    let (token, secret) = store.create_token(NewToken { made_with, ..end_user("ann", hour * 2) }).await.unwrap();
    assert!(store.token_by_id("o", &expired.id).await.is_err());
    assert!(store.is_revoked_or_expired(&expired.id).await.unwrap());
    assert_eq!(token.expires_at, backend.expires_at);
    assert_eq!(store.token(&secret).await.unwrap(), Some(token));

    let first = store.token_page("o", None, 1).await.unwrap().remove(0);
    let rest = store.token_page("o", Some((first.created_at, first.id.clone())), 9).await.unwrap();
    assert!(matches!(&rest[..], [second] if second.id != first.id));

    store.revoke_token("o", &backend.id).await.unwrap();
    assert_eq!(store.token(&secret).await.unwrap(), None);

    for _ in 0..3 {
        store.audit_end_user_tokens("o", "backend", Some(&backend.id)).await.unwrap();
        store.audit_end_user_tokens("o", "ada", None).await.unwrap();
    }
    assert_eq!(store.audit_log("o", None, 9).await.unwrap().len(), 2);
}
