//! The commands in the README and the manual, taken from those pages and run by a shell.

use std::{collections::BTreeSet, fs, path::Path};

use abide_tests::{Authority, Model, Output, Play, Reply, Web, eventually, services::Temporal, within};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::{
    coder::write,
    shop::{Shop, Transport, calls, charge, own_temporal},
};

/// These build abide, or test it. `scripts/check-install` runs the first.
const OF_THE_PROJECT: [&str; 9] = [
    "cargo install",
    "cargo test",
    "cargo bench",
    "tests/rig/",
    "tests/fuzz/",
    "SEED=",
    "SIMULATED_RUNS=",
    "RECORD_HISTORIES=",
    "INTEROP_TOOLS=",
];

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn pages() -> Vec<(String, String)> {
    let docs = fs::read_dir(root().join("docs")).unwrap().map(|file| file.unwrap().path());
    let files = docs.filter(|path| path.extension().is_some_and(|kind| kind == "md")).chain([root().join("README.md")]);
    files.map(|path| (path.file_stem().unwrap().display().to_string(), fs::read_to_string(path).unwrap())).collect()
}

fn blocks(page: &str, language: &str) -> Vec<String> {
    let text = pages().into_iter().find(|(name, _)| name == page).unwrap().1;
    text.split(&format!("```{language}\n")).skip(1).map(|rest| rest.split("```").next().unwrap().into()).collect()
}

/// Somebody who types what the pages say, with values of their own for the placeholders.
struct Reader {
    shop: Shop,
    /// Each with its page.
    unread: Vec<(String, String)>,
    /// The `export` lines so far.
    exported: String,
}

impl Reader {
    /// Takes the page's first unread line that starts so.
    fn line(&mut self, page: &str, start: &str, values: &[(&str, &str)]) -> String {
        let found = self.unread.iter().position(|(name, line)| name == page && line.starts_with(start));
        let line = self.unread.remove(found.unwrap_or_else(|| panic!("{page} has no `{start}`"))).1;
        values.iter().fold(line, |line, (placeholder, value)| {
            assert!(line.contains(placeholder), "`{line}` has no {placeholder}");
            line.replacen(placeholder, value, 1)
        })
    }

    fn exports(&mut self, page: &str, name: &str, values: &[(&str, &str)]) {
        let line = self.line(page, &format!("export {name}"), values);
        self.exported += &format!("{line}\n");
    }

    async fn types(&mut self, page: &str, start: &str, values: &[(&str, &str)], code: i32) -> Output {
        let line = self.line(page, start, values);
        println!("{page}: {line}");
        self.shell(&line).await.exits(code)
    }

    async fn shell(&self, line: &str) -> Output {
        Output::of(self.shop.program("bash", &["-ec", &format!("{}{line}", self.exported)]).spawn().unwrap()).await
    }

    /// A page's `abide worker`, once it is ready.
    async fn worker(&mut self, page: &str) -> tokio::process::Child {
        let line = self.line(page, "abide worker", &[]);
        let mut worker = self.shop.program("bash", &["-ec", &format!("{}exec {line}", self.exported)]).spawn().unwrap();
        let mut log = BufReader::new(worker.stderr.take().unwrap()).lines();
        while !within("a worker", log.next_line()).await.unwrap().expect("it runs").contains("the worker is ready") {}
        tokio::spawn(async move { while let Ok(Some(_)) = log.next_line().await {} });
        worker
    }

    async fn latest_run(&self) -> String {
        self.shop.json(0, &["runs", "--limit", "1"]).await[0]["id"].as_str().unwrap().into()
    }
}

#[tokio::test]
async fn every_command_that_the_manual_shows_works() {
    let _temporal = own_temporal();
    let model = Model::start(|asked| match (asked.turn, asked.user[0].as_str()) {
        (0, "fix the failing test") => Play::Call(vec![write("src/a.rs", "a"), write("b.rs", "b")]),
        (0, "charge") => calls([charge(1)]),
        (0, "book") => calls([("book", json!({"n": 1}))]),
        _ => Play::say("done"),
    });
    let mut shop = Shop::with(model.await).await;
    fs::create_dir(shop.folder().join("bin")).unwrap();
    std::os::unix::fs::symlink(&shop.binary, shop.folder().join("bin/abide")).unwrap();
    std::os::unix::fs::symlink(&shop.env["ABIDE_TEMPORAL_BIN"], shop.folder().join("bin/temporal")).unwrap();
    shop.script("bin/npx", &format!("exec {} {}", env!("CARGO_BIN_EXE_stdio-tools"), shop.tools.url));
    shop.stack.set("PATH", format!("{}/bin:{}", shop.folder().display(), shop.env["PATH"]));
    shop.stack.set("BROWSER", "true");
    // The worker has to find that `npx` too.
    shop.abide(&["down"]).await.exits(0);

    let lines_of = |(page, _): (String, String)| {
        let lines: Vec<_> = blocks(&page, "sh").concat().lines().map(|line| (page.clone(), line.to_owned())).collect();
        lines
    };
    let is_users =
        |(_, line): &(_, String)| !line.is_empty() && !OF_THE_PROJECT.iter().any(|start| line.starts_with(start));
    let unread = pages().into_iter().flat_map(lines_of).filter(is_users).collect();
    let mut reader = Reader { shop, unread, exported: String::new() };

    Box::pin(in_a_project(&mut reader)).await;
    Box::pin(with_people(&mut reader)).await;
    Box::pin(with_workflows(&mut reader)).await;
    Box::pin(on_a_cluster(&mut reader)).await;
    assert_eq!(reader.unread, [], "no test runs these");
}

