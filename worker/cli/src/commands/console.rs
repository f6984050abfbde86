//! `abide console`.

use abide_api::CreateSignInRequest;
use anyhow::{Result, ensure};
use serde_json::json;
use url::Url;

use super::{Exit, Globals, door::ApiEndpoint, login::open_browser, output};

pub async fn open(globals: &Globals, run: Option<String>, browse: bool) -> Result<Exit> {
    let request = CreateSignInRequest { org: globals.org.clone(), run };
    let link = Url::parse(&ApiEndpoint::api().await?.create_sign_in(request).await?.into_inner().url)?;
    ensure!(matches!(link.scheme(), "http" | "https"), "the worker's link is not a web address");
    if globals.json {
        output::json(&json!({"url": link.as_str()}));
        return Ok(Exit::Done);
    }
    output::out(&link);
    output::note("This link signs one browser in as you, within 10 minutes.");
    if browse {
        open_browser(&link);
    }
    Ok(Exit::Done)
}
