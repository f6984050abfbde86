//! Users' own logins: which run may use whose, and how they are listed and removed.

use abide_dispatch::mcp_store::ServerKey;
use abide_proto::id::RunId;
use jiff::Timestamp;
use sqlx::types::Text;

use crate::{
    Error, Result, Store, sql,
    sql::LockScope,
    timestamp,
    transaction::{LockedRun, Tx},
};

pub struct OwnLogin {
    /// The slug of a server or a toolset.
    pub server: String,
    pub logged_in_at: Timestamp,
}

impl Store {
    /// Returns at most one for each of the organisation's servers.
    pub async fn own_logins(&self, org: &str, user: &str) -> Result<Vec<OwnLogin>> {
        let select = "SELECT server, logged_in_at FROM logins WHERE org = $1 AND user_name = $2 AND sealed IS NOT NULL ORDER BY server";
        let rows: Vec<(String, i64)> = sql::query_as(select).bind(org).bind(user).fetch_all(&self.db.read).await?;
        let login = |(row, at): (String, i64)| OwnLogin {
            server: row.split(' ').next().unwrap_or_default().to_owned(),
            logged_in_at: timestamp(at),
        };
        Ok(rows.into_iter().map(login).collect())
    }

    /// Returns false if there was none. The version rises, so that a refresh which is under way cannot bring the login back.
    pub async fn remove_own_login(&self, server: &ServerKey, user: &str) -> Result<bool> {
        let mut tx = self.begin(LockScope::Rows).await?;
        let delete = sql::query("DELETE FROM pending_logins WHERE org = $1 AND begun_by = $2 AND server = $3");
        delete.bind(&server.org).bind(user).bind(&server.slug).execute(tx.db()).await?;
        let update = "UPDATE logins SET sealed = NULL, challenge = NULL, version = version + 1, refreshing_until = 0
                      WHERE org = $1 AND server = $2 AND user_name = $3 AND sealed IS NOT NULL";
        let update = sql::query(update).bind(&server.org).bind(server.for_user(user).slug).bind(user);
        let was_stored = update.execute(tx.db()).await?.rows_affected() == 1;
        tx.commit().await?;
        Ok(was_stored)
    }
}

impl Tx<'_> {
    /// Gives a new run the logins of `user`, or else those of the run that has started it.
    pub(crate) async fn set_login_user(
        &mut self,
        run: RunId,
        user: Option<&str>,
        starter: Option<RunId>,
    ) -> Result<()> {
        if user.is_none() && starter.is_none() {
            return Ok(());
        }
        let update =
            "UPDATE runs SET login_user = COALESCE($2, (SELECT login_user FROM runs WHERE id = $3)) WHERE id = $1";
        sql::query(update).bind(Text(run)).bind(user).bind(starter.map(Text)).defer(self.db()).await
    }

    /// Keeps other people from giving orders to a run that has somebody's logins.
    ///
    /// A run that uses no such login may be steered. The children that it starts from then on get nobody's logins.
    pub(crate) async fn guard_logins_from(&mut self, run: &LockedRun, steerer: &str) -> Result<()> {
        let select = sql::query_scalar("SELECT login_user FROM runs WHERE id = $1").bind(Text(run.id()));
        let user: Option<String> = select.fetch_one(self.db()).await?;
        let Some(user) = user else { return Ok(()) };
        if steerer == user {
            return Ok(());
        }
        let run_spec = self.store.run_spec(run.id()).await?;
        if run_spec.servers.values().any(|server| server.spec.has_per_user_logins()) {
            return Err(Error::Refused(format!("this run uses the logins of {user}, so nobody else can steer it")));
        }
        let update = sql::query("UPDATE runs SET login_user = NULL WHERE id = $1").bind(Text(run.id()));
        update.execute(self.db()).await.map(drop)
    }

    /// Gives nobody's logins to the children that a run starts after it has read a message from somebody else's peer.
    pub(crate) async fn guard_logins_from_peer(&mut self, run: &LockedRun, peer: &str) -> Result<()> {
        // A client's address is `PERSON/NAME`, and an agent's is the id of its session.
        let sender: Option<String> = match peer.rsplit_once('/') {
            Some((person, _)) => Some(person.to_owned()),
            None => {
                let select = "SELECT login_user FROM runs WHERE session_id = $1 AND login_user IS NOT NULL
                              AND turn = (SELECT MAX(turn) FROM runs WHERE session_id = $1)";
                sql::query_scalar(select).bind(peer).fetch_optional(self.db()).await?
            }
        };
        match self.guard_logins_from(run, &sender.unwrap_or_default()).await {
            // A run that uses such a login itself is guarded when the message is sent.
            Err(Error::Refused(_)) => Ok(()),
            guarded => guarded,
        }
    }

    /// Deletes a user's logins, and the verdicts on the tools that servers have shown to them.
    pub(crate) async fn forget_logins_of(&mut self, org: &str, user: &str) -> Result<()> {
        for delete in [
            "DELETE FROM verdicts WHERE org = $1 AND server IN (SELECT server FROM logins WHERE org = $1 AND user_name = $2)",
            "DELETE FROM logins WHERE org = $1 AND user_name = $2",
            "DELETE FROM pending_logins WHERE org = $1 AND begun_by = $2",
        ] {
            sql::query(delete).bind(org).bind(user).execute(self.db()).await?;
        }
        Ok(())
    }
}
