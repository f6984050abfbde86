//! The setting of the tests of workspaces: the agent `coder`, and a repository in the folder `repo`.

use std::{
    collections::BTreeMap,
    fs,
    ops::Deref,
    os::unix::{ffi::OsStrExt, fs::PermissionsExt},
    path::{Path, PathBuf},
};

use abide_tests::{Model, Output, Play, Stack, Wire};
use serde_json::{Value, json};

use crate::shop::{PRIVATE, stack};

pub type Call = (&'static str, Value);

pub fn write(path: &str, content: &str) -> Call {
    ("!write_file", json!({"path": path, "content": content}))
}

pub fn edit(path: &str, old: &str, new: &str) -> Call {
    ("!edit_file", json!({"path": path, "old_string": old, "new_string": new}))
}

pub fn read(path: &str) -> Call {
    ("!read_file", json!({"path": path}))
}

/// Waits for its end.
pub fn sh(command: &str) -> Call {
    ("!execute", json!({"command": command, "yield_time_ms": 280_000}))
}

pub fn background(command: &str) -> Call {
    ("!execute", json!({"command": command, "yield_time_ms": 0}))
}

/// Each in a reply of its own.
pub fn in_turn(calls: impl IntoIterator<Item = Call>) -> Vec<Play> {
    calls.into_iter().map(|call| Play::Call(vec![call])).collect()
}

pub struct Coder {
    pub stack: Stack,
    pub model: Model,
}

impl Coder {
    /// Its commands need no approval.
    pub async fn playing(plays: impl Into<Vec<Play>>) -> Self {
        Self::with(Model::playing(plays).await).await
    }

    pub async fn with(model: Model) -> Self {
        let mut stack = stack().await;
        stack.use_model(&model);
        let rustup = std::env::var("RUSTUP_HOME").unwrap_or(format!("{}/.rustup", std::env::var("HOME").unwrap()));
        stack.set("RUSTUP_HOME", rustup);
        stack.write(".gitconfig", "[user]\nname = Ada\nemail = ada@example.com\n[init]\ndefaultBranch = main\n");
        let coder = Self { stack, model };
        coder.shell("mkdir repo && cd repo && git init -q && echo one > a.txt && echo two > b.txt && git add . && git commit -qm first").await;
        coder.define(json!({})).await;
        coder
    }

    /// These fields of its spec replace the usual ones.
    pub async fn define(&self, fields: Value) {
        let free = ["execute", "command_input"].map(|tool| json!({"tool_name": tool, "requires_approval": false}));
        let mut spec = json!({"model": Wire::Chat.model(), "workspace": {}, "tool_approval_overrides": free});
        spec.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        self.apply(&json!({"kind": "Agent", "metadata": {"name": "coder"}, "spec": spec}).to_string()).await;
    }

    pub async fn run(&self, flags: &[&str]) -> String {
        self.start(&[&["coder", PRIVATE], flags].concat()).await
    }

    pub async fn run_in_repo(&self) -> String {
        self.run(&["--workspace", "repo"]).await
    }

    /// As the user.
    pub async fn shell(&self, script: &str) -> String {
        Output::of(self.program("bash", &["-ec", script]).spawn().unwrap()).await.exits(0).stdout
    }

    /// Waits for the run's review, and gives the kind of each change by its path.
    pub async fn changes(&self, run: &str) -> BTreeMap<String, String> {
        let waiting = self.json(3, &["wait", run]).await;
        assert_eq!(waiting["waiting"]["reviews"][0]["run"], run, "{waiting:#}");
        let set = self.json(0, &["review", run]).await;
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        set["changes"].as_array().unwrap().iter().map(|change| (text(&change["path"]), text(&change["kind"]))).collect()
    }

    pub fn results(&self) -> Vec<String> {
        self.model.last().results
    }

    pub fn text(&self, path: &str) -> String {
        fs::read_to_string(self.folder().join(path)).unwrap()
    }

    /// All that is under a folder but `.git`: each path with its mode, and its bytes or its target.
    pub fn tree(&self, folder: &str) -> BTreeMap<PathBuf, (u32, Vec<u8>)> {
        let top = self.folder().join(folder);
        let entry = |path: PathBuf| {
            let bytes =
                fs::read_link(&path).map(|target| target.as_os_str().as_bytes().into()).or_else(|_| fs::read(&path));
            (
                path.strip_prefix(&top).unwrap().into(),
                (path.symlink_metadata().unwrap().permissions().mode(), bytes.unwrap_or_default()),
            )
        };
        paths_under(&top).into_iter().map(entry).collect()
    }
}

pub fn paths_under(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().flatten().filter(|entry| entry.file_name() != ".git");
    let with_inner = |entry: fs::DirEntry| {
        let inner = if entry.file_type().unwrap().is_dir() { paths_under(&entry.path()) } else { Vec::new() };
        [entry.path()].into_iter().chain(inner)
    };
    entries.flat_map(with_inner).collect()
}

/// Whether a process has exactly this command line. Tests choose one that is theirs alone.
pub fn is_running(words: &[&str]) -> bool {
    let line: String = words.iter().map(|word| format!("{word}\0")).collect();
    fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .any(|process| fs::read(process.path().join("cmdline")).is_ok_and(|found| found == line.as_bytes()))
}

/// A number of seconds for `sleep` that no other test has.
pub fn own_seconds(tag: u32) -> String {
    format!("300.{}{tag}", std::process::id())
}

#[track_caller]
pub fn has(text: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(text.contains(part), "`{part}` is not in: {text}"));
}

impl Deref for Coder {
    type Target = Stack;

    fn deref(&self) -> &Stack {
        &self.stack
    }
}
