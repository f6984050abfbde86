//! `abide login`. The worker does the OAuth; this command only brings the browser's answer to it.

use std::time::Duration;

use abide_api::{BeginLoginRequest, FinishLoginRequest, GetResourcesRequest};
use abide_documents::{Kind, OAuth};
use anyhow::{Context, Result, bail, ensure};
use axum::{Router, extract::RawQuery, http::Uri, routing::get};
use clap::Args;
use serde_json::{Value, json};
use tokio::{net::TcpListener, sync::mpsc, time::timeout};
use url::Url;

use crate::{
    browser::open_browser, exit::Exit, globals::Globals, output, output::line, prompt::Prompt, values::ValueArgs,
};

const LOGIN_LIMIT: Duration = Duration::from_secs(600);
const DEFAULT_REDIRECT: &str = "http://127.0.0.1/callback";
/// `deploy/oauth-client.json` lists this port, for authorization servers that do not let a loopback redirect take any.
const METADATA_DOCUMENT_PORT: u16 = 21433;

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
    let request = |kind: Kind| GetResourcesRequest {
        org: org.clone(),
        kind: kind.to_string(),
        name: Some(server.clone()),
        ..Default::default()
    };
    let found = match api.get_resources(request(Kind::McpServer)).await {
        Err(no_server) => api.get_resources(request(Kind::Toolset)).await.map_err(|_| no_server)?,
        Ok(found) => found,
    };
    let document: Value = found.into_inner().resources.pop().unwrap_or_default().into_document()?;
    let auth: Option<OAuth> = serde_json::from_value(document["spec"]["auth"].clone())?;
    let Redirect { uri: redirect_uri, listener } = Redirect::open(&auth.unwrap_or_default()).await?;

    let values = Some(values.gather(globals, &endpoint, &mut api, Kind::McpServer, &server).await?);
    let request = BeginLoginRequest { org, server: server.clone(), values, redirect_uri: redirect_uri.clone() };
    let begun = api.begin_login(request).await?.into_inner();
    if let Some(page) = begun.authorization_url {
        let page = Url::parse(&page)?;
        ensure!(matches!(page.scheme(), "http" | "https"), "the server's login page is not a web address");
        ensure!(
            listener.is_some() || Prompt::is_possible(),
            "`auth.redirect_uri` does not lead to this machine; log in on a terminal, where you can paste the address that \
             the browser ends up at, or set `auth.callback_port` to the port that the redirect is forwarded to"
        );
        output::note(format_args!("Log in at this address:\n\n  {page}\n"));
        if !no_browser {
            open_browser(&page);
        }
        let answer = timeout(LOGIN_LIMIT, callback(listener, &page)).await;
        let query = answer.ok().context("nobody logged in within 10 minutes")??;
        if let Some(error) = parameter(&query, "error") {
            bail!("the login was refused: {error} {}", parameter(&query, "error_description").unwrap_or_default());
        }
        // The browser's query already holds that of the redirect.
        let redirect_path = redirect_uri.split('?').next().unwrap_or_default();
        api.finish_login(FinishLoginRequest {
            org: globals.org.clone(),
            login: begun.login,
            callback_url: format!("{redirect_path}?{query}"),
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

/// Where the authorization server sends the browser.
struct Redirect {
    uri: String,
    /// Without a listener, the person has to paste the address.
    listener: Option<TcpListener>,
}

impl Redirect {
    /// The redirect stays as it is written, except that a loopback address without a port gets one, as RFC 8252 provides.
    async fn open(auth: &OAuth) -> Result<Self> {
        let written = auth.redirect_uri.as_deref().unwrap_or(DEFAULT_REDIRECT);
        let parsed: Uri = written.parse().context("`auth.redirect_uri` is not a URL")?;
        let hostname = parsed.host().unwrap_or_default();
        let is_loopback =
            parsed.scheme_str() == Some("http") && matches!(hostname, "localhost" | "127.0.0.1" | "[::1]");
        let address = if is_loopback && hostname == "[::1]" { "::1" } else { "127.0.0.1" };
        let listen = async |port: u16| {
            let listener = TcpListener::bind((address, port)).await;
            listener.with_context(|| format!("cannot listen on port {port}, which the server's `auth` names"))
        };

        let listener = match (u16::try_from(auth.callback_port)?, parsed.port_u16()) {
            (0, _) if !is_loopback => return Ok(Self { uri: written.to_owned(), listener: None }),
            (0, Some(port)) => listen(port).await?,
            (0, None) if auth.client_metadata_url.is_some() => match listen(METADATA_DOCUMENT_PORT).await {
                Ok(listener) => listener,
                Err(_) => listen(0).await?,
            },
            (port, _) => listen(port).await?,
        };
        let uri = if is_loopback && parsed.port().is_none() {
            written.replacen(hostname, &format!("{hostname}:{}", listener.local_addr()?.port()), 1)
        } else {
            written.to_owned()
        };
        Ok(Self { uri, listener: Some(listener) })
    }
}

/// Waits for the redirect whose `state` matches this login, and gives its query.
async fn callback(listener: Option<TcpListener>, page: &Url) -> Result<String> {
    let state = parameter(page.query().unwrap_or_default(), "state");
    let (sender, mut queries) = mpsc::unbounded_channel();
    let is_for_this_login = |query: &str| parameter(query, "state") == state;
    let handle_callback = async move |RawQuery(query): RawQuery| {
        // A browser also asks for an icon, without a query.
        if let Some(query) = query {
            let _ = sender.send(query);
        }
        "You can close this page. The terminal says how the login went."
    };
    let mut prompt = Prompt::is_possible().then(Prompt::new);
    if let Some(listener) = listener {
        tokio::spawn(axum::serve(listener, Router::new().fallback(get(handle_callback))).into_future());
        if prompt.is_some() {
            output::note("If the browser is on another machine, paste the address that it ends up at here.");
        }
    } else {
        // This closes the channel, so that the end of the input ends the wait.
        drop(handle_callback);
        output::note("Paste the address that the browser ends up at here, even if its page does not load.");
    }
    loop {
        let pasted =
            async { Some(prompt.as_mut()?.line().await?.trim().split_once('?').unwrap_or_default().1.to_owned()) };
        let query = tokio::select! {
            Some(query) = queries.recv() => query,
            Some(query) = pasted => query,
            else => bail!("no address was pasted"),
        };
        if is_for_this_login(&query) {
            return Ok(query);
        }
        output::warning("that was not the answer to this login");
    }
}

fn parameter(query: &str, name: &str) -> Option<String> {
    url::form_urlencoded::parse(query.as_bytes()).find(|(key, _)| key == name).map(|(_, value)| value.into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn open(auth: Value) -> (String, Option<u16>) {
        let Redirect { uri, listener } = Redirect::open(&serde_json::from_value(auth).unwrap()).await.unwrap();
        (uri, listener.map(|listener| listener.local_addr().unwrap().port()))
    }

    #[tokio::test]
    async fn a_redirect_stays_as_it_is_written_except_for_a_missing_loopback_port() {
        let (uri, port) = open(json!({})).await;
        assert_eq!(uri, format!("http://127.0.0.1:{}/callback", port.unwrap()));
        let (uri, port) = open(json!({"redirect_uri": "http://localhost"})).await;
        assert_eq!(uri, format!("http://localhost:{}", port.unwrap()));

        let exact = format!("{uri}/back?to=localhost");
        assert_eq!(open(json!({"redirect_uri": exact})).await, (exact, port));
        let tunnel = "https://login.example/back";
        assert_eq!(open(json!({"redirect_uri": tunnel, "callback_port": port})).await, (tunnel.into(), port));
        assert_eq!(open(json!({"redirect_uri": tunnel})).await, (tunnel.into(), None));
    }

    #[test]
    fn the_shipped_metadata_document_lists_the_default_redirects() {
        let document: Value = include_str!("../../../../deploy/oauth-client.json").parse().unwrap();
        for uri in [DEFAULT_REDIRECT.to_owned(), format!("http://127.0.0.1:{METADATA_DOCUMENT_PORT}/callback")] {
            assert!(document["redirect_uris"].as_array().unwrap().contains(&uri.into()));
        }
    }
}
