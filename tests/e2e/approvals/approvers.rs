//! Rules that say who may approve, as a team meets them with its own tokens.

use std::collections::BTreeMap;

use abide_tests::{Output, eventually};
use serde_json::{Value, json};

use crate::{
    flows::{Flows, text},
    shop::{Shop, Transport, calls, charge},
};

const RULE: &str = "when: '.n > 500', approvers: [ada, bob, 'group:finance'], quorum: 2, exclude_requester: true";

/// People's tokens, by a name of the test's own. `bob` and `bob by email` are one person.
struct Team<'a> {
    shop: &'a Shop,
    address: String,
    tokens: BTreeMap<&'static str, String>,
}

impl<'a> Team<'a> {
    async fn of(shop: &'a Shop) -> Self {
        shop.reconfigure_worker("[api]\nlisten = '127.0.0.1:0'\n").await;
        let address = text(&shop.json(0, &["up"]).await["api_address"]).to_owned();
        let mut tokens = BTreeMap::new();
        for (name, arguments) in [
            ("ada by email", "ada --email ada@example.com --permissions run,approve"),
            ("ada", "ada --permissions run,approve"),
            ("bob", "bob --permissions approve"),
            ("bob by email", "bob --email bob@example.com --permissions approve"),
            ("cy", "cy --groups finance --permissions approve"),
            ("eve", "eve --permissions admin"),
        ] {
            let command: Vec<_> = ["token", "create"].into_iter().chain(arguments.split(' ')).collect();
            tokens.insert(name, shop.abide(&command).await.exits(0).stdout.trim().to_owned());
        }
        Self { shop, address, tokens }
    }

    async fn types(&self, who: &str, command: &[&str]) -> Output {
        self.shop.abide_with(&[("ABIDE_ADDRESS", &self.address), ("ABIDE_TOKEN", &self.tokens[who])], command).await
    }

    async fn starts(&self, who: &str, arguments: &[&str]) -> String {
        self.types(who, &[&["run", "--detach"], arguments].concat()).await.exits(0).stdout.trim().to_owned()
    }

    async fn is_denied(&self, who: &str, command: &[&str], why: &str) {
        let stderr = self.types(who, command).await.stderr;
        assert!(stderr.contains(why), "{who} {command:?}: {stderr}");
    }
}

fn with_rule(shop: &Shop, rule: &str) -> String {
    shop.yaml(Transport::Http).replace("{tool_name: charge, message", &format!("{{tool_name: charge, {rule}, message"))
}

