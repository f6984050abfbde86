//! The authorization code flow, with PKCE. One worker may begin a login, and another finish it.

use std::sync::Arc;

use abide_dispatch::mcp_store::{LoginKey, LoginOwner, LoginStore};
use abide_documents::{Grant, OAuth};
use abide_proto::failure::chain;
use reqwest::Url;
use rmcp::transport::{
    AuthError, AuthorizationManager, CredentialStore,
    auth::{
        AuthorizationCallback, AuthorizationMetadata, InMemoryStateStore, OAuthClientConfig, StateStore,
        StoredAuthorizationState,
    },
};
use serde::{Deserialize, Serialize};

use crate::{
    Server,
    keyring::{Discovery, Keyring, SavedLogin, identity},
    oauth_provider::{ENTRA_DEFAULT_SCOPE, OFFLINE_ACCESS, Provider, is_tenant_of},
    server::Endpoint,
};

/// A login that waits for the person's browser. It holds secrets, so it is stored only encrypted.
#[derive(Serialize, Deserialize)]
pub struct Login {
    pub authorization_url: String,
    pub key: LoginKey,
    pub redirect_uri: String,
    url: String,
    auth: OAuth,
    challenge: Option<String>,
    /// The code goes only to the authorization server that the browser was sent to.
    token_endpoint: String,
    /// The tokens are saved as this issuer's, and its metadata then says where the refresh token goes.
    issuer: Option<String>,
    client_id: String,
    client_secret: Option<String>,
    scopes: Vec<String>,
    authorization: StoredAuthorizationState,
}

impl Login {
    /// Returns None if the grant needs no person, and the login is finished.
    pub async fn begin(server: &Server, redirect_uri: &str, by: &str) -> Result<Option<Self>, String> {
        let keyring = match &server.endpoint {
            Endpoint::Stdio(_) => {
                return Err("it is a stdio server, which takes its credentials from its variables".into());
            }
            Endpoint::Http(site) => {
                site.keyring.as_ref().ok_or("its settings give it a credential already; remove that to log in")?
            }
        };
        Self::begin_for(keyring, redirect_uri, by).await
    }

    pub(crate) async fn begin_for(keyring: &Keyring, redirect_uri: &str, by: &str) -> Result<Option<Self>, String> {
        if keyring.key.owner == LoginOwner::Nobody {
            return Err("it has a login for each user, and this one is for nobody".into());
        }
        let stored = keyring.stored().await.map_err(|error| error.to_string())?;
        let challenge = stored.challenge.as_deref();
        if keyring.auth.grant == Grant::ClientCredentials {
            let saved = keyring.exchange_client_credentials(challenge).await.map_err(explain)?;
            keyring.save(&saved, by).await?;
            return Ok(None);
        }

        let mut discovery = keyring.discover(challenge).await.map_err(explain)?;
        let scopes = scopes_to_request(keyring, &discovery, stored.login.as_ref(), challenge).await;
        let scope_names: Vec<_> = scopes.iter().map(String::as_str).collect();
        let client_secret = configure_client(keyring, &mut discovery, redirect_uri, &scope_names).await?;

        let states = InMemoryStateStore::new();
        discovery.manager.set_state_store(states.clone());
        let url = discovery.manager.get_authorization_url(&scope_names).await.map_err(explain)?;
        let mut url = Url::parse(&url).map_err(|error| error.to_string())?;
        Provider::of_endpoint(&discovery.metadata.authorization_endpoint).adjust_authorization_url(&mut url);
        // The endpoint may have a query of its own, which comes first.
        let parameter = |name| url.query_pairs().filter(|(key, _)| key == name).last().unwrap_or_default().1;
        let authorization = states.load(&parameter("state")).await.map_err(explain)?;
        Ok(Some(Self {
            authorization_url: url.to_string(),
            key: keyring.key.clone(),
            redirect_uri: redirect_uri.to_owned(),
            url: keyring.url.clone(),
            auth: keyring.auth.clone(),
            challenge: stored.challenge.clone(),
            token_endpoint: discovery.metadata.token_endpoint.clone(),
            issuer: discovery.metadata.issuer.clone(),
            client_id: parameter("client_id").into_owned(),
            client_secret,
            scopes: scopes.clone(),
            authorization: authorization.ok_or("the login has no `state`")?,
        }))
    }

    /// Returns OAuth's `state`, which the callback repeats.
    pub fn state(&self) -> &str {
        &self.authorization.csrf_token
    }

    /// Stores the token, and so wakes the runs that wait for it. Check first that the right person has brought the callback.
    pub async fn finish(self, store: Arc<dyn LoginStore>, callback_url: &str, by: &str) -> Result<(), String> {
        let AuthorizationCallback { code, csrf_token, issuer, .. } =
            AuthorizationCallback::from_redirect_url(callback_url).map_err(explain)?;
        let states = InMemoryStateStore::new();
        states.save(self.state(), self.authorization.clone()).await.map_err(explain)?;
        let Self { key, url, auth, client_secret, scopes, .. } = self;
        let keyring = Keyring { store, key, url, auth, declared: true };
        let mut discovery = keyring.discover(self.challenge.as_deref()).await.map_err(explain)?;
        if discovery.metadata.token_endpoint != self.token_endpoint || discovery.metadata.issuer != self.issuer {
            return Err("the server names another authorization server than when the login began".into());
        }
        let mut client = OAuthClientConfig::new(self.client_id, self.redirect_uri);
        client.client_secret = client_secret.clone();
        discovery.manager.configure_client(client).map_err(explain)?;
        discovery.manager.set_state_store(states);

        let issuer = match (discovery.metadata.issuer.as_deref(), issuer.as_deref()) {
            (Some(expected), Some(given)) if is_tenant_of(expected, given) => Some(expected),
            (_, given) => given,
        };
        discovery.manager.exchange_code_for_token_with_issuer(&code, &csrf_token, issuer).await.map_err(explain)?;
        let credentials = discovery.credentials.load().await.map_err(explain)?.ok_or("no token was issued")?;
        let saved = SavedLogin {
            binding: keyring.binding(),
            identity: identity(&credentials, &csrf_token),
            client_secret,
            requested_scopes: scopes,
            credentials,
        };
        keyring.save(&saved, by).await
    }
}

