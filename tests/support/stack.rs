//! A home of its own, used the way a person uses one: through the real binary, which starts its own worker and Temporal.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    process::Stdio,
};

use abide_store::Store;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use sqlx::{AnyConnection, Connection};
use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
};

use crate::{Model, eventually, shared_temporal::Namespace, within};

pub struct Stack {
    pub binary: PathBuf,
    pub env: BTreeMap<String, String>,
    folder: TempDir,
    shared_temporal: Option<Namespace>,
}

#[derive(Debug)]
pub struct Output {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    pub async fn of(child: Child) -> Self {
        let output = within("the end of a command", child.wait_with_output()).await.unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { code: output.status.code().unwrap_or(-1), stdout: text(output.stdout), stderr: text(output.stderr) }
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, code, "{self:#?}");
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        self.stdout.parse().unwrap_or_else(|_| panic!("stdout is not JSON: {self:#?}"))
    }
}

impl Stack {
    pub async fn new(binary: &str) -> Self {
        let folder = tempfile::Builder::new().prefix("abide-test-").tempdir().unwrap();
        let temporal = abide::temporal_program().await.unwrap();
        let env = [
            ("ABIDE_HOME", folder.path().join("home").display().to_string()),
            ("ABIDE_TEMPORAL_BIN", temporal.display().to_string()),
            ("HOME", folder.path().display().to_string()),
            ("PATH", std::env::var("PATH").unwrap()),
            ("USER", "ada".into()),
            ("TZ", "UTC".into()),
        ];
        let mut env = BTreeMap::from(env.map(|(name, value)| (name.to_owned(), value)));
        env.extend(abide_store_tests::store_settings().await);
        Self { binary: binary.into(), env, folder, shared_temporal: None }
    }

    /// Its worker joins a Temporal that other tests use too, and starts no dev server.
    pub async fn on_shared_temporal(binary: &str) -> Self {
        let mut stack = Self::new(binary).await;
        let namespace = Namespace::take(stack.env["ABIDE_TEMPORAL_BIN"].as_ref()).await;
        stack.set("TEMPORAL_ADDRESS", namespace.address());
        stack.set("TEMPORAL_NAMESPACE", &namespace.name);
        stack.shared_temporal = Some(namespace);
        stack
    }

    /// The store itself, for what no command shows. Its key is a new one, unless the stack's settings have one.
    pub async fn store(&self) -> Store {
        abide_store_tests::open_store(self.home(), &self.env).await
    }

    pub async fn database(&self) -> AnyConnection {
        abide_store_tests::connect_to_database(self.home(), &self.env).await
    }

    /// SIGSTOP. SQLite has one writer, so there it must not come inside a transaction.
    pub async fn suspend(&self, worker: u64) {
        let mut database = self.database().await;
        let lock = database
            .begin_with(if self.env.contains_key("ABIDE_DATABASE_URL") { "BEGIN" } else { "BEGIN IMMEDIATE" })
            .await
            .unwrap();
        send_signal(worker, Signal::STOP);
        // The signal reaches its threads one by one, and the last could still take the lock.
        eventually("the worker's stop", async || is_stopped(worker)).await;
        lock.rollback().await.unwrap();
    }

    /// A command with other settings, such as another token.
    pub async fn abide_with(&self, env: &[(&str, &str)], args: &[&str]) -> Output {
        Output::of(self.program(&self.binary, args).envs(env.iter().copied()).spawn().unwrap()).await
    }

    /// Runs a command with this token in place of the home's own.
    pub async fn as_holder_of(&self, token: &str, args: &[&str]) -> Output {
        let socket = format!("unix:{}", self.home().join("run/api.sock").display());
        self.abide_with(&[("ABIDE_ADDRESS", &socket), ("ABIDE_TOKEN", token)], args).await
    }

    /// Gives its secret.
    pub async fn token(&self, org: &str, person: &str, permissions: &str) -> String {
        let made = self.abide(&["token", "create", person, "--permissions", permissions, "--org", org]).await;
        made.exits(0).stdout.trim().into()
    }

    /// The process of each sandbox that runs, by its name.
    pub fn sandboxes(&self) -> BTreeMap<String, u64> {
        let locks = fs::read_dir(self.home().join("sandboxes")).into_iter().flatten().flatten().map(|file| file.path());
        let held = locks.filter(|path| fs::File::open(path).is_ok_and(|lock| lock.try_lock_shared().is_err()));
        held.filter_map(|path| {
            Some((path.file_stem()?.to_str()?.into(), fs::read_to_string(&path).ok()?.parse().ok()?))
        })
        .collect()
    }

    pub fn set(&mut self, name: &str, value: impl ToString) {
        self.env.insert(name.into(), value.to_string());
    }

