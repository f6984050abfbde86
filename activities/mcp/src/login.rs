//! `abide login`: the authorization code flow, with PKCE.

use abide_documents::Grant;
use abide_proto::failure::chain;
use rmcp::transport::{
    AuthError, AuthorizationManager, CredentialStore, InMemoryCredentialStore,
    auth::{AuthorizationCallback, OAuthClientConfig},
};

use crate::{
    Server,
    keyring::{Keyring, SavedLogin, identity},
    server::Endpoint,
};

/// A login that waits for the person's browser.
pub struct Login {
    pub authorization_url: String,
    keyring: Keyring,
    manager: AuthorizationManager,
    credentials: InMemoryCredentialStore,
    client_secret: Option<String>,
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
        let stored = keyring.stored().await.map_err(|error| error.to_string())?;
        if keyring.auth.grant == Grant::ClientCredentials {
            let saved = keyring.exchange_client_credentials(stored.challenge.as_deref()).await.map_err(explain)?;
            keyring.save(&saved, by).await?;
            return Ok(None);
        }

        let (mut manager, metadata, credentials) =
            keyring.manager(stored.challenge.as_deref()).await.map_err(explain)?;
        let auth = &keyring.auth;
        let mut scopes = keyring.first_scopes(&mut manager).await;
        // A login for more scope keeps what the last one had.
        let last = stored.login.map(|saved| saved.credentials).filter(|last| last.issuer == metadata.issuer);
        let demanded = stored.challenge.as_deref().and_then(|challenge| keyring.parse_challenge(challenge)?.scope);
        scopes.extend(
            last.into_iter()
                .flat_map(|last| last.granted_scopes)
                .chain(demanded.iter().flat_map(|scopes| scopes.split_whitespace()).map(Into::into)),
        );
        scopes.sort();
        scopes.dedup();
        let scopes: Vec<_> = scopes.iter().map(String::as_str).collect();

        let takes_documents =
            metadata.additional_fields.get("client_id_metadata_document_supported").is_some_and(|flag| flag == true);
        let metadata_url = if takes_documents { auth.client_metadata_url.as_ref() } else { None };
        let client_secret = match auth.client_id.as_ref().or(metadata_url) {
            Some(id) => {
                let mut client = OAuthClientConfig::new(id, redirect_uri);
                client.client_secret = auth.client_secret.clone();
                manager.configure_client(client).map_err(explain)?;
                auth.client_secret.clone()
            }
            None => manager.register_client("abide", redirect_uri, &scopes).await.map_err(explain)?.client_secret,
        };
        let authorization_url = manager.get_authorization_url(&scopes).await.map_err(explain)?;
        Ok(Some(Self { authorization_url, keyring: keyring.clone(), manager, credentials, client_secret }))
    }

    /// Stores the token, and so wakes the runs that wait for it.
    pub async fn finish(self, callback_url: &str, by: &str) -> Result<(), String> {
        let AuthorizationCallback { code, csrf_token, issuer, .. } =
            AuthorizationCallback::from_redirect_url(callback_url).map_err(explain)?;
        self.manager
            .exchange_code_for_token_with_issuer(&code, &csrf_token, issuer.as_deref())
            .await
            .map_err(explain)?;
        let credentials = self.credentials.load().await.map_err(explain)?.ok_or("no token was issued")?;
        let Self { keyring, client_secret, .. } = self;
        let saved = SavedLogin {
            binding: keyring.binding(),
            identity: identity(&credentials, &csrf_token),
            client_secret,
            credentials,
        };
        keyring.save(&saved, by).await
    }
}

fn explain(error: AuthError) -> String {
    match error {
        AuthError::RegistrationFailed(why) => {
            let why: String = why.chars().take(200).collect();
            format!(
                "it did not register abide as a client ({why}); if it uses OAuth, register one yourself and set `auth.client_id`"
            )
        }
        other => chain(&other),
    }
}
