//! Whose a run is, who has asked for it, and which runs a limited token reaches.

use std::collections::BTreeSet;

use abide_proto::{
    actor::{Actor, END_USER_PREFIX},
    id::RunId,
};
use sqlx::types::Text;

use crate::{
    Result, Store,
    error::unknown_run,
    only, prefix_range, sql,
    sql::{Query, Row},
    transaction::Tx,
};

/// An end user's search by a shorter prefix would read a large part of the table.
const SHORTEST_PREFIX_OF_OWNER: usize = 8;

/// Whose a tree of runs is.
#[derive(Clone, Debug)]
pub struct Ownership {
    pub root: RunId,
    pub root_agent: String,
    pub started_by: String,
    /// Whoever has started the first run of the root's session.
    pub session_owner: String,
}

impl Ownership {
    /// Returns the id of the end user who owns the runs, if one does.
    pub fn end_user(&self) -> Option<&str> {
        self.session_owner.strip_prefix(END_USER_PREFIX)
    }

    pub fn belongs_to(&self, actor: &Actor) -> bool {
        actor.is(&self.started_by) || actor.is(&self.session_owner)
    }
}

/// The trees of runs that a token reaches within its organisation. With the default, it reaches all.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reach {
    /// The name of the end user who has to own the root's session.
    pub owner: Option<String>,
    /// The slugs of which the root's agent or workflow has to be one.
    pub agents: Option<BTreeSet<String>>,
}

impl Reach {
    pub fn is_limited(&self) -> bool {
        self.owner.is_some() || self.agents.is_some()
    }

    /// Appends the condition that a run is in a tree within reach. `run` is the statement's name for the table `runs`.
    pub(crate) fn restrict<R: Row, T>(&self, select: Query<R, T>, run: &'static str) -> Query<R, T> {
        if !self.is_limited() {
            return select;
        }
        let mut select = select.push(
            " AND EXISTS (SELECT 1 FROM runs reached JOIN sessions owned ON owned.id = reached.session_id WHERE reached.id = ",
        );
        select = select.push(run).push(".root_id");
        if let Some(owner) = &self.owner {
            select = select.push_bind(" AND owned.creator = ", owner);
        }
        if let Some(agents) = &self.agents {
            select = select.push(" AND (FALSE");
            for agent in agents {
                select = select.push_bind(" OR reached.agent = ", agent);
            }
            select = select.push(")");
        }
        select.push(")")
    }
}

/// What a request can name by a prefix of its id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Findable {
    Run,
    Session,
    Approval,
    Question,
    Operation,
}

impl Store {
    pub async fn ownership(&self, run: RunId) -> Result<Ownership> {
        ownership((&self.db.read).into(), run).await
    }

    /// Returns the names of whoever has started the root of the run's tree, or has steered a run in it.
    ///
    /// The model also reads the earlier runs of the root's session, so their requesters count too.
    pub async fn requesters(&self, run: RunId) -> Result<Vec<String>> {
        requesters((&self.db.read).into(), run).await
    }

    /// Returns the whole id. What is out of reach is treated as if it did not exist.
    pub async fn find_within(&self, org: &str, reach: &Reach, what: Findable, prefix: &str) -> Result<String> {
        if reach.owner.is_some() && prefix.len() < SHORTEST_PREFIX_OF_OWNER {
            return only(what.into(), prefix, Vec::<Text<String>>::new());
        }
        let (from, to) = prefix_range(prefix);
        let mut select = sql::query_scalar::<Text<String>>("SELECT DISTINCT it.id FROM ").bind(from).bind(to).bind(org);
        select = select.push(match what {
            Findable::Run => "runs it JOIN runs r ON r.id = it.id",
            Findable::Session => "sessions it JOIN runs r ON r.session_id = it.id",
            Findable::Approval => "approvals it JOIN runs r ON r.id = it.run_id",
            Findable::Question => "questions it JOIN runs r ON r.id = it.run_id",
            Findable::Operation => "operations it JOIN runs r ON r.id = it.run_id",
        });
        select = select.push(" WHERE it.id >= $1 AND it.id < $2 AND r.org || '' = $3");
        // A child's conversation is between agents, and holds their instructions.
        if reach.owner.is_some() && matches!(what, Findable::Run | Findable::Session) {
            select = select.push(" AND r.root_id = r.id");
        }
        only(what.into(), prefix, reach.restrict(select, "r").push(" LIMIT 2").fetch_all(&self.db.read).await?)
    }
}

