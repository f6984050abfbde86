//! `abide login`. The worker does the OAuth; this command only brings the browser's answer to it.

use std::time::Duration;

use abide_api::{BeginLoginRequest, FinishLoginRequest, GetResourcesRequest};
use abide_documents::Kind;
use anyhow::{Context, Result, bail, ensure};
use axum::{Router, extract::RawQuery, routing::get};
use clap::Args;
use serde_json::{Value, json};
use tokio::{net::TcpListener, sync::mpsc, time::timeout};
use url::Url;

use crate::{
    browser::open_browser, exit::Exit, globals::Globals, output, output::line, prompt::Prompt, values::ValueArgs,
};

const LOGIN_LIMIT: Duration = Duration::from_secs(600);

#[derive(Args)]
pub struct LoginArgs {
    server: String,
    /// Only print the address to open
    #[arg(long)]
    no_browser: bool,
    #[command(flatten)]
    values: ValueArgs,
}

pub async fn login(globals: &Globals, args: LoginArgs) -> Result<Exit> {
    let LoginArgs { server, no_browser, values } = args;
    let endpoint = globals.endpoint()?;
    let org = globals.org.clone();
    let mut api = endpoint.open().await?.api;
    let request =
        GetResourcesRequest { org: org.clone(), kind: Kind::McpServer.to_string(), name: Some(server.clone()) };
    let document: Value = api.get_resources(request).await?.into_inner().documents_json.concat().parse()?;
    let port = document["spec"]["auth"]["callback_port"].as_u64().unwrap_or(0) as u16;
    let listener = TcpListener::bind(("127.0.0.1", port))
        .await
        .with_context(|| format!("cannot listen on port {port}, the `auth.callback_port`"))?;
    let redirect_uri = format!("http://{}/callback", listener.local_addr()?);

    let values = Some(values.gather(globals, &endpoint, &mut api, Kind::McpServer, &server).await?);
    let request = BeginLoginRequest { org, server: server.clone(), values, redirect_uri: redirect_uri.clone() };
    let begun = api.begin_login(request).await?.into_inner();
    if let Some(page) = begun.authorization_url {
        let page = Url::parse(&page)?;
        ensure!(matches!(page.scheme(), "http" | "https"), "the server's login page is not a web address");
        output::note(format_args!("Log in at this address:\n\n  {page}\n"));
        if !no_browser {
            open_browser(&page);
        }
        let query =
            timeout(LOGIN_LIMIT, callback(listener, &page)).await.ok().context("nobody logged in within 10 minutes")?;
        if let Some(error) = parameter(&query, "error") {
            bail!("the login was refused: {error} {}", parameter(&query, "error_description").unwrap_or_default());
        }
        api.finish_login(FinishLoginRequest {
            org: globals.org.clone(),
            login: begun.login,
            callback_url: format!("{redirect_uri}?{query}"),
        })
        .await?;
    }
    if globals.json {
        output::json(&json!({"server": server, "logged_in": true}));
    } else {
        output::out(format_args!("Logged in to {}. Runs that waited for this go on.", line(&server)));
    }
    Ok(Exit::Done)
}

/// Waits for the redirect whose `state` matches this login, and gives its query.
async fn callback(listener: TcpListener, page: &Url) -> String {
    let state = parameter(page.query().unwrap_or_default(), "state");
    let (sender, mut queries) = mpsc::unbounded_channel();
    let is_for_this_login = |query: &str| parameter(query, "state") == state;
    let handle_callback = async move |RawQuery(query): RawQuery| {
        let _ = sender.send(query.unwrap_or_default());
        "You can close this page. The terminal says how the login went."
    };
    tokio::spawn(axum::serve(listener, Router::new().route("/callback", get(handle_callback))).into_future());
    let mut prompt = Prompt::is_possible().then(Prompt::new);
    if prompt.is_some() {
        output::note("If the browser is on another machine, paste the address that it ends up at here.");
    }
    loop {
        let pasted =
            async { Some(prompt.as_mut()?.line().await?.trim().split_once('?').unwrap_or_default().1.to_owned()) };
        let query = tokio::select! {
            Some(query) = queries.recv() => query,
            Some(query) = pasted => query,
        };
        if is_for_this_login(&query) {
            return query;
        }
        output::warning("that was not the answer to this login");
    }
}

fn parameter(query: &str, name: &str) -> Option<String> {
    url::form_urlencoded::parse(query.as_bytes()).find(|(key, _)| key == name).map(|(_, value)| value.into_owned())
}
