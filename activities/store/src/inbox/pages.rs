//! Reads a page of the inbox.
//!
//! A query is a list of conditions, each of which wants one of some keys. A page follows the condition that has the fewest
//! waits ahead, and looks each of those up under the other conditions.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use abide_proto::{actor::Actor, placeholders::Values, run::Waiting};
use abide_rules::approval::tally::keys_of;

use super::keys;
use crate::{Result, Store, approvers::push_may_decide, sql};

/// Counting stops one past this number.
const MAX_COUNTED_WAITS: u64 = 1000;
/// A page never ends early before it has looked at this many waits that some condition turned down.
const MIN_PASSED_OVER: usize = 2000;

#[derive(Clone, Debug, Default)]
pub struct InboxQuery {
    /// The slug of the waiting run's agent or workflow, or of its root's.
    pub agent: Option<String>,
    /// A tool's name, with or without its server.
    pub tool: Option<String>,
    /// The run's session has to have all of these.
    pub metadata: Values,
    /// Somebody whose decision has to count.
    pub decider: Option<Actor>,
    /// The slugs of which the root's agent has to be one.
    pub allowed_agents: Option<BTreeSet<String>>,
    pub newest_first: bool,
    /// The `next` of the page before.
    pub after: Option<String>,
    pub limit: u32,
    /// For how long to look for the waits that fill the page.
    pub search_time: Duration,
}

#[derive(Debug, Default)]
pub struct InboxPage {
    pub waiting: Waiting,
    /// Where the next page begins, unless this is the last. A page that is not the last can be short, or empty.
    pub next: Option<String>,
}

/// The keys of which a wait needs one.
type Condition = Vec<String>;

sql::row! {
    struct Candidate {
        position: String,
        wait_id: String,
        kind: String,
        run_id: String,
        is_match: bool,
    }
}

impl InboxQuery {
    fn conditions(&self) -> Vec<Condition> {
        let mut conditions = Vec::new();
        conditions.extend(self.agent.iter().map(|agent| vec![keys::agent(agent)]));
        conditions.extend(self.tool.iter().map(|tool| vec![keys::tool(tool)]));
        conditions.extend(self.metadata.iter().map(|(key, value)| vec![keys::metadata(key, value)]));
        if let Some(decider) = &self.decider {
            let own = keys_of(decider).into_iter().map(|key| keys::decider(&key));
            conditions.push(own.chain([keys::ANY_APPROVER.to_owned()]).collect());
        }
        if let Some(agents) = &self.allowed_agents {
            conditions.push(agents.iter().map(|agent| keys::root_agent(agent)).collect());
        }
        if conditions.is_empty() {
            conditions.push(vec![keys::ALL.to_owned()]);
        }
        conditions
    }
}

/// A stretch of the index, which begins after a position.
struct Range<'a> {
    org: &'a str,
    newest_first: bool,
    after: Option<String>,
}

impl Range<'_> {
    /// Returns `SELECT columns FROM (…) AS waits`, for the first waits that meet the condition. The keys are parameters from `$3`.
    fn select(&self, columns: &str, condition: &Condition, limit: usize) -> String {
        let (beyond, direction) = if self.newest_first { ("<", "DESC") } else { (">", "ASC") };
        // The limit is written out, since PostgreSQL would plan for a tenth of the table otherwise.
        let first = format!("ORDER BY position {direction} LIMIT {limit}");
        let of_each_key = (3..3 + condition.len()).map(|key| {
            format!(
                "SELECT * FROM (SELECT position, wait_id, kind, run_id FROM inbox_index
                                WHERE org = $1 AND key = ${key} AND position {beyond} $2 {first}) AS of_key"
            )
        });
        let merged = of_each_key.collect::<Vec<_>>().join(" UNION ");
        format!("SELECT {columns} FROM (SELECT * FROM ({merged}) AS merged {first}) AS waits")
    }

    fn query<T: sql::Row>(&self, statement: String, condition: &Condition) -> sql::Query<T, T> {
        // A position begins with a digit.
        let start = if self.newest_first { "a" } else { "" };
        let query = sql::composed(statement).bind(self.org).bind(self.after.as_deref().unwrap_or(start));
        condition.iter().fold(query, |query, key| query.bind(key))
    }
}

