//! What `docs/architecture.md` says is absent.

use std::path::Path;

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn dependencies(member: &str) -> Vec<String> {
    let manifest = std::fs::read_to_string(root().join(member).join("Cargo.toml")).unwrap();
    let (_, section) = manifest.split_once("[dependencies]").unwrap();
    let lines = section.lines().take_while(|line| !line.starts_with('['));
    lines.filter_map(|line| Some(line.split_once(['.', ' '])?.0.to_owned())).collect()
}

#[test]
fn workflows_and_activities_meet_only_in_proto() {
    assert_eq!(
        dependencies("workflows"),
        [
            "abide-proto",
            "futures",
            "serde",
            "serde_json",
            "temporalio-common-wasm",
            "temporalio-macros",
            "temporalio-workflow",
            "uuid"
        ]
    );
    assert!(!dependencies("activities").contains(&"abide-workflows".into()));
    assert!(!dependencies("proto").iter().any(|name| name.starts_with("abide") || name == "tokio"));
}

#[test]
fn the_crates_under_activities_do_not_know_temporal() {
    for member in [
        "acp",
        "channel",
        "dispatch",
        "egress",
        "executor",
        "llm",
        "mcp",
        "plugin",
        "runtimes",
        "sandbox",
        "store",
        "telemetry",
        "workspace",
    ] {
        let found = dependencies(&format!("activities/{member}"));
        assert!(
            !found.is_empty() && !found.iter().any(|name| name.starts_with("temporalio") || name == "abide-workflows"),
            "{member}"
        );
    }
}

#[test]
fn front_ends_touch_neither_the_store_nor_temporal() {
    for front_end in ["worker/console", "worker/mcp"] {
        let mut ours = dependencies(front_end);
        ours.retain(|name| name.starts_with("abide") || name.starts_with("temporalio"));
        assert_eq!(ours, ["abide-proto"]);
    }
}

#[test]
fn the_command_line_sees_only_the_api_and_the_documents() {
    let mut ours = dependencies("worker/cli");
    ours.retain(|name| name.starts_with("abide") || name.starts_with("temporalio"));
    assert_eq!(
        ours,
        [
            "abide-api",
            "abide-documents",
            "abide-dsl",
            "abide-mcp-server",
            "abide-peers",
            "abide-plugin",
            "abide-proto",
            "abide-schema"
        ]
    );
}

/// These are in the worker's crate, so no manifest keeps them from the store.
#[test]
fn the_commands_in_the_workers_crate_touch_neither_the_store_nor_temporal() {
    let mut unread = Vec::from(["autostart.rs", "commands", "demo"].map(|path| root().join("worker/src").join(path)));
    while let Some(file) = unread.pop() {
        if file.is_dir() {
            unread.extend(std::fs::read_dir(file).unwrap().map(|entry| entry.unwrap().path()));
            continue;
        }
        let source = std::fs::read_to_string(&file).unwrap();
        assert!(
            !["abide_store", "abide_activities", "abide_workspace", "temporalio_"]
                .iter()
                .any(|name| source.contains(name)),
            "{}",
            file.display()
        );
    }
}

#[test]
fn the_use_cases_know_neither_grpc_nor_temporal_and_the_api_does_not_know_the_worker() {
    let forbidden = ["tonic", "temporalio", "abide-api", "abide-activities"];
    for name in dependencies("activities/runs") {
        assert!(!forbidden.iter().any(|prefix| name.starts_with(prefix)), "{name}");
    }
    assert!(!dependencies("worker/api").contains(&"abide".into()));
}
