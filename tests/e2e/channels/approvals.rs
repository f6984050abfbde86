//! Approving in Slack, and a channel's run that waits for staff.

use abide_tests::{Posting, Tools};
use serde_json::{Value, json};

use crate::{clinic::Clinic, shop::PRIVATE};

const WAITING: &str = "A colleague is on it.";
const PEOPLE: &str = "U1: ada, U2: bob, U3: Cy, U4: dan";
const SECRET: &str = "a-s3cr3t-of-the-agent";

/// The channel `team` waits for staff, and posts to `#refunds`. A charge of over 100 needs two of three people.
async fn clinic_with_approvals(tools: &Tools) -> Clinic {
    let clinic = Clinic::new().await;
    let server = format!(
        "  mcp_server_usages: [shop]
---
kind: McpServer
metadata: {{name: shop}}
spec:
  http: {{url: '{}'}}
  pinned_tool_approvals:
    - {{tool_name: charge, when: '.n > 100', approvers: [ada, bob, cy], quorum: 2, exclude_requester: true}}
    - {{tool_name: charge, when: '.n == 7', approvers: [bob, cy], remind_after: 1s}}",
        tools.url
    );
    for person in ["ada", "cy", "dan"] {
        clinic.token("default", person, "approve").await;
    }
    clinic.apply(&(Clinic::yaml() + &server)).await;
    clinic.apply(&channels(&clinic, PEOPLE)).await;
    clinic
}

fn channels(clinic: &Clinic, people: &str) -> String {
    let approvals = format!("approvals: {{conversation: '#refunds', agents: ['*'], people: {{{people}}}}}");
    let settings = format!("app_ref: apps, wait_for_staff: true, waiting_message: {WAITING}, slack: {{{approvals}, ");
    clinic.messenger.yaml("receptionist").replace("slack: {", &settings)
}

fn click(message: &Value, label: &str, user: &str) -> Posting {
    Posting::slack_click(message, label, user).expect("it has that button")
}

#[tokio::test]
async fn a_senders_run_waits_until_the_right_people_have_clicked() {
    let tools = Tools::start().await;
    let clinic = clinic_with_approvals(&tools).await;
    let slack = &clinic.messenger;
    let url = clinic.webhook("team").await;
    let write = async |number, text: String| {
        let event = json!({"type": "message", "channel_type": "im", "channel": "D1", "user": "U1", "text": text});
        assert_eq!(Posting::slack(Posting::slack_event(number, event), 0).to(&url).await.0, 200);
    };
    write(1, json!([["charge", {"n": 500, "note": "<!channel> ```"}]]).to_string()).await;
    let run = clinic.runs().await[0]["id"].as_str().unwrap().to_owned();
    let message = slack.shown_in_slack(&["CREFUNDS", "<!channel> ```", "needs 2 approvals"]).await;
    assert_eq!(message["text"], "A call of receptionist waits for approval");
    slack.shown_in_slack(&["D1", WAITING]).await;

    let by_cy = click(&message, "Approve", "U3");
    assert_eq!(Posting { body: by_cy.body.replace("U3", "U2"), ..by_cy.clone() }.to(&url).await.0, 401);
    let revoked = clinic.json(0, &["token", "create", "bob", "--permissions", "approve"]).await;
    clinic.abide(&["token", "revoke", revoked["id"].as_str().unwrap()]).await.exits(0);
    clinic.token("default", "bob", "read").await;
    let refusals = [("U1", "have started"), ("U2", "no token"), ("U4", "not among the approvers"), ("U9", "people")];
    for (user, why) in refusals {
        assert_eq!(click(&message, "Approve", user).to(&url).await.0, 200);
        slack.shown_in_slack(&[&format!("\"user\":\"{user}\""), why]).await;
    }
    for _ in 0..2 {
        assert_eq!(by_cy.to(&url).await.0, 200);
    }
    slack.shown_in_slack(&["approved by cy", "needs 1 approval"]).await;
    assert!(tools.received("charge").is_empty());

    write(2, "say Hello again".into()).await;
    clinic.token("default", "bob", "approve").await;
    assert_eq!(click(&message, "Approve", "U2").to(&url).await.0, 200);
    let decided = slack.shown_in_slack(&["Approved by cy, bob"]).await;
    assert!(decided["ts"] == message["ts"] && Posting::slack_click(&decided, "Reject", "U3").is_none());
    slack.shown_in_slack(&["Hello again"]).await;
    clinic.completed(&run).await;
    assert_eq!(tools.received("charge").len(), 1);
    let to_sender = slack.sent().into_iter().filter(|sent| sent["channel"] == "D1").map(|mut sent| sent["text"].take());
    assert_eq!(to_sender.collect::<Vec<_>>(), [WAITING, WAITING, PRIVATE, "Hello again"]);

    let audit = clinic.json(0, &["audit"]).await;
    let clicks = audit.as_array().unwrap().iter().rev().filter(|entry| entry["action"] == "Decide");
    let clicks: Vec<_> = clicks.map(|entry| json!([entry["who"], entry["outcome"]])).collect();
    let denied = ["ada", "bob", "dan", "Slack user U9"].map(|who| json!([who, "denied"]));
    assert_eq!(clicks, [&denied[..], &["cy", "cy", "bob"].map(|who| json!([who, "done"]))].concat());
}

