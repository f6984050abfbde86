//! `deploy/`, and the Kubernetes driver. The API server is real, and stores what it is given, but runs no container.

use std::process::Command;

use abide_sandbox_drivers::{Docker, Driver, Kubernetes};
use abide_tests::{
    Model, Output, Stack,
    drivers::{blueprint, check_life_cycle, container},
    eventually,
    services::{Daemon, free_port},
};
use serde_json::{Value, json};

use crate::{installed, stack};

const DEPLOY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy");

async fn tool(stack: &Stack, line: &str) -> Output {
    let words: Vec<_> = line.split(' ').collect();
    Output::of(stack.program(installed(&format!("servers/bin/{}", words[0])), &words[1..]).spawn().unwrap()).await
}

#[tokio::test]
async fn the_compose_file_and_the_alerts_are_valid() {
    let mut stack = stack().await;
    stack.set("ABIDE_SECRET_KEY", abide_store::Keys::generate());
    let compose =
        tool(&stack, &format!("docker-compose -f {DEPLOY}/compose.yaml config --format json")).await.exits(0).json();
    stack.write("home/config.toml", on_loopback(compose["configs"]["worker"]["content"].as_str().unwrap()));
    stack.abide(&["up"]).await.exits(0);

    let dashboard: Value = include_str!("../../deploy/dashboard.json").parse().unwrap();
    let targets = dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let rules: Vec<_> =
        targets.zip(0..).map(|(target, n)| json!({"record": format!("panel_{n}"), "expr": target["expr"]})).collect();
    stack.write("panels.json", json!({"groups": [{"name": "panels", "rules": rules}]}).to_string());
    let config = stack
        .write("prometheus.json", json!({"rule_files": ["panels.json", format!("{DEPLOY}/alerts.yaml")]}).to_string());
    let address = format!("127.0.0.1:{}", free_port());
    let mut prometheus = Daemon::of(
        &installed("servers/bin/prometheus"),
        &format!("--config.file={} --web.listen-address={address}", config.display()),
    );
    let rules = async || reqwest::get(format!("http://{address}/api/v1/rules")).await?.text().await;
    prometheus
        .until("the rules' loading", async || {
            rules().await.is_ok_and(|rules| rules.contains("AbideRunStuck") && rules.contains("panel_0"))
        })
        .await;
}

#[tokio::test]
async fn a_real_docker_engine_takes_each_step_twice() {
    let settings = abide_sandbox_drivers::DockerSettings::from_variables(|name| std::env::var(name).ok());
    check_life_cycle(&Docker::connect(settings, container("abide-interop:1"), Some("none".into())).await.unwrap())
        .await;
}

fn on_loopback(config: &str) -> String {
    [7464, 7466, 7467, 7468, 9464]
        .iter()
        .fold(config.into(), |config, port| config.replace(&format!("0.0.0.0:{port}"), "127.0.0.1:0"))
}

/// Writes the stack's `admin.conf`, and gives what makes such a file for a token.
async fn kubernetes(stack: &Stack) -> (Vec<Daemon>, impl Fn(&str) -> String + use<>) {
    let ([client, peer], port, folder) =
        ([(); 2].map(|()| format!("http://127.0.0.1:{}", free_port())), free_port(), tempfile::tempdir().unwrap());
    let etcd = format!(
        "--listen-client-urls {client} --advertise-client-urls {client} --listen-peer-urls {peer} --initial-advertise-peer-urls {peer} --initial-cluster default={peer}"
    );
    let etcd = Daemon::of(&installed("servers/bin/etcd"), &etcd);
    std::fs::write(folder.path().join("tokens.csv"), "admin-token,admin,1,system:masters").unwrap();
    let key = rcgen::KeyPair::generate().unwrap();
    std::fs::write(folder.path().join("accounts.key"), key.serialize_pem() + &key.public_key_pem()).unwrap();
    let authority = folder.path().join("certs/apiserver.crt");
    let config = move |token: &str| {
        json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "it",
            "clusters": [{"name": "it", "cluster": {"server": format!("https://127.0.0.1:{port}"), "certificate-authority": authority}}],
            "users": [{"name": "it", "user": {"token": token}}],
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        })
        .to_string()
    };
    let (mut command, admin) =
        (Command::new(installed("servers/bin/kube-apiserver")), stack.write("admin.conf", config("admin-token")));
    let flags = format!(
        "--etcd-servers {client} --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --secure-port {port} --endpoint-reconciler-type none --cert-dir certs
         --token-auth-file tokens.csv --authorization-mode RBAC --service-cluster-ip-range 10.96.0.0/24 --service-account-key-file accounts.key
         --service-account-signing-key-file accounts.key --service-account-issuer https://127.0.0.1:{port}"
    );
    command.args(flags.split_whitespace());
    let mut server = Daemon::start(command, folder);
    server
        .until("the API server's start", async || {
            tool(stack, "kubectl --kubeconfig admin.conf get --raw /readyz").await.code == 0
        })
        .await;
    let controllers = "deployment,replicaset,serviceaccount,garbagecollector,pvc-protection";
    let flags =
        format!("--kubeconfig {} --secure-port 0 --leader-elect=false --controllers {controllers}", admin.display());
    (vec![Daemon::of(&installed("servers/bin/kube-controller-manager"), &flags), server, etcd], config)
}

