//! `abide sandbox`, which a worker starts inside a sandbox.

use abide_cli::{Exit, Globals, UsageError, address, endpoint::ApiEndpoint};
use anyhow::{Result, bail};

use crate::local::home::Home;

pub async fn sandbox(globals: &Globals) -> Result<Exit> {
    let ApiEndpoint::Remote { address: addresses, token } = globals.endpoint()? else {
        bail!(UsageError("a worker starts this, with ABIDE_ADDRESS and ABIDE_TOKEN".into()))
    };
    let workers = address::endpoints(&addresses, address::authority()?.as_deref())?;
    let bearer = address::bearer(&token)?;
    let work = abide_sandbox::inside::run(workers, bearer, Home::for_sandbox()?, std::env::current_exe()?);
    crate::serve::on_stop_signals()?.run_until_cancelled(work).await.map_or(Ok(Exit::Done), |why| bail!(why))
}
