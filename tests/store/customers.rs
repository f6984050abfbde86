//! Finding a customer's runs, summing what they have cost, and the budgets that runs share.

use abide_contract::RunEnding;
use abide_proto::{
    actor::END_USER_KEY,
    failure::Code,
    id::RunId,
    placeholders::Values,
    run::Usage,
    run_limits::{Period, SpendingCap},
};
use abide_rules::{
    run_limits::NO_USAGE,
    spending::{Grouping, MetadataValue, ModelUsage},
    tags::Tag,
};
use abide_store::{Error, Fork, Parent, Recovery, RunFilter, RunLinks, SpendingQuery, Store, today};
use abide_store_tests::{TestHome, plain_run};
use futures::future::join_all;

const ORG: &str = "o";

fn pairs(pairs: &[(&str, &str)]) -> Values {
    pairs.iter().map(|(key, value)| ((*key).into(), (*value).into())).collect()
}

fn of_customer(id: &str) -> RunLinks {
    RunLinks { session_metadata: pairs(&[("customer", id)]), ..Default::default() }
}

fn child_of(run: RunId) -> RunLinks {
    RunLinks { parent: Some(Parent { run, key: "k".into(), task: None, is_sub_agent: false }), ..Default::default() }
}

async fn try_start(store: &Store, agent: &str, links: RunLinks) -> Result<RunId, Error> {
    let mut run = plain_run(ORG);
    run.run_spec.agent.slug = agent.into();
    store.create_run(run, links).await
}

async fn start(store: &Store, agent: &str, links: RunLinks) -> RunId {
    try_start(store, agent, links).await.unwrap()
}

async fn spend(store: &Store, run: RunId, input_tokens: u64, cost_micros: Option<u64>) {
    let model = if cost_micros.is_some() { "acme/priced" } else { "acme/unpriced" };
    store.add_usage(run, &ModelUsage::new(model, Usage { input_tokens, cost_micros, ..NO_USAGE })).await.unwrap();
}

async fn end(store: &Store, run: RunId, ending: RunEnding) {
    store.close(store.incarnation(run).await.unwrap(), ending).await.unwrap();
}

async fn set_budgets(store: &Store, budgets: &str) {
    let yaml = format!("{{kind: Organization, metadata: {{name: {ORG}}}, spec: {{budgets: [{budgets}]}}}}");
    let mut reading = abide_documents::read("org.yaml", yaml.as_bytes());
    assert!(reading.errors.is_empty(), "{:#?}", reading.errors);
    store.apply(ORG, vec![(reading.documents.remove(0).document, String::new())], "ada").await.unwrap();
}

/// Returns the ids in their own order, since runs of one millisecond have no other.
async fn listed(store: &Store, filter: RunFilter) -> Vec<RunId> {
    sorted(store.runs(ORG, RunFilter { limit: 100, ..filter }).await.unwrap().iter().map(|run| run.id))
}

fn sorted(ids: impl IntoIterator<Item = RunId>) -> Vec<RunId> {
    let mut ids = Vec::from_iter(ids);
    ids.sort();
    ids
}

/// Returns a line for each row: its name, its runs, its known cost, and its tokens without a price.
async fn report(store: &Store, by: &str) -> Vec<String> {
    let days = today().yesterday().unwrap()..=today();
    let query =
        SpendingQuery { days, grouping: Grouping::parse(&[by.into()]).unwrap(), agent: None, tag: Tag::organization() };
    let mut lines = Vec::new();
    for (key, totals) in store.spending(ORG, &query).await.unwrap().rows {
        let value = match key.value {
            MetadataValue::Known(value) => value,
            MetadataValue::Erased => "erased".into(),
            MetadataValue::Absent => key.agent + &key.model,
        };
        lines.push(format!("{value}: {} {:?} {}", totals.runs, totals.known_cost_micros(), totals.unpriced_tokens));
    }
    lines
}

async fn may_call_model(store: &Store, run: RunId) -> bool {
    store.shared_budgets(run).await.unwrap().require_room(NO_USAGE).is_ok()
}

