//! The browsers that are signed in to the console.

use std::{collections::BTreeSet, time::Duration};

use abide_proto::access::Permission;

use crate::{Result, Store, from_json, sql, to_json};

const LINK_LIFETIME: Duration = Duration::from_secs(600);
pub const SIGN_IN_LIFETIME: Duration = Duration::from_secs(7 * 24 * 3600);

#[derive(Clone)]
pub struct SignIn {
    pub id: String,
    pub org: String,
    pub person: String,
    /// The id of the token that made it, and that it ends with. Empty for the home's own.
    pub token: String,
    pub permissions: BTreeSet<Permission>,
}

/// The two secrets of a sign-in.
#[derive(Clone, Copy, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Pass {
    /// Is exchanged for the key, once.
    Link,
    /// A browser keeps it in local storage. A cookie would be sent to every port of the console's host.
    Key,
}

impl Store {
    /// Gives its link's secret.
    pub async fn create_sign_in(&self, new: &SignIn) -> Result<String> {
        sql::query("DELETE FROM sign_ins WHERE expires_at <= (SELECT now FROM clock)").execute(&self.db.write).await?;
        let insert = sql::query("INSERT INTO sign_ins SELECT $1, $2, $3, $4, $5, FALSE, now + $6 FROM clock");
        let insert = insert.bind(&new.id).bind(&new.org).bind(&new.person).bind(&new.token);
        insert.bind(to_json(&new.permissions)).bind(LINK_LIFETIME.as_millis() as i64).execute(&self.db.write).await?;
        Ok(self.derived_token(Pass::Link.into(), &new.id))
    }

    /// Gives its key, the first time.
    pub async fn redeem_sign_in(&self, id: &str) -> Result<Option<String>> {
        let update = "UPDATE sign_ins SET redeemed = TRUE, expires_at = (SELECT now FROM clock) + $2 WHERE id = $1 AND NOT redeemed";
        let done =
            sql::query(update).bind(id).bind(SIGN_IN_LIFETIME.as_millis() as i64).execute(&self.db.write).await?;
        Ok((done.rows_affected() == 1).then(|| self.derived_token(Pass::Key.into(), id)))
    }

    /// None unless the secret is in force.
    pub async fn sign_in_of(&self, secret: &str) -> Result<Option<(SignIn, Pass)>> {
        let mut passes = [Pass::Link, Pass::Key].into_iter();
        match passes.find_map(|pass| Some((self.subject_of_token(pass.into(), secret)?, pass))) {
            Some((id, pass)) => Ok(self.sign_in(id, pass).await?.map(|found| (found, pass))),
            None => Ok(None),
        }
    }

    /// None unless this pass of it is in force.
    pub async fn sign_in(&self, id: &str, pass: Pass) -> Result<Option<SignIn>> {
        let select = "SELECT org, person, token, permissions FROM sign_ins WHERE id = $1 AND redeemed = $2 AND expires_at > (SELECT now FROM clock)";
        let found: Option<(String, String, String, String)> =
            sql::query_as(select).bind(id).bind(pass != Pass::Link).fetch_optional(&self.db.read).await?;
        Ok(match found {
            Some((org, person, token, permissions)) if !self.has_lapsed(&token).await? => {
                Some(SignIn { id: id.into(), org, person, token, permissions: from_json(permissions)? })
            }
            _ => None,
        })
    }

    pub async fn end_sign_in(&self, id: &str) -> Result<()> {
        sql::query("DELETE FROM sign_ins WHERE id = $1").bind(id).execute(&self.db.write).await.map(drop)
    }
}
