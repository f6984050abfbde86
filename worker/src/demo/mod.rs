//! `abide demo`: a refund, with the worker killed in the middle of it. It has a home of its own, and leaves nothing
//! behind.

pub mod shop;

use std::{path::Path, time::Duration};

use abide_api::{ApplyRequest, StartRunRequest, Values, apply_request::File};
use abide_cli::{
    Exit, Globals,
    decision::ApprovalDecision,
    endpoint::ApiEndpoint,
    output,
    output::{BOLD, GOOD},
    progress::ProgressPrinter,
    prompt::Prompt,
    render,
    watch::{RunWatch, Update},
};
use abide_documents::DEFAULT_ORG;
use abide_proto::{
    event::{EventKind, View},
    run::{Approval, Decision, Run, RunState},
};
use anyhow::{Context, Result, ensure};
use serde_json::json;
use tokio::{
    signal::unix::{SignalKind, signal},
    time::{Instant, sleep, timeout},
};

use crate::{
    autostart,
    local::{daemon, daemon::InheritedSettings, dev_server::DevServer, home::Home},
};

const AGENT: &str = include_str!("../../../examples/refund.yaml");
const SCRIPT: &str = include_str!("../../../examples/scripts/refund.yaml");
const MESSAGE: &str = "Order 1042 arrived broken. Please refund it.";

pub async fn run(globals: &Globals) -> Result<Exit> {
    let folder = tempfile::Builder::new().prefix("abide-demo-").tempdir()?;
    let home = Home::at(&folder.path().join("home"))?;
    let [mut interrupt, mut terminate, mut hangup] =
        [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()]
            .map(|kind| signal(kind).expect("these can be caught"));
    let globals = Globals { org: DEFAULT_ORG.into(), ..globals.clone() };
    let outcome = tokio::select! {
        outcome = run_scenario(&globals, folder.path(), &home) => outcome,
        _ = interrupt.recv() => Ok(Exit::Interrupted),
        _ = terminate.recv() => Ok(Exit::Interrupted),
        _ = hangup.recv() => Ok(Exit::Interrupted),
    };
    daemon::kill(&home).await?;
    DevServer(&home).stop().await?;
    crate::local::progress_count::forget(&home);
    outcome
}

async fn run_scenario(globals: &Globals, folder: &Path, home: &Home) -> Result<Exit> {
    let print = |text: &str| if globals.json { output::note(text) } else { output::out(text) };
    let heading = |title: &str| print(&format!("\n{BOLD}{title}{BOLD:#}"));
    print("An agent refunds an order, and its worker is killed in the middle of the refund.");
    print("Temporal, the shop's MCP server and the crash are real. The model is scripted, so you need no key.");

    let endpoint = autostart::endpoint(home.clone(), InheritedSettings::NoProvidersOrCluster);
    let mut watch =
        RunWatch::open(globals, &endpoint, start(&endpoint, folder).await?, Some(View::Debug), true).await?;
    heading(&format!("1. A customer writes: \"{MESSAGE}\""));

    let mut printer = ProgressPrinter::stderr_only();
    let mut killed_at = None;
    let run = loop {
        match watch.next().await?.context("the worker ended the stream early")? {
            Update::Run(run) if run.state.is_final() => break *run,
            Update::Run(run) => {
                let Some(approval) = run.waiting.approvals.first() else { continue };
                heading("2. A refund needs a person's approval. The run would wait for days.");
                let approval_decision = decide(globals, approval, &print).await;
                let decision = approval_decision.decision;
                watch.api.decide(approval_decision.into_request(globals, approval.id.to_string())).await?;
                if decision != Decision::Approved {
                    print(
                        "\nYou did not approve, so the shop was never asked to refund. Run the demo again, and approve, to see the crash.",
                    );
                    return Ok(Exit::Done);
                }
            }
            Update::Event(event) if matches!(event.kind, EventKind::Captured { .. }) => {
                let paid = async {
                    while shop::refunds(folder).is_empty() {
                        sleep(Duration::from_millis(20)).await
                    }
                };
                timeout(Duration::from_secs(30), paid).await.context("the shop did not record the refund")?;
                heading("3. The shop has paid, but has not answered yet. This is the worst moment to crash.");
                let pid = daemon::kill(home).await?.context("the worker was not running")?;
                print(&format!("kill -9 {pid}"));
                killed_at = Some(Instant::now());
                heading(
                    "4. A new worker takes over. It finds the refund in the ledger with no answer, and sends it again with the same idempotency key.",
                );
            }
            Update::Event(event) => printer.event(&event),
            Update::Delta(_) | Update::Interrupted => {}
        }
    };
    ensure!(
        run.state == RunState::Completed,
        "the demo's run ended as {}: {}",
        run.state,
        run.reason.map(|why| why.message).unwrap_or_default()
    );
    let seconds = killed_at.context("the run ended before the refund")?.elapsed().as_secs_f64();
    output::note(run.output_text().as_deref().unwrap_or_default());

    let refunds = shop::refunds(folder);
    heading("5. The shop's own record:");
    for refund in &refunds {
        let key = refund.idempotency_key.as_deref().unwrap_or_default();
        print(&format!("order {}  refunded ${:.2}  key {key}", refund.order, refund.amount));
    }
    ensure!(refunds.len() == 1, "the shop shows {} refunds, where there should be one", refunds.len());
    print(&format!("{GOOD}Two requests, one refund.{GOOD:#} The run completed {seconds:.1} s after the kill."));

    heading("Run your own agent");
    print("Copy examples/refund.yaml from abide's source, point it at your MCP servers, and give it a model:");
    print("  export ANTHROPIC_API_KEY=…");
    print(&format!("  abide run examples/refund.yaml \"{MESSAGE}\" --model anthropic/claude-sonnet-5-6"));
    print("Or, with a local model and no key:");
    print(&format!("  abide run examples/refund.yaml \"{MESSAGE}\" --model ollama/qwen3"));
    print("(In a checkout, `cargo install --path worker` gives you `abide`, or write `cargo run --` for it.)");
    if globals.json {
        output::json(
            &json!({"run": run, "refunds": refunds.iter().map(|refund| json!({"order": refund.order, "amount": refund.amount})).collect::<Vec<_>>(), "seconds_after_kill": seconds}),
        );
    }
    Ok(Exit::Done)
}

/// Gives the run's id.
async fn start(endpoint: &ApiEndpoint, folder: &Path) -> Result<String> {
    std::fs::create_dir(folder.join("scripts"))?;
    std::fs::write(folder.join("scripts/refund.yaml"), SCRIPT)?;
    let mut api = endpoint.open().await?.api;
    let file = File { name: "refund.yaml".into(), content: AGENT.into(), folder: folder.display().to_string() };
    api.apply(ApplyRequest { files: vec![file], ..Default::default() }).await?;
    let explicit = [("SHOP_REPLY_SECONDS".to_owned(), "60".to_owned())].into();
    let values = Some(Values { explicit, ..Default::default() });
    let request = StartRunRequest { name: "clerk".into(), message: Some(MESSAGE.into()), values, ..Default::default() };
    let run: Run = api.start_run(request).await?.into_inner().run.unwrap_or_default().try_into()?;
    Ok(run.id.to_string())
}

async fn decide(globals: &Globals, approval: &Approval, print: &impl Fn(&str)) -> ApprovalDecision {
    if globals.json || !Prompt::is_possible() {
        output::note(render::approval(approval));
        print("There is no terminal to ask, so the demo approves.");
        return Decision::Approved.into();
    }
    Prompt::new().decide(approval).await.unwrap_or(Decision::Skipped.into())
}
