//! The commands on resources. The reader is tested in `abide-documents`.

use abide_documents::Document;
use serde_json::json;

use crate::shop::stack;

const CLEAN: &str = include_str!("../../../proto/documents/src/read/clean.yaml");

fn read(bytes: impl AsRef<[u8]>) -> Vec<Document> {
    let reading = abide_documents::read("file.yaml", bytes.as_ref());
    assert_eq!(reading.errors, []);
    reading.documents.into_iter().map(|located| located.document).collect()
}

#[tokio::test]
async fn the_schema_takes_what_the_reader_takes() {
    let schema = jsonschema::validator_for(&stack().await.abide(&["schema"]).await.exits(0).json()).unwrap();
    let agent = |spec| json!({"kind": "Agent", "metadata": {"name": "a"}, "spec": spec});
    for document in read(CLEAN).iter().chain(&read(include_str!("../../../examples/refund.yaml"))) {
        assert!(schema.is_valid(&json!(document)), "{document:?}");
    }
    assert!(schema.is_valid(&agent(json!({"mcpServerUsages": ["shop", {"mcpServerRef": "bank"}]}))));
    assert!(!schema.is_valid(&agent(json!({"instrutions": "x"}))));
    assert!(!schema.is_valid(&agent(json!({"mcp_server_usages": [{}]}))));
}

#[tokio::test]
async fn validate_warns_of_a_reference_that_nearly_names_another_document() {
    let stack = stack().await;
    for (slug, warns) in [("caf-shop-2-0", false), ("bank", false), ("cafe-shop-2-0", true)] {
        stack.write("shop.yaml", CLEAN.replace("slug: caf-shop-2-0", &format!("slug: {slug}")));
        let printed = stack.abide(&["validate", "-f", "shop.yaml"]).await.exits(0).stderr;
        if warns {
            crate::coder::has(&printed, &["shop.yaml:19:", "did you mean `caf-shop-2-0`?"]);
        } else {
            assert_eq!(printed, "");
        }
    }
}

#[tokio::test]
async fn apply_takes_all_or_nothing_keeps_ids_and_adds_versions() {
    let stack = stack().await;
    stack.write("good.yaml", CLEAN.replace(", on_unknown_outcome: ask", ""));
    stack.write("keyless.yaml", "kind: Environment\nmetadata: {name: prod}\nspec: {data: {KEY: {is_secret: true}}}");
    stack.abide(&["validate", "-f", "good.yaml"]).await.exits(0);
    assert!(!stack.home().exists());
    assert_eq!(
        stack.json(2, &["apply", "-f", "good.yaml", "good.yaml"]).await["diagnostics"].as_array().unwrap().len(),
        2
    );
    stack.abide(&["apply", "-f", "good.yaml", "-f", "keyless.yaml"]).await.exits(1);
    assert_eq!(stack.json(0, &["get", "agents"]).await, json!([]));

    let first = stack.json(0, &["apply", "-f", "good.yaml"]).await["applied"][1].clone();
    stack.write("good.yaml", CLEAN.replace("slug: caf-shop-2-0", "slug: cafe-shop-2-0"));
    let second = stack.abide(&["apply", "-f", "good.yaml"]).await.exits(0);
    insta::assert_snapshot!(second.stderr + &second.stdout);
    let stored = stack.json(0, &["get", "agent", "clerk"]).await;
    assert_eq!((&stored["metadata"]["id"], &stored["metadata"]["version"]), (&first["id"], &json!(2)));
    assert_eq!(read(stack.abide(&["get", "server", "Café Shop 2.0"]).await.stdout)[0].spec, read(CLEAN)[0].spec);

    stack.abide(&["get", "agent", "clerk", "--org", "other"]).await.exits(1);
    stack.abide(&["delete", "agent", "clerk"]).await.exits(0);
    stack.abide(&["delete", "agent", "clerk"]).await.exits(1);
}
