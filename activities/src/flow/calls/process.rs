//! `run: shell` and `run: script`, confined in the run's workspace like an agent's commands.

use abide_executor::{Executor, Launch};
use abide_proto::{flow::problem::Trouble, mask::Mask};
use abide_workspace::Workspace;
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};

use super::{
    Called, With,
    ledger::{Request, Sent},
    list, pairs, plain,
};
use crate::flow::{Flowing, Task};

/// Of each of the two streams.
const MOST_BYTES: u64 = 4 << 20;
/// The arguments follow the command's text, and are no part of it.
const SHELL: &str = r#"command -v bash >/dev/null && exec bash -c "$@"; exec /bin/sh -c "$@""#;

struct Command<'a> {
    executor: &'a dyn Executor,
    workspace: &'a Workspace,
    launch: Launch,
    stdin: String,
    returns: &'a str,
}

impl Task<'_> {
    pub(super) async fn process(&self, With { shown, real }: &With) -> Flowing<Called> {
        self.refuse_masks(real)?;
        let code = match real.get("source") {
            Some(source) => String::from_utf8_lossy(&self.document(source).await?).into_owned(),
            None => plain(real.get("command").unwrap_or(&real["code"])),
        };
        let (name, program, words): (_, _, &[&str]) = match plain(&real["language"]).to_lowercase().as_str() {
            "" => ("shell", "/bin/sh", &["-c", SHELL, "sh", &code, "sh"]),
            "python" => ("script", "python3", &["-c", &code]),
            // A script's own name comes first, as it would with a file.
            _ if code.lines().any(|line| line.starts_with("import ")) => {
                ("script", "node", &["--input-type=module", "--eval", &code, "--", "script"])
            }
            _ => ("script", "node", &["--eval", &code, "--", "script"]),
        };
        let workspace = self.services.workspace(self.context, false).await?;
        let mut launch = workspace.launch(
            program,
            words.iter().map(|word| (*word).to_owned()).chain(list(&real["arguments"]).map(plain)).collect(),
        );
        launch.env.extend(pairs(&real["environment"]));
        let (stdin, returns) = (plain(&real["stdin"]), real["return"].as_str().unwrap_or("stdout"));
        let logged =
            json!({"command": shown.get("command").unwrap_or(&shown["language"]), "arguments": shown["arguments"]});
        self.send(
            name,
            logged,
            false,
            &Command { executor: &*self.services.executor, workspace: &workspace, launch, stdin, returns },
        )
        .await
    }
}

impl Request for Command<'_> {
    async fn send(&self) -> Sent {
        let process = match self.executor.spawn(self.launch.clone()).await {
            Ok(process) => process,
            Err(error) => return Sent::Answered(Err(Trouble::Configuration.because(error))),
        };
        let (mut stdin, mask) = (process.stdin, self.workspace.mask());
        // It need not read it.
        let feed = async move { drop(stdin.write_all(self.stdin.as_bytes()).await) };
        let wait = async {
            let code = process.status.await.unwrap_or(-1);
            drop(process.leash);
            code
        };
        let ((), stdout, stderr, code) =
            tokio::join!(feed, read(process.stdout, &mask), read(process.stderr, &mask), wait);
        if let Err(abide_workspace::Error::Store(error)) = self.workspace.snapshot().await {
            return Sent::Lost(error.to_string());
        }
        Sent::Answered(match self.returns {
            "all" => Ok(json!({"code": code, "stdout": stdout, "stderr": stderr})),
            "code" => Ok(code.into()),
            _ if code != 0 => {
                Err(Trouble::Runtime.because(format!("the command exited with status {code}: {}", stderr.trim())))
            }
            "stderr" => Ok(stderr.into()),
            "none" => Ok(Value::Null),
            _ => Ok(stdout.into()),
        })
    }
}

async fn read(mut stream: impl AsyncRead + Unpin, mask: &Mask) -> String {
    let mut bytes = Vec::new();
    let _ = (&mut stream).take(MOST_BYTES).read_to_end(&mut bytes).await;
    let mut text = String::from_utf8_lossy(&bytes).into_owned();
    match tokio::io::copy(&mut stream, &mut tokio::io::sink()).await {
        // What might be the start of a secret stays behind.
        Ok(dropped @ 1..) => format!("{}\n[{dropped} more bytes were dropped]", mask.drain(&mut text)),
        _ => mask.text(&text),
    }
}
