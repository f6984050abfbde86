//! Holds the crates to the layout in `docs/architecture.md`. It reads their manifests and sources, and builds none of them.

mod imports;
mod manifests;

use imports::import_cycles;
use manifests::{Workspace, rust_sources};

/// A crate may depend on those of its own layer and of earlier ones.
const LAYERS: [&[&str]; 12] = [
    &["abide-json"],
    &[
        "abide-proto",
        "abide-api",
        "abide-contract",
        "abide-documents",
        "abide-dsl",
        "abide-mask",
        "abide-openapi",
        "abide-peers",
        "abide-schema",
    ],
    &["abide-machines"],
    &["abide-rules"],
    &["abide-dispatch"],
    &["abide-store"],
    &["abide-runs"],
    &["abide-runtime"],
    &["abide-tasks", "abide-harness-steps", "abide-toolsets"],
    &["abide-activities"],
    &["abide-service"],
    &["abide"],
];

#[test]
fn dependencies_point_one_way() {
    let workspace = Workspace::read();
    for (index, layer) in LAYERS.iter().enumerate() {
        let later_layers = LAYERS[index + 1..].concat();
        for name in *layer {
            workspace.assert_never_reaches(name, &later_layers);
        }
    }
}

#[test]
fn sibling_modules_import_each_other_in_no_cycle() {
    let mut cycles = Vec::new();
    for (name, root_file) in Workspace::read().root_files() {
        cycles.extend(import_cycles(&root_file).iter().map(|cycle| format!("{name}: {cycle}")));
    }
    assert!(cycles.is_empty(), "move what these modules share into one of them, or a third:\n{}", cycles.join("\n"));
}

#[test]
fn proto_depends_on_no_other_folder() {
    let workspace = Workspace::read();
    let in_proto = workspace.crates_under("proto");
    for name in &in_proto {
        workspace.assert_own_dependencies_are_among(name, &in_proto);
    }
}

#[test]
fn the_base_types_are_small_and_quick_to_build() {
    let workspace = Workspace::read();
    workspace.assert_own_dependencies_are_among("abide-proto", &["abide-json"]);
    workspace.assert_never_reaches("abide-proto", &["jaq-*", "cel", "tonic*", "temporalio-*", "tokio"]);

    let lines: usize = rust_sources("proto/src").iter().map(|(_, text)| text.lines().count()).sum();
    assert!(lines < 4000, "proto/src has {lines} lines, and every crate waits for it");
}

#[test]
fn dispatch_the_mcp_client_and_the_workspace_do_not_know_the_store() {
    let workspace = Workspace::read();
    for name in ["abide-dispatch", "abide-mcp", "abide-workspace"] {
        workspace.assert_never_reaches(name, &["abide-store", "sqlx", "rusqlite"]);
    }
}

#[test]
fn workflows_see_only_the_base_types_and_the_contract() {
    let workspace = Workspace::read();
    let mut allowed = workspace.crates_under("workflows");
    allowed.extend(["abide-proto", "abide-contract"]);
    for name in workspace.crates_under("workflows") {
        workspace.assert_own_dependencies_are_among(name, &allowed);
        workspace.assert_never_reaches(name, &["tokio", "fastrand", "reqwest", "temporalio-client", "temporalio-sdk"]);
    }
}

/// They may run the workflows' pure machines, which are in `abide-machines`.
#[test]
fn activities_know_neither_the_workflows_nor_the_worker() {
    let workspace = Workspace::read();
    let mut forbidden = workspace.crates_under("worker");
    forbidden.push("abide-workflows");
    for name in workspace.crates_under("activities") {
        workspace.assert_never_reaches(name, &forbidden);
        if name != "abide-activities" {
            workspace.assert_never_reaches(name, &["abide-activities"]);
        }
    }
}

#[test]
fn only_the_contract_the_workflows_their_activities_and_the_worker_name_temporal() {
    let workspace = Workspace::read();
    for folder in ["proto", "workflows", "activities", "worker"] {
        for name in workspace.crates_under(folder) {
            if !["abide-contract", "abide-workflows", "abide-activities", "abide"].contains(&name) {
                workspace.assert_never_names(name, &["temporalio-*"]);
            }
        }
    }
}

#[test]
fn the_use_cases_do_not_know_grpc() {
    Workspace::read().assert_never_names("abide-runs", &["tonic*", "abide-api"]);
}

#[test]
fn the_api_knows_no_front_end() {
    Workspace::read().assert_never_reaches(
        "abide-service",
        &["abide-chat", "abide-cli", "abide-console", "abide-http", "abide-mcp-server"],
    );
}

#[test]
fn front_ends_see_only_the_api_and_the_documents() {
    let workspace = Workspace::read();
    let mut allowed = workspace.crates_under("proto");
    for name in ["abide-console", "abide-http", "abide-mcp-server"] {
        workspace.assert_own_dependencies_are_among(name, &allowed);
    }
    let mut beside_http = allowed.clone();
    beside_http.extend(["abide-http"]);
    workspace.assert_own_dependencies_are_among("abide-chat", &beside_http);
    // The command line also starts `abide mcp`, and fetches and reads the plugins that it pushes.
    allowed.extend(["abide-mcp-server", "abide-git", "abide-plugin"]);
    workspace.assert_own_dependencies_are_among("abide-cli", &allowed);

    for name in ["abide-chat", "abide-cli", "abide-console", "abide-http", "abide-mcp-server"] {
        workspace.assert_never_reaches(name, &["abide-store", "temporalio-*"]);
    }
}

/// These are in the worker's crate, so no manifest keeps them from the store.
#[test]
fn the_commands_in_the_workers_crate_touch_neither_the_store_nor_temporal() {
    for path in ["worker/src/autostart.rs", "worker/src/commands", "worker/src/demo"] {
        for (file, text) in rust_sources(path) {
            for name in ["abide_store", "abide_runs", "abide_activities", "abide_workspace", "temporalio_"] {
                assert!(!text.contains(name), "{} names {name}", file.display());
            }
        }
    }
}

#[test]
fn the_tests_that_need_no_binary_build_without_the_worker() {
    let workspace = Workspace::read();
    workspace.assert_never_reaches("abide-simulation", &["abide", "abide-activities", "abide-store"]);
    workspace.assert_never_reaches("abide-store-tests", &["abide", "abide-activities"]);
}

#[test]
fn every_unit_test_is_built() {
    let files = Workspace::read().files_with_unbuilt_tests();
    assert!(files.is_empty(), "these are in a crate with `test = false`, so their tests never run: {files:?}");
}