#[tokio::test]
async fn children_forks_and_detached_runs_are_found_under_their_customer() {
    let home = TestHome::new().await;
    let store = home.store().await;
    let root = start(&store, "clerk", of_customer("7")).await;
    let other = start(&store, "clerk", of_customer("8")).await;
    store.create_run(plain_run("elsewhere"), of_customer("7")).await.unwrap();
    let child = start(&store, "critic", child_of(root)).await;
    let detached = start(&store, "mailer", RunLinks { detached_from: Some(child), ..Default::default() }).await;
    sqlx::query("UPDATE runs SET position = 1").execute(&mut home.database().await).await.unwrap();
    let fork =
        start(&store, "clerk", RunLinks { fork: Some(Fork { of: root, step: None }), ..Default::default() }).await;
    end(&store, other, RunEnding::Failed(Code::LoopDetected)).await;

    let seven = || RunFilter { metadata: pairs(&[("customer", "7")]), ..Default::default() };
    assert_eq!(listed(&store, seven()).await, sorted([root, fork, detached]));
    assert_eq!(listed(&store, RunFilter { children: true, ..seven() }).await, sorted([root, child, fork, detached]));
    assert_eq!(listed(&store, RunFilter { agent: Some("critic".into()), ..seven() }).await, [child]);
    assert_eq!(listed(&store, RunFilter { reason: Some(Code::LoopDetected), ..seven() }).await, []);
    assert_eq!(listed(&store, RunFilter { reason: Some(Code::LoopDetected), ..Default::default() }).await, [other]);
    assert_eq!(listed(&store, RunFilter { metadata: pairs(&[("customer", "9")]), ..Default::default() }).await, []);
    assert_eq!(store.sessions_with_metadata(ORG, &seven().metadata).await.unwrap().len(), 4);

    let began = store.run(root).await.unwrap().created_at;
    assert_eq!(listed(&store, RunFilter { until: Some(began), ..seven() }).await, []);
    assert_eq!(listed(&store, RunFilter { since: Some(began), ..seven() }).await.len(), 3);
    for metadata in [seven().metadata, Values::new()] {
        let filter =
            |after, limit| RunFilter { metadata: metadata.clone(), children: true, after, limit, ..Default::default() };
        let mut paged = Vec::new();
        let mut after = None;
        while let Some(run) = store.runs(ORG, filter(after, 1)).await.unwrap().pop() {
            after = Some((run.created_at, run.id));
            paged.push(run);
        }
        assert_eq!(paged, store.runs(ORG, filter(None, 100)).await.unwrap());
    }
}

#[tokio::test]
async fn usage_counts_under_its_own_agent_and_an_unpriced_call_hides_no_cost() {
    let home = TestHome::new().await;
    let store = home.store().await;
    let metadata = pairs(&[("customer", "7"), ("email", "ann@example.com")]);
    let root = start(&store, "clerk", RunLinks { session_metadata: metadata, ..Default::default() }).await;
    let child = start(&store, "critic", child_of(root)).await;
    let nobodys = start(&store, "clerk", RunLinks::default()).await;
    spend(&store, root, 10, Some(1_000_000)).await;
    spend(&store, root, 10, Some(330_000)).await;
    spend(&store, child, 55, None).await;
    spend(&store, nobodys, 1, Some(5)).await;

    assert_eq!(report(&store, "agent").await, ["clerk: 2 Some(1330005) 0", "critic: 1 None 55"]);
    assert_eq!(report(&store, "model").await, ["acme/priced: 2 Some(1330005) 0", "acme/unpriced: 1 None 55"]);
    let by_customer = ["7: 2 Some(1330000) 55", ": 1 Some(5) 0"];
    assert_eq!(report(&store, "customer").await, by_customer);

    let seven = pairs(&[("customer", "7")]);
    store.erase_tags(ORG, &seven).await.unwrap();
    assert_eq!(report(&store, "customer").await, by_customer, "its runs are still there");
    sqlx::query("DELETE FROM run_tags").execute(&mut home.database().await).await.unwrap();
    store.erase_tags(ORG, &seven).await.unwrap();
    for key in ["customer", "email"] {
        assert_eq!(report(&store, key).await, ["erased: 2 Some(1330000) 55", ": 1 Some(5) 0"]);
    }
}