#[tokio::test]
async fn a_message_follows_its_call_and_approves_only_what_it_has_shown() {
    let tools = Tools::start().await;
    let clinic = clinic_with_approvals(&tools).await;
    let slack = &clinic.messenger;
    let url = clinic.webhook("team").await;

    // Only an administrator says who is who, and which secret signs their clicks.
    let deployer = clinic.token("default", "eve", "apply").await;
    let socket = format!("unix:{}", clinic.home().join("run/api.sock").display());
    let as_deployer = [("ABIDE_ADDRESS", socket.as_str()), ("ABIDE_TOKEN", &deployer)];
    let same = channels(&clinic, PEOPLE);
    let other_secret =
        same.replace("SIGNING_SECRET: {is_secret: true, value: ", "SIGNING_SECRET: {is_secret: true, value: x");
    let other_app = same.replace("app_ref: apps, wait", "app_ref: other, wait");
    for changed in [channels(&clinic, "U5: ada"), other_secret, other_app] {
        clinic.write("eve.yaml", changed);
        let refused = clinic.abide_with(&as_deployer, &["apply", "-f", "eve.yaml"]).await;
        assert!(refused.stderr.contains("needs the permission `admin`"), "{}", refused.stderr);
    }
    clinic.write("eve.yaml", same.clone());
    clinic.abide_with(&as_deployer, &["apply", "-f", "eve.yaml"]).await.exits(0);

    // No run is given that secret.
    let reader = "document: {dsl: 1.0.0, namespace: shop, name: reader, version: 1.0.0}
env: {SLACK_SIGNING_SECRET: {is_secret: true}}
do: [{copy: {set: {length: '${ $secrets.SLACK_SIGNING_SECRET | length }'}}}]";
    clinic.apply(reader).await;
    let unread = clinic.abide(&["run", "reader", "--environment", "apps"]).await;
    assert!(unread.stderr.contains("SLACK_SIGNING_SECRET"), "{}", unread.stderr);

    // Slack does not take the first attempt.
    slack.fail(200, json!({"ok": false, "error": "not_in_channel"}));
    let long_call = json!([["charge", {"n": 1, "note": "x".repeat(9000)}]]).to_string();
    let long_run = clinic.start(&["receptionist", &long_call, "--metadata", "customer=7"]).await;
    let long = slack.shown_in_slack(&["too long to be shown"]).await;
    assert!(Posting::slack_click(&long, "Approve", "U3").is_none());
    assert!(json!(clinic.logged(&long_run, "warning", "message").await).to_string().contains("not_in_channel"));
    let mut forged = long.clone();
    forged["blocks"][2]["elements"][0]["action_id"] = "abide_approve".into();
    assert_eq!(click(&forged, "Reject", "U3").to(&url).await.0, 200);
    slack.shown_in_slack(&["did not show"]).await;

    // A workflow's call has a rule that reminds. With a secret in its arguments, it never gets as far as Slack.
    let workflow = "document: {dsl: 1.0.0, namespace: shop, name: billing, version: 1.0.0}
env: {KEY: {is_secret: true}}
do:
- pay: {call: mcp, with: {server: shop, method: tools/call, parameters: {name: charge, arguments: {n: 7, note: '${ .note // $secrets.KEY }'}}}}";
    clinic.apply(workflow).await;
    let key = format!("KEY={SECRET}");
    assert!(clinic.abide(&["run", "billing", "--env", &key]).await.stderr.contains("cannot hold a secret"));
    let run = clinic.start(&["billing", "--env", &key, "--input", "note=monthly"]).await;
    let message = slack.shown_in_slack(&["monthly"]).await;
    assert_eq!(slack.shown_in_slack(&["still waits"]).await["thread_ts"], message["ts"]);

    let inbox = async |flags: &[&str]| clinic.json(0, &[&["inbox"], flags].concat()).await;
    let runs_in =
        |page: &Value| json!(Vec::from_iter(page["approvals"].as_array().unwrap().iter().map(|it| &it["run"])));
    let newest = inbox(&["--newest", "--limit", "1"]).await;
    let older = inbox(&["--newest", "--cursor", newest["next_cursor"].as_str().unwrap()]).await;
    assert_eq!([runs_in(&newest), runs_in(&older)], [json!([run]), json!([long_run])]);
    assert!(older.get("next_cursor").is_none());
    assert_eq!(runs_in(&inbox(&["--agent", "billing", "--tool", "shop/charge"]).await), json!([run]));
    assert_eq!(runs_in(&inbox(&["--metadata", "customer=7"]).await), json!([long_run]));
    assert_eq!(runs_in(&inbox(&["--mine"]).await), json!([long_run]));

    // A signing secret that anybody can read proves nothing.
    clinic.apply(&same.replace("SIGNING_SECRET: {is_secret: true", "SIGNING_SECRET: {is_secret: false")).await;
    assert_eq!(click(&message, "Approve", "U3").to(&url).await.0, 200);
    slack.shown_in_slack(&["clicks count only if"]).await;
    clinic.apply(&same).await;

    // One is decided on the command line, and the other in Slack.
    clinic.abide(&["skip", older["approvals"][0]["id"].as_str().unwrap()]).await.exits(0);
    assert_eq!(slack.shown_in_slack(&["Skipped by"]).await["ts"], long["ts"]);
    assert_eq!(click(&message, "Reject", "U3").to(&url).await.0, 200);
    assert_eq!(slack.shown_in_slack(&["Rejected by cy"]).await["ts"], message["ts"]);
    assert_eq!(click(&message, "Approve", "U1").to(&url).await.0, 200);
    slack.shown_in_slack(&["\"user\":\"U1\"", "had no effect"]).await;
    assert!(tools.charges().is_empty() && !json!(slack.sent()).to_string().contains(SECRET));
}
