//! The API as a gRPC client meets it: its messages, its pages and its errors.

use abide_api::{abide_service_client::AbideServiceClient, event::Kind, watch_run_response::Update, *};
use futures::TryStreamExt;
use serde_json::json;
use tonic::{service::interceptor::InterceptedService, transport::Channel};

use crate::flows::Flows;

async fn connect(flows: &Flows) -> AbideServiceClient<InterceptedService<Channel, Bearer>> {
    let socket = format!("unix:{}", flows.home().join("run/api.sock").display());
    let channel = tonic::transport::Endpoint::from_shared(socket).unwrap().connect().await.unwrap();
    let token = std::fs::read_to_string(flows.home().join("keys/api.token")).unwrap();
    AbideServiceClient::with_interceptor(channel, Bearer::new(&token).unwrap())
}

/// Checks that pages of one item make up the same list as one large page, and that the list has several items.
macro_rules! assert_pages {
    ($api:ident.$rpc:ident($request:expr).$items:ident) => {{
        let mut request = $request;
        let whole = list_all!($api.$rpc(request.clone()).$items).unwrap();
        assert!(whole.len() > 1, "{} has {} items", stringify!($rpc), whole.len());
        request.limit = 1;
        for (place, item) in whole.iter().enumerate() {
            let page = $api.$rpc(request.clone()).await.unwrap().into_inner();
            assert_eq!(page.$items, std::slice::from_ref(item), "{}", stringify!($rpc));
            assert_eq!(page.next_cursor.is_none(), place == whole.len() - 1, "{}", stringify!($rpc));
            request.cursor = page.next_cursor;
        }
    }};
}

#[tokio::test]
async fn lists_page_and_the_command_line_prints_them_whole() {
    let flows = Flows::new().await;
    let mut documents = vec![
        json!({"kind": "Environment", "metadata": {"name": "e"}, "spec": {"data": {"S": {"value": "a-long-secret", "is_secret": true}}}}),
    ];
    for name in ["b", "a"] {
        let collection = |name| json!({"name": name, "fields": [{"name": "text", "type": "string"}]});
        let signature = json!({"scheme": "github", "environment": "e", "secrets": ["S"]});
        let specs = [
            ("Datastore", json!({"collections": [collection("z"), collection("y")]})),
            ("McpServer", json!({"http": {"url": flows.web.url}})),
            ("Schedule", json!({"target": "clerk", "cron": "0 0 29 2 *"})),
            ("Trigger", json!({"target": "clerk", "signature": signature})),
        ];
        documents.extend(specs.map(|(kind, spec)| json!({"kind": kind, "metadata": {"name": name}, "spec": spec})));
        flows.token("default", name, "read").await;
    }
    let variables: serde_json::Map<_, _> = (0..3).map(|number| (format!("V{number}"), json!({}))).collect();
    documents.push(json!({"kind": "Agent", "metadata": {"name": "wide"}, "spec": {"env": variables}}));
    let others = (0..MAX_PAGE_SIZE).map(|number| format!("other-{number}"));
    documents.extend(others.map(|name| json!({"kind": "Environment", "metadata": {"name": name}, "spec": {}})));
    flows.apply(&documents.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n---\n")).await;

    let mut api = connect(&flows).await;
    let agents = GetResourcesRequest { kind: "Agent".into(), ..Default::default() };
    let variables = ListVariablesRequest { kind: "Agent".into(), name: "wide".into(), ..Default::default() };
    assert_pages!(api.get_resources(agents).resources);
    assert_pages!(api.list_variables(variables).names);
    assert_pages!(api.list_servers(ListServersRequest::default()).servers);
    assert_pages!(api.list_collections(ListCollectionsRequest::default()).collections);
    assert_pages!(api.list_schedules(ListSchedulesRequest::default()).schedules);
    assert_pages!(api.list_triggers(ListTriggersRequest::default()).triggers);
    assert_pages!(api.list_tokens(ListTokensRequest::default()).tokens);
    assert_pages!(api.list_audit(ListAuditRequest::default()).entries);

    let environments = GetResourcesRequest { kind: "Environment".into(), ..Default::default() };
    let first = api.get_resources(environments).await.unwrap().into_inner();
    assert_eq!(first.resources.len(), 100);
    assert_eq!(flows.json(0, &["get", "environment"]).await.as_array().unwrap().len(), 1001);

    let misplaced = ListServersRequest { cursor: first.next_cursor, ..Default::default() };
    assert_eq!(Error::of(&api.list_servers(misplaced).await.unwrap_err()).code, "INVALID_CURSOR");
}

#[tokio::test]
async fn a_run_and_its_events_are_messages_that_keep_every_digit() {
    let flows = Flows::new().await;
    flows.define("echo", "do: [{copy: {set: {id: '${ .id }'}}}]").await;
    let mut api = connect(&flows).await;

    let input = Json { text: r#"{"id":123456789012345678901234567890}"#.into() };
    let request = StartRunRequest { name: "echo".into(), input: Some(input.clone()), ..Default::default() };
    let run = api.start_run(request.clone()).await.unwrap().into_inner().run.unwrap().id;
    let watch = WatchRunRequest { run, follow: true, view: Some("debug".into()), ..Default::default() };
    let updates: Vec<_> = api.watch_run(watch).await.unwrap().into_inner().try_collect().await.unwrap();
    let updates: Vec<_> = updates.into_iter().filter_map(|response| response.update).collect();
    let Some(Update::Run(ended)) = updates.last() else { panic!("the stream ends with the run") };
    assert_eq!(ended.output, Some(input));
    let is_the_end = |event: &Event| matches!(&event.kind, Some(Kind::Ended(end)) if end.state == "completed");
    assert!(updates.iter().any(|update| matches!(update, Update::Event(event) if is_the_end(event))));

    let refusal = api.start_run(StartRunRequest { message: Some("hi".into()), ..request }).await.unwrap_err();
    assert!(!refusal.details().is_empty());
    assert_eq!(Error::of(&refusal).code, "INVALID_ARGUMENT");
}
