//! `abide record` and `test`.

use std::path::{Path, PathBuf};

use abide_api::{Convert, RecordRunRequest, TestAgentRequest};
use abide_documents::{Kind, recording::Recording};
use anyhow::{Context, Result};
use clap::Args;
use serde_json::json;

use crate::{
    connection::is_lost_connection,
    exit::{Exit, UsageError},
    globals::Globals,
    output,
    output::{BAD, GOOD},
    run_ref::RunRef,
    sources::{load, report_diagnostics},
    values::ValueArgs,
};

#[derive(Args)]
pub struct RecordArgs {
    #[command(flatten)]
    run: RunRef,
    /// Write it to this file
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

#[derive(Args)]
pub struct TestArgs {
    /// From `abide record`
    #[arg(required = true)]
    pub files: Vec<PathBuf>,
    /// Ask the real model, in place of playing the recorded replies
    #[arg(long)]
    pub live_model: bool,
    /// Ask this model, and not the agent's
    #[arg(long, value_name = "PROVIDER/NAME", requires = "live_model")]
    pub model: Option<String>,
    /// Also write a report in JUnit XML
    #[arg(long, value_name = "FILE")]
    pub junit: Option<PathBuf>,
    #[command(flatten)]
    pub values: ValueArgs,
}

pub async fn record(globals: &Globals, args: RecordArgs) -> Result<Exit> {
    let RecordArgs { run: RunRef { run }, output: file } = args;
    let response = globals.api().await?.record_run(RecordRunRequest { org: globals.org.clone(), run }).await?;
    let recording = Recording::from_api(response.into_inner().recording)?;
    let yaml = crate::yaml::to_string(&serde_json::to_value(&recording)?)?;
    if yaml.len() > abide_documents::MAX_FILE_BYTES {
        output::warning("this is over the 4 MiB that `abide test` reads; remove some replies from its end");
    }
    if let Some(file) = &file {
        std::fs::write(file, &yaml).with_context(|| format!("cannot write {}", file.display()))?;
        output::note(format_args!(
            "Recorded. Check an agent against it with `{}`.",
            globals.suggest(format_args!("test {}", file.display()))
        ));
    }
    match file {
        _ if globals.json => output::json(&recording),
        None => output::answer(&yaml),
        Some(_) => {}
    }
    Ok(Exit::Done)
}

pub async fn test(globals: &Globals, args: TestArgs) -> Result<Exit> {
    let mut recordings = Vec::new();
    for path in &args.files {
        let file = load(path).map_err(|error| UsageError(format!("cannot read {}: {error}", path.display())))?;
        match abide_documents::read_as::<Recording>(&file.name, &file.content) {
            Ok(recording) => recordings.push((file.name, recording)),
            Err(errors) => return Ok(report_diagnostics(globals, &errors)),
        }
    }
    let endpoint = globals.endpoint()?;
    let mut api = endpoint.open().await?.api;
    let mut results = Vec::new();
    for (name, recording) in recordings {
        let values = Some(args.values.gather(globals, &endpoint, &mut api, Kind::Agent, &recording.agent).await?);
        let request = TestAgentRequest {
            org: globals.org.clone(),
            recording: Some(recording.into()),
            live_model: args.live_model,
            model: args.model.clone(),
            values,
        };
        let failure = match api.test_agent(request).await.map(tonic::Response::into_inner) {
            Ok(test) => (test.expected != test.actual).then(|| {
                similar::TextDiff::from_lines(&test.expected, &test.actual)
                    .unified_diff()
                    .header("recorded", "now")
                    .to_string()
            }),
            Err(status) if is_lost_connection(&status) => return Err(status.into()),
            Err(status) => Some(format!("{}\n", status.message())),
        };
        match &failure {
            _ if globals.json => {}
            None => output::out(format_args!("{GOOD}ok{GOOD:#}     {}", output::line(&name))),
            Some(why) => output::out(format_args!("{BAD}FAILED{BAD:#} {}\n{}", output::line(&name), output::text(why))),
        }
        results.push((name, failure));
    }
    if globals.json {
        output::json(
            &results
                .iter()
                .map(|(file, failure)| json!({"file": file, "ok": failure.is_none(), "failure": failure}))
                .collect::<Vec<_>>(),
        );
    }
    if let Some(path) = &args.junit {
        write_junit(path, &results)?;
    }
    Ok(if results.iter().all(|(_, failure)| failure.is_none()) { Exit::Done } else { Exit::Failed })
}

fn write_junit(path: &Path, results: &[(String, Option<String>)]) -> Result<()> {
    let escape = |text: &str| {
        output::text(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
    };
    let failures = results.iter().filter(|(_, failure)| failure.is_some()).count();
    let mut xml = format!(
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuite name=\"abide\" tests=\"{}\" failures=\"{failures}\">\n",
        results.len()
    );
    for (name, failure) in results {
        let failure = failure
            .as_ref()
            .map(|why| format!("<failure message=\"differs from the recording\">{}</failure>", escape(why)));
        xml += &format!(
            "  <testcase classname=\"abide\" name=\"{}\">{}</testcase>\n",
            escape(name),
            failure.unwrap_or_default()
        );
    }
    std::fs::write(path, xml + "</testsuite>\n").with_context(|| format!("cannot write {}", path.display()))
}
