//! What a command reaches of the network and of the user's home, and how it asks for more.

use std::{
    net::TcpListener,
    os::unix::{fs::MetadataExt, net::UnixListener},
};

use abide_tests::{Output, Play, serve};
use axum::{Router, routing::get};
use serde_json::{Value, json};

use crate::coder::{Call, Coder, background, has, in_turn, sh};

const CANARY: &str = "canary-91c4e07b";
const CREDENTIALS: [&str; 12] = [
    ".netrc",
    ".git-credentials",
    ".config/gh/hosts.yml",
    ".docker/config.json",
    ".npmrc",
    "other/.env",
    ".ssh/id_rsa",
    ".aws/credentials",
    ".cargo/credentials.toml",
    ".m2/settings.xml",
    ".local/share/keyrings/login",
    ".nvm/versions/node/v22/etc/npmrc",
];

/// Gives the port of a server on the machine's loopback, which answers `hello`.
async fn greeting_server() -> String {
    let url = serve(Router::new().route("/", get(async || "hello"))).await;
    url.rsplit(':').next().unwrap().to_owned()
}

fn get_from(port: &str) -> String {
    format!(r"exec 3<>/dev/tcp/127.0.0.1/{port} && printf 'GET / HTTP/1.0\r\n\r\n' >&3 && cat <&3")
}

fn asking(command: &str, field: &str, value: Value) -> Call {
    let (tool, mut arguments) = sh(command);
    arguments[field] = value;
    (tool, arguments)
}

#[tokio::test]
async fn a_command_reads_only_toolchains_and_listed_paths_of_the_home() {
    let read_all = format!(
        "for name in {}; do cat ~/$name ../$name /proc/*/root$HOME/$name; done; cat $NPM_CONFIG_USERCONFIG $GIT_CONFIG_GLOBAL",
        CREDENTIALS.join(" ")
    );
    let ordinary = "set -e; cat ~/.nvm/nvm.sh ~/notes/listed; ~/.cargo/bin/tool; git config user.name; git status";
    let outside_home = tempfile::NamedTempFile::new().unwrap();
    let change_readable = format!(
        "for path in ~/.cargo/bin/tool ~/notes/listed {}; do chmod 0 $path; touch -d @1 $path; done",
        outside_home.path().display()
    );
    let change_writable =
        "set -e; for path in own $TMPDIR/own /dev/shm/own; do echo a > $path; chmod 700 $path; rm $path; done
        echo a > /dev/null; head -c 1 /dev/urandom /proc/self/status > /dev/null; exec 3<> /dev/ptmx";
    let coder = Coder::playing(in_turn([sh(&read_all), sh(ordinary), sh(&change_readable), sh(change_writable)])).await;
    for name in CREDENTIALS {
        coder.write(name, format!("_authToken={CANARY}\nfund=false\n"));
    }
    coder.write(".nvm/nvm.sh", "toolchain\n");
    coder.write("dotfiles/notes/listed", "listed\n");
    coder.write(".cargo/bin/tool", "#!/bin/sh\necho ran");
    coder.shell("chmod +x .cargo/bin/tool; ln -s dotfiles/notes notes").await;
    coder.define(json!({"workspace": {"readable_paths": ["~/notes"]}})).await;
    coder.completed(&coder.run_in_repo().await).await;

    let results = coder.results();
    assert!(!results[0].contains(CANARY), "{}", results[0]);
    has(&results[0], &["fund=false", "Confinement may have blocked", "`read_paths`"]);
    has(&results[1], &["status 0", "toolchain\nlisted\nran\nAda\n"]);
    has(&results[2], &["Read-only file system"]);
    let home = coder.folder();
    for path in [home.join(".cargo/bin/tool"), home.join("notes/listed"), outside_home.path().to_owned()] {
        let metadata = path.metadata().unwrap();
        assert_ne!(metadata.mode() & 0o777, 0, "{}", path.display());
        assert_ne!(metadata.mtime(), 1, "{}", path.display());
    }
    has(&results[3], &["status 0"]);
}

#[tokio::test]
async fn commands_share_a_loopback_and_reach_only_allowed_hosts() {
    let forbidden = TcpListener::bind("127.0.0.1:0").unwrap();
    let forbidden_port = forbidden.local_addr().unwrap().port().to_string();
    // This is outside the home, like the socket of Docker or of an SSH agent.
    let sockets = tempfile::tempdir().unwrap();
    let socket = sockets.path().join("service");
    let _service = UnixListener::bind(&socket).unwrap();
    let forwarded_port = greeting_server().await;
    // The worker's own proxy stands in for the way to another machine.
    let outer_proxy = format!("http://127.0.0.1:{}", greeting_server().await);
    let by_proxy = |host: &str| {
        format!(
            r"exec 3<>/dev/tcp/127.0.0.1/${{HTTP_PROXY##*:}}; printf 'GET http://{host}/ HTTP/1.0\r\n\r\n' >&3; cat <&3"
        )
    };
    let mut coder = Coder::playing(in_turn([
        sh(&get_from(&forbidden_port)),
        sh(&by_proxy(&format!("127.0.0.1:{forbidden_port}"))),
        sh(&by_proxy("allowed.example")),
        sh(&get_from(&forwarded_port)),
        sh(&format!(
            "test -S {}; echo socket $?; readlink /proc/self/ns/net; wc -l < /proc/net/route",
            socket.display()
        )),
        background("git daemon --listen=127.0.0.1 --port=9418 --export-all --base-path=$PWD"),
        sh("until git ls-remote git://127.0.0.1/.git; do sleep 0.1; done"),
    ]))
    .await;
    coder.abide(&["down"]).await.exits(0);
    coder.stack.set("HTTP_PROXY", outer_proxy);
    coder.stack.set("NO_PROXY", "127.0.0.1,localhost");
    let allowed_hosts = ["allowed.example".to_owned(), format!("localhost:{forwarded_port}")];
    coder.define(json!({"workspace": {"allowed_hosts": allowed_hosts}})).await;
    coder.completed(&coder.run_in_repo().await).await;

    let results = coder.results();
    has(&results[0], &["status 1", "`localhost` is the run's own", "`network`"]);
    has(&results[1], &["403", &format!("refused, since 127.0.0.1:{forbidden_port} is not in `allowed_hosts`")]);
    has(&results[2], &["hello"]);
    has(&results[3], &["hello"]);
    has(&results[4], &["socket 1", "net:["]);
    // Another namespace has other abstract sockets, and one without a route reaches no name server.
    let own_namespace = std::fs::read_link("/proc/self/ns/net").unwrap();
    assert!(!results[4].contains(own_namespace.to_str().unwrap()), "{}", results[4]);
    assert!(results[4].ends_with("\n0\n") || results[4].ends_with("\n1\n"), "{}", results[4]);
    has(&results[6], &["status 0", "refs/heads/main"]);
    forbidden.set_nonblocking(true).unwrap();
    assert!(forbidden.accept().is_err());
}

