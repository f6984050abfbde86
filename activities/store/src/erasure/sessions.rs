//! Erases sessions, and keeps as digests what prevents a repeated write.

use std::collections::BTreeSet;

use abide_proto::{
    id::{Digest, OperationId, RunId, SessionId},
    placeholders::Values,
};
use abide_rules::repeats::{RepeatRisk, UnknownOperation};
use sqlx::types::Text;
use uuid::Uuid;

use crate::{
    Result, Store, from_json,
    session_removal::{RUNS_OF_LINEAGE, SESSIONS_OF_LINEAGE},
    sql,
    sql::LockScope,
    transaction::Tx,
};

pub struct CustomerSession {
    pub id: SessionId,
    pub lineage: String,
    pub metadata: Values,
    pub runs: Vec<RunId>,
    /// The newest comes first, so that ending them in this order starts none that is queued.
    pub live_runs: Vec<RunId>,
    pub artifacts: u64,
    /// The writes whose outcome nobody has found out.
    pub unknown_writes: u64,
}

impl Store {
    /// Returns None if the session is gone.
    pub async fn customer_session(&self, id: SessionId) -> Result<Option<CustomerSession>> {
        let select = sql::query_as::<(String, String, i64, i64)>(
            "SELECT lineage, metadata, (SELECT count(*) FROM runs r CROSS JOIN artifacts a WHERE r.session_id = $1 AND a.run_id = r.id),
                    (SELECT count(*) FROM runs r CROSS JOIN operations o
                     WHERE r.session_id = $1 AND o.run_id = r.id AND o.state = 'unknown' AND o.happened IS NULL)
             FROM sessions WHERE id = $1",
        );
        let Some((lineage, metadata, artifacts, unknown_writes)) =
            select.bind(Text(id)).fetch_optional(&self.db.read).await?
        else {
            return Ok(None);
        };
        let select = "SELECT id, ended_at IS NULL FROM runs WHERE session_id = $1 ORDER BY turn DESC";
        let runs: Vec<(Text<RunId>, bool)> = sql::query_as(select).bind(Text(id)).fetch_all(&self.db.read).await?;
        Ok(Some(CustomerSession {
            id,
            lineage,
            metadata: from_json(metadata)?,
            runs: runs.iter().map(|(run, _)| run.0).collect(),
            live_runs: runs.iter().filter(|(_, is_live)| *is_live).map(|(run, _)| run.0).collect(),
            artifacts: artifacts as u64,
            unknown_writes: unknown_writes as u64,
        }))
    }

    /// Erases the sessions in one transaction, and with them those of their runs' children. It does nothing, and returns false,
    /// if one of those runs is live.
    pub async fn erase_sessions(&self, org: &str, sessions: &[SessionId]) -> Result<bool> {
        let mut tx = self.begin(LockScope::Organisation(org)).await?;
        // The sessions are moved to a lineage of their own, since a fork may belong to another customer.
        let lineage = Uuid::new_v4().to_string();
        for session in sessions {
            let update = sql::query(
                "UPDATE sessions SET lineage = $2 WHERE id IN (
                     SELECT d.session_id FROM runs r CROSS JOIN ancestors a CROSS JOIN runs d
                     WHERE r.session_id = $1 AND a.ancestor_id = r.id AND d.id = a.run_id)",
            );
            update.bind(Text(session)).bind(&lineage).defer(tx.db()).await?;
        }
        tx.lock_lineage(&lineage).await?;
        let live =
            sql::query("SELECT 1 FROM runs WHERE ended_at IS NULL AND session_id IN (").push(SESSIONS_OF_LINEAGE);
        if live.push(") LIMIT 1").bind(&lineage).fetch_optional(tx.db()).await?.is_some() {
            return Ok(false);
        }
        tx.keep_request_ids(org, &lineage).await?;
        tx.keep_arrivals(&lineage).await?;
        tx.keep_unknown_writes(&lineage).await?;
        tx.delete_peer_data(org, &lineage).await?;
        let select = sql::query_scalar::<Text<RunId>>(RUNS_OF_LINEAGE).bind(&lineage);
        let runs = select.fetch_all(tx.db()).await?;
        tx.changed.extend(runs.into_iter().map(|run| run.0));
        tx.delete_lineage(&lineage).await?;
        tx.commit().await.map(|()| true)
    }

    /// Takes the names of these runs' files out of the audit log.
    pub async fn erase_audited_file_names(&self, org: &str, runs: &BTreeSet<RunId>) -> Result<()> {
        let runs: BTreeSet<String> = runs.iter().map(RunId::to_string).collect();
        let select = sql::query_as("SELECT seq, subject FROM audit WHERE org = $1 AND action = 'DecideReview'");
        let entries: Vec<(i64, String)> = select.bind(org).fetch_all(&self.db.read).await?;
        for (seq, subject) in entries {
            let Some((run, _)) = subject.split_once(':') else { continue };
            let prefix = run.trim_start_matches("run ").to_lowercase();
            if runs.range(prefix.clone()..).next().is_some_and(|run| run.starts_with(&prefix)) {
                let update = sql::query("UPDATE audit SET subject = $2 WHERE seq = $1");
                update.bind(seq).bind(run).execute(&self.db.write).await?;
            }
        }
        Ok(())
    }

    pub(crate) async fn erased_writes(&self, session: SessionId, tool: &str) -> Result<Vec<UnknownOperation>> {
        let select = sql::query_as::<(Text<OperationId>, String, Text<Digest>, Vec<u8>)>(
            "SELECT id, server, destination_digest, arguments_digest FROM erased_writes
             WHERE lineage = (SELECT lineage FROM sessions WHERE id = $1) AND tool = $2",
        );
        let rows = select.bind(Text(session)).bind(tool).fetch_all(&self.db.read).await?;
        let operation = |(Text(id), server, Text(destination), digest): (_, _, _, Vec<u8>)| UnknownOperation {
            id,
            server,
            destination,
            arguments: String::from_utf8_lossy(&digest).into(),
            doubt: RepeatRisk::Erased,
        };
        Ok(rows.into_iter().map(operation).collect())
    }

    /// Whether a session or a run has this id.
    pub async fn has_session_or_run(&self, id: Uuid) -> Result<bool> {
        let select =
            sql::query("SELECT 1 FROM sessions WHERE id = $1 UNION ALL SELECT 1 FROM runs WHERE id = $1 LIMIT 1");
        Ok(select.bind(Text(id)).fetch_optional(&self.db.read).await?.is_some())
    }
}