#[tokio::test]
async fn nothing_gets_an_agents_call_past_its_approvers() {
    let shop = Shop::playing([calls([charge(900)])]).await;
    let team = Team::of(&shop).await;
    shop.write("unmeetable.yaml", with_rule(&shop, "approvers: [bob, bob@example.com], quorum: 2"));
    assert!(shop.abide(&["apply", "-f", "unmeetable.yaml"]).await.stderr.contains("nobody could meet"));

    // A rule also holds for a call that waited before it was applied.
    let earlier = team.starts("ada", &["clerk"]).await;
    let (approval, _) = shop.awaited(&earlier, "approvals").await;
    shop.apply(&format!("{}        - {{tool_name: charge, requires_approval: false}}\n", with_rule(&shop, RULE))).await;
    assert_eq!(shop.awaited(&earlier, "approvals").await.1["progress"]["missing"][0]["count"], 2);
    team.is_denied("eve", &["reject", &approval], "not among the approvers").await;
    team.types("bob", &["approve", &approval]).await.exits(0);
    team.types("cy", &["reject", &approval]).await.exits(0);
    shop.completed(&earlier).await;
    assert_eq!(shop.outcomes(&earlier).await, ["rejected"]);

    let run = team.starts("ada by email", &["clerk", "--approve-all"]).await;
    let (approval, _) = shop.awaited(&run, "approvals").await;
    team.is_denied("ada", &["approve", &approval], "started or steered").await;
    team.is_denied("eve", &["approve", &approval, "--args", r#"{"n": 1}"#], "not among the approvers").await;
    team.types("bob", &["approve", &approval, "--all"]).await.exits(0);
    let again = team.types("bob by email", &["approve", &approval]).await.exits(0).stdout;
    let progress = "approved by bob@example.com; needs 1 approval from group:finance";
    assert!(again.contains("still waits") && again.contains(progress), "{again}");
    for command in [&["inbox"][..], &["audit"], &["logs", &run, "--view", "tools"]] {
        let shown = shop.abide(command).await.exits(0).stdout;
        assert!(shown.contains(progress), "{command:?}: {shown}");
    }

    // A request stays hers when somebody else forks it.
    let fork = team.types("eve", &["fork", &run, "--step", "0", "--detach"]).await.exits(0).stdout.trim().to_owned();
    team.is_denied("ada", &["approve", &shop.awaited(&fork, "approvals").await.0], "started or steered").await;

    let edited = team.types("cy", &["approve", &approval, "--args", r#"{"n": 700}"#, "--json"]).await.exits(0).json();
    assert_eq!((&edited["decision"], &edited["progress"]["approved_by"]), (&Value::Null, &json!(["cy"])));
    assert_eq!(edited["message"], "Charge 700");
    team.is_denied("bob", &["approve", &approval], "withdrawn").await;
    shop.kill_worker().await;
    let address = text(&shop.json(0, &["up"]).await["api_address"]).to_owned();
    let team = Team { address, ..team };
    assert!(shop.logged(&run, "captured", "call").await.is_empty());
    team.types("bob", &["approve", text(&edited["id"])]).await.exits(0);
    shop.completed(&run).await;
    assert_eq!(shop.tools.charges(), [700]);
}

#[tokio::test]
async fn a_workflows_call_and_its_question_meet_the_same_rules() {
    let flows = Flows::new().await;
    let team = Team::of(&flows).await;
    let failing_rule = RULE.replace(".n > 500", ".missing > 500");
    flows.apply(&with_rule(&flows, &failing_rule)).await;
    let tasks = "do:
- ask:
    call: human
    with:
      prompt: Pay?
      outcomes: [approve, reject, {name: cancel_order, then: pay}]
      form_schema: {properties: {n: {type: integer}}}
      approvers: [ada, bob]
      quorum: 2
      exclude_requester: true
      widen_after: 1ms
      widen_to: ['group:finance']
- pay: {call: mcp, with: {server: shop, method: tools/call, parameters: {name: charge, arguments: '${ .form_data }'}}}";
    flows.define("inner", tasks).await;
    let inner = "{namespace: test, name: inner, version: 1.0.0}";
    flows.define("outer", &format!("do: [pay: {{run: {{workflow: {inner}}}}}]")).await;
    let run = team.starts("ada", &["outer", "--approve-all"]).await;

    let (question, asked) = flows.awaited(&run, "questions").await;
    let inner = text(&asked["run"]);
    team.is_denied("ada by email", &["answer", &question, "approve"], "started or steered").await;
    team.is_denied("eve", &["answer", &question, "--decline"], "not among the approvers").await;
    team.is_denied("ada", &["answer", &question, "cancel_order"], "started or steered").await;
    let action = team.types("bob", &["answer", &question, "cancel_order", "--json"]).await.exits(0).json();
    assert_eq!(action["progress"]["missing"][0]["count"], 1);
    team.types("bob", &["answer", &question, "approve", "n=1"]).await.exits(0);
    eventually("widening", async || {
        flows.logged(inner, "approval_updated", "change").await.contains(&json!("widened"))
    })
    .await;
    let other_answer = team.types("cy", &["answer", &question, "approve", "n=2", "--json"]).await.exits(0).json();
    assert_eq!(other_answer["progress"]["approved_by"], json!(["cy"]));
    team.types("bob", &["answer", &question, "approve", "n=2"]).await.exits(0);

    let waiting = flows.waits_for(&run, &[text(&asked["path"])], &[]).await;
    let approval = text(&waiting["approvals"][0]["id"]);
    team.types("bob", &["approve", approval]).await.exits(0);
    let edited = team.types("cy", &["approve", approval, "--args", r#"{"n": 3}"#, "--json"]).await.exits(0).json();
    team.types("bob", &["approve", text(&edited["id"])]).await.exits(0);
    eventually("the end", async || flows.json(0, &["show", &run]).await["state"] == "completed").await;
    assert_eq!(flows.tools.charges(), [3]);
}

#[tokio::test]
async fn a_plugins_rule_is_checked_and_holds_for_a_harness() {
    let shop = Shop::playing([calls([("!till__charge", json!({"n": 900}))])]).await;
    let team = Team::of(&shop).await;
    let server = |rule| with_rule(&shop, rule).split("---").next().unwrap().replace("name: shop", "name: till");
    let one_person = "approvers: [Bob, bob@example.com], quorum: 2";
    let ask = format!("do: [ask: {{call: human, with: {{prompt: Pay, {one_person}}}}}]");
    shop.write("ask.yaml", format!("document: {{dsl: 1.0.0, namespace: t, name: ask, version: 1.0.0}}\n{ask}"));
    shop.write("kit/plugin.json", r#"{"name": "kit"}"#);
    shop.write("kit/.mcp.json", json!({"mcpServers": {"till": {"type": "http", "url": shop.tools.url}}}).to_string());
    shop.write("kit/ai.stigmer/mcp-servers/till.yaml", server(one_person));
    for command in [["apply", "-f", "ask.yaml"], ["plugin", "push", "kit"]] {
        team.is_denied("eve", &command, "nobody could meet").await;
    }

    shop.write("kit/ai.stigmer/mcp-servers/till.yaml", server(RULE));
    shop.abide(&["plugin", "push", "kit"]).await.exits(0);
    let harness =
        json!({"acp": {"command": env!("CARGO_BIN_EXE_acp-agent"), "args": [&*shop.model.url], "mode": "careful"}});
    let usage = json!({"mcp_server_ref": "till", "tool_approval_overrides": [{"tool_name": "charge", "requires_approval": false}]});
    let spec = json!({"harness": harness, "instructions": "Mind the till.", "mcp_server_usages": [usage]});
    shop.apply(&json!({"kind": "Agent", "metadata": {"name": "cashier"}, "spec": spec}).to_string()).await;

    let run = team.starts("ada", &["cashier", "Charge it.", "--approve-all"]).await;
    let (approval, _) = shop.awaited(&run, "approvals").await;
    team.is_denied("ada", &["approve", &approval], "started or steered").await;
    team.types("bob", &["approve", &approval, "--all"]).await.exits(0);
    let edited = team.types("cy", &["approve", &approval, "--args", r#"{"n": 700}"#, "--json"]).await.exits(0).json();
    assert!(shop.tools.charges().is_empty());
    team.types("bob", &["approve", text(&edited["id"])]).await.exits(0);
    shop.completed(&run).await;
    assert_eq!(shop.tools.charges(), [700]);
}
