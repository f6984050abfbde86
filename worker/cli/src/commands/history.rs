//! `abide history`.

use abide_api::GetHistoryRequest;
use anyhow::Result;

use crate::{exit::Exit, globals::Globals, output};

pub async fn history(globals: &Globals, run: String) -> Result<Exit> {
    let mut histories =
        globals.api().await?.get_history(GetHistoryRequest { org: globals.org.clone(), run }).await?.into_inner();
    while let Some(next) = histories.message().await? {
        output::answer(&next.history.unwrap_or_default().text);
    }
    Ok(Exit::Done)
}