impl Tx<'_> {
    /// See [`Store::requesters`].
    pub async fn requesters(&mut self, run: RunId) -> Result<Vec<String>> {
        requesters(self.db(), run).await
    }

    /// Makes a run that another has started without awaiting it count as started by that run's starter.
    pub async fn inherit_starter(&mut self, run: RunId, starter: RunId) -> Result<()> {
        let update = "UPDATE runs SET created_by = (SELECT root.created_by FROM runs r JOIN runs root ON root.id = r.root_id WHERE r.id = $2) WHERE id = $1";
        sql::query(update).bind(Text(run)).bind(Text(starter)).defer(self.db()).await
    }

    /// Gives a fork, or a run that is not awaited, the requesters of the run that it comes from.
    pub async fn inherit_requesters(&mut self, run: RunId, source: RunId) -> Result<()> {
        for person in self.requesters(source).await? {
            self.add_requester(run, &person).await?;
        }
        Ok(())
    }

    /// Makes the sender of a peer's message a requester. For an agent, that means its own requesters.
    pub async fn add_requesters_of_peer(&mut self, run: RunId, peer: &str) -> Result<()> {
        // A client's address is `PERSON/NAME`, and an agent's is the id of its session.
        if let Some((person, _)) = peer.rsplit_once('/') {
            return self.add_requester(run, person).await;
        }
        let insert = "INSERT INTO steerers SELECT r.root_id, senders.person FROM runs r, (
                          SELECT root.created_by AS person FROM runs s JOIN runs root ON root.id = s.root_id WHERE s.session_id = $2
                          UNION SELECT person FROM runs s JOIN steerers ON steerers.root_id = s.root_id WHERE s.session_id = $2
                      ) AS senders WHERE r.id = $1 ON CONFLICT DO NOTHING";
        sql::query(insert).bind(Text(run)).bind(peer).defer(self.db()).await?;
        self.outdate_tallies(run).await
    }

    pub async fn add_requester(&mut self, run: RunId, person: &str) -> Result<()> {
        let insert = "INSERT INTO steerers SELECT root_id, $2 FROM runs WHERE id = $1 ON CONFLICT DO NOTHING";
        sql::query(insert).bind(Text(run)).bind(person).defer(self.db()).await?;
        self.outdate_tallies(run).await
    }
}

pub(crate) async fn ownership(db: sql::QueryTarget<'_>, run: RunId) -> Result<Ownership> {
    let select = "SELECT root.id, root.agent, root.created_by, s.creator
                  FROM runs r JOIN runs root ON root.id = r.root_id JOIN sessions s ON s.id = root.session_id WHERE r.id = $1";
    let row = sql::query_as(select).bind(Text(run)).fetch_optional(db).await?;
    let (Text(root), root_agent, started_by, session_owner) = row.ok_or_else(|| unknown_run(run))?;
    Ok(Ownership { root, root_agent, started_by, session_owner })
}

async fn requesters(db: sql::QueryTarget<'_>, run: RunId) -> Result<Vec<String>> {
    let select = "WITH roots AS (
                      SELECT earlier.root_id AS id FROM runs r JOIN runs root ON root.id = r.root_id
                      JOIN runs earlier ON earlier.session_id = root.session_id AND earlier.turn <= root.turn WHERE r.id = $1)
                  SELECT runs.created_by FROM roots JOIN runs ON runs.id = roots.id
                  UNION SELECT steerers.person FROM roots JOIN steerers ON steerers.root_id = roots.id";
    sql::query_scalar(select).bind(Text(run)).fetch_all(db).await
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use abide_proto::{access::Permission, event::EventKind};

    use crate::{from_json, to_json};

    #[test]
    fn earlier_tokens_keep_control_of_all_runs_and_earlier_steering_counts() {
        let database = rusqlite::Connection::open_in_memory().unwrap();
        let earlier = r#"
            CREATE TABLE tokens (id, org, person, email, permissions, created_at, expires_at);
            CREATE TABLE sign_ins (permissions);
            CREATE TABLE audit (org, who, at, action);
            CREATE TABLE runs (id PRIMARY KEY, root_id);
            CREATE TABLE events (run_id, kind);
            INSERT INTO tokens (id, permissions) VALUES (1, '["run","approve"]'), (2, '["read"]');
            INSERT INTO runs VALUES ('root', 'root'), ('child', 'root');"#;
        database.execute_batch(earlier).unwrap();
        let name = r#"CORP\ada "A" Löw"#;
        for kind in [EventKind::Steered { by: name.into() }, EventKind::Paused { by: "bob".into() }] {
            database.execute("INSERT INTO events VALUES ('child', ?1), ('root', ?1)", [to_json(&kind)]).unwrap();
        }

        database.execute_batch(include_str!("../migrations/0019_end_users.sql")).unwrap();

        let text = |select: &str| database.query_row(select, [], |row| row.get::<_, String>(0)).unwrap();
        let permissions = |id: u8| -> BTreeSet<Permission> {
            from_json(text(&format!("SELECT permissions FROM tokens WHERE id = {id}"))).unwrap()
        };
        assert_eq!(permissions(1), [Permission::Run, Permission::ControlOthers, Permission::Approve].into());
        assert_eq!(permissions(2), [Permission::Read].into());
        assert_eq!(text("SELECT group_concat(root_id || ' ' || person) FROM steerers"), format!("root {name}"));
    }
}
