//! The tokens of people, which are stored hashed, and those of runs and sandboxes, which are derived.

use std::{collections::BTreeSet, time::Duration};

use abide_proto::{
    access::{Permission, Token},
    id::{Digest, RunId},
    placeholders::Values,
    run_limits::SpendingCap,
};
use jiff::Timestamp;
use sqlx::types::Text;

use crate::{Error, Result, Store, from_json, sql, timestamp, to_json};

/// A request for the token of a member of staff or of an end user. [`Token`] explains the fields.
#[derive(Default)]
pub struct NewToken {
    pub org: String,
    pub person: String,
    pub email: Option<String>,
    pub permissions: BTreeSet<Permission>,
    pub groups: BTreeSet<String>,
    pub agents: BTreeSet<String>,
    pub environments: Vec<String>,
    pub end_user: bool,
    pub metadata: Values,
    pub budget: Option<SpendingCap>,
    pub lifetime: Option<Duration>,
    pub by: String,
    /// The id of a token that the new one must not outlive.
    pub made_with: Option<String>,
}

sql::row! {
    struct Row {
        id: String,
        org: String,
        person: String,
        email: Option<String>,
        permissions: String,
        group_names: String,
        agents: String,
        environments: String,
        end_user: bool,
        metadata: String,
        budget: Option<String>,
        created_by: String,
        created_at: i64,
        expires_at: Option<i64>,
        revoked_at: Option<i64>,
    }
}

impl Row {
    fn token(self) -> Result<Token> {
        Ok(Token {
            id: self.id,
            org: self.org,
            person: self.person,
            email: self.email,
            permissions: from_json(self.permissions)?,
            groups: from_json(self.group_names)?,
            agents: from_json(self.agents)?,
            environments: from_json(self.environments)?,
            end_user: self.end_user,
            metadata: from_json(self.metadata)?,
            budget: self.budget.map(from_json).transpose()?,
            created_by: self.created_by,
            created_at: timestamp(self.created_at),
            expires_at: self.expires_at.map(timestamp),
            revoked_at: self.revoked_at.map(timestamp),
        })
    }
}

/// The maker is looked at too, since a token that is made while its maker is being revoked is not marked.
const IN_FORCE: &str = " AND revoked_at IS NULL AND (expires_at IS NULL OR expires_at > (SELECT now FROM clock))
    AND NOT EXISTS (SELECT 1 FROM tokens maker WHERE maker.id = tokens.made_with AND maker.revoked_at IS NOT NULL)";

/// Each new token of an end user deletes up to this many expired ones, so the table shrinks faster than it grows.
const DELETED_AT_ONCE: i64 = 5000;

/// See [`Store::other_names`].
pub(crate) async fn other_names(mut db: sql::QueryTarget<'_>, org: &str, name: &str) -> Result<BTreeSet<String>> {
    let select = "SELECT email FROM tokens WHERE org = $1 AND person = $2 AND NOT end_user AND email IS NOT NULL
                  UNION SELECT person FROM tokens WHERE org = $1 AND email = $2 AND NOT end_user";
    let mut names = BTreeSet::from([name.to_owned()]);
    let mut to_look_up = vec![name.to_owned()];
    while let Some(known) = to_look_up.pop() {
        for found in sql::query_scalar::<String>(select).bind(org).bind(known).fetch_all(db.reborrow()).await? {
            if names.insert(found.clone()) {
                to_look_up.push(found);
            }
        }
    }
    names.remove(name);
    Ok(names)
}

