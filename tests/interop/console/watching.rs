//! A run's page while the run goes on, and pages with much on them.

use std::time::Instant;

use abide_tests::{Gate, Play};
use serde_json::{Value, json};

use super::{Fixture, charge};
use crate::browser::Browser;

const SHOWN: &str = "[...document.querySelectorAll('#entries > li')].map(entry => Number(entry.dataset.seq))";

fn lookup(n: u64) -> Play {
    Play::call("lookup", json!({"n": n}))
}

#[tokio::test(flavor = "multi_thread")]
async fn text_streams_and_a_restart_of_the_worker_loses_no_event() {
    let gate = Gate::default();
    let reply = Play::Pause("It is **nearly** ", gate.clone(), "done.");
    let fixture = Fixture::playing([Play::Call(vec![charge(1)]), lookup(2), lookup(3), reply]).await;
    let (held, run) = (fixture.tools.hold("lookup"), fixture.start(&["support", "go"]).await);
    let mut browser = Browser::signed_in(&fixture, Some(&run)).await;
    browser.evaluate("window.unreloaded = true");
    fixture.abide(&["approve", &fixture.approvals(&run).await[0]]).await.exits(0);
    browser.sees("#entries", "ada approved");

    held.reached().await;
    fixture.kill_worker().await;
    browser.sees("#offline", "The worker does not answer");
    fixture.abide(&["up"]).await.exits(0);
    // Streamed text is not replayed, so the page has to follow the run again before the model speaks.
    fixture.abide(&["steer", &run, "go on"]).await.exits(0);
    browser.sees("#entries", "ada steers");
    held.open();
    browser.sees("#draft strong", "nearly");
    gate.open();
    browser.sees("#entries", "The run has ended: completed");
    browser.sees("#state", "completed");
    assert_eq!(browser.texts("#timeline .prose"), ["It is nearly done.\n"]);
    assert_eq!(browser.evaluate("window.unreloaded"), true);

    let streamed = browser.evaluate(SHOWN);
    let results = fixture.logged(&run, "result", "seq").await;
    assert!(results.len() == 3 && results.iter().all(|seq| streamed.as_array().unwrap().contains(seq)));
    browser.open(&format!("/runs/{run}"));
    assert_eq!(browser.evaluate(SHOWN), streamed);

    let ui = fixture.json(0, &["status"]).await["temporal_ui"].clone();
    let history = format!("{}/namespaces/default/workflows/{run}", ui.as_str().unwrap());
    assert_eq!(browser.evaluate("document.getElementById('history').href"), history);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_run_is_paused_steered_resumed_and_cancelled() {
    let fixture = Fixture::playing([lookup(1), Play::Call(vec![charge(1)])]).await;
    let (held, run) = (fixture.tools.hold("lookup"), fixture.start(&["support", "go"]).await);
    let mut browser = Browser::signed_in(&fixture, Some(&run)).await;
    held.reached().await;
    browser.click("#pause");
    browser.sees("#state", "paused");
    held.open();
    browser.fill("#steer textarea", "be brief");
    browser.click("#steer button");
    browser.sees("#entries .bubble", "be brief");
    assert_eq!(fixture.model.asked().len(), 1);

    browser.click("#resume");
    browser.sees(".card h2", "Charge order 1");
    assert!(fixture.model.last().body.to_string().contains("be brief"));
    browser.click("#cancel");
    browser.click("text=Cancel the run");
    browser.sees("#state", "cancelled");
    assert_eq!(fixture.json(0, &["show", &run]).await["state"], "cancelled");
    assert!(fixture.tools.charges().is_empty() && browser.texts(".card").is_empty());
}

/// It prints how long the pages took.
#[tokio::test(flavor = "multi_thread")]
async fn a_long_run_and_a_full_inbox_come_a_page_at_a_time() {
    let fixture = Fixture::playing([lookup(1), Play::Call((1..=50).map(charge).collect())]).await;
    let mut runs = Vec::new();
    for _ in 0..20 {
        runs.push(fixture.start(&["support", "go"]).await);
    }
    for run in &runs {
        fixture.approvals(run).await;
    }
    let mut browser = Browser::signed_in(&fixture, None).await;
    let open = |browser: &mut Browser, path: &str| {
        let began = Instant::now();
        browser.open(path);
        println!("{path} opens in {:.2?}", began.elapsed());
    };
    open(&mut browser, "/");
    browser.sees("nav .count", "1,000");
    assert_eq!(browser.texts("article").len(), 25);
    browser.click("#next-page");
    browser.sees("#pager", "First");
    assert_eq!(browser.texts("article").len(), 25);
    open(&mut browser, "/?newest=true&mine=true&tool=charge");
    assert_eq!(browser.texts("article").len(), 25);
    browser.fill("input[name=tool]", "lookup");
    browser.click("#inbox-filters button");
    browser.sees("#empty", "Nothing on this page");

    // The events of one step, 10,000 times over.
    let (run, events) = (&runs[0], fixture.events(&runs[0]).await);
    let seq = |kind: &str| events.iter().find(|event| event["type"] == kind).unwrap()["seq"].as_i64().unwrap();
    let (first, last) = (seq("assistant_message"), seq("result"));
    let (each, before) = (last - first + 1, events.len() as i64);
    let copy = "WITH RECURSIVE steps (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM steps WHERE n < 9999)
                INSERT INTO events SELECT run_id, $4 + n * ($3 - $2 + 1) + seq - $2 + 1, at, kind, content
                FROM steps, events WHERE run_id = $1 AND seq BETWEEN $2 AND $3";
    let (mut database, total) = (fixture.database().await, before + 10_000 * each);
    sqlx::query(copy).bind(run).bind(first).bind(last).bind(before).execute(&mut database).await.unwrap();
    sqlx::query("UPDATE runs SET events = $1 WHERE id = $2")
        .bind(total)
        .bind(run)
        .execute(&mut database)
        .await
        .unwrap();

    open(&mut browser, &format!("/runs/{run}"));
    let shown = |browser: &mut Browser| -> Vec<i64> {
        browser.evaluate(SHOWN).as_array().unwrap().iter().filter_map(Value::as_i64).collect()
    };
    let latest = shown(&mut browser);
    assert!(latest.len() <= 200 && latest.last() == Some(&total), "{latest:?}");
    browser.click("#earlier");
    browser.sees("#latest", "Later events");
    let earlier = shown(&mut browser);
    assert!((1..=each).contains(&(latest[0] - earlier.last().unwrap())), "{earlier:?} {latest:?}");
}
