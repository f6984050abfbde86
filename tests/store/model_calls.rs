//! Claims on model calls: who may make a call, and what a call costs whose worker is lost.

use abide_contract::TaskStep;
use abide_proto::{
    id::{HostId, StepId},
    run::Usage,
};
use abide_rules::{
    plan::{Frozen, RunSpec},
    spending::ModelUsage,
};
use abide_store::{
    ModelCall,
    ModelCallClaim::{Granted, HeldElsewhere},
    NewRun, NewStep, SaveOutcome, Store, TaskChange,
};
use abide_store_tests::TestHome;

const PROMPT: Usage = Usage { input_tokens: 100, cost_micros: Some(3), ..abide_rules::run_limits::NO_USAGE };

fn of_model(usage: Usage) -> ModelUsage {
    ModelUsage::new("acme/large", usage)
}

async fn first_call(store: &Store) -> ModelCall {
    let spec = Default::default();
    let agent = Frozen { slug: "clerk".into(), version: 1, origin: "/".into(), package: None, plugin: None, spec };
    let run = store.create_run(NewRun::plain("o", RunSpec::of(agent), "hi", "ada"), Default::default()).await.unwrap();
    ModelCall::Step(StepId { run, ordinal: 1 })
}

fn reply(call: ModelCall) -> NewStep {
    NewStep {
        id: StepId { run: call.run(), ordinal: 1 },
        model: String::new(),
        notice: None,
        warns_of_budget: false,
        announces: Vec::new(),
        steered_to: 0,
        mail: Vec::new(),
        schema_violation: None,
        stop: None,
        parts: Vec::new(),
        usage: PROMPT,
        request: None,
        faulty: false,
        calls: Vec::new(),
        warning: None,
    }
}

async fn live_worker(store: &Store) -> HostId {
    let host = store.new_host().await.unwrap();
    store.renew_lease(host, &[]).await.unwrap();
    host
}

#[tokio::test]
async fn one_worker_has_a_call_until_it_releases_it() {
    let home = TestHome::new().await;
    let store = home.store().await;
    let call = first_call(&store).await;
    let workers = [live_worker(&store).await, live_worker(&store).await];
    let claim = async |worker| store.claim_model_call(call, worker, &of_model(PROMPT)).await.unwrap();

    let (holder, other) = match tokio::join!(claim(workers[0]), claim(workers[1])) {
        (Granted, HeldElsewhere) => (workers[0], workers[1]),
        (HeldElsewhere, Granted) => (workers[1], workers[0]),
        claims => panic!("{claims:?}"),
    };
    assert_eq!(claim(holder).await, Granted);
    store.release_model_call(call, other).await.unwrap();
    assert!(store.is_model_call_under_way(call).await.unwrap());

    store.release_model_call(call, holder).await.unwrap();
    assert!(!store.is_model_call_under_way(call).await.unwrap());
    assert_eq!(claim(other).await, Granted);
    assert_eq!(store.run(call.run()).await.unwrap().usage.input_tokens, 0);
}

#[tokio::test]
async fn a_call_whose_reply_is_stored_is_not_taken_over_once_its_worker_has_stopped() {
    let home = TestHome::new().await;
    let store = home.store().await;
    let call = first_call(&store).await;
    let holder = live_worker(&store).await;
    assert_eq!(store.claim_model_call(call, holder, &of_model(PROMPT)).await.unwrap(), Granted);
    store.save_step(reply(call)).await.unwrap();
    sqlx::query("UPDATE model_calls SET claimed_at = 0").execute(&mut home.database().await).await.unwrap();
    store.retire_host(holder).await.unwrap();

    let latecomer = live_worker(&store).await;
    assert_eq!(store.claim_model_call(call, latecomer, &of_model(PROMPT)).await.unwrap(), HeldElsewhere);
    assert!(!store.is_model_call_under_way(call).await.unwrap());
    assert_eq!(store.run(call.run()).await.unwrap().usage, PROMPT);
}

#[tokio::test]
async fn a_lost_call_costs_its_estimated_prompt_until_its_worker_reports_the_real_count() {
    let home = TestHome::new().await;
    let store = home.store().await;
    let call = first_call(&store).await;
    let suspended = live_worker(&store).await;
    let successor = live_worker(&store).await;
    let claim = async |worker| store.claim_model_call(call, worker, &of_model(PROMPT)).await.unwrap();
    let usage = async || store.run(call.run()).await.unwrap().usage;

    assert_eq!(claim(suspended).await, Granted);
    sqlx::query("UPDATE model_calls SET claimed_at = 0").execute(&mut home.database().await).await.unwrap();
    store.renew_lease(suspended, &[]).await.unwrap();
    assert_eq!(claim(successor).await, HeldElsewhere);
    store.retire_host(suspended).await.unwrap();
    assert_eq!(claim(successor).await, Granted);
    assert_eq!(usage().await, PROMPT);

    let real =
        Usage { input_tokens: 80, output_tokens: 10, cost_micros: Some(2), cached_tokens: 50, cache_write_tokens: 20 };
    store.add_usage(call.run(), &of_model(real)).await.unwrap();
    store.release_model_call(call, suspended).await.unwrap();
    for worker in [suspended, suspended, successor] {
        store.refund_lost_model_call(call, worker).await.unwrap();
    }
    assert_eq!(usage().await, real);
    assert_eq!(claim(suspended).await, HeldElsewhere);
}

