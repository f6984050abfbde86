//! Notifications.

use abide_tests::{Play, eventually, serve, within};
use axum::{
    Router,
    http::{HeaderMap, StatusCode},
    routing::post,
};
use serde_json::{Value, json};

use crate::{
    security::secrets::places_holding,
    shop::{Shop, Transport, charge},
};

#[tokio::test]
async fn a_webhook_hears_of_a_wait_and_an_end_even_if_it_fails_at_first() {
    let (sender, mut received) = tokio::sync::mpsc::unbounded_channel();
    let failed = std::sync::Arc::new(std::sync::Once::new());
    let hook = async move |headers: HeaderMap, body: String| {
        sender.send((headers, body.parse::<Value>().unwrap())).unwrap();
        let mut status = StatusCode::OK;
        failed.call_once(|| status = StatusCode::BAD_GATEWAY);
        status
    };
    let url = serve(Router::new().route("/s3cr3t-path", post(hook))).await;
    let shop = Shop::playing([Play::Call(vec![("charge", json!({"n": 1, "note": "<!channel>"})), charge(2)])]).await;
    let notify =
        "  env: {HOOK: {is_secret: true}, SIGN: {is_secret: true}}\n  notify: {webhook: '${HOOK}', secret: '${SIGN}'}";
    shop.apply(&(shop.yaml(Transport::Http).replace("args.n", "args.note") + notify)).await;
    let run = shop.run(&["--env", &format!("HOOK={url}/s3cr3t-path"), "--env", "SIGN=whsec_czNjcjN0"]).await;

    let mut next = async || within("a notification", received.recv()).await.unwrap();
    let ((headers, body), (again, _)) = (next().await, next().await);
    assert!(
        headers["webhook-id"] == again["webhook-id"] && headers["webhook-signature"].as_bytes().starts_with(b"v1,")
    );
    let (text, link) = (body["text"].as_str().unwrap(), body["data"]["link"].as_str().unwrap());
    assert!(
        text.contains("waits for you: Charge &lt;!channel&gt;") && text.ends_with(link) && link.ends_with(&run),
        "{body}"
    );
    assert_eq!(
        (&body["type"], &body["data"]["approvals"]),
        (&json!("run.waiting"), &json!(shop.approvals(&run).await))
    );

    shop.abide(&["approve", body["data"]["approvals"][0].as_str().unwrap(), "--all"]).await.exits(0);
    assert_eq!(next().await.1["type"], "run.completed");
    assert_eq!(places_holding(&shop, "s3cr3t").await, [""; 0]);
}

#[tokio::test]
async fn the_workers_command_hears_of_a_failure() {
    let shop = Shop::playing([Play::refuse(400, "$(no)")]).await;
    shop.reconfigure_worker(
        "run_url = 'https://ops.example/{run}'\nnotify.command = ['sh', '-c', 'cat > heard.tmp && mv heard.tmp heard']",
    )
    .await;
    let run = shop.json(1, &["run", "clerk", "hi"]).await;
    eventually("the command", async || shop.home().join("heard").exists()).await;
    let heard: Value = std::fs::read_to_string(shop.home().join("heard")).unwrap().parse().unwrap();
    assert_eq!((&heard["type"], &heard["data"]["run"]), (&json!("run.failed"), &run["id"]));
    assert!(heard["text"].as_str().unwrap().contains("$(no) https://ops.example/"), "{heard}");
}
