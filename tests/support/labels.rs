//! Holds the verdicts of `abide connect` against what the authors of real tools say of them.

use std::path::Path;

use serde_json::Value;

use crate::{Stack, Tools};

pub struct Judged {
    /// `server/tool`.
    pub name: String,
    /// By its authors' own `readOnlyHint`.
    pub writes: bool,
    /// Its entry in what `abide connect --json` prints.
    pub verdict: Value,
}

/// Connects a stand-in for each JSON file in the folder, which holds the tools of a server's `tools/list`. Tools without
/// `readOnlyHint` are left out of the result.
pub async fn judge(stack: &Stack, folder: &Path, flags: &[&str]) -> Vec<Judged> {
    let files = std::fs::read_dir(folder).unwrap_or_else(|error| panic!("{}: {error}", folder.display()));
    let mut files: Vec<_> =
        files.map(|file| file.unwrap().path()).filter(|file| file.extension() == Some("json".as_ref())).collect();
    files.sort();
    let mut judged = Vec::new();
    for file in files {
        let definitions: Vec<Value> = serde_json::from_slice(&std::fs::read(&file).unwrap()).unwrap();
        let (server, tools) = (file.file_stem().unwrap().to_str().unwrap(), Tools::start().await);
        tools.edit(|offered| offered.clone_from(&definitions));
        stack
            .apply(&format!(
                "kind: McpServer\nmetadata: {{name: '{server}'}}\nspec: {{http: {{url: '{}'}}}}",
                tools.url
            ))
            .await;
        // Not `Stack::json`, whose patience a slow model would outlast.
        let output = stack.spawn(&[&["connect", server, "--json"], flags].concat()).wait_with_output().await.unwrap();
        eprint!("{}", String::from_utf8_lossy(&output.stderr));
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        for verdict in report["tools"].as_array().expect("the connect succeeded") {
            let definition = definitions.iter().find(|definition| definition["name"] == verdict["name"]).unwrap();
            let name = format!("{server}/{}", verdict["name"].as_str().unwrap());
            let reads = definition["annotations"]["readOnlyHint"].as_bool();
            judged.extend(reads.map(|reads| Judged { name, writes: !reads, verdict: verdict.clone() }));
        }
    }
    judged
}