async fn in_a_project(reader: &mut Reader) {
    let project = format!(
        "mkdir -p project/skills/pdf; cd project; cp -r '{}/examples' .
         printf -- '---\\nname: pdf\\ndescription: Fills in forms.\\n---\\nFill.' > skills/pdf/SKILL.md
         git init -q; git add .; git -c user.name=Ada -c user.email=ada@example.com commit -qm first; git tag v1.2.0",
        root().display()
    );
    reader.shell(&project).await.exits(0);
    reader.exported = "cd project\n".into();
    reader.shop.write("project/files.yaml", &blocks("README", "yaml")[0]);

    reader.types("README", "cargo run -- demo", &[("cargo run --", "abide")], 0).await;
    reader.types("installing", "mkdir", &[], 0).await;
    reader.types("installing", "abide completions", &[], 0).await;
    reader.types("installing", "abide man", &[], 0).await;
    reader.exports("README", "ANTHROPIC_API_KEY", &[("…", "sk-ant-exported")]);
    reader.types("README", "abide run files.yaml", &[], 0).await;
    assert_eq!(reader.shop.model.last().key, "sk-ant-exported");

    for page in ["README", "workspaces"] {
        reader.types(page, "abide apply -f examples/coder.yaml", &[], 0).await;
        reader.types(page, "abide run coder", &[], 3).await;
        let run = reader.latest_run().await;
        if page == "README" {
            reader.shop.abide(&["review", &run, "--reject-all"]).await.exits(0);
        } else {
            assert!(reader.types("review", "abide review", &[("RUN", &run)], 0).await.stdout.contains("src/a.rs"));
            reader.types("review", "abide review RUN --reject", &[("RUN", &run)], 0).await;
            reader.shop.completed(&run).await;
            reader.types("review", "abide review RUN --patch", &[("RUN", &run)], 0).await;
            reader.shell("test -f b.rs && test ! -e src/a.rs && grep -q b.rs changes.patch").await.exits(0);
            reader.types("review", "abide download RUN --overwritten", &[("RUN", &run)], 0).await;
            reader.shell("grep -q a saved/src/a.rs").await.exits(0);
        }
        reader.shop.completed(&run).await;
    }
    reader.types("skills", "abide apply", &[], 0).await;
    reader.types("skills", "abide run", &[], 0).await;
    assert!(reader.shop.model.last().system.contains("Fills in forms."));
    for page in ["README", "plugins"] {
        reader.types(page, "abide plugin push", &[], 0).await;
        reader.types(page, "abide run plain-english", &[], 0).await;
    }
    for page in ["README", "console"] {
        let link = reader.types(page, "abide console", &[], 0).await.stdout;
        assert!(reqwest::get(link.trim()).await.unwrap().status().is_success());
    }
    for page in ["README", "datastores"] {
        reader.types(page, "abide run examples/clinic.yaml", &[], 0).await;
        assert!(reader.types(page, "abide records", &[], 0).await.stdout.contains("Asha Rao"));
    }
    reader.types("datastores", "abide records", &[], 0).await;
    reader.shell("test $(wc -l < bookings.csv) = 2").await.exits(0);
    reader.shop.apply(&blocks("datastores", "yaml")[0].replace("clinic", "surgery")).await;
    reader.shop.write("home/config.toml", "webhooks_listen = '127.0.0.1:0'");
    reader.types("channels", "abide down", &[], 0).await;
    let warned = reader.types("channels", "abide apply", &[], 0).await.stderr;
    assert!(warned.matches("warning").count() == 1 && warned.contains("WHATSAPP_APP_SECRET"), "{warned}");
    reader.shop.apply(&blocks("channels", "yaml")[0]).await;
    let notes = reader.types("README", "abide run examples/release-notes.yaml", &[], 3).await;
    assert!(notes.stderr.contains("Publish these notes?"), "{notes:#?}");
}