impl Store {
    /// Lists what the organisation's runs wait for.
    pub async fn inbox(&self, org: &str, query: &InboxQuery) -> Result<InboxPage> {
        let mut others = query.conditions();
        if others.iter().any(Vec::is_empty) {
            return Ok(InboxPage::default());
        }
        let mut range = Range { org, newest_first: query.newest_first, after: query.after.clone() };
        let followed = others.swap_remove(self.narrowest(&range, &others).await?);

        let deadline = Instant::now() + query.search_time;
        let limit = query.limit as usize;
        let mut page = InboxPage::default();
        let mut listed = 0;
        let mut passed_over = 0;
        // Sizes are powers of two, so that there are few different statements to prepare.
        let mut batch_size = (limit + 1).next_power_of_two();
        loop {
            let candidates = self.candidates(&range, &followed, &others, query.decider.as_ref(), batch_size).await?;
            let is_last_batch = candidates.len() < batch_size;
            for candidate in candidates {
                let is_out_of_time = passed_over >= MIN_PASSED_OVER && Instant::now() >= deadline;
                if is_out_of_time || (candidate.is_match && listed == limit) {
                    return Ok(InboxPage { next: range.after, ..page });
                }
                if candidate.is_match {
                    self.add_wait(&mut page.waiting, &candidate).await?;
                    listed += 1;
                } else {
                    passed_over += 1;
                }
                range.after = Some(candidate.position);
            }
            if is_last_batch {
                return Ok(page);
            }
            batch_size = batch_size.max(512);
        }
    }

    /// Counts the waits, up to 1,001.
    pub async fn inbox_size(&self, org: &str, allowed_agents: Option<BTreeSet<String>>) -> Result<u64> {
        let condition = InboxQuery { allowed_agents, ..InboxQuery::default() }.conditions().remove(0);
        if condition.is_empty() {
            return Ok(0);
        }
        self.count_ahead(&Range { org, newest_first: false, after: None }, &condition).await
    }

    async fn count_ahead(&self, range: &Range<'_>, condition: &Condition) -> Result<u64> {
        let select = range.select("count(*)", condition, MAX_COUNTED_WAITS as usize + 1);
        let (count,): (i64,) = range.query(select, condition).fetch_one(&self.db.read).await?;
        Ok(count as u64)
    }

    /// Returns the index of the condition that the fewest waits meet.
    async fn narrowest(&self, range: &Range<'_>, conditions: &[Condition]) -> Result<usize> {
        if conditions.len() == 1 {
            return Ok(0);
        }
        let mut counts = Vec::new();
        for (index, condition) in conditions.iter().enumerate() {
            counts.push((self.count_ahead(range, condition).await?, index));
        }
        Ok(counts.into_iter().min().map_or(0, |(_, index)| index))
    }

    async fn candidates(
        &self,
        range: &Range<'_>,
        followed: &Condition,
        others: &[Condition],
        decider: Option<&Actor>,
        limit: usize,
    ) -> Result<Vec<Candidate>> {
        let waits = range.select("*", followed, limit);
        let mut select = range.query(format!("WITH waits AS ({waits}) SELECT *, (TRUE"), followed);
        for condition in others {
            // A subquery with a limit is looked up for each wait. PostgreSQL might hash all of a key's rows for an EXISTS.
            select = select.push(" AND COALESCE(NULL");
            for key in condition {
                let lookup =
                    ", (SELECT TRUE FROM inbox_index i WHERE i.org = $1 AND i.position = waits.position AND i.key = ";
                select = select.push_bind(lookup, key).push(" LIMIT 1)");
            }
            select = select.push(", FALSE)");
        }
        if let Some(decider) = decider {
            select = push_may_decide(select, "waits.wait_id", &keys_of(decider));
        }
        let order = if range.newest_first { " ORDER BY position DESC" } else { " ORDER BY position" };
        select.push(") AS is_match FROM waits").push(order).fetch_all(&self.db.read).await
    }

    async fn add_wait(&self, waiting: &mut Waiting, Candidate { wait_id, kind, run_id, .. }: &Candidate) -> Result<()> {
        match kind.as_str() {
            "approval" => waiting.approvals.extend(self.approval_if_open(wait_id).await?),
            "question" => waiting.questions.extend(self.question_if_open(wait_id).await?),
            "review" => waiting.reviews.extend(self.review_if_open(run_id).await?),
            _ => waiting.operations.extend(self.operation_if_awaited(wait_id).await?),
        }
        Ok(())
    }
}
