//! The API on TCP: TLS, tokens, permissions, organisations and the audit log.

use std::collections::BTreeSet;

use abide_api::DESCRIPTORS;
use abide_tests::Authority;
use futures::StreamExt;
use prost_reflect::{DescriptorPool, DynamicMessage, MethodDescriptor};
use serde_json::json;
use tonic::{Code, Request, client::Grpc, transport::Channel};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tonic_reflection::pb::v1::{
    ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
    server_reflection_request::MessageRequest,
};

use crate::{
    coder::has,
    flows::text,
    shop::{Shop, calls, charge},
};

const PERMISSIONS: [&str; 7] = ["read", "run", "approve", "apply", "channel", "reserved-labels", "admin"];

/// Which tokens are let through, and to which RPCs. `own` is the token of the run that the request names.
const TABLE: [(&str, &str); 13] = [
    ("read run approve apply channel reserved-labels admin own", "GetStatus"),
    ("read run approve apply admin", "ListVariables"),
    ("read run approve admin own", "GetRun GetTree GetGraph WatchRun GetArtifact"),
    (
        "read run approve admin",
        "GetResources GetPlugins ListRuns ListSchedules ListInbox ListOperations GetQuestion GetReview GetPatch GetHistory RecordRun \
         FindSession ListSessions GetSession ListMessages \
         ListLogins DeleteLogin GetOverwrittenFiles ListTriggers ListServers GetSpending ListBudgets CreateSignIn KeepPresence AskAsPeer",
    ),
    ("run admin own", "SendEvent"),
    ("run apply admin", "BeginLogin FinishLogin TestTrigger"),
    ("run admin", "BeginRequestedLogin StartRun ControlRun RecoverRun ControlSchedule GetRunToken TestAgent"),
    ("approve admin", "Decide Answer DecideReview ResolveOperation"),
    (
        "apply admin",
        "Apply DeleteResource ConnectServer PushPlugin AwaitPush DeletePlugin \
         ListCollections ListRecords ClearRecords",
    ),
    ("admin", "CreateToken CreateEndUserToken ListTokens RevokeToken ListAudit Forget"),
    ("", "CollectGarbage Reseal"),
    ("", "RedeemSignIn GetSignIn EndSignIn"),
    ("", "Dial Work Keep PutFile GetBlob ListClosedAddresses"),
];

/// The only RPCs that an end user's token gets through to.
const OPEN_TO_END_USERS: &str = "GetStatus ListVariables ListRuns FindSession StartRun GetRun GetTree WatchRun ControlRun Decide \
    GetQuestion Answer ListSessions GetSession ListMessages ListLogins DeleteLogin BeginRequestedLogin";

/// Gives the API's address.
async fn on_tcp(shop: &Shop, config: &str) -> String {
    shop.reconfigure_worker(&format!("[api]\nlisten = '127.0.0.1:0'\n{config}")).await;
    text(&shop.json(0, &["up"]).await["api_address"]).into()
}

async fn call(channel: &Channel, method: &MethodDescriptor, token: &str, fields: &[(&str, &str)]) -> Code {
    let mut message = DynamicMessage::new(method.input());
    fields.iter().for_each(|(name, value)| {
        _ = message.try_set_field_by_name(name, prost_reflect::Value::String((*value).into()))
    });
    let (mut request, mut client) = (Request::new(message), Grpc::new(channel.clone()));
    if !token.is_empty() {
        request.metadata_mut().insert("authorization", format!("Bearer {token}").parse().unwrap());
    }
    client.ready().await.unwrap();
    let path = format!("/{}/{}", method.parent_service().full_name(), method.name()).parse().unwrap();
    client
        .server_streaming(request, path, tonic_prost::ProstCodec::<_, ()>::default())
        .await
        .map_or_else(|status| status.code(), |_| Code::Ok)
}

