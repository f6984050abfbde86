//! Files as people write them, and the commands on resources.

use abide_documents::Document;
use serde_json::json;

use crate::shop::stack;

const CLEAN: &str = "kind: McpServer
metadata:
  name: Café Shop 2.0
spec:
  description: 'no'
  stdio:
    command: shop
    args: ['--port', '8080', '1.10', 'on']
  repeatable_tools: [find]
---
kind: Agent
metadata:
  name: clerk
spec:
  instructions: |
    One.
    Two.
  mcp_server_usages:
    - mcp_server_ref: {slug: caf-shop-2-0}
  execution_config: {max_tool_rounds: 3, on_unknown_outcome: ask}
";

fn read(bytes: impl AsRef<[u8]>) -> Vec<Document> {
    let reading = abide_documents::read("file.yaml", bytes.as_ref());
    assert_eq!(reading.errors, []);
    reading.documents.into_iter().map(|located| located.document).collect()
}

fn errors(bytes: impl AsRef<[u8]>) -> String {
    abide_documents::read("file.yaml", bytes.as_ref()).errors.iter().map(|error| format!("{error}\n\n")).collect()
}

#[test]
fn files_as_people_save_them_read_like_the_clean_one() {
    let clean = read(CLEAN);
    assert_eq!(clean[0].metadata.slug, "caf-shop-2-0");
    let utf16 = |text: &str, bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect::<Vec<_>>();
    let variants: [Vec<u8>; _] = [
        format!("\u{feff}{}", CLEAN.replace('\n', "\r\n")).into(),
        CLEAN.replace('\n', "\r").into(),
        utf16(&format!("\u{feff}{CLEAN}"), u16::to_le_bytes),
        utf16(CLEAN, u16::to_be_bytes),
        format!("# A comment\n---\n---\n{CLEAN}---\n# The end\n").into(),
        CLEAN.replace("---\n", "---\n\u{feff}").into(),
        CLEAN.replace('\'', "").into(),
        CLEAN
            .replace("kind: Agent", "apiVersion: agentic.stigmer.ai/v1\nkind: agent")
            .replace("McpServer", "mcp_server")
            .into(),
        CLEAN
            .replace("mcp_server_usages", "mcpServerUsages")
            .replace("max_tool_rounds: 3", "maxToolRounds: '3'")
            .into(),
        CLEAN
            .replace("- mcp_server_ref: {slug: caf-shop-2-0}", "- caf-shop-2-0")
            .replace(": ask", ": ON_UNKNOWN_OUTCOME_ASK")
            .into(),
        CLEAN
            .replace("kind: McpServer", "x-base: &base {command: shop, args: []}\nkind: McpServer")
            .replace("    command: shop", "    <<: *base")
            .into(),
        CLEAN.replace("max_tool_rounds: 3", "max_tool_rounds: 3.0").into(),
        CLEAN.replace("  instructions", "  model:\n  env:\n  instructions").into(),
        clean
            .iter()
            .map(|document| serde_json::to_string_pretty(document).unwrap().replace("  ", "\t"))
            .collect::<Vec<_>>()
            .join("\n---\n")
            .into(),
    ];
    for variant in variants {
        assert_eq!(read(&variant), clean, "{}", String::from_utf8_lossy(&variant));
    }
}

#[test]
fn all_errors_come_at_once_each_with_its_place_and_its_fix() {
    insta::assert_snapshot!(errors(
        "kind: McpServer
metadata: {name: shop, name: shop2}
spec:
  htpp: {url: 'https://shop.example/${SHOP_KY}', timeout_seconds: soon}
  env: {SHOP_KEY: {is_secret: yes}, 2FA: {}}
  repeatable_tools: find
---
kind: McpServer
metadata: {name: 店}
spec: {colour: red}
---
kind: Agent
metadata: {name: clerk}
spec:
  instructions: {a: b}
  mcp_server_usages:
    - mcp_server_ref: shop
      tool_approval_overrides: [{tool_name: find}]
  execution_config: {on_unknown_outcome: tell-modle}
---
kind: Agnet
---
knid: Agent
---
apiVersion: v2
kind: Environment
metadata: {}
spec: {data: {A: {}}}
---
kind: Agent
spec: [
"
    ));
}

#[test]
fn the_faults_of_pasted_text_are_named() {
    let cases = [
        (format!("```yaml\n{CLEAN}```\n"), "fence of Markdown"),
        (CLEAN.replace("\n  ", "\n\t"), "indented with a tab"),
        (CLEAN.replace("\n  ", "\n\u{a0}\u{a0}"), "no-break space"),
        (CLEAN.replace("kind: ", "kind:\u{a0}"), "no-break space"),
        (CLEAN.replace("name: clerk", "name:\u{a0}clerk"), "no-break space"),
        (CLEAN.replace("instructions: ", "instructions:\u{a0}"), "no-break space"),
        (CLEAN.replace("- mcp", "-\u{a0}mcp"), "no-break space"),
    ];
    for (file, cause) in cases {
        assert!(errors(&file).lines().next().unwrap().contains(cause), "{}", errors(&file));
    }
    read(CLEAN.replace("One.", "\u{a0}Note:\u{a0}one.").replace("name: clerk", "name: Note:\u{a0}clerk"));
}

#[test]
fn limits_refuse_with_their_names() {
    let bomb: String = (1..30).map(|n| format!("a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(9))).collect();
    assert!(errors(format!("a0: &a0 x\n{bomb}")).contains("aliases expand this file past the limit"));
    assert!(errors("[".repeat(65) + &"]".repeat(65)).contains("limit of 64 levels"));
    assert!(errors(vec![b'#'; (4 << 20) + 1]).contains("limit of 4 MiB"));
    assert!(errors(b"kind: Agent\nmetadata: {name: caf\xe9}").contains("file.yaml:2:21"));
    assert!(errors("# nothing\n").contains("holds no document"));
}

#[test]
fn no_damage_to_a_file_makes_the_reader_panic() {
    let mut random = fastrand::Rng::with_seed(1);
    let pieces = [
        "", "\n", ": ", "- ", "[", "{", "}", "'", "&a ", "*a", "é", "\u{feff}", "~", "|", "!!str ", "<<: ", "\t", "/",
        "-1",
    ];
    let mut refused = 0;
    for _ in 0..2000 {
        let mut text = CLEAN.to_owned();
        for _ in 0..random.usize(1..4) {
            let start = text.floor_char_boundary(random.usize(..text.len()));
            text.replace_range(
                start..text.floor_char_boundary(start + random.usize(..12)),
                random.choice(pieces).unwrap(),
            );
        }
        let reading = abide_documents::read("file.yaml", text.as_bytes());
        assert!(!reading.errors.is_empty() || !reading.documents.is_empty(), "{text}");
        refused += usize::from(!reading.errors.is_empty());
    }
    assert!(refused > 1000);
}

#[tokio::test]
async fn the_schema_takes_what_the_reader_takes() {
    let schema = jsonschema::validator_for(&stack().await.abide(&["schema"]).await.exits(0).json()).unwrap();
    let agent = |spec| json!({"kind": "Agent", "metadata": {"name": "a"}, "spec": spec});
    for document in read(CLEAN).iter().chain(&read(include_str!("../../examples/refund.yaml"))) {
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
    let elsewhere = CLEAN.replace("slug: caf-", "slug: cafe-").replace("  name: clerk", "  name: clerk\n  org: other");
    assert_eq!(
        abide_documents::misspelt_references(
            &abide_documents::read("shop.yaml", elsewhere.as_bytes()).documents,
            "default"
        ),
        []
    );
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
