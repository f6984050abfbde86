//! Parses the command line, runs the command, and turns its outcome into an exit status.

use std::process::ExitCode;

use serde_json::json;

use crate::{
    connection::{is_lost_connection, is_outage},
    execute::execute,
    exit::{Exit, UsageError},
    globals::Globals,
    grammar::Command,
    local_stack::OpenLocalStack,
    org_flag, output,
    worker_commands::WorkerCommands,
};

pub fn main(open_local_stack: OpenLocalStack, worker: &dyn WorkerCommands) -> ExitCode {
    let cli = org_flag::parse().unwrap_or_else(|error| {
        if error.use_stderr() && std::env::args_os().any(|arg| arg == "--json") {
            let text = error.to_string();
            let message = text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
            output::json(&json!({"error": {"code": "usage", "message": message}}));
        }
        error.exit()
    });
    let globals = Globals { json: cli.json, org: cli.org.unwrap_or_default(), open_local_stack };
    let mut builder = match cli.command {
        Command::Worker(_) | Command::Sandbox | Command::Mcp(_) => tokio::runtime::Builder::new_multi_thread(),
        _ => tokio::runtime::Builder::new_current_thread(),
    };
    let outcome = builder.enable_all().build().map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(execute(cli.command, &globals, worker));
        // A thread that reads stdin would otherwise be waited for.
        runtime.shutdown_background();
        outcome
    });
    ExitCode::from(outcome.unwrap_or_else(|error| report_error(&error, &globals)) as u8)
}

fn report_error(error: &anyhow::Error, globals: &Globals) -> Exit {
    use tonic::Code::*;
    let (code, message) = match error.downcast_ref::<tonic::Status>() {
        Some(status) if is_outage(status) => ("unavailable", status.message().to_owned()),
        Some(status) if is_lost_connection(status) => {
            ("unavailable", "the connection to the worker broke; try again".to_owned())
        }
        Some(status) => {
            let code = match status.code() {
                InvalidArgument => "usage",
                NotFound => "not_found",
                FailedPrecondition | Unauthenticated | PermissionDenied => "refused",
                _ => "failed",
            };
            (code, status.message().to_owned())
        }
        None => {
            (if error.is::<UsageError>() { "usage" } else { "failed" }, abide_proto::failure::chain(error.as_ref()))
        }
    };
    output::error(&message);
    if globals.json {
        output::json(&json!({"error": {"code": code, "message": message}}));
    }
    if code == "usage" { Exit::Usage } else { Exit::Failed }
}