#[tokio::test]
async fn a_suspended_worker_keeps_its_call_until_its_process_ends_or_it_has_been_silent_for_too_long() {
    let home = TestHome::new().await;
    let store = home.store().await;
    let call = first_call(&store).await;
    let suspended = live_worker(&store).await;
    let successor = live_worker(&store).await;
    let presence = store.show_presence(suspended);
    assert_eq!(store.claim_model_call(call, suspended, &of_model(PROMPT)).await.unwrap(), Granted);
    let mut database = home.database().await;
    sqlx::query("UPDATE model_calls SET claimed_at = 0").execute(&mut database).await.unwrap();
    let lease_ran_out_lately = "UPDATE hosts SET lease_until = (SELECT now FROM clock) - 1";
    let until_under_way_is = async |expected| {
        while store.is_model_call_under_way(call).await.unwrap() != expected {
            tokio::task::yield_now().await;
        }
    };

    sqlx::query(lease_ran_out_lately).execute(&mut database).await.unwrap();
    until_under_way_is(true).await;
    assert_eq!(store.claim_model_call(call, successor, &of_model(PROMPT)).await.unwrap(), HeldElsewhere);

    sqlx::query("UPDATE hosts SET lease_until = lease_until - 30000").execute(&mut database).await.unwrap();
    assert!(!store.is_model_call_under_way(call).await.unwrap());

    sqlx::query(lease_ran_out_lately).execute(&mut database).await.unwrap();
    drop(presence);
    let dropped = std::time::Instant::now();
    until_under_way_is(false).await;
    assert!(dropped.elapsed().as_secs() < 20, "the claim has lasted as long as a suspended worker's");
    assert_eq!(store.claim_model_call(call, successor, &of_model(PROMPT)).await.unwrap(), Granted);
}

#[tokio::test]
async fn the_end_of_a_run_charges_the_estimate_of_a_call_that_nobody_has_taken_over() {
    let home = TestHome::new().await;
    let store = home.store().await;
    let call = first_call(&store).await;
    let run = call.run();
    let holder = live_worker(&store).await;
    let usage = async || store.run(run).await.unwrap().usage;
    let unanswered = ModelCall::Step(StepId { run, ordinal: 2 });
    let answered_elsewhere = ModelCall::Step(StepId { run, ordinal: 3 });
    for claimed in [call, unanswered, answered_elsewhere] {
        assert_eq!(store.claim_model_call(claimed, holder, &of_model(PROMPT)).await.unwrap(), Granted);
    }
    store.save_claimed_step(reply(call), None, Some(holder)).await.unwrap();
    store.settle_model_call(answered_elsewhere, holder).await.unwrap();

    store.terminate(run, "ada").await.unwrap();
    assert_eq!(usage().await, PROMPT + PROMPT);
    store.refund_lost_model_call(unanswered, holder).await.unwrap();
    assert_eq!(usage().await, PROMPT);
}

#[tokio::test]
async fn a_worker_can_tell_its_own_stored_reply_from_another_workers() {
    let home = TestHome::new().await;
    let store = home.store().await;
    let call = first_call(&store).await;
    let suspended = live_worker(&store).await;
    let successor = live_worker(&store).await;
    let is_settled = async |worker| store.is_model_call_settled(call, worker).await.unwrap();
    assert_eq!(store.claim_model_call(call, suspended, &of_model(PROMPT)).await.unwrap(), Granted);
    sqlx::query("UPDATE model_calls SET claimed_at = 0").execute(&mut home.database().await).await.unwrap();
    store.retire_host(suspended).await.unwrap();
    assert_eq!(is_settled(successor).await, None);
    assert_eq!(store.claim_model_call(call, successor, &of_model(PROMPT)).await.unwrap(), Granted);

    store.save_claimed_step(reply(call), None, Some(successor)).await.unwrap();
    assert_eq!((is_settled(suspended).await, is_settled(successor).await), (Some(false), Some(true)));
    store.save_claimed_step(reply(call), None, Some(suspended)).await.unwrap();
    assert_eq!(is_settled(suspended).await, Some(true));
}

#[tokio::test]
async fn a_task_settles_its_claim_only_by_saving_its_reply() {
    let home = TestHome::new().await;
    let store = home.store().await;
    let holder = live_worker(&store).await;
    for saves_reply in [true, false] {
        let run = first_call(&store).await.run();
        let step = TaskStep { run, task: run.root_task(), node: 0, place: None, round: 0, report: None };
        let call = ModelCall::Task { run, task: step.task, revision: 0 };
        assert_eq!(store.claim_model_call(call, holder, &of_model(PROMPT)).await.unwrap(), Granted);
        let without_reply = TaskChange { checkpoint: "{}".into(), ..TaskChange::default() };
        let with_reply =
            TaskChange { usage: vec![of_model(PROMPT)], claim_holder: Some(holder), ..without_reply.clone() };
        let first = if saves_reply { with_reply.clone() } else { without_reply };
        assert!(store.save_task(&step, 0, first).await.unwrap() == SaveOutcome::Done);
        assert!(store.save_task(&step, 0, with_reply).await.unwrap() == SaveOutcome::Stale);
        assert_eq!(store.is_model_call_settled(call, holder).await.unwrap(), Some(saves_reply));

        // The run is charged either the reply or the estimate.
        store.terminate(run, "ada").await.unwrap();
        assert_eq!(store.run(run).await.unwrap().usage, PROMPT);
    }
}
