//! Stigmer's own documents, and the tools of real servers. They name real hosts and commands, so none is run.

use abide_tests::{Model, Play, labels};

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

#[tokio::test]
async fn no_classifier_frees_a_tool_that_its_authors_mark_as_writing() {
    let (mut stack, model) = (stack().await, Model::playing([]).await);
    stack.use_model(&model);
    let tools = folder("INTEROP_DATA").join("mcp-tools");

    model.classify(|_| Play::refuse(400, "no"));
    let judged = labels::judge(&stack, &tools, &[]).await;
    assert!(judged.len() == 156 && judged.iter().all(|tool| tool.verdict["requires_approval"] == true));

    model.classify(|tools| Play::verdicts(tools, |_| false));
    for tool in labels::judge(&stack, &tools, &[]).await {
        assert_eq!(tool.verdict["classifier_gates"], false, "{}", tool.name);
        assert_eq!(tool.verdict["requires_approval"], tool.writes, "{}", tool.name);
    }

    stack.apply("kind: Agent\nmetadata: {name: all}\nspec: {mcp_server_usages: [everything, filesystem, github, memory, time]}").await;
    for wire in abide_tests::Wire::BOTH {
        stack.json(0, &["run", "all", "hi", "--model", wire.model()]).await;
        assert_eq!(model.last().tools.len(), 155);
    }
}
