//! `abide forget`, and an organisation's `retention`.

use std::path::{Path, PathBuf};

use abide_tests::{Model, Play, eventually};
use serde_json::json;

use crate::{
    coder::{Coder, has, write},
    shop::Shop,
};

const DIARY: &str = "
kind: Datastore
metadata: {name: diary}
spec:
  authorization: {roles: [anyone], default_role: anyone}
  collections:
    - {name: notes, fields: [{name: text, type: string}], grants: [{role: anyone, verbs: [insert]}]}
";

fn files_with(folder: &Path, text: &str) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for path in std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            found.extend(files_with(&path, text));
        } else if std::fs::read(&path).is_ok_and(|bytes| String::from_utf8_lossy(&bytes).contains(text)) {
            found.push(path);
        }
    }
    found
}

#[tokio::test]
async fn forget_leaves_nothing_of_one_customer_and_all_of_another() {
    let model = Model::start(|asked| {
        let name = if asked.user.concat().contains("Quillon") { "Quillon" } else { "Bystander" };
        let calls = [
            write(&format!("{name}.txt"), name),
            ("!publish_artifact", json!({"path": format!("{name}.txt")})),
            ("!insert_record", json!({"collection": "notes", "record": {"text": name}})),
        ];
        calls.get(asked.turn).map_or(Play::say(name), |call| Play::Call(vec![call.clone()]))
    })
    .await;
    let coder = Coder::with(model).await;
    coder.apply(DIARY).await;
    coder.define(json!({"datastore_usages": ["diary"]})).await;
    coder.write("terms.txt", "Both customers attach this.");
    let start = |name: &'static str, customer: &'static str| {
        ["run", "coder", name, "--metadata", customer, "--request-id", name, "--attach", "terms.txt", "--detach"]
    };
    let mut runs = Vec::new();
    for (name, customer) in [("Quillon", "customer=quillon@example.com"), ("Bystander", "customer=8")] {
        let run = coder.json(0, &start(name, customer)).await["id"].as_str().unwrap().to_owned();
        coder.changes(&run).await;
        runs.push(run);
    }
    let session = coder.json(3, &["wait", &runs[0]]).await["session"].as_str().unwrap().to_owned();
    coder.start(&["coder", "Quillon again", "--session", &session]).await;

    // A log that was set aside has what a server has printed.
    std::fs::write(coder.home().join("logs/worker.log.1"), "server output line=\"Quillon\"").unwrap();
    // This end user has no session, so only their token leads to their login.
    let metadata = "customer=quillon@example.com";
    coder.json(0, &["token", "create", "Quillon", "--end-user", "--agents", "coder", "--metadata", metadata]).await;
    let login = "INSERT INTO logins (org, server, user_name) VALUES ('default', 'shop 1', 'end-user:Quillon')";
    sqlx::query(login).execute(&mut coder.database().await).await.unwrap();

    let two_customers = ["forget", "--metadata", "end_user=Quillon", "--end-user", "Bystander", "--yes"];
    has(&coder.abide(&two_customers).await.exits(2).stderr, &["one customer at a time"]);
    let forget = ["forget", "--metadata", "customer=quillon@example.com"];
    let preview = coder.abide(&forget).await.exits(0).stdout;
    assert_eq!(preview, "Would erase 1 session, 2 runs (2 live), 1 artifact, 1 record, 1 login and 1 token.\n");
    assert!(!files_with(coder.home(), "Quillon").is_empty());

    let report = coder.json(0, &[&forget[..], &["--yes"]].concat()).await;
    assert_eq!((&report["erased"], &report["runs"]), (&json!(true), &json!(2)));
    for text in ["Quillon", "quillon@example.com"] {
        assert_eq!(files_with(coder.home(), text), [] as [PathBuf; 0], "{text}");
    }
    // Content is compressed, so a search of the files cannot vouch for it.
    assert_eq!(coder.json(0, &["gc", "--grace", "0s", "--dry-run"]).await["contents"], 0);
    coder.abide(&["show", &runs[0]]).await.exits(1);
    has(&coder.json(0, &["audit"]).await.to_string(), &["Forget", report["audit_name"].as_str().unwrap()]);
    has(&coder.abide(&start("Quillon", "customer=quillon@example.com")).await.exits(1).stderr, &["erased"]);

    coder.kill_worker().await;
    std::fs::remove_dir_all(coder.home().join("workspaces")).unwrap();
    coder.abide(&["review", &runs[1], "--approve-all"]).await.exits(0);
    assert_eq!(coder.completed(&runs[1]).await["output"], "Bystander");
    assert!(!files_with(&coder.home().join("workspaces"), "Both customers attach this.").is_empty());
    let records = coder.json(0, &["records", "diary", "notes"]).await;
    assert_eq!((records.as_array().unwrap().len(), &records[0]["text"]), (1, &json!("Bystander")));
}

#[tokio::test]
async fn a_worker_applies_each_organisations_retention() {
    let shop = Shop::playing([Play::say("done")]).await;
    shop.write("clerk.yaml", shop.bare_yaml());
    for org in ["acme", "default"] {
        shop.json(0, &["run", "clerk.yaml", "hi", "--org", org]).await;
    }
    shop.write("acme.yaml", "{kind: Organization, metadata: {name: acme}, spec: {retention: 1s}}");
    shop.abide(&["apply", "-f", "acme.yaml", "--org", "acme"]).await.exits(0);
    eventually("the run's removal", async || shop.json(0, &["runs", "--org", "acme"]).await == json!([])).await;
    assert_eq!(shop.json(0, &["runs"]).await.as_array().unwrap().len(), 1);
}