    pub fn use_model(&mut self, model: &Model) {
        self.set("ANTHROPIC_BASE_URL", &model.url);
        self.set("ANTHROPIC_API_KEY", "sk-ant-stand-in");
        self.set("OPENAI_BASE_URL", format!("{}/v1", model.url));
        self.set("OPENAI_API_KEY", "sk-openai-stand-in");
    }

    /// Where commands run.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn home(&self) -> &Path {
        Path::new(&self.env["ABIDE_HOME"])
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.folder().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    /// Any program, in this stack's folder and environment.
    pub fn program(&self, program: impl AsRef<std::ffi::OsStr>, args: &[&str]) -> Command {
        let mut command = Command::new(program);
        command.args(args).env_clear().envs(&self.env).current_dir(self.folder()).kill_on_drop(true);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub fn spawn(&self, args: &[&str]) -> Child {
        self.program(&self.binary, args).spawn().unwrap()
    }

    pub async fn abide(&self, args: &[&str]) -> Output {
        Output::of(self.spawn(args)).await
    }

    /// Runs a command with `--json`, and requires this exit status.
    pub async fn json(&self, code: i32, args: &[&str]) -> Value {
        self.abide(&[args, &["--json"]].concat()).await.exits(code).json()
    }

    pub async fn apply(&self, yaml: &str) {
        self.write("applied.yaml", yaml);
        self.abide(&["apply", "-f", "applied.yaml"]).await.exits(0);
    }

    /// Starts a run, and gives its id.
    pub async fn start(&self, args: &[&str]) -> String {
        self.abide(&[&["run", "--detach"], args].concat()).await.exits(0).stdout.trim().to_owned()
    }

    /// Waits until the run waits for a person, and gives the ids of its approvals.
    pub async fn approvals(&self, run: &str) -> Vec<String> {
        let run = self.json(3, &["wait", run]).await;
        run["waiting"]["approvals"]
            .as_array()
            .unwrap()
            .iter()
            .map(|approval| approval["id"].as_str().unwrap().to_owned())
            .collect()
    }

    /// Waits until the run waits for a person, and gives the first thing in this list of its `waiting`.
    pub async fn awaited(&self, run: &str, list: &str) -> (String, Value) {
        let run = self.json(3, &["wait", run]).await;
        let first = &run["waiting"][list][0];
        (first["id"].as_str().unwrap_or_else(|| panic!("{run:#}")).to_owned(), first.clone())
    }

    /// `abide login`, with a browser that follows the address.
    pub async fn log_in(&self, args: &[&str]) -> Output {
        let mut login = self.spawn(&[&["login", "--no-browser"], args].concat());
        let (mut lines, mut stderr) = (BufReader::new(login.stderr.take().unwrap()).lines(), String::new());
        while let Some(line) = within("a login", lines.next_line()).await.unwrap() {
            if line.starts_with("  http") {
                // The command may be gone before the page has loaded.
                let _ = reqwest::get(line.trim()).await;
            }
            stderr += &(line + "\n");
        }
        Output { stderr, ..Output::of(login).await }
    }

    /// Starts one more worker on this home, and waits until it is ready. Gives its socket too.
    pub async fn another_worker(&self, name: &str) -> (Child, String) {
        let socket = self.folder().join(name).display().to_string();
        (self.worker(&["--listen", &socket]).await.expect("a worker starts"), socket)
    }

    /// In the foreground, and ready. None if it has refused to start.
    pub async fn worker(&self, flags: &[&str]) -> Option<Child> {
        fs::create_dir_all(self.home().join("logs")).unwrap();
        let log = fs::File::options().create(true).append(true).open(self.home().join("logs/worker.log")).unwrap();
        let mut worker =
            self.program(&self.binary, &[&["worker", "--json"], flags].concat()).stderr(log).spawn().unwrap();
        let ready = within("a worker's start", BufReader::new(worker.stdout.take().unwrap()).lines().next_line()).await;
        ready.unwrap().filter(|line| line.contains("\"running\"")).map(|_| worker)
    }

    pub async fn completed(&self, run: &str) -> Value {
        self.json(0, &["wait", run]).await
    }

    /// Fails if the log has a gap.
    pub async fn events(&self, run: &str) -> Vec<Value> {
        let log = self.abide(&["logs", run, "--view", "debug", "--json"]).await.exits(0).stdout;
        let events: Vec<Value> = log.lines().map(|line| line.parse().unwrap()).collect();
        assert!(events.iter().zip(1..).all(|(event, seq)| event["seq"] == seq), "{log}");
        events
    }

    /// One field of each event of a type.
    pub async fn logged(&self, run: &str, kind: &str, field: &str) -> Vec<Value> {
        self.events(run).await.iter().filter(|event| event["type"] == kind).map(|event| event[field].clone()).collect()
    }

    /// Temporal's own command line, on this stack's server and namespace.
    pub async fn temporal(&self, args: &[&str]) -> Output {
        let status = self.json(0, &["up"]).await;
        let mut command = self.program(&self.env["ABIDE_TEMPORAL_BIN"], args);
        Output::of(command.args(["--address", status["temporal_address"].as_str().unwrap()]).spawn().unwrap())
            .await
            .exits(0)
    }

    /// Signals a workflow as somebody with access to Temporal could. `input` is JSON.
    pub async fn signal(&self, workflow_id: &str, name: &str, input: &str) {
        self.temporal(&["workflow", "signal", "--workflow-id", workflow_id, "--name", name, "--input", input]).await;
    }

    /// Gives the stack a dev server of its own, with one more setting.
    pub fn configure_temporal(&mut self, setting: &str) {
        self.env.remove("TEMPORAL_ADDRESS");
        self.env.remove("TEMPORAL_NAMESPACE");
        let real = &self.env["ABIDE_TEMPORAL_BIN"];
        let wrapper = self.script(
            "temporal",
            &format!("[ \"$1\" = server ] && set -- \"$@\" --dynamic-config-value '{setting}'\nexec '{real}' \"$@\""),
        );
        self.set("ABIDE_TEMPORAL_BIN", wrapper.display());
    }

    /// Writes a shell script that can be run.
    pub fn script(&self, name: &str, body: &str) -> PathBuf {
        let (draft, path) =
            (self.write(&format!("{name}.draft"), format!("#!/bin/sh\n{body}\n")), self.folder().join(name));
        // Copied by another process. A file that this one had open for writing while a test forked could not be run.
        assert!(std::process::Command::new("install").arg(draft).arg(&path).status().unwrap().success());
        path
    }

    pub async fn worker_pid(&self) -> u64 {
        self.abide(&["status", "--json"]).await.json()["pid"].as_u64().unwrap()
    }

    pub async fn dev_server_pid(&self) -> u64 {
        self.json(0, &["status"]).await["dev_server_pid"].as_u64().unwrap()
    }

    /// `kill -9`. The next command starts another.
    pub async fn kill_worker(&self) {
        let pid = self.worker_pid().await;
        send_signal(pid, Signal::KILL);
        eventually("the worker's death", async || !is_alive(pid)).await;
    }

    /// In kB, on Linux.
    pub async fn worker_memory(&self) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.worker_pid().await)).unwrap();
        status
            .lines()
            .find_map(|line| line.strip_prefix("VmRSS:")?.trim().trim_end_matches(" kB").parse().ok())
            .unwrap()
    }

    /// Its process id, without asking a worker.
    pub fn running_dev_server(&self) -> Option<u64> {
        let record: Value = fs::read_to_string(self.home().join("temporal/server.json")).ok()?.parse().ok()?;
        record["pid"].as_u64().filter(|_| self.is_locked("dev-server"))
    }

    fn is_locked(&self, name: &str) -> bool {
        fs::File::open(self.home().join(format!("run/{name}.lock"))).is_ok_and(|lock| lock.try_lock_shared().is_err())
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        let read = |file: &str| fs::read_to_string(self.home().join(file)).unwrap_or_default();
        let worker = read("run/worker.lock").parse().ok();
        if let Some(pid) = worker.filter(|_| self.is_locked("worker")) {
            send_signal(pid, Signal::KILL);
        }
        if let Some(pid) = self.running_dev_server() {
            send_signal(pid, Signal::KILL);
        }
        self.sandboxes().into_values().for_each(|pid| send_signal(pid, Signal::KILL));
        if std::thread::panicking() {
            eprintln!("--- worker.log\n{}--- temporal.log\n{}", read("logs/worker.log"), read("logs/temporal.log"));
        }
    }
}

/// It may have ended already.
pub fn send_signal(pid: u64, signal: Signal) {
    let _ = kill_process(Pid::from_raw(pid as i32).unwrap(), signal);
}

fn is_stopped(pid: u64) -> bool {
    let mut threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    threads.all(|thread| fs::read_to_string(thread.path().join("stat")).is_ok_and(|stat| stat.contains(") T ")))
}

/// A zombie counts as dead, once its last thread has gone: until then it holds its files.
pub fn is_alive(pid: u64) -> bool {
    let Ok(threads) = fs::read_dir(format!("/proc/{pid}/task")) else {
        return !cfg!(target_os = "linux")
            && rustix::process::test_kill_process(Pid::from_raw(pid as i32).unwrap()).is_ok();
    };
    threads.count() > 1 || fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}
