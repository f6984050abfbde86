//! `abide operations` and `resolve`.

use abide_api::{ListOperationsRequest, ResolveOperationRequest, from_json};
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
    let response =
        globals.api().await?.list_operations(ListOperationsRequest { org: globals.org.clone(), all }).await?;
    let operations =
        response.into_inner().operations_json.into_iter().map(from_json).collect::<Result<Vec<Operation>, _>>()?;
    if operations.len() >= 1000 {
        output::warning("these are the latest 1,000; resolve them to see older ones");
    }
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
    let operation: Operation = from_json(response.into_inner().operation_json)?;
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