#[tokio::test]
async fn a_worker_with_the_charts_settings_and_rights_makes_stops_and_removes_sandboxes() {
    let (mut stack, model) = (stack().await, Model::playing([]).await);
    let (_servers, config_for) = kubernetes(&stack).await;
    let values = "image=abide:1,temporal.address=temporal:7233,blobUrl=s3://abide,tls.secretName=tls,sandbox.storageClass=fast,imagePullSecret=pull,\
                  consoleUrl=https://abide.example,webhooks=true,temporal.ui=https://temporal.example,\
                  http.url=https://api.example,http.cors_origins[0]=https://shop.example,http.max_streams=1000,\
                  extraVolumes[0].name=ca,extraVolumes[0].secret.secretName=ca,extraVolumeMounts[0].name=ca,extraVolumeMounts[0].mountPath=/ca";
    tool(&stack, &format!("helm lint --strict {DEPLOY}/helm --set {values}")).await.exits(0);
    tool(&stack, &format!("helm --kubeconfig admin.conf install abide {DEPLOY}/helm --set {values}")).await.exits(0);
    let kubectl = async |stack: &Stack, line: &str| {
        tool(stack, &format!("kubectl --kubeconfig admin.conf {line}")).await.exits(0)
    };
    let (token, config) = (
        kubectl(&stack, "create token abide").await.stdout,
        kubectl(&stack, "get configmap abide -o json").await.json(),
    );
    let config =
        on_loopback(config["data"]["config.toml"].as_str().unwrap()).replace("/etc/abide-tls/tls.crt", "cert.pem");
    let config = config.replace("/etc/abide-tls/tls.key", "key.pem").replace("/etc/abide-tls/ca.crt", "ca.pem");
    stack.write("home/config.toml", config + "\ndial_seconds = 8\nidle_seconds = 6");
    abide_tests::Authority::generate().install(&stack);
    stack.set("KUBECONFIG", stack.write("worker.conf", config_for(token.trim())).display());
    stack.use_model(&model);
    let stack = &stack;
    let status = stack.json(0, &["up"]).await;
    assert_eq!(
        [&status["console_address"], &status["temporal_ui"]],
        ["https://abide.example", "https://temporal.example"]
    );
    assert!(status["webhooks_address"].is_string());
    assert_eq!(status["http"], "https://api.example");
    for (what, answer) in [
        ("get secrets -n abide-sandboxes", "no\n"),
        ("create deployments", "no\n"),
        ("create deployments -n abide-sandboxes", "yes\n"),
    ] {
        assert_eq!(tool(stack, &format!("kubectl auth can-i {what}")).await.stdout, answer, "{what}");
    }
    let all = async |kinds: &str| {
        kubectl(stack, &format!("get {kinds} -n abide-sandboxes -l abide/sandbox -o json")).await.json()["items"]
            .as_array()
            .unwrap()
            .clone()
    };

    let config = kube::Config::from_custom_kubeconfig(
        kube::config::Kubeconfig::read_from(&stack.env["KUBECONFIG"]).unwrap(),
        &Default::default(),
    )
    .await;
    let driver =
        Kubernetes::with(config.unwrap().try_into().unwrap(), Some("abide-sandboxes".into()), container("abide:1"));
    check_life_cycle(&driver).await;
    let tokenless = blueprint(None);
    driver.ensure(&tokenless).await.unwrap();
    assert!(
        all("secrets").await[0]["data"].is_null() && !all("deployments").await[0].to_string().contains("ABIDE_TOKEN")
    );
    driver.remove(&tokenless.name).await.unwrap();
    eventually("an empty namespace", async || all("deployments,secrets,pvc,pods").await.is_empty()).await;

    stack.apply("{kind: Agent, metadata: {name: coder}, spec: {model: openai/stand-in, workspace: {}}}").await;
    let run = stack.start(&["coder", "go"]).await;
    // The namespace admits only restricted pods.
    eventually("a pod", async || all("pods").await.len() == 1).await;
    let [deployment, secret, claim] = &all("deployments,secrets,pvc").await[..] else { panic!("one of each") };
    let (pod, name) = (&deployment["spec"]["template"]["spec"], deployment["metadata"]["name"].as_str().unwrap());
    assert_eq!(
        json!([
            deployment["spec"]["strategy"]["type"],
            pod["automountServiceAccountToken"],
            pod["containers"][0]["resources"]["limits"],
            claim["spec"]["resources"]["requests"],
            claim["spec"]["storageClassName"]
        ]),
        json!(["Recreate", false, {"cpu": "2", "memory": "2Gi"}, {"storage": "10Gi"}, "fast"])
    );
    assert!(secret["data"]["ABIDE_TOKEN"].is_string() && !deployment.to_string().contains("abide_sandbox_"));
    let reason = stack.json(1, &["wait", &run]).await["reason"].to_string();
    assert!(reason.contains(name) && reason.contains("its pod is Pending"), "{reason}");

    let has_replicas = async |count: u64| {
        eventually("a scaling", async || all("deployments").await[0]["spec"]["replicas"] == count).await
    };
    has_replicas(0).await;
    stack.abide(&["recover", &run, "--detach"]).await.exits(0);
    has_replicas(1).await;
    assert_eq!(all("pvc").await[0]["metadata"]["uid"], claim["metadata"]["uid"]);

    stack.apply("{document: {dsl: 1.0.0, namespace: t, name: job, version: 1.0.0}, do: [a: {run: {shell: {command: 'true'}}}]}").await;
    stack.start(&["job"]).await;
    eventually("a workflow's sandbox", async || all("deployments,secrets,pvc").await.len() == 6).await;
    eventually("its removal", async || all("deployments,secrets,pvc").await.len() == 3).await;
}
