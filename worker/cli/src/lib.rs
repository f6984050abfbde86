//! The command line. It reaches runs and resources through the API alone.

mod admin;
mod args;
mod connect;
mod console;
mod control;
mod diff;
pub mod door;
mod download;
pub mod feed;
mod follow;
mod form;
pub mod inbox;
mod inputs;
mod login;
mod mcp;
mod operations;
mod org_flag;
pub mod output;
mod plugin;
mod plugin_source;
pub mod prompt;
mod records;
mod reference;
mod regression;
pub mod render;
mod replay;
mod resources;
mod review;
mod run;
mod runs;
mod schedule;
mod stack;
mod tasks;
mod values;

use std::process::ExitCode;

use abide_api::Fork;
use abide_proto::run::Decision;
use anyhow::Result;
use args::Command;
use door::ApiEndpoint;
use inbox::Ruling;
use serde_json::json;

use crate::{Misuse, demo, local::home::Home, serve};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Done = 0,
    Failed = 1,
    Usage = 2,
    Waiting = 3,
    Interrupted = 130,
}

/// What every command is told.
pub struct Globals {
    pub json: bool,
    /// Empty for the token's own.
    pub org: String,
}

impl Globals {
    pub fn is_in(&self, org: &str) -> bool {
        self.org == org || (self.org.is_empty() && org == abide_documents::DEFAULT_ORG)
    }

    /// A command to suggest, which acts in the same organisation.
    pub fn suggest(&self, command: impl std::fmt::Display) -> String {
        if self.is_in(abide_documents::DEFAULT_ORG) {
            format!("abide {command}")
        } else {
            format!("abide {command} --org {}", output::line(&self.org))
        }
    }
}

pub fn main() -> ExitCode {
    let cli = org_flag::parse().unwrap_or_else(|error| {
        if error.use_stderr() && std::env::args_os().any(|arg| arg == "--json") {
            let text = error.to_string();
            let message = text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
            output::json(&json!({"error": {"code": "usage", "message": message}}));
        }
        error.exit()
    });
    let globals = Globals { json: cli.json, org: cli.org.unwrap_or_default() };
    let mut builder = match cli.command {
        Command::Worker { .. } | Command::Sandbox | Command::Mcp(_) => tokio::runtime::Builder::new_multi_thread(),
        _ => tokio::runtime::Builder::new_current_thread(),
    };
    let outcome = builder.enable_all().build().map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(execute(cli.command, &globals));
        // A thread that reads stdin would otherwise be waited for.
        runtime.shutdown_background();
        outcome
    });
    ExitCode::from(outcome.unwrap_or_else(|error| report(&error, &globals)) as u8)
}

async fn execute(command: Command, globals: &Globals) -> Result<Exit> {
    match command {
        Command::Demo => demo::run(globals).await,
        Command::DemoShop => demo::shop::serve().await.map(|()| Exit::Done),
        Command::Run(args) => run::run(globals, args).await,
        Command::Chat { agent, session, options } => run::chat(globals, agent, session, options).await,

        Command::Apply { files, tag } => resources::apply(globals, &files.files, &tag).await,
        Command::Validate(files) => resources::validate(globals, &files.files),
        Command::Schema => {
            output::json(&abide_documents::schema());
            Ok(Exit::Done)
        }
        Command::Get { kind, name } => resources::get(globals, kind, name).await,
        Command::Delete { kind, name } => resources::delete(globals, kind, name).await,

        Command::Plugin(command) => plugin::plugin(globals, command).await,

        Command::Connect { server, model, values } => connect::connect(globals, server, model, values).await,
        Command::Login { server, no_browser, values } => login::login(globals, server, values, !no_browser).await,

        Command::Runs { state, session, all, limit } => runs::list(globals, state, session, all, limit).await,
        Command::Show(run) => runs::show(globals, run.run).await,
        Command::Logs { run, follow, view } => runs::logs(globals, run.run, view, follow).await,
        Command::Attach(run) => follow::attach(globals, &ApiEndpoint::from_env()?, run.run).await,
        Command::Wait { run, timeout } => runs::wait(globals, run.run, timeout).await,

        Command::Pause(run) => control::control(globals, "pause", run.run, String::new()).await,
        Command::Resume(run) => control::control(globals, "resume", run.run, String::new()).await,
        Command::Steer { run, message } => control::control(globals, "steer", run.run, message).await,
        Command::Send(args) => control::send(globals, args).await,
        Command::Cancel(run) => control::control(globals, "cancel", run.run, String::new()).await,
        Command::Terminate(run) => control::control(globals, "terminate", run.run, String::new()).await,
        Command::Recover { run, detach, values } => run::recover(globals, run.run, values, detach).await,
        Command::Fork { run, message, step, detach, options } => {
            run::fork(globals, Fork { run: run.run, step }, message, options, detach).await
        }

        Command::Schedule { command } => schedule::schedule(globals, command).await,

        Command::Record { run, output } => regression::record(globals, run.run, output).await,
        Command::Test(args) => regression::test(globals, args).await,

        Command::Records(args) => records::records(globals, args).await,

        Command::Operations { all } => operations::list(globals, all).await,
        Command::Resolve { id, happened, .. } => operations::resolve(globals, id, happened).await,

        Command::Review(args) => review::review(globals, args).await,
        Command::Download(args) => download::download(globals, args).await,

        Command::Inbox => inbox::list(globals).await,
        Command::Console { run, no_browser } => console::open(globals, run, !no_browser).await,
        Command::Mcp(args) => mcp::serve(globals, args).await,
        Command::Approve { approval, all, args } => {
            inbox::decide(globals, approval.id, Ruling { all, arguments_json: args, ..Decision::Approved.into() }).await
        }
        Command::Reject { approval, message } => {
            inbox::decide(globals, approval.id, Ruling { comment: message, ..Decision::Rejected.into() }).await
        }
        Command::Skip(approval) => inbox::decide(globals, approval.id, Decision::Skipped.into()).await,
        Command::Answer { id, fields, decline } => inbox::answer(globals, id, fields, decline).await,

        Command::Worker { listen, background } => {
            let options = serve::Options { background, listen, json_ready_line: globals.json };
            serve::run(Home::from_env()?, options).await.map(|()| Exit::Done)
        }
        Command::Up { at_login } => stack::up(globals, at_login).await,
        Command::Status => stack::status(globals).await,
        Command::Down { at_login } => stack::down(globals, at_login).await,
        Command::Sandbox => stack::sandbox().await,

        Command::Token(command) => admin::token(globals, command).await,
        Command::Audit { limit, before } => admin::audit(globals, limit, before).await,
        Command::Gc(args) => admin::gc(globals, args).await,
        Command::Reseal => admin::reseal(globals).await,

        Command::Completions { shell } => reference::completions(shell),
        Command::Man { folder } => reference::man(globals, &folder),

        Command::History(run) => replay::history(globals, run.run).await,
        Command::Replay { files } => replay::replay(globals, &files).await,
    }
}

fn report(error: &anyhow::Error, globals: &Globals) -> Exit {
    use tonic::Code::*;
    let (code, message) = match error.downcast_ref::<tonic::Status>() {
        Some(status) if door::is_outage(status) => ("unavailable", status.message().to_owned()),
        Some(status) if door::is_lost_connection(status) => {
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
        None => (if error.is::<Misuse>() { "usage" } else { "failed" }, abide_proto::failure::chain(error.as_ref())),
    };
    output::error(&message);
    if globals.json {
        output::json(&json!({"error": {"code": code, "message": message}}));
    }
    if code == "usage" { Exit::Usage } else { Exit::Failed }
}
