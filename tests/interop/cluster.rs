//! Three workers on one Temporal, PostgreSQL and SeaweedFS.

use abide_proto::api::{Bearer, WatchRunRequest, abide_service_client::AbideServiceClient, watch_run_response::Update};
use abide_tests::{
    Gate, Model, Play,
    chaos::{Storm, weather},
    fleet::Fleet,
    within,
};
use serde_json::json;
use tonic::transport::Endpoint;

const BINARY: &str = env!("CARGO_BIN_EXE_abide-under-test");

#[tokio::test(flavor = "multi_thread")]
async fn fifty_agents_outlast_workers_the_database_and_the_bucket() {
    weather(BINARY, Storm { cluster: true, faults: 0, runs: 50, writes_a_run: 2, seed: 1 }).await;
}

#[tokio::test]
async fn the_clients_of_every_worker_see_what_one_streams_and_a_worker_with_other_settings_is_refused() {
    let gate = Gate::default();
    let model = Model::playing([
        Play::call("!ask_user", json!({"question": "Now?"})),
        Play::Pause("Hello", gate.clone(), ", world"),
    ])
    .await;
    let (fleet, client) = Fleet::start(BINARY, &model, true).await;
    client
        .apply("{kind: Agent, metadata: {name: talker}, spec: {model: openai/stand-in, builtin_tools: [ask_user]}}")
        .await;
    let run = client.start(&["talker", "go"]).await;
    let (question, mut streams) = (client.awaited(&run, "questions").await.0, Vec::new());
    for index in 0..3 {
        let channel = Endpoint::from_shared(format!("unix:{}", fleet.socket(index))).unwrap().connect().await.unwrap();
        let mut api = AbideServiceClient::with_interceptor(channel, Bearer::new(&client.env["ABIDE_TOKEN"]).unwrap());
        let mut stream = api
            .watch_run(WatchRunRequest { run: run.clone(), follow: true, ..Default::default() })
            .await
            .unwrap()
            .into_inner();
        stream.message().await.unwrap();
        streams.push(stream);
    }
    client.abide(&["answer", &question, "answer=yes"]).await.exits(0);
    for mut stream in streams {
        let mut text = String::new();
        while text != "Hello" {
            if let Some(Update::Delta(delta)) = within("streamed text", stream.message()).await.unwrap().unwrap().update
            {
                text += &delta.text;
            }
        }
    }
    gate.open();
    client.completed(&run).await;

    for (name, value, why) in [
        ("ABIDE_BLOB_URL", "s3://abide/elsewhere", "is not where this database has its blobs"),
        ("ABIDE_SECRET_KEY", &abide_store::Keys::generate(), "another key"),
        ("TEMPORAL_ADDRESS", "", "this database's workers use"),
        ("ABIDE_SECRET_KEY", "", "also share ABIDE_SECRET_KEY"),
    ] {
        let refusal = fleet.homes[0].abide_with(&[(name, value)], &["worker"]).await.exits(1).stderr;
        assert!(refusal.contains(why), "{refusal}");
    }
}
