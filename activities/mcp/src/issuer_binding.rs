//! Keeps an OAuth client's secret with the authorization server that it was first used with.
//!
//! An MCP server names its own authorization server, so one that has been taken over could name another and collect the
//! secret. The store therefore saves the issuer twice:
//!
//! - It is saved for the secret, which covers a server that is renamed, deleted or moved to another address.
//! - It is saved for the client id at the server's address, which covers a secret that is rotated.
//!
//! `auth.issuer` is the owner's own choice, and replaces both.

use abide_proto::{id::Digest, store_error::StoreResult};
use rmcp::transport::{AuthError, auth::AuthorizationMetadata};
use serde_json::json;

use crate::keyring::Keyring;

impl Keyring {
    /// This has to succeed before the secret, or an assertion that is signed with the private key, is sent.
    pub async fn check_issuer(&self, metadata: &AuthorizationMetadata) -> Result<(), AuthError> {
        let Some(secret) = self.auth.private_key.as_ref().or(self.auth.client_secret.as_ref()) else { return Ok(()) };
        if secret.is_empty() {
            return Ok(());
        }
        // Discovery has checked that the metadata came from this issuer. rmcp names a server without metadata in the same way.
        let named = metadata.issuer.as_ref().unwrap_or(&metadata.token_endpoint);
        let bound = self.bind_issuer(secret, named).await;
        let bound = bound.map_err(|error| AuthError::InternalError(error.to_string()))?;
        if is_same_issuer(&bound, named) {
            return Ok(());
        }
        Err(AuthError::MetadataError(format!(
            "the client's secret belongs to {bound}, and was not sent to the authorization server that is named now; if \
             you trust that one, set `auth.issuer` to it: {named}"
        )))
    }

    /// Gives the issuer that the secret is bound to, which is `named` if nothing speaks against that.
    async fn bind_issuer(&self, secret: &str, named: &str) -> StoreResult<String> {
        let keys = self.binding_keys(secret);
        if self.auth.issuer.is_some() {
            // Discovery has already failed if the server named any other.
            for key in &keys {
                self.store.replace_oauth_issuer(key, named).await?;
            }
            return Ok(named.to_owned());
        }

        let mut known = None;
        for key in &keys {
            known = known.or(self.store.oauth_issuer(key).await?);
        }
        if known.is_none() {
            known = self.issuer_of_stored_login(secret).await?;
        }
        let first = known.unwrap_or(named.to_owned());
        for key in &keys {
            let bound = self.store.bind_oauth_issuer(key, &first).await?;
            if !is_same_issuer(&bound, &first) {
                return Ok(if is_same_issuer(&bound, named) { first } else { bound });
            }
        }
        Ok(first)
    }

    fn binding_keys(&self, secret: &str) -> [Digest; 2] {
        let org = &self.key.server.org;
        let client_id = &self.auth.client_id;
        [
            self.store.keyed_digest(&json!({"org": org, "client": client_id, "secret": secret})),
            self.store.keyed_digest(&json!({"org": org, "client": client_id, "server": self.url})),
        ]
    }

    /// A login from before issuers were saved still says which one issued it.
    async fn issuer_of_stored_login(&self, secret: &str) -> StoreResult<Option<String>> {
        let Some(saved) = self.load().await?.login else { return Ok(None) };
        let [url, client_id, proofs] = [0, 1, 2].map(|index| &saved.binding[index]);
        let is_same_client = *url == self.url && *client_id == json!(self.auth.client_id);
        let is_same_secret =
            saved.client_secret.as_deref() == Some(secret) || proofs[0] == secret || proofs[1] == secret;
        if is_same_client || is_same_secret { Ok(saved.credentials.issuer) } else { Ok(None) }
    }
}

pub(crate) fn is_same_issuer(one: &str, other: &str) -> bool {
    one.trim_end_matches('/') == other.trim_end_matches('/')
}
