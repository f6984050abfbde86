//! What a sandbox's token can do with content. The test calls the worker as a sandbox of its own making.

use abide_api::{Bearer, GetBlobRequest, KeepRequest, sandbox_service_client::SandboxServiceClient};
use abide_proto::id::Digest;
use abide_tests::services::free_port;
use serde_json::{Value, json};
use tonic::transport::Endpoint;

use crate::{
    coder::{Coder, has, in_turn, write},
    workspaces::sandboxes::{ask, use_sandboxes},
};

const REFUSAL: &str = "is not this sandbox's own";

#[tokio::test]
async fn a_sandbox_can_read_and_name_only_its_own_content() {
    let coder = Coder::playing(in_turn([write("own.txt", "its own"), ask()])).await;
    let port = free_port();
    use_sandboxes(&coder, &format!("driver = 'process'\n[api]\nlisten = '127.0.0.1:{port}'")).await;
    let run = coder.run(&[]).await;
    coder.awaited(&run, "questions").await;

    let store = coder.store().await;
    store.put_blobs(vec![b"another's".to_vec()]).await.unwrap();
    let [own, foreign, absent] = ["its own", "another's", "nobody's"].map(|text| Digest::of_bytes(text.as_bytes()));
    let select = sqlx::query_as("SELECT name, instance FROM sandboxes");
    let (name, instance): (String, String) = select.fetch_one(&mut coder.database().await).await.unwrap();
    let channel = Endpoint::from_shared(format!("http://127.0.0.1:{port}")).unwrap().connect().await.unwrap();
    let client = SandboxServiceClient::with_interceptor(channel, Bearer::new(&store.sandbox_token(&name)).unwrap());
    let fetch = async |digest: &Digest| {
        let mut pieces = client.clone().get_blob(GetBlobRequest { digest: digest.to_string(), size: None }).await?;
        Ok::<_, tonic::Status>(pieces.get_mut().message().await?.unwrap().piece)
    };
    let keep = async |request: Value, blobs: Vec<Vec<u8>>| {
        let request = KeepRequest { instance: instance.clone(), request_json: request.to_string(), blobs };
        client.clone().keep(request).await.unwrap().into_inner().result_json.parse::<Value>().unwrap()
    };

    assert_eq!(fetch(&own).await.unwrap(), b"its own");
    for digest in [&foreign, &absent] {
        assert_eq!(fetch(digest).await.unwrap_err().message(), format!("the content {digest} {REFUSAL}"));
    }
    assert_eq!(keep(json!({"Known": [own, foreign, absent]}), vec![]).await, json!({"Ok": [own]}));

    let artifact = json!({"name": "a", "sha256": foreign, "size": 9});
    has(&keep(json!({"Enter": [run, {"Publish": artifact}]}), vec![]).await.to_string(), &[REFUSAL]);

    let leaf = json!({"file": {"sha256": foreign, "size": 9, "mode": 420, "binary": false}});
    let inner = json!({"folders": {}, "leaves": {"a": leaf}, "ignored": {}, "mode": 493}).to_string();
    let folders = json!({"inner": Digest::of_bytes(inner.as_bytes())});
    let top = json!({"folders": folders, "leaves": {}, "ignored": {}, "mode": 493}).to_string();
    let mut snapshot = keep(json!({"Enter": [run, "LatestSnapshot"]}), vec![]).await["Ok"].take();
    snapshot["head"] = json!(Digest::of_bytes(top.as_bytes()));
    keep(json!("Put"), vec![inner.into(), top.into()]).await;
    let record = json!({"Enter": [run, {"Snapshot": snapshot}]});
    has(&keep(record.clone(), vec![]).await.to_string(), &[&format!("{foreign} {REFUSAL}")]);
    assert!(fetch(&foreign).await.is_err());

    // A sandbox that has the bytes learns nothing by naming them.
    keep(json!("Put"), vec![b"another's".to_vec()]).await;
    assert_eq!(keep(record, vec![]).await, json!({"Ok": null}));

    // A sandbox from before this record was kept, or one that has been removed, gets its session's files back.
    coder.abide(&["down"]).await.exits(0);
    sqlx::query("DELETE FROM sandbox_blobs").execute(&mut coder.database().await).await.unwrap();
    std::fs::remove_dir_all(coder.home().join("workspaces")).unwrap();
    crate::workspaces::sandboxes::answer(&coder, &run).await;
    assert_eq!(coder.changes(&run).await.into_keys().collect::<Vec<_>>(), ["inner/a"]);
}
