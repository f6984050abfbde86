//! Stigmer's own documents. They name real hosts and commands, so they are read and never run.

use crate::{folder, stack};

fn stigmer(path: &str) -> String {
    folder("INTEROP_DATA").join("stigmer").join(path).display().to_string()
}

#[tokio::test]
async fn stigmers_documents_apply_as_they_are() {
    let stack = stack().await;
    let folders = ["Agent", "McpServer", "Environment"].map(stigmer);
    let files: usize = folders.iter().map(|folder| std::fs::read_dir(folder).unwrap().count()).sum();
    let command = |name| [name, "-f", &folders[0], &folders[1], &folders[2]];

    assert_eq!(stack.json(0, &command("validate")).await["documents"].as_array().unwrap().len(), files);
    assert_eq!(stack.json(0, &command("apply")).await["applied"].as_array().unwrap().len(), files);
    stack.abide(&["get", "environment", "global-defaults", "--org", "acme-corp"]).await.exits(0);

    let refusal = stack.abide(&["run", "engineering-manager", "hi"]).await.exits(1).stderr;
    assert!(refusal.contains("uses `sub_agents`"), "{refusal}");
    let refusal = stack.abide(&["run", "code-review-agent", "hi"]).await.exits(1).stderr;
    assert!(refusal.contains("uses `skill_refs`"), "{refusal}");
}

#[tokio::test]
async fn an_older_agent_is_refused_with_a_clear_message() {
    let errors =
        stack().await.abide(&["validate", "-f", &stigmer("older/deployment-assistant.yaml")]).await.exits(2).stderr;
    assert!(errors.contains("unknown field `env_spec`"), "{errors}");
}