impl Store {
    /// Returns the new token and its secret. The secret is not stored.
    pub async fn create_token(&self, grant: NewToken) -> Result<(Token, String)> {
        if grant.end_user {
            self.delete_expired_end_user_tokens().await?;
        }
        let random = || Digest::of_bytes(crate::Keys::generate().as_bytes());
        let secret = format!("abide_{}", random());
        // So many tokens of end users are in force at once that short ids would collide.
        let id = random().as_str()[..if grant.end_user { 24 } else { 12 }].to_owned();
        let insert = "INSERT INTO tokens (id, hash, org, person, email, permissions, group_names, agents, environments, end_user,
                                          metadata, created_by, made_with, budget, created_at, expires_at)
                      SELECT $1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $15, now,
                             CASE WHEN maker.expires_at < now + $14 THEN maker.expires_at ELSE now + $14 END
                      FROM clock LEFT JOIN tokens maker ON maker.id = $13";
        sql::query(insert)
            .bind(&id)
            .bind(Text(Digest::of_bytes(secret.as_bytes())))
            .bind(&grant.org)
            .bind(grant.person)
            .bind(grant.email)
            .bind(to_json(&grant.permissions))
            .bind(to_json(&grant.groups))
            .bind(to_json(&grant.agents))
            .bind(to_json(&grant.environments))
            .bind(grant.end_user)
            .bind(to_json(&grant.metadata))
            .bind(grant.by)
            .bind(grant.made_with)
            .bind(grant.lifetime.map(|lifetime| lifetime.as_millis() as i64))
            .bind(grant.budget.as_ref().map(to_json))
            .execute(&self.db.write)
            .await?;
        Ok((self.token_by_id(&grant.org, &id).await?, secret))
    }

    async fn delete_expired_end_user_tokens(&self) -> Result<()> {
        let delete = "DELETE FROM tokens WHERE id IN (SELECT id FROM tokens WHERE end_user AND expires_at <= (SELECT now FROM clock) LIMIT $1";
        let delete = sql::query(delete).bind(DELETED_AT_ONCE).push(self.db.write.skip_locked()).push(")");
        delete.execute(&self.db.write).await.map(drop)
    }

    /// Returns `None` if the token is unknown, revoked or expired.
    pub async fn token(&self, secret: &str) -> Result<Option<Token>> {
        let select = sql::fields("FROM tokens WHERE hash = $1").bind(Text(Digest::of_bytes(secret.as_bytes())));
        select.push(IN_FORCE).fetch_optional(&self.db.read).await?.map(Row::token).transpose()
    }

    /// Returns the token whether or not it is in force.
    pub async fn token_by_id(&self, org: &str, id: &str) -> Result<Token> {
        let select = sql::fields("FROM tokens WHERE id = $1 AND org = $2").bind(id).bind(org);
        let row: Option<Row> = select.fetch_optional(&self.db.read).await?;
        row.ok_or_else(|| Error::NotFound(format!("there is no token `{id}`; `abide token list` has their ids")))?
            .token()
    }

    /// Whether the token with this id is no longer in force. An empty id stands for the home's own token, which always is.
    pub async fn is_revoked_or_expired(&self, id: &str) -> Result<bool> {
        if id.is_empty() {
            return Ok(false);
        }
        let select = sql::query("SELECT 1 FROM tokens WHERE id = $1").bind(id).push(IN_FORCE);
        Ok(select.fetch_optional(&self.db.read).await?.is_none())
    }

    /// Lists the tokens in force of the member of staff who has this id or email, in any case, newest first.
    pub async fn tokens_in_force_of(&self, org: &str, name: &str) -> Result<Vec<Token>> {
        let select =
            sql::fields("FROM tokens WHERE org = $1 AND NOT end_user AND lower($2) IN (lower(person), lower(email))");
        let select = select.bind(org).bind(name).push(IN_FORCE).push(" ORDER BY created_at DESC, id");
        select.fetch_all(&self.db.read).await?.into_iter().map(Row::token).collect()
    }

    /// Lists the tokens of staff, oldest first.
    pub async fn tokens(&self, org: &str) -> Result<Vec<Token>> {
        let select = sql::fields("FROM tokens WHERE org = $1 AND NOT end_user ORDER BY created_at, id").bind(org);
        select.fetch_all(&self.db.read).await?.into_iter().map(Row::token).collect()
    }

    /// Lists all tokens except end users' expired ones, oldest first. `after` is a token's time of creation and its id.
    pub async fn token_page(&self, org: &str, after: Option<(Timestamp, String)>, limit: u32) -> Result<Vec<Token>> {
        let (created_at, id) = after.map_or((0, String::new()), |(at, id)| (at.as_millisecond(), id));
        let select = sql::fields(
            "FROM tokens WHERE org = $1 AND (created_at, id) > ($2, $3) AND (NOT end_user OR expires_at > (SELECT now FROM clock))
             ORDER BY created_at, id LIMIT $4",
        );
        let select = select.bind(org).bind(created_at).bind(id).bind(i64::from(limit));
        select.fetch_all(&self.db.read).await?.into_iter().map(Row::token).collect()
    }

    /// Revokes the token, and the tokens that it has made for end users.
    pub async fn revoke_token(&self, org: &str, id: &str) -> Result<Token> {
        let update = "UPDATE tokens SET revoked_at = COALESCE(revoked_at, (SELECT now FROM clock)) WHERE org = $1 AND $2 IN (id, made_with)";
        sql::query(update).bind(org).bind(id).execute(&self.db.write).await?;
        self.token_by_id(org, id).await
    }

    /// Returns the other ids and emails of the member of staff who has this one.
    ///
    /// Two tokens are one person's if they share an id or an email. Tokens that have ended count too.
    pub async fn other_names(&self, org: &str, name: &str) -> Result<BTreeSet<String>> {
        other_names((&self.db.read).into(), org, name).await
    }

    /// Returns a token for the run. It ends with the token `asker`, if that is a person's. A recovered run gets another.
    pub async fn run_token(&self, run: RunId, asker: Option<&str>) -> Result<String> {
        Ok(self.derived_token(
            "run",
            &format!("{run}.{}.{}", self.incarnation(run).await?.number, asker.unwrap_or_default()),
        ))
    }

    /// Returns the run, its organisation, and the id of the token that asked for this one. Returns `None` if the run has ended
    /// or that token is no longer valid.
    pub async fn run_of_token(&self, secret: &str) -> Result<Option<(RunId, String, String)>> {
        let parts: Vec<_> = self.subject_of_token("run", secret).unwrap_or_default().split('.').collect();
        let [run, incarnation, asker] = parts[..] else { return Ok(None) };
        let select =
            sql::query_as("SELECT id, org FROM runs WHERE id = $1 AND CAST(life AS TEXT) = $2 AND ended_at IS NULL");
        let found = select.bind(run).bind(incarnation).fetch_optional(&self.db.read).await?;
        if self.is_revoked_or_expired(asker).await? {
            return Ok(None);
        }
        Ok(found.map(|(Text(run), org)| (run, org, asker.into())))
    }

    pub(crate) fn derived_token(&self, kind: &str, subject: &str) -> String {
        // The prefix keeps these bytes apart from those that keyed digests of values are made from.
        format!("abide_{kind}_{subject}_{}", self.key.digest(format!("token of the {kind} {subject}").as_bytes()))
    }

    pub(crate) fn subject_of_token<'a>(&self, kind: &str, secret: &'a str) -> Option<&'a str> {
        let subject = secret.split('_').nth(2)?;
        aws_lc_rs::constant_time::verify_slices_are_equal(
            secret.as_bytes(),
            self.derived_token(kind, subject).as_bytes(),
        )
        .ok()?;
        Some(subject)
    }
}