#[tokio::test]
async fn runs_of_an_earlier_release_are_found_and_summed_once() {
    let home = TestHome::new().await;
    let store = home.store().await;
    let root = start(&store, "clerk", of_customer("7")).await;
    let child = start(&store, "critic", child_of(root)).await;
    let compaction = ModelUsage::new("acme/priced", Usage { input_tokens: 10, cost_micros: Some(133), ..NO_USAGE });
    store.compact(root, 1, "summary".into(), &compaction).await.unwrap();
    let failed = start(&store, "clerk", RunLinks::default()).await;
    end(&store, failed, RunEnding::Failed(Code::LoopDetected)).await;
    let downgrade = "DELETE FROM usage_totals; DELETE FROM run_tags; DELETE FROM tags;
                     UPDATE runs SET is_tagged = FALSE, has_own_usage = FALSE, reason_code = NULL";
    sqlx::raw_sql(downgrade).execute(&mut home.database().await).await.unwrap();
    spend(&store, child, 55, None).await;

    for _ in 0..2 {
        assert_eq!(report(&store, "agent").await, ["clerk: 1 Some(133) 0", "critic: 1 None 55"]);
    }
    spend(&store, root, 1, Some(7)).await;
    assert_eq!(report(&store, "customer").await, ["7: 2 Some(140) 55"]);
    assert_eq!(listed(&store, RunFilter { reason: Some(Code::LoopDetected), ..Default::default() }).await, [failed]);
}

#[tokio::test]
async fn each_budget_stops_only_the_runs_that_it_covers() {
    let home = TestHome::new().await;
    let store = home.store().await;
    let seven = start(&store, "clerk", of_customer("7")).await;
    let child = start(&store, "critic", child_of(seven)).await;
    let eight = start(&store, "clerk", of_customer("8")).await;
    let other = start(&store, "mailer", RunLinks::default()).await;
    spend(&store, child, 100, Some(1_000_000)).await;

    for (budget, expected) in [
        ("{for_each: customer, period: month, max_cost_usd: 1}", [false, false, true, true]),
        ("{agent: clerk, period: day, max_total_tokens: 100}", [false, false, false, true]),
        ("{agent: critic, period: day, max_total_tokens: 100}", [true, false, true, true]),
        ("{period: day, max_cost_usd: 1}", [false; 4]),
        ("{period: day, max_cost_usd: 1.01}", [true; 4]),
    ] {
        set_budgets(&store, budget).await;
        assert_eq!(
            join_all([seven, child, eight, other].map(|run| may_call_model(&store, run))).await,
            expected,
            "{budget}"
        );
    }

    set_budgets(&store, "{period: day, max_total_tokens: 100}, {for_each: customer, period: month, max_cost_usd: 2}")
        .await;
    let statuses = store.budget_statuses(ORG).await.unwrap();
    let shown: Vec<_> =
        statuses.iter().map(|status| (status.tag.value.as_str(), status.percent_used(), status.live_runs)).collect();
    assert_eq!(shown, [("", 100, 3), ("7", 50, 1), ("8", 0, 1)]);
    let a_day_passes = "UPDATE usage_totals SET period = period - 1 WHERE period > 19700101";
    sqlx::query(a_day_passes).execute(&mut home.database().await).await.unwrap();
    assert!(may_call_model(&store, seven).await);
}