impl Tx<'_> {
    async fn keep_request_ids(&mut self, org: &str, lineage: &str) -> Result<()> {
        let select =
            sql::query_scalar::<String>("SELECT request_id FROM runs WHERE request_id IS NOT NULL AND id IN (");
        for request_id in select.push(RUNS_OF_LINEAGE).push(")").bind(lineage).fetch_all(self.db()).await? {
            let insert = sql::query("INSERT INTO erased_requests VALUES ($1) ON CONFLICT DO NOTHING");
            insert.bind(Text(self.store.erased_key(org, &request_id))).defer(self.db()).await?;
        }
        Ok(())
    }

    async fn keep_arrivals(&mut self, lineage: &str) -> Result<()> {
        // The id of an arrival without a sender is a digest already.
        let select = sql::query_as("SELECT channel_id, id FROM arrivals WHERE sender <> '' AND started IN (");
        let arrivals = select.push(RUNS_OF_LINEAGE).push(")").bind(lineage).fetch_all(self.db()).await?;
        self.replace_arrivals_with_digests(arrivals).await
    }

    /// Each arrival is a channel's id and a message's. WhatsApp's id of a message contains the sender's number.
    pub(super) async fn replace_arrivals_with_digests(&mut self, arrivals: Vec<(String, String)>) -> Result<()> {
        for (channel, id) in arrivals {
            let update = sql::query("UPDATE arrivals SET id = $3, sender = '' WHERE channel_id = $1 AND id = $2");
            update.bind(&channel).bind(&id).bind(Text(self.store.erased_key(&channel, &id))).defer(self.db()).await?;
        }
        Ok(())
    }

    async fn keep_unknown_writes(&mut self, lineage: &str) -> Result<()> {
        let select = sql::query_as::<(String, Text<Digest>)>(
            "SELECT o.id, c.arguments FROM operations o
             JOIN calls c ON c.run_id = o.run_id AND c.step = o.step AND c.ordinal = o.ordinal
             WHERE o.state = 'unknown' AND o.happened IS DISTINCT FROM FALSE AND o.run_id IN (",
        );
        for (id, Text(arguments)) in select.push(RUNS_OF_LINEAGE).push(")").bind(lineage).fetch_all(self.db()).await? {
            let digest = Digest::of_json(&self.store.content(&arguments).await?);
            let insert = sql::query(
                "INSERT INTO erased_writes SELECT lineage, tool, id, server, destination_digest, $2 FROM operations WHERE id = $1",
            );
            insert.bind(id).bind(digest.as_str().as_bytes().to_vec()).defer(self.db()).await?;
        }
        Ok(())
    }

    async fn delete_peer_data(&mut self, org: &str, lineage: &str) -> Result<()> {
        let sessions = SESSIONS_OF_LINEAGE;
        for delete in [
            format!(
                "DELETE FROM negotiations WHERE org = $2
                 AND id IN (SELECT negotiation_id FROM negotiation_parties WHERE peer IN ({sessions}))"
            ),
            format!("DELETE FROM envelopes WHERE org = $2 AND (sender IN ({sessions}) OR recipient IN ({sessions}))"),
            format!("DELETE FROM peers WHERE org = $2 AND peer IN ({sessions})"),
        ] {
            sql::composed::<()>(delete).bind(lineage).bind(org).defer(self.db()).await?;
        }
        Ok(())
    }
}