async fn with_people(reader: &mut Reader) {
    let fields = json!({"seat": {"type": "string"}, "bags": {"type": "integer"}});
    let form = json!({"message": "Which seat?", "requestedSchema": {"type": "object", "properties": fields}});
    let page =
        json!({"mode": "url", "elicitationId": "1", "message": "Link your card", "url": "https://shop.example/link"});
    let mut questions = [form.clone(), page, form].into_iter();
    reader.shop.tools.add("book", move |_| Reply::Ask(questions.next().unwrap()));
    for _ in 0..3 {
        let run = reader.shop.start(&["clerk", "book", "--approve-all"]).await;
        let (question, _) = reader.shop.awaited(&run, "questions").await;
        reader.types("servers", "abide answer", &[("3f2a", &question)], 0).await;
        reader.shop.completed(&run).await;
    }

    reader.shop.configure("{on_unknown_outcome: ask}").await;
    reader.shop.tools.fail("charge", &[502]);
    let run = reader.shop.start(&["clerk", "charge", "--approve-all"]).await;
    let (operation, _) = reader.shop.awaited(&run, "operations").await;
    assert!(reader.types("operations", "abide operations", &[], 0).await.stdout.contains(&operation[..8]));
    reader.types("operations", "abide resolve", &[("ID", &operation)], 0).await;
    reader.shop.completed(&run).await;

    reader.shop.write("project/agents/shop.yaml", reader.shop.yaml(Transport::Http));
    reader.types("regression", "abide record", &[("RUN", &run)], 0).await;
    reader.types("regression", "abide apply", &[], 0).await;
    reader.types("regression", "abide test", &[], 0).await;
    reader.types("testing", "abide history", &[("RUN", &run)], 0).await;
    reader.types("testing", "abide replay", &[], 0).await;
}

