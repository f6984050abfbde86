//! Published plugins. They name real hosts and commands, so they are installed and none is run.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use abide_tests::Stack;
use serde_json::Value;

use crate::{folder, stack};

fn entries(folder: &Path) -> Vec<PathBuf> {
    BTreeSet::from_iter(fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path()))
        .into_iter()
        .collect()
}

fn files(folder: &Path, end: &str) -> usize {
    entries(folder).iter().map(|path| files(path, end) + usize::from(path.to_str().unwrap().ends_with(end))).sum()
}

/// Counts what the folder holds without the reader's help.
async fn install(stack: &Stack, plugin: &Path, org: &str, flags: &[&str]) {
    let report = stack.json(0, &[&["plugin", "push", plugin.to_str().unwrap(), "--org", org], flags].concat()).await;
    let count =
        |list: &str, kind: &str| report[list].as_array().unwrap().iter().filter(|item| item["kind"] == kind).count();
    let agent = stack.json(0, &["get", "agent", report["name"].as_str().unwrap(), "--org", org]).await["spec"].take();
    let has = |list: &str| agent[list].as_array().map_or(0, Vec::len);

    let config = [".mcp.json", "mcp.json"]
        .iter()
        .find_map(|name| fs::read_to_string(plugin.join(name)).ok()?.parse::<Value>().ok())
        .unwrap_or_default();
    let servers = config.get("mcpServers").unwrap_or(&config).as_object().into_iter().flatten();
    let (empty, usable): (Vec<_>, Vec<_>) = servers.partition(|(_, server)| server["url"] == "");
    let skills = files(&plugin.join("skills"), "/SKILL.md") + files(&plugin.join("commands"), ".md");
    let ignored = ["hooks", "rules", ".app.json"].iter().filter(|part| plugin.join(part).exists()).count();
    assert_eq!(
        [
            count("members", "Skill"),
            has("skill_refs"),
            has("sub_agents"),
            count("members", "McpServer"),
            has("mcp_server_usages")
        ],
        [skills, skills, files(&plugin.join("agents"), ".md"), usable.len(), usable.len()],
        "{report:#}"
    );
    assert_eq!(
        [count("warnings", "member-left-out"), count("warnings", "component-ignored")],
        [empty.len(), ignored],
        "{report:#}"
    );
}

#[tokio::test]
async fn each_plugin_installs_alone_and_all_side_by_side() {
    let stack = stack().await;
    let plugins: Vec<_> =
        entries(&folder("INTEROP_DATA").join("plugins")).iter().flat_map(|dialect| entries(dialect)).collect();
    for (index, plugin) in plugins.iter().enumerate() {
        install(&stack, plugin, &format!("org{index}"), &[]).await;
        // Two are called `github`, and one would upgrade the other.
        let rename: &[&str] = if plugin.ends_with("cursor/github") { &["--name", "cursor-github"] } else { &[] };
        install(&stack, plugin, "all", &[&["--prefix"], rename].concat()).await;
    }
    let listed = stack.json(0, &["plugin", "list", "--org", "all"]).await;
    assert_eq!(
        (plugins.len(), listed.as_array().unwrap().iter().filter(|plugin| plugin["state"] == "ready").count()),
        (31, 31)
    );
}
