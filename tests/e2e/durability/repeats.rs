//! Calls that may repeat a write whose outcome is unknown. The rule for their arguments is tested in `abide-dispatch`.

use abide_tests::Play;
use serde_json::json;

use crate::shop::{Shop, Transport};

#[tokio::test]
async fn approve_all_sends_no_near_repeat_under_any_name_of_the_server() {
    let shop = Shop::playing([
        Play::call("!shop__charge", json!({"n": 7, "reason": "It is due."})),
        Play::Call(vec![
            ("!shop__charge", json!({"n": 7, "reason": "The payment is due.", "note": "second try"})),
            ("!store__charge", json!({"n": 7})),
        ]),
        Play::call("!shop__charge", json!({"n": 8})),
    ])
    .await;
    let second_name =
        format!("{{kind: McpServer, metadata: {{name: store}}, spec: {{http: {{url: '{}'}}}}}}", shop.tools.url);
    shop.apply(&format!("{second_name}\n---\n{}    - store\n", shop.yaml(Transport::Http))).await;
    shop.tools.fail("charge", &[500]);

    let run = shop.run(&["--approve-all"]).await;
    for approval in shop.approvals(&run).await {
        shop.abide(&["reject", &approval]).await.exits(0);
    }
    shop.completed(&run).await;

    let sources = ["approve_all", "unknown_outcome", "unknown_outcome", "approve_all"];
    assert_eq!(shop.logged(&run, "call", "source").await, sources);
    assert_eq!(shop.tools.charges(), [7, 8]);
}