async fn with_workflows(reader: &mut Reader) {
    let web = Web::start(|_| (200, json!({}))).await;
    reader.shop.write("project/refund.yaml", blocks("workflows", "yaml")[0].replace("https://shop.example", &web.url));
    reader.types("workflows", "abide run", &[], 3).await;
    let run = reader.latest_run().await;
    let (question, _) = reader.shop.awaited(&run, "questions").await;
    reader.types("workflows", "abide send", &[("RUN", &run)], 0).await;
    reader.types("workflows", "abide answer", &[("ID", &question)], 0).await;
    reader.shop.completed(&run).await;
    assert!(reader.types("workflows", "abide show", &[("RUN", &run)], 0).await.stdout.contains("pay"));
    assert_eq!(web.visits("/refunds")[0].body, r#"{"order":1042}"#);
}

/// On PostgreSQL and a bucket where the suite runs on those. Otherwise their variables are empty, and so count as not set.
async fn on_a_cluster(reader: &mut Reader) {
    reader.shop.abide(&["down"]).await.exits(0);
    let (temporal, other) = (Temporal::start("").await, crate::shop::stack().await);
    let [database, blobs, key] = ["ABIDE_DATABASE_URL", "ABIDE_BLOB_URL", "ABIDE_SECRET_KEY"]
        .map(|name| format!("'{}'", other.env.get(name).map_or("", String::as_str)));
    let home = other.home().display().to_string();
    reader.exported = format!("export ABIDE_HOME={home} TEMPORAL_DEPLOYMENT_NAME=abide TEMPORAL_WORKER_BUILD_ID=one\n");

    let values = [("…", &*temporal.address), ("postgres://…", &database), ("s3://…", &blobs), ("…", &key)];
    reader.exports("README", "TEMPORAL_ADDRESS", &values);
    reader.worker("README").await.kill().await.unwrap();

    let config = other.write("config.toml", "[api]\nlisten = '127.0.0.1:0'").display().to_string();
    reader.exports("cluster", "TEMPORAL_ADDRESS", &[("temporal:7233", &temporal.address), ("=abide", "=default")]);
    reader.exports(
        "cluster",
        "ABIDE_DATABASE_URL",
        &[("postgres://abide:PASSWORD@db/abide?sslmode=verify-full", &database)],
    );
    reader.exports("cluster", "ABIDE_BLOB_URL", &[("s3://my-bucket/abide", &blobs)]);
    reader.exports("cluster", "ABIDE_SECRET_KEY", &[("…", &key)]);
    reader.exports("cluster", "ABIDE_CONFIG", &[("/etc/abide/config.toml", &config)]);
    let _worker = reader.worker("cluster").await;
    // Without the programs that would reach the worker's account.
    reader.types("cluster", "sudo", &[("sudo -u abide", "env"), ("/var/lib/abide", &home)], 0).await;
    reader.types("cluster", "kubectl", &[("kubectl exec deploy/abide --", "")], 0).await;
    // It asks for a confirmation, and fails until Temporal has heard of the build.
    let make_current = reader.line("cluster", "temporal worker", &[]) + " --yes";
    eventually("a current version", async || reader.shell(&make_current).await.code == 0).await;

    let idle = "{document: {dsl: 1.0.0, namespace: a, name: idle, version: 1.0.0}, do: [{rest: {wait: PT1H}}]}";
    let run = format!("abide run '{}' --detach", other.write("idle.yaml", idle).display());
    let run = reader.shell(&run).await.exits(0).stdout;
    // The workflow starts a moment after the run.
    let (terminate, show) =
        (reader.line("cluster", "temporal workflow", &[("RUN", run.trim())]), format!("abide show --json {run}"));
    eventually("the run's end", async || {
        reader.shell(&terminate).await;
        reader.shell(&show).await.json()["state"] == "terminated"
    })
    .await;

    reader.types("end-users", "abide token create ann", &[], 0).await;
    reader.types("end-users", "abide token create backend", &[], 0).await;
    let token = reader.types("access", "abide token create", &[], 0).await.stdout;
    let status = reader.shell("abide status --json").await.json();
    let values =
        [("https://abide.example.com:7464", status["api_address"].as_str().unwrap()), ("abide_…", token.trim())];
    reader.exports("access", "ABIDE_ADDRESS", &values);
    reader.types("access", "abide inbox", &[], 0).await;
    reader.types("inbox", "abide inbox", &[], 0).await;
}

#[test]
fn every_whole_document_in_the_manual_is_valid() {
    let is_whole =
        |block: &String| block.lines().any(|line| line.starts_with("kind:") || line.starts_with("document:"));
    let documents: Vec<_> = pages().iter().flat_map(|(page, _)| blocks(page, "yaml")).filter(is_whole).collect();
    assert!(documents.len() >= 10);
    for document in documents {
        let errors = abide_documents::read("page.yaml", document.as_bytes()).errors;
        assert!(errors.is_empty(), "{}", errors[0]);
    }
}

#[tokio::test]
async fn every_command_and_flag_in_the_running_text_exists() {
    let _temporal = own_temporal();
    let stack = crate::shop::stack().await;
    let quoted = pages().into_iter().flat_map(|(_, text)| {
        let commands: Vec<_> =
            text.split("`abide ").skip(1).map(|rest| rest.split('`').next().unwrap().to_owned()).collect();
        commands
    });
    let commands: BTreeSet<String> = quoted.filter(|command| !command.starts_with("COMMAND")).collect();
    assert!(commands.len() > 40);
    for command in commands {
        let words: Vec<_> = command.split([' ', '[', ']']).collect();
        let has_subcommands = ["plugin", "schedule", "token", "trigger"].contains(&words[0]) && words.len() > 1;
        let name = &words[..1 + usize::from(has_subcommands)];
        let help = stack.abide(&[name, &["--help"]].concat()).await.exits(0).stdout;
        let known: Vec<_> = help.split([' ', ',', '\n']).collect();
        assert!(words.iter().filter(|word| word.starts_with('-')).all(|flag| known.contains(flag)), "abide {command}");
    }
}

/// With addresses on loopback, a certificate of its own, and a stand-in for Docker.
#[tokio::test]
async fn a_worker_starts_with_all_the_settings_in_the_manual() {
    let _temporal = own_temporal();
    let mut stack = crate::shop::stack().await;
    let (_engine, host) = crate::workspaces::docker::start_engine(&stack);
    stack.set("DOCKER_HOST", host);
    Authority::generate().install(&stack);
    let (mut config, mut models) = (toml::Table::new(), toml::Table::new());
    for block in pages().iter().flat_map(|(page, _)| blocks(page, "toml")) {
        let block = ["0.0.0.0:9464", "0.0.0.0:7464", "0.0.0.0:7466", "0.0.0.0:7468"]
            .iter()
            .fold(block, |block, address| block.replace(address, "127.0.0.1:0"))
            .replace("/etc/abide/tls.crt", "cert.pem")
            .replace("/etc/abide/tls.key", "key.pem");
        assert!(!block.contains("0.0.0.0"), "{block}");
        let file = if block.contains(".models.") { &mut models } else { &mut config };
        merge(file, block.parse().unwrap());
    }
    assert!(config.len() >= 8 && !models.is_empty());
    stack.write("home/config.toml", config.to_string());
    stack.write("home/models.toml", models.to_string());
    assert!(stack.worker(&[]).await.is_some());
}

fn merge(file: &mut toml::Table, block: toml::Table) {
    for (key, value) in block {
        match (file.get_mut(&key), value) {
            (Some(toml::Value::Table(table)), toml::Value::Table(more)) => merge(table, more),
            (Some(_), _) => panic!("two blocks set `{key}`, and only one would be tried"),
            (None, value) => drop(file.insert(key, value)),
        }
    }
}