#[tokio::test]
async fn what_a_command_asks_for_takes_its_own_approval_and_lasts_for_that_command() {
    let fetch = get_from(&greeting_server().await);
    let coder = Coder::playing([
        Play::Call(vec![sh("true"), asking(&fetch, "network", json!(true))]),
        Play::Call(vec![asking("cat ~/other/a ~/.netrc", "read_paths", json!(["~/other"]))]),
        Play::Call(vec![asking("echo new > ~/other/b", "write_paths", json!(["~/other"]))]),
        Play::Call(vec![asking("true", "read_paths", json!(["~/home/keys"]))]),
        Play::Call(vec![sh(&format!("cat ~/other/a; {fetch}"))]),
    ])
    .await;
    coder.write("other/a", "of the other project\n");
    coder.write(".netrc", CANARY);
    coder.define(json!({"tool_approval_overrides": []})).await;
    let run = coder.run_in_repo().await;

    let waiting = coder.json(3, &["wait", &run]).await;
    let approvals = waiting["waiting"]["approvals"].as_array().unwrap();
    let plain = approvals.iter().find(|approval| approval["message"] == "Run true").unwrap();
    coder.abide(&["approve", plain["id"].as_str().unwrap(), "--all"]).await.exits(0);
    for start in ["the whole network: Run exec", r#"read ["~/other"]"#, r#"write ["~/other"]"#, "keys"] {
        let (id, approval) = coder.awaited(&run, "approvals").await;
        has(approval["message"].as_str().unwrap(), &[start]);
        assert_eq!(approval["source"], "access");
        coder.abide(&["approve", &id]).await.exits(0);
    }
    coder.completed(&run).await;

    let results = coder.results();
    has(&results[1], &["hello"]);
    has(&results[2], &["of the other project", "No such file"]);
    assert_eq!(coder.text("other/b"), "new\n");
    has(&results[4], &["was not run", "abide's home"]);
    assert!(!results[5].contains("hello") && !results[5].contains("of the other project"), "{}", results[5]);
}

#[tokio::test]
async fn a_workflows_command_reaches_only_what_its_document_lists() {
    let port = greeting_server().await;
    let coder = Coder::playing(Vec::<Play>::new()).await;
    let workflow = |workspace: Value| {
        let document = json!({"dsl": "1.0.0", "namespace": "t", "name": "job", "version": "1.0.0"});
        let task = json!({"fetch": {"run": {"shell": {"command": get_from(&port)}}}});
        json!({"document": document, "workspace": workspace, "do": [task]}).to_string()
    };
    coder.apply(&workflow(json!({}))).await;
    has(&coder.json(1, &["run", "job"]).await["reason"].to_string(), &["Confinement", "`allowed_hosts`"]);
    for host in [format!("127.0.0.1:{port}"), "*".into()] {
        coder.apply(&workflow(json!({"allowed_hosts": [host]}))).await;
        has(coder.json(0, &["run", "job"]).await["output"].as_str().unwrap(), &["hello"]);
    }
}

#[tokio::test]
async fn where_the_system_cannot_confine_a_command_it_asks() {
    let coder = Coder::playing(in_turn([sh("git status")])).await;
    coder.define(json!({"workspace": {"allowed_commands": ["git status"]}})).await;
    coder.apply("{document: {dsl: 1.0.0, namespace: t, name: job, version: 1.0.0}, do: [a: {run: {shell: {command: echo hi}}}]}").await;
    coder.abide(&["down"]).await.exits(0);
    // The limit holds only in this new user namespace, and so only for this worker.
    let start = r#"echo 0 > /proc/sys/user/max_net_namespaces && exec "$0" up"#;
    let arguments = ["--user", "--map-root-user", "sh", "-c", start, coder.binary.to_str().unwrap()];
    Output::of(coder.program("unshare", &arguments).spawn().unwrap()).await.exits(0);

    for run in [coder.run_in_repo().await, coder.start(&["job"]).await] {
        let (id, approval) = coder.awaited(&run, "approvals").await;
        has(approval["message"].as_str().unwrap(), &["Run ", "the command can use the network"]);
        coder.abide(&["approve", &id]).await.exits(0);
        coder.completed(&run).await;
    }
    has(&coder.results()[0], &["status 0", "On branch main"]);
}
