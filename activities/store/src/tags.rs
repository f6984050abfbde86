//! The index of runs by their tags. [`abide_rules::tags`] says which tags a run has.

use abide_proto::{
    id::{RunId, SessionId},
    placeholders::Values,
};
use abide_rules::tags::{self, Tag, TagKind};
use sqlx::types::Text;

use crate::{
    Result, Store, from_json, sql,
    sql::{LockScope, Queued},
    transaction::Tx,
};

const HAS_NO_RUN: &str = " AND NOT EXISTS (SELECT 1 FROM run_tags WHERE tag_id = tags.id)";

sql::row! {
    /// A run has one of these for itself and for each ancestor, except for sub-agents.
    pub(crate) struct TagSource {
        org: String,
        metadata: String,
        agent: String,
    }
}

impl Store {
    /// Returns none if no run has had the tag.
    pub async fn tag_id(&self, org: &str, tag: &Tag) -> Result<Option<i64>> {
        let select = sql::query_scalar("SELECT id FROM tags WHERE digest = $1");
        select.bind(tag.digest(org)).fetch_optional(&self.db.read).await
    }

    /// Lists the sessions that have all of these pairs, with their forks and their children's sessions.
    pub async fn sessions_with_metadata(&self, org: &str, metadata: &Values) -> Result<Vec<SessionId>> {
        self.tag_older_runs().await?;
        let mut select = sql::query_scalar::<Text<SessionId>>(
            "SELECT DISTINCT r.session_id FROM run_tags found CROSS JOIN runs r WHERE r.id = found.run_id",
        );
        if metadata.is_empty() {
            return Ok(Vec::new());
        }
        for (index, (key, value)) in metadata.iter().enumerate() {
            let Some(tag) = self.tag_id(org, &Tag::metadata(key, value)).await? else { return Ok(Vec::new()) };
            select = if index == 0 { select.push_bind(" AND found.tag_id = ", tag) } else { having_tag(select, tag) };
        }
        Ok(select.fetch_all(&self.db.read).await?.into_iter().map(|session| session.0).collect())
    }

    /// Takes these pairs out of all totals, with the other pairs that their sessions have brought. The sums stay.
    ///
    /// A pair that some run still has is kept, so the sessions have to be removed first.
    pub async fn erase_tags(&self, org: &str, metadata: &Values) -> Result<()> {
        // A start would otherwise give its run a tag that is being deleted.
        let mut tx = self.begin(LockScope::Organisation(org)).await?;
        for (key, value) in metadata {
            let delete = sql::query("DELETE FROM tags WHERE org = $1 AND (digest = $2 OR first_seen_with LIKE $3)");
            let digest = Tag::metadata(key, value).digest(org);
            delete.push(HAS_NO_RUN).bind(org).bind(&digest).bind(format!("%{digest}%")).execute(tx.db()).await?;
        }
        tx.commit().await
    }
}

/// Appends the condition that the run `r` has the tag. As a value it is checked for each run, and never planned as a join.
pub(crate) fn having_tag<R: sql::Row, T>(select: sql::Query<R, T>, tag: i64) -> sql::Query<R, T> {
    select.push_bind(" AND (SELECT TRUE FROM run_tags WHERE run_id = r.id AND tag_id = ", tag).push(")")
}

impl Tx<'_> {
    /// Tags a new run, once it has its ancestors and its session has inherited any metadata.
    pub async fn tag_new_run(&mut self, run: RunId) -> Result<()> {
        let sources = self.queue_tag_sources(run)?;
        self.tag_run(run, sources).await
    }

    /// Tags a run that another has started and does not wait for. It takes over that one's metadata and shared budgets.
    pub async fn tag_detached_run(&mut self, run: RunId, starter: RunId) -> Result<()> {
        let inherit = |statement| sql::query(statement).bind(Text(run)).bind(Text(starter));
        let metadata = "UPDATE sessions SET metadata = (SELECT s.metadata FROM sessions s JOIN runs r ON r.session_id = s.id WHERE r.id = $2)
                        WHERE id = (SELECT session_id FROM runs WHERE id = $1)";
        inherit(metadata).defer(self.db()).await?;
        self.tag_new_run(run).await?;
        let agents = "INSERT INTO run_tags SELECT r.id, rt.tag_id, r.created_at FROM runs r CROSS JOIN run_tags rt
                      WHERE r.id = $1 AND rt.run_id = $2 ON CONFLICT DO NOTHING";
        inherit(agents).defer(self.db()).await?;
        let budget = "INSERT INTO end_user_budgets SELECT $1, period, max_cost_micros, max_tokens FROM end_user_budgets
                      WHERE run_id = (SELECT root_id FROM runs WHERE id = $2)";
        inherit(budget).defer(self.db()).await
    }

    pub fn queue_tag_sources(&mut self, run: RunId) -> Result<Queued<TagSource>> {
        let select = "SELECT r.org, s.metadata, above.agent
                      FROM runs r CROSS JOIN sessions s CROSS JOIN ancestors a CROSS JOIN runs above
                      WHERE r.id = $1 AND s.id = r.session_id AND a.run_id = r.id AND above.id = a.ancestor_id
                      AND above.family_id || '' = above.id";
        sql::query_as(select).bind(Text(run)).queue(self.sql())
    }

    /// New tags are inserted in their order, so two starts cannot wait for each other.
    pub async fn tag_run(&mut self, run: RunId, sources: Queued<TagSource>) -> Result<()> {
        let sources = sources.fetch_all(self.sql()).await?;
        let Some(TagSource { org, metadata, .. }) = sources.first() else { return Ok(()) };
        let tags = tags::of_run(sources.iter().map(|source| source.agent.as_str()), &from_json(metadata)?);
        // A session of an earlier release may have thousands of pairs.
        let pairs = tags.iter().filter(|tag| tag.kind == TagKind::Metadata).take(2 * tags::MAX_METADATA_KEYS);
        let seen_with = pairs.map(|tag| tag.digest(org)).collect::<Vec<_>>().join(" ");
        for tag in &tags {
            let digest = tag.digest(org);
            sql::query(
                "INSERT INTO tags (digest, dimension, org, kind, key, value, first_seen_with) SELECT $1, $2, $3, $4, $5, $6, $7
                 WHERE NOT EXISTS (SELECT 1 FROM tags WHERE digest = $1) ON CONFLICT DO NOTHING",
            )
            .bind(&digest)
            .bind(tag.dimension(org))
            .bind(org)
            .bind(Text(tag.kind))
            .bind(&tag.key)
            .bind(&tag.value)
            .bind(if tag.kind == TagKind::Metadata { seen_with.as_str() } else { "" })
            .defer(self.db())
            .await?;
            let insert = "INSERT INTO run_tags SELECT r.id, t.id, r.created_at FROM runs r CROSS JOIN tags t
                          WHERE r.id = $1 AND t.digest = $2";
            sql::query(insert).bind(Text(run)).bind(&digest).defer(self.db()).await?;
        }
        Ok(())
    }
}
