//! No document makes the reader panic. Each test is seeded, and a failure prints the document.

use std::panic::catch_unwind;

use fastrand::Rng;
use serde_json::{Map, Value, json};
use strum::VariantArray;

use super::{read, read_as};
use crate::{client_config, kind::Kind, recording::Recording, schema, script::Script};

const ROUNDS: usize = 60;

const EXAMPLES: [&str; 6] = [
    include_str!("../../../../examples/clinic.yaml"),
    include_str!("../../../../examples/clinic-whatsapp.yaml"),
    include_str!("../../../../examples/coder.yaml"),
    include_str!("../../../../examples/refund.yaml"),
    include_str!("../../../../examples/release-notes.yaml"),
    include_str!("../../../../examples/watch-site.yaml"),
];

const TEXTS: [&str; 16] = [
    "",
    "a",
    "no_such_name",
    "0",
    "a/b~",
    "é\u{301}日本\u{200b}\t😀",
    "line\nbreak",
    "${",
    "${ .a }",
    "${A:-b}",
    "{{args.}}",
    "-PT9999999999999H",
    "* * * * *",
    "https://shop.example/{a",
    "this.a >",
    "end",
];

/// The words of both workflow languages, of whose tasks the documents' schema says nothing.
const WORKFLOW_WORDS: &str = "call with do for in each fork branches try catch errors retry limit attempt listen to any all one until \
    foreach raise error run shell script workflow set switch when then wait emit event input output export schema document timeout \
    after use functions extensions extend before secrets retries http openapi grpc mcp agent llm human channel validate outcomes \
    on_timeout deny name kind task_config flow set_vars http_call switch_case for_each try_catch eval notification human_input cron every";

fn pick<'a, T>(rng: &mut Rng, choices: &'a [T]) -> &'a T {
    &choices[rng.usize(..choices.len())]
}

/// One value of each shape, and the numbers just past each width of integer.
fn odd_values() -> Vec<Value> {
    let numbers =
        [json!(0), json!(-1), json!(0.5), json!(256), json!(65_536), json!(1u64 << 32), json!(u64::MAX), json!(1e308)];
    let shapes = [json!(null), json!(true), json!([]), json!({}), json!([null]), json!([[]]), json!({"": {}})];
    TEXTS.iter().map(|text| json!(text)).chain(numbers).chain(shapes).collect()
}

fn any_workflow_value(rng: &mut Rng, depth: usize) -> Value {
    let words: Vec<_> = WORKFLOW_WORDS.split_whitespace().collect();
    match rng.u8(..if depth == 0 { 2 } else { 6 }) {
        0 => pick(rng, &odd_values()).clone(),
        1 => json!(pick(rng, &words)),
        2 => json!([{"task": any_workflow_value(rng, depth - 1)}]),
        _ => (0..rng.usize(1..4)).map(|_| (*pick(rng, &words), any_workflow_value(rng, depth - 1))).collect(),
    }
}

/// A value that fits the schema. It has the required fields, and with a generator some of the others.
fn fitting(schema: &Value, mut rng: Option<&mut Rng>) -> Value {
    if let Some(names) = schema["enum"].as_array() {
        return rng.map_or(&names[0], |rng| pick(rng, names)).clone();
    }
    match (schema::type_of(schema), rng.as_deref_mut()) {
        (Some("object"), _) => {
            let mut object = Map::new();
            for (name, field) in schema["properties"].as_object().into_iter().flatten() {
                if abide_proto::form::is_required(schema, name) || rng.as_deref_mut().is_some_and(|rng| rng.bool()) {
                    object.insert(name.clone(), fitting(field, rng.as_deref_mut()));
                }
            }
            if let Some(rng) = rng.filter(|_| schema["additionalProperties"].is_object()) {
                let name = (*pick(rng, &TEXTS)).to_owned();
                object.insert(name, fitting(&schema["additionalProperties"], Some(rng)));
            }
            object.into()
        }
        (Some("array"), Some(rng)) => (0..rng.usize(..3)).map(|_| fitting(&schema["items"], Some(&mut *rng))).collect(),
        (Some("array"), None) => json!([]),
        (Some("boolean"), rng) => json!(rng.is_some_and(|rng| rng.bool())),
        (Some("integer" | "number"), Some(rng)) => json!(pick(rng, &[0, 1, u32::MAX])),
        (Some("integer" | "number"), None) => json!(1),
        (Some(_), Some(rng)) => json!(pick(rng, &TEXTS)),
        (None, Some(rng)) => any_workflow_value(rng, 5),
        (_, None) => json!("a"),
    }
}

