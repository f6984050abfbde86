//! `abide console`.

use abide_api::CreateSignInRequest;
use anyhow::{Result, ensure};
use clap::Args;
use serde_json::json;
use url::Url;

use crate::{browser::open_browser_privately, exit::Exit, globals::Globals, output};

#[derive(Args)]
pub struct ConsoleArgs {
    /// Begin at this run, and not at the inbox
    run: Option<String>,
    /// Only print the link
    #[arg(long)]
    no_browser: bool,
}

pub async fn open(globals: &Globals, args: ConsoleArgs) -> Result<Exit> {
    let ConsoleArgs { run, no_browser } = args;
    let request = CreateSignInRequest { org: globals.org.clone(), run };
    let link = Url::parse(&globals.api().await?.create_sign_in(request).await?.into_inner().url)?;
    ensure!(matches!(link.scheme(), "http" | "https"), "the worker's link is not a web address");
    if globals.json {
        output::json(&json!({"url": link.as_str()}));
        return Ok(Exit::Done);
    }
    output::out(&link);
    output::note("This link signs one browser in as you, within 10 minutes.");
    if !no_browser {
        match open_browser_privately(&link) {
            Ok(()) => output::note(
                "If your browser does not open, or cannot read the file that it is given, paste the link into it.",
            ),
            Err(error) => output::note(format!("The browser was not opened ({error}), so paste the link into it.")),
        }
    }
    Ok(Exit::Done)
}
