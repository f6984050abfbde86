//! `abide connect`.

use abide_api::{ConnectServerRequest, connect_server_response::Outcome};
use abide_documents::Kind;
use abide_proto::{
    catalog::{ConnectReport, ReportedTool, ToolChange, is_toolset_source},
    wording::count,
};
use anyhow::{Context, Result};
use clap::Args;
use serde_json::json;

use crate::{
    exit::Exit,
    globals::Globals,
    output,
    output::{DIM, excerpt, line},
    values::ValueArgs,
};

#[derive(Args)]
pub struct ConnectArgs {
    server: String,
    /// Classify with this model, and not the provider's economy model
    #[arg(long, value_name = "PROVIDER/NAME")]
    model: Option<String>,
    #[command(flatten)]
    values: ValueArgs,
}

pub async fn connect(globals: &Globals, args: ConnectArgs) -> Result<Exit> {
    let ConnectArgs { server, model, values } = args;
    let endpoint = globals.endpoint()?;
    let mut api = endpoint.open().await?.api;
    let values = Some(values.gather(globals, &endpoint, &mut api, Kind::McpServer, &server).await?);
    let spinner = indicatif::ProgressBar::new_spinner().with_message(format!("Connecting to {}…", line(&server)));
    spinner.enable_steady_tick(std::time::Duration::from_millis(100));
    let response = api.connect_server(ConnectServerRequest { org: globals.org.clone(), server, values, model }).await;
    spinner.finish_and_clear();

    let report: ConnectReport =
        match response?.into_inner().outcome.context("the worker is of another version than this command")? {
            Outcome::Report(report) => report.try_into()?,
            Outcome::Failure(reason) => {
                output::error(&format!("connecting failed ({}): {}", reason.code, reason.message));
                if globals.json {
                    output::json(
                        &json!({"error": {"code": "failed", "reason": reason.code, "message": reason.message}}),
                    );
                }
                return Ok(Exit::Failed);
            }
        };
    if globals.json {
        output::json(&report)
    } else {
        print(&report)
    }
    report.warnings.iter().for_each(|warning| output::warning(warning));
    Ok(Exit::Done)
}

fn print(report: &ConnectReport) {
    let row = |tool: &ReportedTool| {
        let change = if tool.change == ToolChange::Unchanged { String::new() } else { tool.change.to_string() };
        [
            line(&tool.name),
            tool.verdict().into(),
            tool.source.to_string(),
            change,
            excerpt(tool.message.as_deref().unwrap_or_default(), 60),
        ]
    };
    let removed =
        report.removed.iter().map(|name| [line(name), String::new(), String::new(), "removed".into(), String::new()]);
    output::table(["TOOL", "VERDICT", "SOURCE", "CHANGE", "ASKS"], report.tools.iter().map(row).chain(removed));
    report
        .resource_templates
        .iter()
        .for_each(|template| output::out(format_args!("{DIM}resource template{DIM:#} {}", line(template))));

    let gated = report.tools.iter().filter(|tool| tool.requires_approval).count();
    let unchanged = report.removed.is_empty() && report.tools.iter().all(|tool| tool.change == ToolChange::Unchanged);
    let classified = match report.classified {
        0 => "No model was asked".into(),
        classified => format!("{classified} went to the classifier"),
    };
    output::out(format_args!(
        "\n{} has {} {} {}, {gated} with approval. {classified}{}.",
        report.server,
        count(report.tools.len(), "tool"),
        if is_toolset_source(&report.protocol) { "from" } else { "on protocol" },
        line(&report.protocol),
        if unchanged { ", and nothing has changed" } else { "" },
    ));
}
