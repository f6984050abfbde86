//! Users' own logins, and the logins that wait for a browser.

use abide_dispatch::{
    LoginNeeded, LoginWait,
    mcp_store::{LoginKey, LoginOwner, LoginStore, ServerKey},
};
use abide_rules::plan::{Frozen, RunSpec};
use abide_store::{NewRun, Parent, RunLinks};
use abide_store_tests::TestHome;
use serde_json::json;

fn shop() -> ServerKey {
    ServerKey { org: "o".into(), slug: "shop".into() }
}

fn login_of(user: &str) -> LoginKey {
    LoginKey { server: shop(), owner: LoginOwner::User(user.into()) }
}

fn new_run() -> NewRun {
    let spec = Default::default();
    let agent = Frozen { slug: "clerk".into(), version: 1, origin: "/".into(), package: None, plugin: None, spec };
    NewRun::plain("o", RunSpec::of(agent), "hi", "ada")
}

#[tokio::test]
async fn a_login_answers_only_its_own_user_and_stays_removed() {
    let home = TestHome::new().await;
    let store = home.store().await;
    let mut questions = Vec::new();
    for owner in [login_of("ada").owner, login_of("bob").owner, LoginOwner::Organisation] {
        let run = store.create_run(new_run(), RunLinks::default()).await.unwrap();
        let needed = LoginNeeded { message: "Log in.".into(), version: 0, owner };
        let Ok(LoginWait::Open(question)) = store.await_login(run, "shop", &needed).await else { panic!("no wait") };
        questions.push(question);
    }
    let ada = login_of("ada");
    store.save_login(&ada, &json!("first"), "ada").await.unwrap();
    for (question, is_answered) in questions.into_iter().zip([true, false, false]) {
        assert_eq!(store.answer_to(question).await.unwrap().is_some(), is_answered);
    }
    assert_eq!(store.login(&login_of("bob")).await.unwrap().login, None);
    assert_eq!(store.own_logins("o", "ada").await.unwrap()[0].server, "shop");

    assert!(store.claim_refresh(&ada, 1).await.unwrap());
    assert!(store.remove_own_login(&shop(), "ada").await.unwrap());
    store.end_refresh(&ada, 1, Some(&json!("renewed"))).await.unwrap();
    assert_eq!(store.login(&ada).await.unwrap().login, None);
    assert!(store.own_logins("o", "ada").await.unwrap().is_empty());
}

#[tokio::test]
async fn a_person_has_one_pending_login_for_a_server_and_it_is_taken_once() {
    let home = TestHome::new().await;
    let store = home.store().await;
    for (person, state) in [("ada", "first"), ("bob", "second"), ("ada", "third")] {
        store.save_pending_login(&shop(), person, state, &person).await.unwrap();
    }
    for (state, expected) in [("first", None), ("second", Some("bob")), ("third", Some("ada")), ("third", None)] {
        assert_eq!(store.take_pending_login::<String>(state).await.unwrap().as_deref(), expected);
    }
}

#[tokio::test]
async fn a_child_has_its_parents_logins_unless_somebody_else_has_steered_the_parent() {
    let home = TestHome::new().await;
    let store = home.store().await;
    let links = RunLinks { login_user: Some("ada".into()), ..RunLinks::default() };
    let run = store.create_run(new_run(), links).await.unwrap();
    for (steerer, expected) in [("ada", Some("ada")), ("bob", None)] {
        store.steer(run, "Go on.".into(), steerer).await.unwrap();
        let parent = Some(Parent { run, key: steerer.into(), task: None, is_sub_agent: false });
        let child = store.create_run(new_run(), RunLinks { parent, ..RunLinks::default() }).await.unwrap();
        assert_eq!(store.run_context(child).await.unwrap().login_user.as_deref(), expected);
    }
}
