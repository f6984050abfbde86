//! The reference servers of the Model Context Protocol.

use abide_tests::Stack;
use tokio::process::Child;

use crate::{announced, installed, stack};

/// Starts `server-everything` over HTTP, and gives its port. It has no setting for the interface, so Node is told.
pub async fn everything(stack: &Stack, port: &str) -> (Child, String) {
    let on_loopback = "data:text/javascript,import net from 'node:net'; const listen = net.Server.prototype.listen;
        net.Server.prototype.listen = function (port) {
            return listen.call(this, Number(port), '127.0.0.1', () => console.error('bound to', this.address().port));
        };";
    let mut node = stack.program(
        "node",
        &["--import", on_loopback, &installed("npm/node_modules/.bin/mcp-server-everything"), "streamableHttp"],
    );
    let mut server = node.env("PORT", port).stdout(std::process::Stdio::null()).spawn().unwrap();
    let port = announced(&mut server, "bound to").await;
    (server, port)
}

fn agent(server: &str) -> String {
    format!(
        "kind: McpServer\nmetadata: {{name: real}}\nspec: {server}\n---\n\
         kind: Agent\nmetadata: {{name: user}}\nspec: {{model: script/replies.yaml, mcp_server_usages: [real]}}"
    )
}

#[tokio::test]
async fn filesystem_over_stdio() {
    let stack = stack().await;
    let folder = stack.write("files/in.txt", "Grüße").parent().unwrap().canonicalize().unwrap();
    let (server, files) = (installed("npm/node_modules/.bin/mcp-server-filesystem"), folder.display());
    stack.apply(&agent(&format!("{{stdio: {{command: '{server}', args: ['${{ROOT}}']}}, env: {{ROOT: {{}}}}}}"))).await;
    stack.write(
        "replies.yaml",
        format!(
            "replies:
  - calls: [{{tool: read_text_file, arguments: {{path: '{files}/in.txt'}}}}]
  - calls: [{{tool: write_file, arguments: {{path: '{files}/out.txt', content: written}}}}]
  - calls: [{{tool: read_text_file, arguments: {{path: '{files}/none.txt'}}}}, {{tool: write_file}}]
  - done"
        ),
    );
    let run = stack.start(&["user", "go", "--env", &format!("ROOT={files}")]).await;
    for step in 0..3 {
        let approvals = stack.approvals(&run).await;
        assert_eq!(folder.join("out.txt").exists(), step == 2);
        if step == 1 {
            stack.kill_worker().await;
        }
        stack.abide(&["approve", &approvals[0]]).await.exits(0);
    }
    stack.completed(&run).await;

    assert_eq!(stack.logged(&run, "result", "outcome").await, ["ok", "ok", "not_run", "error"]);
    assert_eq!(stack.logged(&run, "result", "text").await[0], "Grüße");
    assert_eq!(std::fs::read_to_string(folder.join("out.txt")).unwrap(), "written");
}

#[tokio::test]
async fn everything_over_http() {
    let stack = stack().await;
    let (_server, port) = everything(&stack, "0").await;
    stack.apply(&agent(&format!("{{http: {{url: 'http://127.0.0.1:{port}/mcp', timeout_seconds: 2}}}}"))).await;
    stack.write(
        "replies.yaml",
        "replies:
  - calls:
      - {tool: get-sum, arguments: {a: 2, b: 40}}
      - {tool: get-tiny-image}
      - {tool: get-structured-content, arguments: {location: Chicago}}
      # Longer than the timeout, which its progress renews.
      - {tool: trigger-long-running-operation, arguments: {duration: 3, steps: 30}}
      # The second sees the first, since they share a session.
      - {tool: toggle-simulated-logging}
      - {tool: toggle-simulated-logging}
  - done",
    );
    let run = stack.start(&["user", "go", "--approve-all"]).await;
    stack.completed(&run).await;

    assert_eq!(stack.logged(&run, "result", "outcome").await, ["ok"; 6]);
    let results = stack.logged(&run, "result", "text").await;
    for (result, part) in results.iter().zip(["42", "image", "temperature", "completed", "Started", "Stopped"]) {
        assert!(result.as_str().unwrap().contains(part), "{result}");
    }
}

#[tokio::test]
async fn everything_is_restarted_during_a_wait() {
    let stack = stack().await;
    let (mut server, port) = everything(&stack, "0").await;
    stack.apply(&agent(&format!("{{http: {{url: 'http://127.0.0.1:{port}/mcp'}}}}"))).await;
    stack.write("replies.yaml", "replies: [{calls: [{tool: echo, arguments: {message: back}}]}, done]");
    let run = stack.start(&["user", "go"]).await;
    let approvals = stack.approvals(&run).await;

    server.kill().await.unwrap();
    let _server = everything(&stack, &port).await;
    stack.abide(&["approve", &approvals[0]]).await.exits(0);
    stack.completed(&run).await;
    assert_eq!(stack.logged(&run, "result", "text").await, ["Echo: back"]);
}
