//! OAuth logins, encrypted, and the lease that allows one refresh at a time.

mod own;
mod pending;
mod waits;

use abide_dispatch::mcp_store::{LoginKey, LoginStore, StoredLogin};
use abide_proto::id::Digest;
use async_trait::async_trait;
pub use own::OwnLogin;
pub use pending::PENDING_LOGIN_LIFETIME;
use serde_json::Value;

use crate::{Result, Store, sql, sql::LockScope};

/// This is longer than a refresh may take, so that only a dead worker loses its lease.
const REFRESH_LEASE_MS: i64 = 40_000;

fn issuer_setting(client: &Digest) -> String {
    format!("OAuth issuer: {client}")
}

#[async_trait]
impl LoginStore for Store {
    fn keyed_digest(&self, value: &Value) -> Digest {
        Store::keyed_digest(self, value)
    }

    async fn login(&self, key: &LoginKey) -> Result<StoredLogin<Value>> {
        let server = key.row();
        let select = sql::query_as("SELECT sealed, version, challenge FROM logins WHERE org = $1 AND server = $2");
        let row: Option<(Option<Vec<u8>>, i64, Option<String>)> =
            select.bind(&server.org).bind(&server.slug).fetch_optional(&self.db.read).await?;
        let (sealed, version, challenge) = row.unwrap_or_default();
        Ok(StoredLogin {
            login: sealed.map(|sealed| self.key.open(&server.owner(), &sealed)).transpose()?,
            version,
            challenge,
        })
    }

    async fn oauth_issuer(&self, client: &Digest) -> Result<Option<String>> {
        self.setting(&issuer_setting(client)).await
    }

    async fn bind_oauth_issuer(&self, client: &Digest, issuer: &str) -> Result<String> {
        self.first_setting(&issuer_setting(client), issuer).await
    }

    async fn replace_oauth_issuer(&self, client: &Digest, issuer: &str) -> Result<()> {
        self.set_setting(&issuer_setting(client), issuer).await
    }

    async fn note_challenge(&self, key: &LoginKey, challenge: &str) -> Result<()> {
        let server = key.row();
        let upsert = "INSERT INTO logins (org, server, challenge, user_name) VALUES ($1, $2, $3, $4)
                      ON CONFLICT (org, server) DO UPDATE SET challenge = $3";
        let upsert = sql::query(upsert).bind(&server.org).bind(&server.slug).bind(challenge);
        upsert.bind(key.owner.user()).execute(&self.db.write).await?;
        Ok(())
    }

    async fn claim_refresh(&self, key: &LoginKey, version: i64) -> Result<bool> {
        let server = key.row();
        let claim = "INSERT INTO logins (org, server, refreshing_until, user_name) VALUES ($1, $2, (SELECT now FROM clock) + $4, $5)
                     ON CONFLICT (org, server) DO UPDATE SET refreshing_until = excluded.refreshing_until
                     WHERE logins.version = $3 AND logins.refreshing_until < (SELECT now FROM clock)";
        let claim = sql::query(claim).bind(&server.org).bind(&server.slug).bind(version).bind(REFRESH_LEASE_MS);
        Ok(claim.bind(key.owner.user()).execute(&self.db.write).await?.rows_affected() == 1)
    }

    async fn end_refresh(&self, key: &LoginKey, version: i64, login: Option<&Value>) -> Result<()> {
        let server = key.row();
        let update = "UPDATE logins SET sealed = COALESCE($4, sealed), version = version + 1, refreshing_until = 0
                      WHERE org = $1 AND server = $2 AND version = $3";
        let sealed = login.map(|login| self.key.seal(&server.owner(), login));
        sql::query(update)
            .bind(&server.org)
            .bind(&server.slug)
            .bind(version)
            .bind(sealed)
            .execute(&self.db.write)
            .await?;
        Ok(())
    }

    async fn save_login(&self, key: &LoginKey, login: &Value, by: &str) -> Result<()> {
        let server = key.row();
        let mut tx = self.begin(LockScope::Organisation(&server.org)).await?;
        let upsert = "INSERT INTO logins (org, server, sealed, version, user_name, logged_in_at)
                      VALUES ($1, $2, $3, 1, $4, (SELECT now FROM clock)) ON CONFLICT (org, server)
                      DO UPDATE SET sealed = $3, version = logins.version + 1, refreshing_until = 0, challenge = NULL,
                                    logged_in_at = excluded.logged_in_at";
        sql::query(upsert)
            .bind(&server.org)
            .bind(&server.slug)
            .bind(self.key.seal(&server.owner(), login))
            .bind(key.owner.user())
            .execute(tx.db())
            .await?;
        tx.close_login_questions(key, by).await?;
        tx.commit().await
    }
}