async fn scopes_to_request(
    keyring: &Keyring,
    discovery: &Discovery,
    last_login: Option<&SavedLogin>,
    challenge: Option<&str>,
) -> Vec<String> {
    let metadata = &discovery.metadata;
    let provider = Provider::of_endpoint(&metadata.authorization_endpoint);
    let mut scopes = keyring.first_scopes(&discovery.manager).await;
    let is_default_scope = |scope: &String| provider == Provider::Entra && scope.ends_with(ENTRA_DEFAULT_SCOPE);
    if !scopes.iter().any(is_default_scope) {
        // A login for more scope keeps what the last one had.
        if let Some(last) = last_login
            && last.credentials.issuer == metadata.issuer
        {
            scopes.extend_from_slice(last.scopes());
        }
        if let Some(demanded) = challenge.and_then(|challenge| keyring.parse_challenge(challenge)?.scope) {
            scopes.extend(demanded.split_whitespace().map(Into::into));
        }
        scopes.retain(|scope| !is_default_scope(scope));
    }

    // Either server may be the only one that lists this scope.
    let listed_by_resource = discovery.manager.select_initial_scopes(&[]).await;
    let mut offered = metadata.scopes_supported.iter().flatten().chain(&listed_by_resource);
    // Alone, it would take the place of the authorization server's default ones.
    if !scopes.is_empty() && offered.any(|scope| scope == OFFLINE_ACCESS) {
        scopes.push(OFFLINE_ACCESS.into());
    }
    if provider == Provider::Google {
        // Google refuses this scope, and has `access_type` for it.
        scopes.retain(|scope| scope != OFFLINE_ACCESS);
    }
    scopes.sort();
    scopes.dedup();
    scopes
}

/// Chooses the client in the order of the MCP specification, and returns its secret.
async fn configure_client(
    keyring: &Keyring,
    discovery: &mut Discovery,
    redirect_uri: &str,
    scopes: &[&str],
) -> Result<Option<String>, String> {
    let Discovery { manager, metadata, .. } = discovery;
    let auth = &keyring.auth;
    if let Some(client_id) = &auth.client_id {
        let mut client = OAuthClientConfig::new(client_id, redirect_uri);
        client.client_secret = auth.client_secret.clone();
        manager.configure_client(client).map_err(explain)?;
        return Ok(auth.client_secret.clone());
    }
    if let Some(url) = &auth.client_metadata_url
        && takes_metadata_documents(metadata)
    {
        if !is_client_id_url(url) {
            let rule = "an https URL with a path, and without a user, a fragment or a `.` or `..` in the path";
            return Err(format!("`auth.client_metadata_url` must be {rule}"));
        }
        // A client that is known by its document shares no secret with any server.
        manager.configure_client(OAuthClientConfig::new(url, redirect_uri)).map_err(explain)?;
        return Ok(None);
    }
    match register_client(manager, redirect_uri, scopes).await {
        Ok(client) => Ok(client.client_secret),
        Err(AuthError::RegistrationFailed(why)) => {
            let why: String = why.chars().take(200).collect();
            let remedy = if takes_metadata_documents(metadata) {
                "host a client ID metadata document and set `auth.client_metadata_url`, or register a client yourself"
            } else {
                "if it uses OAuth, register one yourself"
            };
            Err(format!("it did not register abide as a client ({why}); {remedy} and set `auth.client_id`"))
        }
        Err(error) => Err(explain(error)),
    }
}

async fn register_client(
    manager: &mut AuthorizationManager,
    redirect_uri: &str,
    scopes: &[&str],
) -> Result<OAuthClientConfig, AuthError> {
    if redirect_uri.starts_with("https://") {
        // OpenID Connect allows a native client no such redirect. rmcp registers the type that it was last given.
        manager.configure_client(OAuthClientConfig::new("", redirect_uri).with_application_type("web"))?;
    }
    manager.register_client("abide", redirect_uri, scopes).await
}

fn takes_metadata_documents(metadata: &AuthorizationMetadata) -> bool {
    metadata.additional_fields.get("client_id_metadata_document_supported").is_some_and(|flag| flag == true)
}

/// These are the rules of the draft "OAuth Client ID Metadata Document", section 3.
fn is_client_id_url(text: &str) -> bool {
    let Ok(url) = Url::parse(text) else { return false };
    let has_user = !url.username().is_empty() || url.password().is_some();
    // The parser removes such segments, so they are looked for in the text.
    let has_dot_segment = text.split(['/', '?']).any(|segment| matches!(segment, "." | ".."));
    url.scheme() == "https" && url.path() != "/" && url.fragment().is_none() && !has_user && !has_dot_segment
}

fn explain(error: AuthError) -> String {
    chain(&error)
}
