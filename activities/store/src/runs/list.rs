//! Lists runs, the newest first.
//!
//! One condition of a filter leads: its index gives the runs in order, and each is checked against the others until the
//! page is full. So a page takes no longer in a large store than in a small one, unless its conditions are each common
//! and rarely hold together.

use abide_proto::{
    actor::{END_USER_KEY, END_USER_PREFIX},
    failure::Code,
    id::{RunId, SessionId},
    placeholders::Values,
    run::{Run, RunState},
};
use abide_rules::tags::Tag;
use futures::future::try_join_all;
use jiff::Timestamp;
use sqlx::types::Text;

use crate::{Reach, Result, Store, sql, tags::having_tag};

/// To choose the leading condition, the runs that meet each are counted up to this number.
const PROBED_RUNS: i64 = 100;

#[derive(Default)]
pub struct RunFilter {
    pub state: Option<RunState>,
    pub session: Option<SessionId>,
    /// The slug of an agent or a workflow.
    pub agent: Option<String>,
    pub reason: Option<Code>,
    /// The run's session has to have all of these pairs.
    pub metadata: Values,
    /// The run has begun at this time or later.
    pub since: Option<Timestamp>,
    /// The run has begun before this time.
    pub until: Option<Timestamp>,
    /// Whether runs that other runs have started are listed. With a session, an agent or a reason they always are.
    pub children: bool,
    pub reach: Reach,
    /// The `created_at` and the id of the last run of the page before.
    pub after: Option<(Timestamp, RunId)>,
    pub limit: u32,
}

/// A condition with an index that has its runs in the order of their age, or in which it has few.
enum Condition {
    Tag(i64),
    Session(SessionId),
    /// It holds a comparison of a column of `runs`, without its table and its value, and then that value.
    Column(&'static str, String),
}

impl Store {
    pub async fn runs(&self, org: &str, filter: RunFilter) -> Result<Vec<Run>> {
        if !filter.metadata.is_empty() || filter.reason.is_some() {
            self.tag_older_runs().await?;
        }
        let Some(mut conditions) = self.conditions(org, &filter).await? else { return Ok(Vec::new()) };
        let leading = self.take_narrowest(org, &filter, &mut conditions).await?;

        let select = sql::query_scalar::<Text<RunId>>("SELECT found.id FROM (");
        let mut select = candidates(select, org, leading.as_ref(), &filter);
        select = select.push(") found WHERE (SELECT TRUE FROM runs r WHERE r.id = found.id");
        select = select.push_bind(" AND r.org || '' = ", org);
        for condition in &conditions {
            select = match condition {
                Condition::Tag(tag) => having_tag(select, *tag),
                Condition::Session(session) => select.push_bind(" AND r.session_id = ", Text(session)),
                Condition::Column(comparison, value) => select.push(" AND r.").push_bind(comparison, value),
            };
        }
        let has_children =
            filter.children || filter.session.is_some() || filter.agent.is_some() || filter.reason.is_some();
        if !has_children || filter.reach.owner.is_some() {
            select = select.push(" AND r.root_id = r.id");
        }
        select = filter.reach.restrict(select, "r").push(")");
        select = select.push_bind(" ORDER BY found.created_at DESC, found.id DESC LIMIT ", i64::from(filter.limit));
        let mut runs = Vec::new();
        for Text(id) in select.fetch_all(&self.db.read).await? {
            match self.run(id).await {
                // It has been removed meanwhile.
                Err(crate::Error::NotFound(_)) => {}
                run => runs.push(run?),
            }
        }
        Ok(runs)
    }

    /// Returns none if no run can match. Those that tend to be narrower come first.
    async fn conditions(&self, org: &str, filter: &RunFilter) -> Result<Option<Vec<Condition>>> {
        let mut conditions = Vec::from_iter(filter.session.map(Condition::Session));
        let mut tags: Vec<_> = filter.metadata.iter().map(|(key, value)| Tag::metadata(key, value)).collect();
        let end_user = filter.reach.owner.as_deref().and_then(|owner| owner.strip_prefix(END_USER_PREFIX));
        tags.extend(end_user.map(|id| Tag::metadata(END_USER_KEY, id)));
        for tag in tags {
            let Some(id) = self.tag_id(org, &tag).await? else { return Ok(None) };
            conditions.push(Condition::Tag(id));
        }
        conditions.extend(filter.reason.map(|code| Condition::Column("reason_code = ", code.to_string())));
        conditions.extend(filter.agent.clone().map(|agent| Condition::Column("agent = ", agent)));
        conditions.extend(filter.state.map(|state| Condition::Column("state = ", state.to_string())));
        Ok(Some(conditions))
    }

    /// Removes the condition that the fewest runs meet. Of those that many meet, it is the one whose runs are furthest apart.
    async fn take_narrowest(
        &self,
        org: &str,
        filter: &RunFilter,
        conditions: &mut Vec<Condition>,
    ) -> Result<Option<Condition>> {
        if conditions.len() < 2 {
            return Ok(conditions.pop());
        }
        let mut probes = Vec::new();
        for condition in conditions.iter() {
            let select =
                sql::query_as::<(i64, Option<i64>)>("SELECT count(*), min(created_at) FROM (SELECT created_at FROM (");
            let select = candidates(select, org, Some(condition), filter).push(") found ORDER BY created_at DESC");
            probes.push(select.push_bind(" LIMIT ", PROBED_RUNS).push(") newest").fetch_one(&self.db.read));
        }
        let probed = self.read_together(try_join_all(probes)).await?;
        let narrowest = (0..probed.len()).min_by_key(|index| probed[*index]);
        Ok(narrowest.map(|index| conditions.remove(index)))
    }
}

/// Appends a `SELECT` of the `id` and `created_at` of the runs that meet the condition, within the filter's times.
fn candidates<R: sql::Row, T>(
    select: sql::Query<R, T>,
    org: &str,
    condition: Option<&Condition>,
    filter: &RunFilter,
) -> sql::Query<R, T> {
    const OF_ORG: &str = "SELECT id, created_at FROM runs WHERE org = ";
    let mut select = match condition {
        None => select.push_bind(OF_ORG, org),
        Some(Condition::Column(comparison, value)) => {
            select.push_bind(OF_ORG, org).push(" AND ").push_bind(comparison, value)
        }
        Some(Condition::Session(session)) => {
            select.push_bind("SELECT id, created_at FROM runs WHERE session_id = ", Text(session))
        }
        Some(Condition::Tag(tag)) => {
            select.push_bind("SELECT run_id AS id, created_at FROM run_tags WHERE tag_id = ", tag)
        }
    };
    if let Some(since) = filter.since {
        select = select.push_bind(" AND created_at >= ", since.as_millisecond());
    }
    // A later page is within `until` anyway, and a second upper bound could be the one that the index is searched by.
    match (filter.after, filter.until) {
        (Some((created_at, id)), until) if until.is_none_or(|until| created_at < until) => {
            let is_tag = matches!(condition, Some(Condition::Tag(_)));
            let key = if is_tag { " AND (created_at, run_id) < (" } else { " AND (created_at, id) < (" };
            select.push_bind(key, created_at.as_millisecond()).push_bind(", ", Text(id)).push(")")
        }
        (_, Some(until)) => select.push_bind(" AND created_at < ", until.as_millisecond()),
        (_, None) => select,
    }
}
