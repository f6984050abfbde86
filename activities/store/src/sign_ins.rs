//! The browsers that are signed in to the console.

use std::{collections::BTreeSet, time::Duration};

use abide_proto::access::Permission;

use crate::{Result, Store, from_json, sql, to_json};

const LINK_LIFETIME: Duration = Duration::from_secs(600);
pub const SIGN_IN_LIFETIME: Duration = Duration::from_secs(7 * 24 * 3600);

/// One browser's session with the console.
#[derive(Clone)]
pub struct SignIn {
    pub id: String,
    pub org: String,
    pub person: String,
    /// The id of the token that made the sign-in, which ends when that token does. It is empty for the home's own token.
    pub token: String,
    pub permissions: BTreeSet<Permission>,
}

/// The two secrets of a sign-in.
#[derive(Clone, Copy, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum SignInSecret {
    /// The secret in the sign-in link. It is exchanged for the key, once.
    Link,
    /// A browser keeps it in local storage. A cookie would be sent to every port of the console's host.
    Key,
}

impl Store {
    /// Returns the secret for the sign-in link.
    pub async fn create_sign_in(&self, new: &SignIn) -> Result<String> {
        sql::query("DELETE FROM sign_ins WHERE expires_at <= (SELECT now FROM clock)").execute(&self.db.write).await?;
        let insert = sql::query("INSERT INTO sign_ins SELECT $1, $2, $3, $4, $5, FALSE, now + $6 FROM clock");
        let insert = insert.bind(&new.id).bind(&new.org).bind(&new.person).bind(&new.token);
        insert.bind(to_json(&new.permissions)).bind(LINK_LIFETIME.as_millis() as i64).execute(&self.db.write).await?;
        Ok(self.derived_token(SignInSecret::Link.into(), &new.id))
    }

    /// Returns the sign-in's key the first time, and `None` afterwards.
    pub async fn redeem_sign_in(&self, id: &str) -> Result<Option<String>> {
        let update = "UPDATE sign_ins SET redeemed = TRUE, expires_at = (SELECT now FROM clock) + $2 WHERE id = $1 AND NOT redeemed";
        let done =
            sql::query(update).bind(id).bind(SIGN_IN_LIFETIME.as_millis() as i64).execute(&self.db.write).await?;
        Ok((done.rows_affected() == 1).then(|| self.derived_token(SignInSecret::Key.into(), id)))
    }

    /// Returns `None` unless the secret is valid.
    pub async fn sign_in_of(&self, secret: &str) -> Result<Option<(SignIn, SignInSecret)>> {
        let mut secret_kinds = [SignInSecret::Link, SignInSecret::Key].into_iter();
        match secret_kinds
            .find_map(|secret_kind| Some((self.subject_of_token(secret_kind.into(), secret)?, secret_kind)))
        {
            Some((id, secret_kind)) => Ok(self.sign_in(id, secret_kind).await?.map(|found| (found, secret_kind))),
            None => Ok(None),
        }
    }

    /// Returns `None` unless this secret of the sign-in is valid.
    pub async fn sign_in(&self, id: &str, secret_kind: SignInSecret) -> Result<Option<SignIn>> {
        let select = "SELECT org, person, token, permissions FROM sign_ins WHERE id = $1 AND redeemed = $2 AND expires_at > (SELECT now FROM clock)";
        let found: Option<(String, String, String, String)> = sql::query_as(select)
            .bind(id)
            .bind(secret_kind != SignInSecret::Link)
            .fetch_optional(&self.db.read)
            .await?;
        Ok(match found {
            Some((org, person, token, permissions)) if !self.is_revoked_or_expired(&token).await? => {
                Some(SignIn { id: id.into(), org, person, token, permissions: from_json(permissions)? })
            }
            _ => None,
        })
    }

    pub async fn end_sign_in(&self, id: &str) -> Result<()> {
        sql::query("DELETE FROM sign_ins WHERE id = $1").bind(id).execute(&self.db.write).await.map(drop)
    }
}