#[tokio::test]
async fn every_rpc_lets_through_just_whom_the_table_says() {
    let shop = Shop::playing([calls([charge(1)])]).await;
    let channel =
        Channel::from_shared(on_tcp(&shop, "[sandbox]\ndriver = 'process'").await).unwrap().connect().await.unwrap();
    let (run, other) = (shop.run(&[]).await, shop.run(&[]).await);
    let (approval, mut tokens) = (shop.approvals(&run).await.remove(0), Vec::new());
    for permission in PERMISSIONS {
        tokens.push((permission, shop.token("default", "ada", permission).await));
    }
    for (name, run) in [("own", &run), ("another run's", &other)] {
        tokens.push((name, shop.abide(&["token", "run", run]).await.exits(0).stdout.trim().into()));
    }
    let revoked = shop.json(0, &["token", "create", "cy", "--permissions", "admin"]).await;
    shop.abide(&["token", "revoke", text(&revoked["id"])]).await.exits(0);
    let expired = shop.json(0, &["token", "create", "cy", "--permissions", "admin", "--expires-in", "0s"]).await;
    let (stranger, owner) = (
        shop.token("rival", "di", "admin").await,
        std::fs::read_to_string(shop.home().join("keys/api.token")).unwrap(),
    );
    let end_user = shop.json(0, &["token", "create", "ann", "--end-user", "--agents", "clerk"]).await;
    let anns = shop.as_holder_of(text(&end_user["secret"]), &["run", "clerk", "go", "--json"]).await.exits(3).json();
    let forged = tokens[7].1.replace(&run, &other);

    let pool = DescriptorPool::decode(DESCRIPTORS).unwrap();
    let methods: Vec<_> = pool.services().flat_map(|service| service.methods().collect::<Vec<_>>()).collect();
    let listed: BTreeSet<_> = TABLE.iter().flat_map(|(_, rpcs)| rpcs.split(' ')).collect();
    assert_eq!(methods.iter().map(MethodDescriptor::name).collect::<BTreeSet<_>>(), listed, "each RPC needs a row");
    let fields = [("org", "default"), ("run", &run), ("approval", &approval)];
    for method in &methods {
        let rpc = method.name();
        let allowed = TABLE.iter().find(|(_, rpcs)| rpcs.split(' ').any(|name| name == rpc)).unwrap().0;
        for token in ["", text(&revoked["secret"]), text(&expired["secret"]), owner.trim(), &forged] {
            assert_eq!(call(&channel, method, token, &fields).await, Code::Unauthenticated, "{rpc} with {token}");
        }
        for (name, token) in tokens.iter().chain([&("a stranger's", stranger.clone())]) {
            let is_allowed =
                allowed.split(' ').any(|allowed| allowed == *name) || (rpc, *name) == ("GetStatus", "another run's");
            let code = call(&channel, method, token, &fields).await;
            assert_eq!(
                !matches!(code, Code::PermissionDenied | Code::Unauthenticated),
                is_allowed,
                "{rpc} with {name}: {code:?}"
            );
        }
        let names_run_or_approval =
            ["run", "approval"].iter().any(|name| method.input().get_field_by_name(name).is_some());
        if !OPEN_TO_END_USERS.split(' ').any(|name| name == rpc) {
            let own = [("run", text(&anns["id"]))];
            let code = call(&channel, method, text(&end_user["secret"]), &own).await;
            let is_unnamed_operation = (rpc, code) == ("ResolveOperation", Code::NotFound);
            assert!(
                is_unnamed_operation || matches!(code, Code::PermissionDenied | Code::Unauthenticated),
                "{rpc}: {code:?}"
            );
        } else if names_run_or_approval {
            assert_eq!(call(&channel, method, text(&end_user["secret"]), &fields).await, Code::NotFound, "{rpc}");
        }
        if names_run_or_approval {
            let in_own_org = [
                ("run", &*run),
                ("approval", &approval),
                ("decision", "approved"),
                ("command", "cancel"),
                ("rest", "approved"),
            ];
            assert_eq!(
                call(&channel, method, &stranger, &in_own_org).await,
                Code::NotFound,
                "{rpc} reaches into another organisation"
            );
        }
    }
    assert_eq!(shop.approvals(&run).await, [&*approval]);

    shop.abide(&["terminate", &run]).await.exits(0);
    let get_run = methods.iter().find(|method| method.name() == "GetRun").unwrap();
    assert_eq!(call(&channel, get_run, &tokens[7].1, &fields).await, Code::Unauthenticated);

    assert_eq!(
        HealthClient::new(channel.clone()).check(HealthCheckRequest::default()).await.unwrap().into_inner().status,
        1
    );
    let list = ServerReflectionRequest {
        message_request: Some(MessageRequest::ListServices(String::new())),
        ..Default::default()
    };
    let mut services = ServerReflectionClient::new(channel)
        .server_reflection_info(futures::stream::iter([list]))
        .await
        .unwrap()
        .into_inner();
    has(&format!("{:?}", services.next().await), &["abide.v1.AbideService"]);
}

