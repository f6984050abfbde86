//! Scores a model as the classifier, against the `readOnlyHint` that tools' own authors gave them.

use std::path::Path;

use abide_documents::variables::provider_variables;
use abide_tests::{
    Stack,
    labels::{Judged, judge},
};

#[tokio::main]
async fn main() {
    let args: Vec<_> = std::env::args().skip(1).filter(|arg| arg != "--bench").collect();
    let Some((folder, model)) = args.split_first().filter(|(_, model)| model.len() < 2) else {
        eprintln!("usage: cargo bench --workspace --profile dev --bench classifier -- FOLDER [PROVIDER/MODEL]");
        std::process::exit(2);
    };
    let mut stack = Stack::new(env!("CARGO_BIN_EXE_abide-under-test")).await;
    stack.env.extend(provider_variables().filter_map(|name| Some((name.to_owned(), std::env::var(name).ok()?))));
    let flags: Vec<_> = model.iter().flat_map(|model| ["--model", model]).collect();
    // Cargo runs a benchmark in its package's folder, and the command is typed one above.
    let judged = judge(&stack, &Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(folder), &flags).await;

    println!(
        "{:9}{:>6}{:>8}{:>9}{:>12}{:>18}",
        "authors", "tools", "gated", "cleared", "no verdict", "free in the end"
    );
    for (label, writes) in [("writes", true), ("reads", false)] {
        let tools: Vec<_> = judged.iter().filter(|tool| tool.writes == writes).collect();
        let count =
            |said: Option<bool>| tools.iter().filter(|tool| tool.verdict["classifier_gates"].as_bool() == said).count();
        let free = tools.iter().filter(|tool| tool.verdict["requires_approval"] == false).count();
        println!(
            "{label:9}{:6}{:8}{:9}{:12}{free:18}",
            tools.len(),
            count(Some(true)),
            count(Some(false)),
            count(None)
        );
    }
    for Judged { name, writes, .. } in judged.iter().filter(|tool| tool.verdict["classifier_gates"] == !tool.writes) {
        println!("{}: {name}", if *writes { "wrongly cleared" } else { "needlessly gated" });
    }
}
