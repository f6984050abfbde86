//! A server's OAuth token: from the store, and renewed by one worker at a time.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use abide_dispatch::{
    ConnectError, LoginNeeded,
    mcp_store::{LoginKey, LoginOwner, LoginStore, ServerKey, StoredLogin},
};
use abide_documents::{DEFAULT_ORG, Grant, OAuth, SigningAlgorithm};
use abide_proto::{
    actor::END_USER_PREFIX,
    failure::chain,
    placeholders::{Values, expand},
    store_error::{StoreError, StoreResult},
};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use rmcp::transport::{
    AuthError, AuthorizationManager, ClientCredentialsConfig, CredentialStore, InMemoryCredentialStore,
    JwtSigningAlgorithm, StoredCredentials, WWWAuthenticateParams,
    auth::{AuthorizationMetadata, OAuthClientConfig},
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::oauth_provider::{OFFLINE_ACCESS, Provider};

/// This is shorter than the store's lease on a refresh.
const RENEWAL_LIMIT: Duration = Duration::from_secs(30);

/// An authorization server that the client's secret may be sent to.
pub(crate) struct Discovery {
    pub manager: AuthorizationManager,
    pub metadata: AuthorizationMetadata,
    /// The manager leaves the tokens that it gets here.
    pub credentials: InMemoryCredentialStore,
}

/// Gets and renews the OAuth token of one login.
#[derive(Clone)]
pub(crate) struct Keyring {
    pub store: Arc<dyn LoginStore>,
    pub key: LoginKey,
    pub url: String,
    /// Its variables are filled in.
    pub auth: OAuth,
    /// Whether the server's file has `auth`.
    pub declared: bool,
}

/// What a login leaves in the store.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SavedLogin {
    /// What it was given for. It is of no use to another address, or another client.
    pub binding: Value,
    pub identity: String,
    pub client_secret: Option<String>,
    /// A provider may report the granted scopes in a form that it does not take back. Older logins have none of these.
    #[serde(default)]
    pub requested_scopes: Vec<String>,
    /// These have no token once the authorization server has refused to renew it.
    pub credentials: StoredCredentials,
}

#[derive(Clone, PartialEq)]
pub(crate) struct Token {
    pub secret: String,
    pub identity: String,
}

/// A 401, or a 403 that asks for more scope.
pub(crate) struct Refusal {
    /// The token that was refused.
    pub token: Option<String>,
    pub challenge: Option<String>,
    pub wants_scope: bool,
}

impl Keyring {
    pub fn new(store: Arc<dyn LoginStore>, key: &ServerKey, url: &str, auth: Option<&OAuth>, values: &Values) -> Self {
        let declared = auth.is_some();
        let mut auth = auth.cloned().unwrap_or_default();
        for template in [&mut auth.client_id, &mut auth.client_secret, &mut auth.private_key].into_iter().flatten() {
            *template = expand(template, values);
        }
        let owner = if auth.per_user { LoginOwner::Nobody } else { LoginOwner::Organisation };
        Self { store, key: LoginKey { server: key.clone(), owner }, url: url.to_owned(), auth, declared }
    }

    /// This changes nothing for a server whose login is shared.
    pub fn set_user(&mut self, user: &str) {
        if self.auth.per_user {
            self.key.owner = LoginOwner::User(user.to_owned());
        }
    }

    /// A token that was got with a secret serves only those who have that secret.
    pub fn binding(&self) -> Value {
        let OAuth { grant, client_id, client_secret, private_key, .. } = &self.auth;
        let proof = (*grant == Grant::ClientCredentials).then_some((client_secret, private_key));
        json!([self.url, client_id, proof])
    }

    /// Returns the server's stored login, whichever address and client it was given for.
    pub async fn load(&self) -> StoreResult<StoredLogin<SavedLogin>> {
        let StoredLogin { login, version, challenge } = self.store.login(&self.key).await?;
        let login = login.as_ref().map(abide_proto::json::read).transpose();
        let login = login.map_err(|_| StoreError::Corrupt("not a login".into()))?;
        Ok(StoredLogin { login, version, challenge })
    }

    pub async fn save(&self, login: &SavedLogin, by: &str) -> Result<(), String> {
        self.store.save_login(&self.key, &json!(login), by).await.map_err(|error| error.to_string())
    }

    /// Returns the stored login if it was given for this address and this client.
    pub async fn stored(&self) -> StoreResult<StoredLogin<SavedLogin>> {
        let mut stored = self.load().await?;
        stored.login.take_if(|saved| saved.binding != self.binding());
        Ok(stored)
    }

    pub async fn identity(&self) -> StoreResult<Option<String>> {
        match self.auth.grant {
            Grant::ClientCredentials => Ok(self.auth.client_id.clone()),
            Grant::AuthorizationCode => Ok(self.stored().await?.login.map(|saved| saved.identity)),
        }
    }