#[tokio::test]
async fn calls_that_reach_80_percent_only_together_bring_a_warning() {
    let home = TestHome::new().await;
    let store = home.store().await;
    set_budgets(&store, "{period: day, max_total_tokens: 100}").await;
    let first = start(&store, "clerk", RunLinks::default()).await;
    let second = start(&store, "clerk", RunLinks::default()).await;
    let before_calls = store.shared_budgets(first).await.unwrap();
    for (run, is_warned) in [(first, false), (second, true)] {
        spend(&store, run, 40, None).await;
        store.warn_of_shared_budgets(run, &before_calls, NO_USAGE).await;
        assert_eq!(store.shared_budgets(run).await.unwrap().was_warned, is_warned);
    }
}

#[tokio::test]
async fn a_store_serves_before_older_runs_are_tagged_and_a_new_budget_covers_them() {
    let home = TestHome::new().await;
    let older = start(&home.store().await, "clerk", of_customer("7")).await;
    let downgrade = "DELETE FROM run_tags; DELETE FROM tags; UPDATE runs SET is_tagged = FALSE";
    sqlx::raw_sql(downgrade).execute(&mut home.database().await).await.unwrap();

    let store = home.store().await;
    spend(&store, older, 100, None).await;
    assert_eq!(listed(&store, RunFilter::default()).await, [older]);
    assert_eq!(store.tag_id(ORG, &Tag::organization()).await.unwrap(), None);
    set_budgets(&store, "{for_each: customer, period: month, max_total_tokens: 100}").await;
    assert!(!may_call_model(&store, older).await);
}

#[tokio::test]
async fn an_end_users_budget_counts_all_of_their_runs() {
    let home = TestHome::new().await;
    let store = home.store().await;
    let of_user = |id| RunLinks {
        session_metadata: pairs(&[(END_USER_KEY, id)]),
        end_user_budget: Some(SpendingCap { period: Period::Day, max_cost_micros: None, max_total_tokens: Some(100) }),
        ..Default::default()
    };
    let first = start(&store, "clerk", of_user("ann")).await;
    spend(&store, first, 100, None).await;
    let second = start(&store, "clerk", of_user("ann")).await;
    let child = start(&store, "critic", child_of(second)).await;
    let detached = start(&store, "mailer", RunLinks { detached_from: Some(child), ..Default::default() }).await;
    let bobs = start(&store, "clerk", of_user("bob")).await;
    let allowed = join_all([second, child, detached, bobs].map(|run| may_call_model(&store, run))).await;
    assert_eq!(allowed, [false, false, false, true]);
}

#[tokio::test(flavor = "multi_thread")]
async fn starts_side_by_side_keep_to_the_cap_and_their_usage_adds_up() {
    let home = TestHome::new().await;
    let store = home.store().await;
    set_budgets(&store, "{for_each: customer, max_live_runs: 3}, {max_live_runs: 100}").await;
    let customers = ["7", "8"].into_iter().cycle().take(20);
    let mut runs = Vec::new();
    for started in join_all(customers.map(|id| try_start(&store, "clerk", of_customer(id)))).await {
        match started {
            Ok(run) => runs.push(run),
            Err(error) => assert!(matches!(error, Error::TooManyRuns(_)), "{error}"),
        }
    }
    assert_eq!(runs.len(), 6);
    join_all(runs.iter().cycle().take(60).map(|run| spend(&store, *run, 1, Some(1)))).await;
    assert_eq!(report(&store, "customer").await, ["7: 3 Some(30) 0", "8: 3 Some(30) 0"]);

    start(&store, "critic", child_of(runs[1])).await;
    let failed = listed(&store, RunFilter { metadata: pairs(&[("customer", "7")]), ..Default::default() }).await[0];
    end(&store, failed, RunEnding::Failed(Code::BudgetExceeded)).await;
    let successor = start(&store, "clerk", of_customer("7")).await;
    let recover = || {
        let run = plain_run(ORG);
        store.recover(
            failed,
            Recovery { run_spec: run.run_spec, variables: run.variables, notify: run.notify, by: run.by },
        )
    };
    assert!(matches!(recover().await, Err(Error::TooManyRuns(_))));
    end(&store, successor, RunEnding::Cancelled).await;
    recover().await.unwrap();
}