#[tokio::test]
async fn people_work_over_tls_in_their_own_organisation_and_are_audited() {
    let shop = Shop::playing([calls([charge(1)])]).await;
    shop.reconfigure_worker("[api]\nlisten = '0.0.0.0:0'").await;
    has(&shop.abide(&["up"]).await.exits(1).stderr, &["tokens would travel in the clear"]);
    let authority = Authority::generate().install(&shop);
    let address = on_tcp(&shop, "tls_cert = 'cert.pem'\ntls_key = 'key.pem'").await;
    let (dev, other) =
        (shop.token("acme", "dev", "apply,run").await, shop.token("acme", "other", "run,control-others").await);
    let colleague = shop.token("acme", "colleague", "run,channel").await;
    let boss = shop
        .json(
            0,
            &["token", "create", "u7", "--email", "boss@acme.example", "--permissions", "approve", "--org", "acme"],
        )
        .await;
    let by = async |token: &str, args: &[&str]| {
        shop.abide_with(&[("ABIDE_ADDRESS", &address), ("ABIDE_CA", &authority), ("ABIDE_TOKEN", token)], args).await
    };
    has(
        &shop.abide_with(&[("ABIDE_ADDRESS", &address), ("ABIDE_TOKEN", &dev)], &["runs"]).await.exits(1).stderr,
        &["ABIDE_CA"],
    );

    // A renewal is served as soon as it is whole, and the old certificate until then.
    shop.write("home/key.pem", "");
    by(&dev, &["apply", "-f", "applied.yaml"]).await.exits(0);
    has(&std::fs::read_to_string(shop.home().join("logs/worker.log")).unwrap(), &["last good", "`api.tls_key`"]);
    Authority::generate().install(&shop);
    let run = by(&dev, &["run", "clerk", "go", "--json"]).await.exits(3).json();
    let approval = text(&run["waiting"]["approvals"][0]["id"]);
    shop.write("abroad.yaml", "{kind: Agent, metadata: {name: x, org: default}, spec: {}}");
    shop.write("labelled.yaml", "{kind: Agent, metadata: {name: x, labels: {stigmer.ai/system: 'true'}}, spec: {}}");
    shop.write(
        "for-sender.yaml",
        "{kind: Trigger, metadata: {name: t}, spec: {target: clerk, signature: {scheme: github, environment: e, secrets: [S]},
          metadata: {stigmer.ai/channel-sender-kind: .kind, stigmer.ai/channel-sender-identity: .who}}}",
    );
    shop.write("kit/plugin.json", r#"{"name": "x"}"#);
    shop.write(
        "kit/ai.stigmer/agent.yaml",
        "{kind: Agent, metadata: {name: x, labels: {stigmer.ai/system: 'true'}}, spec: {}}",
    );
    for (token, command, why) in [
        (&dev, &["approve", approval][..], "`approve`"),
        (&dev, &["run", "clerk", "go", "--approve-all"], "`approve`"),
        (&dev, &["run", "clerk", "go", "--metadata", "stigmer.ai/channel-sender-identity=1"], "`channel`"),
        (&other, &["run", "clerk", "go", "--session", text(&run["session"])], "`channel`"),
        (&other, &["recover", text(&run["id"])], "`channel`"),
        (&other, &["steer", text(&run["id"]), "faster"], "`channel`"),
        (&colleague, &["cancel", text(&run["id"])], "`control-others`"),
        (&colleague, &["pause", text(&run["id"])], "`control-others`"),
        (&colleague, &["steer", text(&run["id"]), "faster"], "`control-others`"),
        (&colleague, &["recover", text(&run["id"])], "`control-others`"),
        (&colleague, &["token", "run", text(&run["id"])], "`control-others`"),
        (&dev, &["apply", "-f", "abroad.yaml"], "organisation `acme`"),
        (&dev, &["apply", "-f", "labelled.yaml"], "`reserved-labels`"),
        (&dev, &["apply", "-f", "for-sender.yaml"], "`channel`"),
        (&dev, &["plugin", "push", "kit"], "is reserved"),
        (&dev, &["runs", "--org", "default"], "organisation `acme`"),
    ] {
        has(&by(token, command).await.exits(1).stderr, &[why]);
    }
    by(text(&boss["secret"]), &["approve", &approval[..8]]).await.exits(0);
    by(&dev, &["wait", text(&run["id"])]).await.exits(0);
    assert_eq!((shop.tools.charges(), shop.json(0, &["runs"]).await), (vec![1], json!([])));

    shop.write("notes.txt", "known to default");
    shop.start(&["clerk", "go", "--attach", "notes.txt"]).await;
    let files = json!({"f": {"sha256": abide_proto::id::Digest::of_bytes(b"known to default")}});
    shop.write(
        "guess.json",
        json!({"kind": "Skill", "metadata": {"name": "k"}, "spec": {"description": "x", "files": files}}).to_string(),
    );
    has(&by(&dev, &["apply", "-f", "guess.json"]).await.exits(2).stderr, &["does not have these files"]);

    let second = by(&dev, &["run", "clerk", "go", "--detach"]).await.stdout;
    let handed_on = by(&other, &["token", "run", second.trim()]).await.exits(0).stdout;
    by(&handed_on, &["show", second.trim()]).await.exits(0);
    shop.abide(&[
        "token",
        "revoke",
        text(&shop.json(0, &["token", "list", "--org", "acme"]).await[1]["id"]),
        "--org",
        "acme",
    ])
    .await
    .exits(0);
    by(&handed_on, &["show", second.trim()]).await.exits(1);

    let log = shop.json(0, &["audit", "--org", "acme"]).await;
    let entries = log
        .as_array()
        .unwrap()
        .iter()
        .map(|entry| ["who", "action", "outcome", "subject"].map(|field| text(&entry[field])).join(" "));
    let decided =
        format!("boss@acme.example Decide done approved shop__charge in run {}, approval {approval}", text(&run["id"]));
    has(
        &entries.collect::<Vec<_>>().join("\n"),
        &[
            &decided,
            "dev Decide denied",
            "dev Apply done McpServer shop created (version 1), Agent clerk",
            "ada CreateToken done",
        ],
    );
    assert!(!shop.abide(&["token", "list", "--org", "acme", "--json"]).await.stdout.contains(&dev));
}

#[tokio::test]
async fn a_worker_in_cloud_mode_lends_no_file_of_its_own() {
    let shop = Shop::playing([]).await;
    shop.reconfigure_worker("mode = 'cloud'").await;
    shop.write("replies.yaml", "- say: hello");
    has(
        &shop.abide(&["run", "clerk", "go", "--model", "script/replies.yaml"]).await.exits(1).stderr,
        &["reads no script"],
    );
    has(
        &shop.abide(&["run", "clerk", "go", "--workspace", "home/logs"]).await.exits(1).stderr,
        &["works in no folder"],
    );
}