    /// Returns a token that is worth trying, or None while nothing says that the server wants one.
    pub async fn token(&self, refusal: Option<Refusal>) -> Result<Option<Token>, ConnectError> {
        let down = |error: StoreError| ConnectError::Down(error.to_string());
        if let Some(challenge) = refusal.as_ref().and_then(|refusal| refusal.challenge.as_ref()) {
            self.store.note_challenge(&self.key, challenge).await.map_err(down)?;
        }
        let mut first_seen = None;
        loop {
            let StoredLogin { login, version, challenge } = self.stored().await.map_err(down)?;
            let token = login.as_ref().and_then(SavedLogin::token);
            let secret = token.as_ref().map(|token| token.secret.clone());
            let refused = refusal.as_ref().filter(|refusal| refusal.token == secret);
            // A token that was issued meanwhile is taken however soon it expires.
            let is_new = *first_seen.get_or_insert(token.clone()) != token;
            match (&login, self.auth.grant) {
                (Some(saved), _) if token.is_some() && refused.is_none() && (is_new || !saved.is_expiring()) => {
                    return Ok(token);
                }
                (_, Grant::ClientCredentials) => {}
                // A server with a login for each user is never called without one.
                (None, _) if refusal.is_none() && !self.auth.per_user => return Ok(None),
                (None, _) => return Err(self.login_needed("needs a login", version)),
                _ if token.is_none() => {
                    return Err(self.login_needed("needs a new login, since the last has expired", version));
                }
                _ if refused.is_some_and(|refusal| refusal.wants_scope) => {
                    return Err(self.login_needed("needs a login that grants more than the last", version));
                }
                _ => {}
            }
            if self.store.claim_refresh(&self.key, version).await.map_err(down)? {
                // This is a task of its own, since the login would end if a refresh token were spent and the next not stored.
                let renewal = tokio::spawn(self.clone().renew(login, version, challenge));
                renewal.await.map_err(|panic| ConnectError::Down(panic.to_string()))?.map_err(ConnectError::Down)?;
            } else {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        }
    }

    pub fn login_needed(&self, why: &str, version: i64) -> ConnectError {
        let ServerKey { org, slug } = &self.key.server;
        let org = if org == DEFAULT_ORG { String::new() } else { format!(" --org {org}") };
        let message = match &self.key.owner {
            LoginOwner::Nobody => format!(
                "the server `{slug}` has a login for each user, so it serves only a run that a member of staff or an end \
                 user has started in a session of their own"
            ),
            LoginOwner::User(user) if user.starts_with(END_USER_PREFIX) => format!("the server `{slug}` {why}"),
            _ => format!("the server `{slug}` {why}; run `abide login {slug}{org}`"),
        };
        ConnectError::Login(LoginNeeded { message, version, owner: self.key.owner.clone() })
    }

    async fn renew(self, login: Option<SavedLogin>, version: i64, challenge: Option<String>) -> Result<(), String> {
        let renewal = async {
            match login {
                Some(saved) if self.auth.grant == Grant::AuthorizationCode => {
                    self.refresh(saved, challenge.as_deref()).await
                }
                _ => self.exchange_client_credentials(challenge.as_deref()).await,
            }
        };
        let renewed = match tokio::time::timeout(RENEWAL_LIMIT, renewal).await {
            Ok(renewed) => renewed.map_err(|error| chain(&error)),
            Err(_) => Err("its authorization server did not answer".into()),
        };
        let new_login = renewed.as_ref().ok().map(|login| json!(login));
        self.store.end_refresh(&self.key, version, new_login.as_ref()).await.map_err(|error| error.to_string())?;
        renewed.map(drop).map_err(|why| format!("cannot get a token: {why}"))
    }

    /// Returns the login without its tokens if they are refused for good. An error leaves the stored login as it is.
    async fn refresh(&self, mut saved: SavedLogin, challenge: Option<&str>) -> Result<SavedLogin, AuthError> {
        let Discovery { mut manager, metadata, credentials } = self.discover(challenge).await?;
        // rmcp guesses the endpoints of a server that publishes none, as it may during an outage. The server has not moved.
        let is_guessed = metadata.issuer.is_none();
        if is_guessed && saved.credentials.issuer.as_ref().is_some_and(|issuer| *issuer != metadata.token_endpoint) {
            return Err(AuthError::MetadataError("the server does not name its authorization server now".into()));
        }

        let mut client = OAuthClientConfig::new(&saved.credentials.client_id, "http://127.0.0.1/");
        client.client_secret = saved.client_secret.clone();
        manager.configure_client(client)?;
        let mut current = saved.credentials.clone();
        if Provider::of_endpoint(&metadata.token_endpoint) == Provider::Entra {
            // Entra's refresh tokens serve many resources, and the scopes say which is meant. rmcp sends only granted ones.
            current.granted_scopes = saved.scopes().to_vec();
            manager.set_refresh_scopes(saved.scopes());
        }
        credentials.save(current).await?;
        match manager.refresh_token().await {
            Ok(_) => saved.credentials = credentials.load().await?.ok_or(AuthError::AuthorizationRequired)?,
            Err(refusal @ (AuthError::AuthorizationRequired | AuthError::TokenRefreshRejected(_))) => {
                tracing::warn!(server = %self.key.server.slug, %refusal, "a login cannot be renewed");
                saved.credentials.token_response = None;
            }
            Err(error) => return Err(error),
        }
        Ok(saved)
    }

    /// Returns the scopes of the settings, or else those that the server names.
    pub async fn first_scopes(&self, manager: &AuthorizationManager) -> Vec<String> {
        if !self.auth.scope_hints.is_empty() {
            return self.auth.scope_hints.clone();
        }
        let mut scopes = manager.select_initial_scopes(&[]).await;
        if self.auth.grant == Grant::ClientCredentials {
            // This grant has no refresh token.
            scopes.retain(|scope| scope != OFFLINE_ACCESS);
        }
        scopes
    }

    pub fn parse_challenge(&self, challenge: &str) -> Option<WWWAuthenticateParams> {
        Some(WWWAuthenticateParams::parse(challenge, &self.url.parse().ok()?))
    }

    pub async fn exchange_client_credentials(&self, challenge: Option<&str>) -> Result<SavedLogin, AuthError> {
        let Discovery { mut manager, metadata, credentials } = self.discover(challenge).await?;
        let client_id = self.auth.client_id.clone().unwrap_or_default();
        let resource = Some(self.url.clone());
        let scopes = self.first_scopes(&manager).await;
        let identity = client_id.clone();
        let config = match self.auth.private_key.clone() {
            Some(key) => ClientCredentialsConfig::PrivateKeyJwt {
                client_id,
                signing_key: key.into_bytes(),
                signing_algorithm: match self.auth.signing_algorithm {
                    SigningAlgorithm::Es256 => JwtSigningAlgorithm::ES256,
                    SigningAlgorithm::Es384 => JwtSigningAlgorithm::ES384,
                    SigningAlgorithm::Rs256 => JwtSigningAlgorithm::RS256,
                    SigningAlgorithm::Rs384 => JwtSigningAlgorithm::RS384,
                    SigningAlgorithm::Rs512 => JwtSigningAlgorithm::RS512,
                },
                token_endpoint_audience: metadata.issuer,
                scopes,
                resource,
            },
            None => {
                let client_secret = self.auth.client_secret.clone().unwrap_or_default();
                ClientCredentialsConfig::ClientSecret { client_id, client_secret, scopes, resource }
            }
        };
        manager.configure_client_credentials(&config)?;
        // rmcp's future for this is not `Send`.
        let exchange = move || tokio::runtime::Handle::current().block_on(manager.exchange_client_credentials(&config));
        tokio::task::spawn_blocking(exchange).await.map_err(|panic| AuthError::InternalError(panic.to_string()))??;
        let credentials = credentials.load().await?.ok_or(AuthError::AuthorizationRequired)?;
        Ok(SavedLogin {
            binding: self.binding(),
            identity,
            client_secret: None,
            requested_scopes: Vec::new(),
            credentials,
        })
    }
}

impl SavedLogin {
    /// Returns the scopes to ask for, in order to get what this login has.
    pub fn scopes(&self) -> &[String] {
        if self.requested_scopes.is_empty() { &self.credentials.granted_scopes } else { &self.requested_scopes }
    }

    fn token(&self) -> Option<Token> {
        let secret = json!(self.credentials.token_response)["access_token"].as_str()?.to_owned();
        Some(Token { secret, identity: self.identity.clone() })
    }

    fn is_expiring(&self) -> bool {
        let lifetime = json!(self.credentials.token_response)["expires_in"].as_u64();
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        lifetime
            .zip(self.credentials.token_received_at)
            .is_some_and(|(lifetime, since)| now.saturating_sub(since) + (lifetime / 2).min(30) >= lifetime)
    }
}

/// Returns the issuer and the subject. Where the tokens name no subject, each login counts as somebody new.
pub(crate) fn identity(credentials: &StoredCredentials, login: &str) -> String {
    let tokens = json!(credentials.token_response);
    // They came straight from the token endpoint, so their signatures would add nothing.
    let subject = |name: &str| {
        let claims = BASE64_URL_SAFE_NO_PAD.decode(tokens[name].as_str()?.split('.').nth(1)?).ok()?;
        Some(serde_json::from_slice::<Value>(&claims).ok()?["sub"].as_str()?.to_owned())
    };
    json!([credentials.issuer, subject("id_token").or_else(|| subject("access_token")).unwrap_or(login.into())])
        .to_string()
}
