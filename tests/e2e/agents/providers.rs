//! Named providers, the proxy, and the Responses format.

use abide_tests::{Play, Wire};

use crate::shop::{Shop, calls, charge, lookup};

#[tokio::test]
async fn reasoning_goes_back_in_the_responses_format_after_a_restart() {
    let shop = Shop::playing([calls([charge(1), lookup(2)]), Play::CutOff("charge", r#"{"n": 3}"#)]).await;
    shop.reconfigure_worker("providers.openai.format = 'responses'").await;
    let run = shop.run(&["--model", Wire::Responses.model()]).await;
    let approvals = shop.approvals(&run).await;
    shop.kill_worker().await;
    shop.abide(&["approve", &approvals[0]]).await.exits(0);
    let ended = shop.completed(&run).await;

    let asked = shop.model.last();
    assert!(
        asked.body["input"][1]["type"] == "reasoning" && asked.body["prompt_cache_key"] == ended["session"],
        "{asked:?}"
    );
    assert!(asked.results[2].contains("cut off") && shop.tools.charges() == [1]);
}

#[tokio::test]
async fn a_named_provider_has_its_own_address_and_key() {
    let mut shop = Shop::playing([]).await;
    let config =
        format!("[providers.acme]\nformat = 'anthropic'\nbase_url = '{}'\napi_key_env = 'ACME_KEY'", shop.model.url);
    shop.reconfigure_worker(&config).await;
    let run = ["run", "clerk", "hi", "--model", "acme/big/one"];
    assert!(shop.abide(&run).await.exits(1).stderr.contains("export ACME_KEY"));
    shop.stack.set("ACME_KEY", "key-of-acme");
    shop.json(0, &run).await;
    assert_eq!((shop.model.last().key.as_str(), &shop.model.last().body["model"]), ("key-of-acme", &"big/one".into()));
}

#[tokio::test]
async fn a_proxy_gets_every_request_with_its_own_token_and_the_runs_id() {
    let (mut shop, proxy) = (Shop::playing([]).await, abide_tests::Model::playing([]).await);
    shop.stack.set("GATEWAY_TOKEN", "token-of-the-proxy");
    shop.reconfigure_worker(&format!("proxy = {{url = '{}', token_env = 'GATEWAY_TOKEN'}}", proxy.url)).await;
    for wire in Wire::ANTHROPIC_AND_CHAT {
        let run = shop.json(0, &["run", "clerk", "hi", "--model", wire.model()]).await;
        let headers = proxy.last().headers;
        assert!(
            headers["authorization"] == "Bearer token-of-the-proxy"
                && headers["x-abide-run-id"] == run["id"].as_str().unwrap()
        );
        assert!(!format!("{headers:?}").contains("stand-in"));
    }
    assert!(shop.model.asked().is_empty() && shop.model.classifications().is_empty());
}
