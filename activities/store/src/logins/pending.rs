//! The logins that wait for a browser. They are stored, so that any worker can finish one, also after a crash.

use std::time::Duration;

use abide_dispatch::mcp_store::ServerKey;
use serde::{Serialize, de::DeserializeOwned};

use crate::{Result, Store, sql};

pub const PENDING_LOGIN_LIFETIME: Duration = Duration::from_secs(600);

impl Store {
    /// Replaces the last login that this person has begun at this server. `state` is OAuth's parameter.
    pub async fn save_pending_login(
        &self,
        server: &ServerKey,
        begun_by: &str,
        state: &str,
        login: &(impl Serialize + Sync),
    ) -> Result<()> {
        let purge = sql::query("DELETE FROM pending_logins WHERE expires_at <= (SELECT now FROM clock)");
        purge.execute(&self.db.write).await?;
        let id = self.keyed_digest(&state.into());
        let upsert = "INSERT INTO pending_logins VALUES ($1, $2, $3, $4, $5, (SELECT now FROM clock) + $6)
                      ON CONFLICT (org, begun_by, server) DO UPDATE SET id = $1, sealed = $5, expires_at = excluded.expires_at";
        sql::query(upsert)
            .bind(id.as_str())
            .bind(&server.org)
            .bind(begun_by)
            .bind(&server.slug)
            .bind(self.key.seal(id.as_str(), login))
            .bind(PENDING_LOGIN_LIFETIME.as_millis() as i64)
            .execute(&self.db.write)
            .await?;
        Ok(())
    }

    /// Removes the login and returns it, unless it has expired. So each `state` can be tried once.
    pub async fn take_pending_login<T: DeserializeOwned>(&self, state: &str) -> Result<Option<T>> {
        let id = self.keyed_digest(&state.into());
        let delete =
            "DELETE FROM pending_logins WHERE id = $1 AND expires_at > (SELECT now FROM clock) RETURNING sealed";
        let sealed: Option<Vec<u8>> =
            sql::query_scalar(delete).bind(id.as_str()).fetch_optional(&self.db.write).await?;
        sealed.map(|sealed| self.key.open(id.as_str(), &sealed)).transpose()
    }
}
