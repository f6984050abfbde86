//! Keeps the table `inbox_index` in step with the runs' waits.

use std::collections::BTreeSet;

use abide_proto::{
    actor::Actor, id::RunId, placeholders::Values, question::Request, tool::model_facing_name, wording::tool_name,
};
use abide_rules::approval::tally::{keys_of, own_keys};
use sqlx::types::Text;

use super::keys;
use crate::{
    Result, Store, from_json,
    queue::skip_failure,
    sql,
    transaction::{LockedRun, Tx},
    waiting::open_waits,
};

sql::row! {
    /// An open wait that the index lacks. A wait with a rule has a row for each key of those who may decide it.
    struct UnlistedWait {
        id: String,
        kind: String,
        since: i64,
        ordinal: i64,
        server: Option<String>,
        tool: Option<String>,
        login_request: Option<String>,
        has_rule: bool,
        decider: Option<String>,
        metadata: String,
        root_metadata: String,
        root_agent: String,
    }
}

const UNLISTED_WAITS_OF_RUN: &str = concat!(
    "SELECT w.id, w.kind, w.since, w.ordinal, COALESCE(c.server, o.server) AS server, COALESCE(c.tool, o.tool) AS tool,
            q.request AS login_request, EXISTS (SELECT 1 FROM approval_tallies t WHERE t.wait_id = w.id) AS has_rule,
            d.decider, s.metadata, root_session.metadata AS root_metadata, root.agent AS root_agent
     FROM (",
    open_waits!("run_id = $1"),
    ") AS w
     JOIN runs r ON r.id = $1 JOIN sessions s ON s.id = r.session_id
     JOIN runs root ON root.id = r.root_id JOIN sessions root_session ON root_session.id = root.session_id
     LEFT JOIN approvals a ON a.id = w.id
     LEFT JOIN calls c ON c.run_id = a.run_id AND c.step = a.step AND c.ordinal = a.ordinal
     LEFT JOIN operations o ON o.id = w.id
     LEFT JOIN questions q ON q.id = w.id AND q.is_login
     LEFT JOIN wait_deciders d ON d.wait_id = w.id AND NOT d.is_barred
     WHERE NOT EXISTS (SELECT 1 FROM inbox_index i WHERE i.run_id = $1 AND i.wait_id = w.id) ORDER BY w.id"
);

const DELETE_CLOSED_WAITS_OF_RUN: &str = concat!(
    "DELETE FROM inbox_index WHERE run_id = $1 AND wait_id NOT IN (SELECT id FROM (",
    open_waits!("run_id = $1"),
    ") AS w)"
);

/// Selects the runs that have a wait which the index lacks, or lists although it is closed.
const RUNS_OUT_OF_STEP: &str = concat!(
    "SELECT DISTINCT run_id FROM (SELECT id, run_id FROM (",
    open_waits!("TRUE"),
    ") AS w UNION ALL SELECT DISTINCT wait_id, run_id FROM inbox_index) AS waits GROUP BY id, run_id HAVING count(*) = 1"
);

impl Store {
    /// Indexes the waits that an earlier version has opened or closed. It reads all open waits.
    pub async fn repair_inbox(&self) -> Result<()> {
        let runs: Vec<Text<RunId>> = sql::query_scalar(RUNS_OUT_OF_STEP).fetch_all(&self.db.read).await?;
        for Text(run) in runs {
            let repair = async {
                let (mut tx, run) = self.begin_on(run).await?;
                tx.remove_closed_waits_from_inbox(&run).await?;
                tx.add_open_waits_to_inbox(&run).await?;
                tx.commit().await
            };
            skip_failure(run, "add its waits to the inbox", repair.await)?;
        }
        Ok(())
    }
}

impl Tx<'_> {
    /// Lists a wait anew, after a change of who may decide it.
    pub async fn update_inbox_for(&mut self, run: &LockedRun, wait: &str) -> Result<()> {
        let delete = sql::query("DELETE FROM inbox_index WHERE run_id = $1 AND wait_id = $2");
        delete.bind(Text(run.id())).bind(wait).defer(self.db()).await?;
        self.add_open_waits_to_inbox(run).await
    }

    pub async fn remove_closed_waits_from_inbox(&mut self, run: &LockedRun) -> Result<()> {
        sql::query(DELETE_CLOSED_WAITS_OF_RUN).bind(Text(run.id())).defer(self.db()).await
    }

    pub async fn add_open_waits_to_inbox(&mut self, run: &LockedRun) -> Result<()> {
        let select = sql::query_as::<UnlistedWait>(UNLISTED_WAITS_OF_RUN).bind(Text(run.id()));
        let unlisted = select.fetch_all(self.db()).await?;
        for rows in unlisted.chunk_by(|one, other| one.id == other.id) {
            let wait = &rows[0];
            let position = format!("{:015}{:06}{}", wait.since, wait.ordinal, wait.id);
            let mut keys = wait.keys(&run.agent)?;
            keys.extend(rows.iter().filter_map(|row| row.decider.as_deref()).map(keys::decider));
            for key in keys {
                let insert = sql::query("INSERT INTO inbox_index VALUES ($1, $2, $3, $4, $5, $6)");
                let insert = insert.bind(&run.org).bind(key).bind(&position).bind(&wait.id).bind(&wait.kind);
                insert.bind(Text(run.id())).defer(self.db()).await?;
            }
        }
        Ok(())
    }
}

impl UnlistedWait {
    /// Returns its keys, except those of the people whom its rule names.
    fn keys(&self, agent: &str) -> Result<BTreeSet<String>> {
        let mut keys = BTreeSet::from([
            keys::ALL.to_owned(),
            keys::agent(agent),
            keys::agent(&self.root_agent),
            keys::root_agent(&self.root_agent),
        ]);
        if let (Some(server), Some(tool)) = (&self.server, &self.tool) {
            let names = [tool.clone(), tool_name(server, tool), model_facing_name(server, tool)];
            keys.extend(names.iter().map(|name| keys::tool(name)));
        }
        for metadata in [&self.metadata, &self.root_metadata] {
            let metadata: Values = from_json(metadata)?;
            keys.extend(
                abide_rules::tags::of_metadata(&metadata).iter().map(|tag| keys::metadata(&tag.key, &tag.value)),
            );
        }
        if let Some(Request::Login { user: Some(user), .. }) = self.login_request.as_ref().map(from_json).transpose()? {
            keys.extend(own_keys(&keys_of(&Actor::staff(&user))).iter().map(|key| keys::decider(key)));
        } else if !self.has_rule {
            keys.insert(keys::ANY_APPROVER.into());
        }
        Ok(keys)
    }
}