/// For each place that the schema has, the smallest document with the odd value there.
fn with_odd_value_in_each_place(schema: &Value, odd: &Value) -> Vec<Value> {
    let mut documents = vec![odd.clone()];
    for (name, field) in schema["properties"].as_object().into_iter().flatten() {
        for inner in with_odd_value_in_each_place(field, odd) {
            let mut document = fitting(schema, None);
            document[name] = inner;
            documents.push(document);
        }
    }
    if let Some(item) = schema.get("items") {
        documents.extend(with_odd_value_in_each_place(item, odd).into_iter().map(|inner| json!([inner])));
    }
    if let Some(entry) = schema.get("additionalProperties") {
        documents.extend(with_odd_value_in_each_place(entry, odd).into_iter().map(|inner| json!({"A": inner})));
    }
    documents
}

/// Also asks what `validate` and `apply` ask of a document that is sound.
fn assert_no_panic(text: &str) {
    let reading = catch_unwind(|| {
        let reading = read("a.yaml", text.as_bytes());
        assert!(!reading.documents.is_empty() || !reading.errors.is_empty() || !reading.warnings.is_empty());
        super::misspelt_references(&reading.documents, "default");
        for located in &reading.documents {
            located.document.spec.as_agent();
            located.document.timetable();
        }
    });
    assert!(reading.is_ok(), "this document caused a panic:\n{text}");
}

fn of_kind(kind: Kind, mut document: Value) -> String {
    if let Some(fields) = document.as_object_mut() {
        fields.insert("kind".into(), kind.to_string().into());
    }
    document.to_string()
}

#[test]
fn an_odd_value_in_any_field_causes_no_panic() {
    let odd_values = odd_values();
    let mut rng = Rng::with_seed(1);
    let mut sample = || [json!("no_such_name"), json!(u64::MAX), pick(&mut rng, &odd_values).clone()];
    for kind in Kind::VARIANTS {
        let schema = schema::of_kind(*kind);
        for document in sample().iter().flat_map(|odd| with_odd_value_in_each_place(&schema, odd)) {
            assert_no_panic(&of_kind(*kind, document));
        }
    }
    for odd in &sample() {
        for server in with_odd_value_in_each_place(&schema::of::<client_config::ClientServer>(), odd) {
            assert_no_panic(&json!({"mcpServers": {"a": server}}).to_string());
        }
        for script in with_odd_value_in_each_place(&schema::of::<Script>(), odd) {
            let read = read_as::<Script>("a.yaml", script.to_string().as_bytes());
            assert!(read.err().is_none_or(|errors| !errors.is_empty()), "{script}");
        }
        for recording in with_odd_value_in_each_place(&schema::of::<Recording>(), odd) {
            let read = read_as::<Recording>("a.yaml", recording.to_string().as_bytes());
            assert!(read.err().is_none_or(|errors| !errors.is_empty()), "{recording}");
        }
    }
}

#[test]
fn a_random_document_of_any_kind_causes_no_panic() {
    let mut rng = Rng::with_seed(2);
    for kind in Kind::VARIANTS {
        let schema = schema::of_kind(*kind);
        for _ in 0..ROUNDS {
            assert_no_panic(&of_kind(*kind, fitting(&schema, Some(&mut rng))));
        }
    }
    for _ in 0..4 * ROUNDS {
        let tasks = json!([{"task": any_workflow_value(&mut rng, 6)}]);
        assert_no_panic(&json!({"document": {"dsl": "1.0.0", "name": "a"}, "do": tasks}).to_string());
    }
}

#[test]
fn a_damaged_example_causes_no_panic() {
    const SYNTAX: [&str; 14] =
        ["", ": ", "- ", "\n", "  ", "[", "}", "\"", "&a ", "*a", "<<: ", "!!str ", "\u{a0}", "\n---\n"];
    let mut rng = Rng::with_seed(3);
    for _ in 0..2 * ROUNDS {
        let mut text = (*pick(&mut rng, &EXAMPLES)).to_owned();
        for _ in 0..rng.usize(1..4) {
            let start = text.floor_char_boundary(rng.usize(..text.len()));
            let end = text.floor_char_boundary(start + rng.usize(..8));
            let replacement = if rng.bool() { pick(&mut rng, &SYNTAX) } else { pick(&mut rng, &TEXTS) };
            text.replace_range(start..end, replacement);
        }
        assert_no_panic(&text);
    }
}

#[test]
fn an_unknown_name_in_a_list_is_an_error_with_a_suggestion() {
    let text = "kind: Agent\nmetadata: {name: a}\nspec:\n  builtin_tools: [ls, read_fil]";
    let errors = read("a.yaml", text.as_bytes()).errors;
    assert_eq!(errors.iter().map(|error| (error.line, error.column)).collect::<Vec<_>>(), [(4, 23)]);
    assert!(errors[0].message.contains("did you mean `read_file`"), "{}", errors[0]);
}

#[test]
fn a_long_key_above_many_values_is_refused() {
    let text = format!("do:\n  ? {}\n  : [{}]", "k".repeat(100_000), "0,".repeat(10_000));
    let errors = read("a.yaml", text.as_bytes()).errors;
    assert!(errors[0].message.contains("keys are too long"), "{}", errors[0].message);
}
