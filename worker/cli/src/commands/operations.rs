//! `abide operations` and `resolve`.

use abide_api::{Convert, ListOperationsRequest, ResolveOperationRequest, convert_all, list_all};
use abide_proto::operation::Operation;
use anyhow::Result;
use clap::Args;

use crate::{exit::Exit, globals::Globals, output, render};

#[derive(Args)]
#[command(group = clap::ArgGroup::new("outcome").required(true))]
pub struct ResolveArgs {
    /// The operation's id, or the start of it, as in `abide operations`
    id: String,
    /// It took effect
    #[arg(long, group = "outcome")]
    happened: bool,
    /// It had none
    #[arg(long, group = "outcome")]
    did_not_happen: bool,
}

pub async fn list(globals: &Globals, all: bool) -> Result<Exit> {
    let api = globals.api().await?;
    let request = ListOperationsRequest { org: globals.org.clone(), all, ..Default::default() };
    let operations: Vec<Operation> = convert_all(list_all!(api.list_operations(request).operations)?)?;
    if globals.json {
        output::json(&operations);
        return Ok(Exit::Done);
    }
    operations.iter().for_each(|operation| output::out(render::operation(operation) + "\n"));
    match operations.iter().any(|operation| operation.resolution.is_none()) {
        true => output::note(format_args!(
            "Check with the server, then say `{}` (or --did-not-happen).",
            globals.suggest("resolve ID --happened")
        )),
        false => output::note("No write has an unknown outcome."),
    }
    Ok(Exit::Done)
}

pub async fn resolve(globals: &Globals, args: ResolveArgs) -> Result<Exit> {
    let ResolveArgs { id: operation, happened, .. } = args;
    let response = globals
        .api()
        .await?
        .resolve_operation(ResolveOperationRequest { org: globals.org.clone(), operation, happened })
        .await?;
    let operation = Operation::from_api(response.into_inner().operation)?;
    if globals.json {
        output::json(&operation);
    } else {
        let word = if happened { "having taken effect" } else { "having had no effect" };
        output::out(format_args!("{} is recorded as {word}.", render::tool_name(&operation.server, &operation.tool)));
    }
    if operation.sender_missing && !happened {
        output::warning(
            "the worker that was sending it fell silent. If it is only paused and not dead, the write may still land",
        );
    }
    Ok(Exit::Done)
}
