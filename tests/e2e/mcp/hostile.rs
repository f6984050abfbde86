//! Servers that flood, hang or talk nonsense get a bounded error, and harm no other run.

use abide_tests::{Gate, Play, Reply, Tools, serve, tool};
use axum::{
    Router,
    response::IntoResponse,
    routing::{get, post},
};
use serde_json::{Value, json};

use crate::shop::{Shop, Transport, calls, charge, lookup};

#[tokio::test]
async fn each_kind_of_broken_server_is_named_with_its_fault() {
    let answering = Gate::default();
    let shop = Shop::playing([calls([lookup(1)]), Play::Pause("do", answering.clone(), "ne")]).await;
    let bystander = shop.run(&[]).await;
    answering.reached().await;

    let listing = async |reply: fn(usize) -> Reply| {
        let (tools, mut pages) = (Tools::start().await, 0..);
        tools.on("tools/list", move |_| reply(pages.next().unwrap()));
        format!("http: {{url: '{}', connect_timeout_seconds: 250}}", tools.url)
    };
    let site = async |router, seconds| {
        format!(
            "http: {{url: '{}/mcp', connect_timeout_seconds: {seconds}}}",
            serve(Router::new().route("/mcp", router)).await
        )
    };
    let script = |body: &str, seconds| {
        format!("stdio: {{command: sh, args: [-c, {}], connect_timeout_seconds: {seconds}}}", json!(body))
    };
    let servers = [
        ("exits", script("echo 'no such module' >&2; exit 3", 0)),
        ("never-answers", script("echo 'waiting for a lock' >&2; sleep 600", 3)),
        ("floods-stdout", script("yes ahem", 0)),
        // With stderr closed there are no last words to wait for, so the handshake fails in the moment of the flood.
        ("floods-one-line", script("exec 2>&-; cat /dev/zero", 0)),
        ("floods-stderr", script("yes ahem >&2", 3)),
        ("answers-nonsense", script(r#"read line; echo '{"jsonrpc":"2.0","id":0,"result":{"a":1}}'; sleep 600"#, 0)),
        ("hangs", site(post(std::future::pending::<()>), 3).await),
        ("is-a-web-page", site(post(async || ([("content-type", "text/html")], "<html>")), 0).await),
        (
            "is-retired",
            site(get(async || ([("content-type", "text/event-stream")], "event: endpoint\ndata: /messages\n\n")), 0)
                .await,
        ),
        ("floods-events", listing(|_| Reply::Flood).await),
        (
            "lists-for-ever",
            listing(|page| Reply::Result(json!({"tools": vec![tool("t", ""); 100], "nextCursor": page.to_string()})))
                .await,
        ),
        ("lists-nonsense", listing(|_| Reply::Result(json!({"tools": 7}))).await),
    ];
    let mut seen = String::new();
    for (name, transport) in servers {
        shop.apply(&format!("kind: McpServer\nmetadata: {{name: {name}}}\nspec: {{{transport}}}")).await;
        seen += &shop.abide(&["connect", name]).await.exits(1).stderr;
    }
    insta::with_settings!({filters => vec![(r"(  \| ahem\n)+", "  | ahem …\n")]}, { insta::assert_snapshot!(seen) });

    answering.open();
    shop.completed(&bystander).await;
}

#[tokio::test]
async fn a_call_that_gets_a_flood_or_nonsense_is_unknown_and_the_run_goes_on() {
    let shop = Shop::playing([calls([charge(1)]), calls([charge(2)]), calls([charge(3)]), calls([lookup(4)])]).await;
    shop.tools.on("charge", |call| match call["params"]["arguments"]["n"].as_u64().unwrap() {
        1 => Reply::Flood,
        2 => Reply::Result(json!({"content": 7})),
        _ => Reply::Raw(([("content-type", "application/json")], "{]").into_response()),
    });
    let run = shop.run(&["--approve-all"]).await;
    shop.completed(&run).await;
    assert_eq!(
        (shop.tools.charges(), shop.outcomes(&run).await),
        (vec![1, 2, 3], ["unknown", "unknown", "unknown", "ok"].map(Into::into).into())
    );
    assert!(shop.model.last().results[0].contains("the server sent a flood"));
}

#[tokio::test]
async fn a_schema_that_is_too_deep_or_too_costly_harms_only_its_own_tool() {
    let call = |name| calls([(name, json!({"n": 1}))]);
    let shop = Shop::playing([call("slow"), calls([("typed", json!({"n": "1"}))]), call("typed")]).await;
    let chain: Value = (0..5000).map(|n| (format!("d{n}"), json!({"$ref": format!("#/$defs/d{}", n + 1)}))).collect();
    let chain = json!({"type": "object", "properties": {"n": {"$ref": "#/$defs/d0"}}, "$defs": chain});
    let patterns: Value =
        (0..3000).map(|n| (format!("p{n}"), json!({"pattern": format!(r"(\p{{L}}|{n}){{60}}")}))).collect();
    let typed =
        json!({"type": "object", "properties": {"n": {"$ref": "#/$defs/n"}}, "$defs": {"n": {"type": "integer"}}});
    shop.tools.on("typed", |_| Reply::text("done"));
    shop.tools.edit(|tools| {
        tools.push(json!({"name": "chained", "inputSchema": chain}));
        tools.push(json!({"name": "slow", "inputSchema": {"type": "object", "properties": patterns}}));
        tools.push(json!({"name": "typed", "inputSchema": typed, "outputSchema": chain}));
    });
    let run = shop.run(&["--approve-all"]).await;
    shop.completed(&run).await;
    let warnings = json!(shop.logged(&run, "warning", "message").await).to_string();
    assert!(warnings.contains("`chained` is left out: its schema has a chain"), "{warnings}");
    let results = shop.model.last().results;
    assert!(results[0].contains("cannot be checked against the schema: it was stopped"), "{results:?}");
    assert!(results[1].contains("arguments/n"), "{results:?}");
    assert_eq!(shop.outcomes(&run).await, ["not_run", "not_run", "ok"]);
}

#[tokio::test]
async fn a_condition_that_takes_all_memory_gates_its_call() {
    let shop = Shop::playing([calls([charge(1)])]).await;
    let doubling = format!(r#""x"{} | length > 0"#, "|.+.".repeat(34));
    let rule = format!("        - {{tool_name: charge, requires_approval: false, when: '{doubling}'}}\n");
    shop.apply(&(shop.yaml(Transport::Http) + &rule)).await;
    let (_, approval) = shop.awaited(&shop.run(&[]).await, "approvals").await;
    assert!(approval["message"].as_str().unwrap().contains("1 GiB"), "{approval}");
    assert!(shop.tools.charges().is_empty());
}
