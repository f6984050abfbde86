//! Each kind of wait, settled on its card.

use abide_tests::Play;
use serde_json::json;

use super::{Fixture, charge, write};
use crate::browser::Browser;

#[tokio::test(flavor = "multi_thread")]
async fn calls_are_edited_rejected_and_decided_elsewhere_while_the_page_stays() {
    let fixture = Fixture::playing([Play::Call([1, 2, 3, 4].map(charge).into())]).await;
    let mut browser = Browser::signed_in(&fixture, None).await;
    browser.evaluate("window.unreloaded = true");
    browser.sees("#empty", "Nothing waits for you");
    let run = fixture.start(&["support", "go"]).await;
    let approvals = fixture.approvals(&run).await;
    let card = |place: usize, part: &str| format!("#approval-{} >> {part}", approvals[place]);

    browser.click(&card(0, "summary"));
    browser.fill(&card(0, "[name=arguments]"), r#"{"n": 10"#);
    browser.click(&card(0, "text=Approve as edited"));
    browser.sees("#refused", "JSON");
    browser.fill(&card(0, "[name=arguments]"), r#"{"n": 10}"#);
    // What has been typed stays, though the page changes around it.
    fixture.abide(&["skip", &approvals[2]]).await.exits(0);
    browser.sees(".count", "3");
    browser.click(&card(0, "text=Approve as edited"));
    browser.sees(".count", "2");

    browser.click(&card(1, "summary"));
    browser.fill(&card(1, "[name=comment]"), "paid already");
    browser.click(&card(1, "button:text('Reject')"));
    browser.sees(".count", "1");

    // The focus has moved to the next card. Its run and its arguments come before its form.
    browser.sees(&format!("#approval-{}:focus button:not([aria-disabled])", approvals[3]), "Approve");
    for key in ["Tab", "Tab", "Tab", "Tab", "Enter"] {
        browser.ask(json!(["press", key]));
    }
    browser.sees("#empty", "Nothing waits for you");
    fixture.completed(&run).await;
    assert_eq!(fixture.tools.charges(), [10, 4]);
    assert!(fixture.model.last().results[1].contains("paid already"));
    assert_eq!(browser.evaluate("window.unreloaded"), true);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_diff_is_decided_file_by_file() {
    let fixture = Fixture::playing([Play::Call(vec![write("a.txt", "one\nzwei\n"), write("b.txt", "new\n")])]).await;
    let edited = fixture.write("project/a.txt", "one\ntwo\n");
    let run = fixture.start(&["coder", "go", "--workspace", "project"]).await;
    let mut browser = Browser::signed_in(&fixture, None).await;
    browser.click("text=Review the changes");
    browser.sees("#file-1", "b.txt");
    assert_eq!(browser.texts("#file-0 :is(.removed, .added) td:last-child"), ["-two", "+zwei"]);

    browser.click("#file-1 button:text('Approve')");
    browser.sees("#file-1 .badge", "approved");
    browser.click("#file-0 button:text('Reject')");
    browser.sees("#file-0 .badge", "rejected");
    fixture.completed(&run).await;
    let files = [&edited, &edited.with_file_name("b.txt")].map(|file| std::fs::read_to_string(file).unwrap());
    assert_eq!(files, ["one\ntwo\n", "new\n"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_form_is_answered_and_an_unknown_outcome_resolved() {
    let fixture = Fixture::playing([Play::call("book", json!({"n": 1})), Play::Call(vec![charge(1)])]).await;
    fixture.tools.fail("charge", &[502]);
    let run = fixture.start(&["support", "go", "--approve-all"]).await;
    let mut browser = Browser::signed_in(&fixture, Some(&run)).await;
    browser.click("label:has-text('aisle')");
    browser.click("fieldset:has-text('meal') label:has-text('Yes')");
    browser.fill("input[type=number]", "2");
    browser.click("button:text('Answer')");

    browser.sees(".card h2", "Did shop/charge take effect?");
    browser.click("text=It happened");
    browser.sees("#state", "completed");
    let answer: serde_json::Value = fixture.model.last().results[0].parse().unwrap();
    assert_eq!(answer["content"], json!({"seat": "aisle", "bags": 2, "meal": true}));
    let resolution = &fixture.json(0, &["operations", "--all"]).await[0]["resolution"];
    assert_eq!((resolution, fixture.tools.charges()), (&json!({"happened": true, "by": "ada"}), vec![1]));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_abandoned_edit_is_not_approved_after_going_back() {
    let fixture = Fixture::playing([Play::Call(vec![charge(1), charge(2)])]).await;
    let run = fixture.start(&["support", "go"]).await;
    let approvals = fixture.approvals(&run).await;
    let mut browser = Browser::signed_in(&fixture, None).await;
    browser.click("article summary");
    browser.fill("[name=arguments]", r#"{"n": 99}"#);
    browser.click("[name=all]");
    browser.click("article header a");
    browser.sees("h1", "support");
    browser.ask(json!(["back"]));
    browser.click("button[value=approved]");
    browser.sees(".count", "1");
    fixture.abide(&["reject", &approvals[1]]).await.exits(0);
    fixture.completed(&run).await;
    assert_eq!(fixture.tools.charges(), [1]);

    // A link that is followed without a sign-in leads to its run after one.
    browser.click("text=Sign out");
    browser.sees("h1", "Sign in");
    assert_eq!(browser.ask(json!(["open", format!("{}/runs/{run}", browser.address)])), 401);
    browser.fill("[name=token]", &fixture.token("default", "bo", "read").await);
    browser.click("button");
    browser.sees("#state", "completed");
}

#[tokio::test(flavor = "multi_thread")]
async fn deciding_on_all_files_says_what_that_covers_and_shows_a_conflict() {
    let long = "line\n".repeat(700);
    let files = (10..37).map(|n| write(&format!("{n}.txt"), if n == 11 { &long } else { "new\n" }));
    let fixture = Fixture::playing([Play::Call(files.collect())]).await;
    fixture.write("project/README", "");
    let run =
        fixture.json(3, &["run", "coder", "go", "--workspace", "project"]).await["id"].as_str().unwrap().to_owned();
    let edited = fixture.write("project/10.txt", "mine\n");
    let mut browser = Browser::signed_in(&fixture, Some(&run)).await;
    browser.click("text=Review the changes");
    browser.click("#file-0 button:text('Reject')");
    browser.sees("#the-rest h2", "26 files");
    browser.sees("#elsewhere", "2 files");
    browser.sees("#clipped", "left out");
    browser.click("text=Approve all");

    browser.click("#conflicts-below >> text=10.txt");
    browser.sees(".pager", "All files");
    browser.click("button:text('Keep')");
    browser.sees("#file-0 .badge", "kept");
    fixture.completed(&run).await;
    assert_eq!(std::fs::read_to_string(edited).unwrap(), "mine\n");
}
