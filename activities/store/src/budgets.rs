//! An organisation's settings, and the budgets that runs share. [`abide_rules::shared_budgets`] has the rules.

use std::{cmp::Reverse, collections::BTreeMap};

use abide_documents::{BudgetSpec, Kind, OrganizationSpec, Spec};
use abide_proto::{
    actor::END_USER_KEY,
    event::EventKind,
    id::RunId,
    names::slugify,
    run::Usage,
    run_limits::{Budget, Period, SpendingCap},
};
use abide_rules::{
    run_limits::NO_USAGE,
    shared_budgets::{BudgetStatus, SharedBudget, SharedBudgets, covered_tag, require_room_for_run},
    spending::{MetadataValue, period_number},
    tags::{Tag, TagKind},
};
use futures::future::try_join;
use sqlx::types::Text;

use crate::{Error, Result, Store, sql, tags::having_tag, transaction::Tx, usage::today};

/// A budget with `for_each` is listed for this many values, which are those nearest to its limits.
const LISTED_VALUES: usize = 20;
/// This leaves the planner only the index of live runs. A condition on `parent_id` would have it read every root.
const LIVE_ROOT: &str = "r.ended_at IS NULL AND r.root_id = r.id";

const SHARED_BUDGETS: &str = "
    SELECT t.kind, t.key, t.value, b.period, b.max_cost_micros, b.max_tokens, b.is_from_token,
        (SELECT shared_budget_warned FROM runs WHERE id = $1) AS was_warned,
        (SELECT CAST(sum(input_tokens + output_tokens) AS BIGINT) FROM usage_totals u WHERE u.dimension = t.dimension
         AND u.period = CASE b.period WHEN 'day' THEN $2 ELSE $3 END AND u.tag_id = t.id) AS tokens,
        (SELECT CAST(sum(cost_micros) AS BIGINT) FROM usage_totals u WHERE u.dimension = t.dimension
         AND u.period = CASE b.period WHEN 'day' THEN $2 ELSE $3 END AND u.tag_id = t.id) AS cost_micros
    FROM (
        SELECT t.id AS tag_id, b.period, b.max_cost_micros, b.max_tokens, FALSE AS is_from_token
        FROM run_tags rt CROSS JOIN tags t CROSS JOIN budgets b
        WHERE rt.run_id = $1 AND t.id = rt.tag_id AND b.dimension = t.dimension AND (b.value IS NULL OR b.value = t.value)
        AND COALESCE(b.max_cost_micros, b.max_tokens) IS NOT NULL
        UNION ALL
        SELECT t.id, e.period, e.max_cost_micros, e.max_tokens, TRUE
        FROM runs r CROSS JOIN end_user_budgets e CROSS JOIN run_tags rt CROSS JOIN tags t
        WHERE r.id = $1 AND e.run_id = r.root_id AND rt.run_id = r.id AND t.id = rt.tag_id AND t.key = $4
    ) b CROSS JOIN tags t WHERE t.id = b.tag_id";

sql::row! {
    struct BudgetRow {
        kind: Text<TagKind>,
        key: String,
        value: String,
        period: Text<Period>,
        max_cost_micros: Option<i64>,
        max_tokens: Option<i64>,
        is_from_token: bool,
        was_warned: bool,
        tokens: Option<i64>,
        cost_micros: Option<i64>,
    }
}

fn to_column(limit: Option<u64>) -> Option<i64> {
    limit.map(|limit| i64::try_from(limit).unwrap_or(i64::MAX))
}

/// A budget does not tell input from output, so all tokens count as input.
fn spent(tokens: i64, cost_micros: i64) -> Usage {
    Usage { input_tokens: tokens.max(0) as u64, cost_micros: Some(cost_micros.max(0) as u64), ..NO_USAGE }
}

impl Store {
    /// An organisation without a document has the default settings.
    pub async fn organization(&self, org: &str) -> Result<OrganizationSpec> {
        match self.resources(org, Kind::Organization).await?.pop().map(|resource| resource.document.spec) {
            Some(Spec::Organization(spec)) => Ok(spec),
            _ => Ok(OrganizationSpec::default()),
        }
    }

    /// Lists the organisations that have a document, each with its settings.
    pub async fn organizations(&self) -> Result<Vec<(String, OrganizationSpec)>> {
        let select = sql::query_scalar::<String>("SELECT org FROM resources WHERE kind = $1 ORDER BY org");
        let mut organizations = Vec::new();
        for org in select.bind(Text(Kind::Organization)).fetch_all(&self.db.read).await? {
            let spec = self.organization(&org).await?;
            organizations.push((org, spec));
        }
        Ok(organizations)
    }

    /// Returns the limits on cost and tokens that the run shares with others, as they stand now.
    pub async fn shared_budgets(&self, run: RunId) -> Result<SharedBudgets> {
        let today = today();
        let select = sql::query_as::<BudgetRow>(SHARED_BUDGETS).bind(Text(run));
        let select = select.bind(period_number(Period::Day, today)).bind(period_number(Period::Month, today));
        let mut shared = SharedBudgets::default();
        for row in select.bind(END_USER_KEY).fetch_all(&self.db.read).await? {
            shared.was_warned = row.was_warned;
            shared.budgets.push(SharedBudget {
                tag: Tag { kind: row.kind.0, key: row.key, value: row.value },
                period: row.period.0,
                limit: Budget {
                    cost_micros: row.max_cost_micros.map(|cost| cost as u64),
                    tokens: row.max_tokens.map(|tokens| tokens as u64),
                },
                spent: spent(row.tokens.unwrap_or(0), row.cost_micros.unwrap_or(0)),
                is_from_token: row.is_from_token,
            });
        }
        Ok(shared)
    }

    /// Returns what [`Self::budgets`] and [`Self::shared_budgets`] do, in one round trip.
    pub async fn all_budgets(&self, run: RunId) -> Result<(Vec<(Budget, Usage)>, SharedBudgets)> {
        self.read_together(try_join(self.budgets(run), self.shared_budgets(run))).await
    }

    /// Logs a warning if one of the run's budgets is at 80% after a model call, unless the run has had one.
    ///
    /// The budgets are read again, since other runs have spent while the call was in flight.
    /// A warning that cannot be logged is no reason to ask the model again, and the next call brings it.
    pub async fn warn_of_shared_budgets(&self, run: RunId, before_call: &SharedBudgets, uncharged: Usage) {
        if before_call.budgets.is_empty() || before_call.was_warned {
            return;
        }
        if let Err(error) = Box::pin(self.log_budget_warning(run, uncharged)).await {
            tracing::warn!(%run, %error, "cannot check whether a budget is nearly used up");
        }
    }

    async fn log_budget_warning(&self, run: RunId, uncharged: Usage) -> Result<()> {
        let Some(message) = self.shared_budgets(run).await?.warning(uncharged) else { return Ok(()) };
        let (mut tx, run) = self.begin_on(run).await?;
        let update = "UPDATE runs SET shared_budget_warned = TRUE WHERE id = $1 AND NOT shared_budget_warned AND ended_at IS NULL";
        if sql::query(update).bind(Text(run.id())).execute(tx.db()).await?.rows_affected() == 1 {
            tx.log(&run, EventKind::Warning { message }, None).await?;
        }
        tx.commit().await
    }

    /// Lists the organisation's budgets in their order, with how much of each is used.
    pub async fn budget_statuses(&self, org: &str) -> Result<Vec<BudgetStatus>> {
        let mut statuses = Vec::new();
        for spec in &self.organization(org).await?.budgets {
            let mut of_budget = self.statuses_of_budget(org, spec).await?;
            of_budget.sort_by_key(|status| Reverse(status.percent_used()));
            statuses.extend(of_budget.into_iter().take(LISTED_VALUES));
        }
        Ok(statuses)
    }

    async fn statuses_of_budget(&self, org: &str, spec: &BudgetSpec) -> Result<Vec<BudgetStatus>> {
        let covered = covered_tag(spec);
        let today = today();
        let first_day = if spec.period == Some(Period::Month) { today.first_of_month() } else { today };
        let unused = (NO_USAGE, 0);
        let mut uses = BTreeMap::new();
        if spec.period.is_some() {
            for (key, totals) in self.spending_by_value(org, &covered, first_day..=today).await? {
                if let MetadataValue::Known(value) = key.value {
                    uses.insert(value, (spent(totals.input_tokens + totals.output_tokens, totals.cost_micros), 0));
                }
            }
        }
        let select = sql::query_as::<(String, i64)>(
            "SELECT t.value, count(*) FROM runs r CROSS JOIN run_tags rt CROSS JOIN tags t
             WHERE rt.run_id = r.id AND t.id = rt.tag_id AND t.dimension = $1 AND ",
        );
        let select = select.push(LIVE_ROOT).push(" GROUP BY t.value").bind(covered.dimension(org));
        for (value, live_runs) in select.fetch_all(&self.db.read).await? {
            uses.entry(value).or_insert(unused).1 = live_runs as u64;
        }
        if spec.for_each.is_none() || uses.is_empty() {
            let own = uses.remove(&covered.value).unwrap_or(unused);
            uses = BTreeMap::from([(covered.value.clone(), own)]);
        }
        let status = |(value, (spent, live_runs))| {
            let tag = Tag { value, ..covered.clone() };
            BudgetStatus { spec: spec.clone(), tag, spent, live_runs }
        };
        Ok(uses.into_iter().map(status).collect())
    }
}

impl Tx<'_> {
    /// Replaces the rows of the organisation's budgets with those of its document, which has this id and this slug.
    pub async fn save_budgets(&mut self, org: &str, id: &str, slug: &str, spec: &OrganizationSpec) -> Result<()> {
        // Otherwise a file that is meant for one organisation could change the settings of another unnoticed.
        if slug != slugify(org) {
            return Err(Error::Refused(format!(
                "the Organization `{slug}` would be applied in `{org}`; name it `{org}`, or set its `metadata.org`"
            )));
        }
        sql::query("DELETE FROM budgets WHERE resource_id = $1").bind(id).defer(self.db()).await?;
        for (position, budget) in spec.budgets.iter().enumerate() {
            let covered = covered_tag(budget);
            let only_value = if budget.for_each.is_some() { None } else { Some(&covered.value) };
            sql::query("INSERT INTO budgets VALUES ($1, $2, $3, $4, $5, $6, $7, $8)")
                .bind(id)
                .bind(position as i64)
                .bind(covered.dimension(org))
                .bind(only_value)
                .bind(budget.period.map(Text))
                .bind(to_column(budget.limit().cost_micros))
                .bind(to_column(budget.limit().tokens))
                .bind(budget.max_live_runs.map(i64::from))
                .defer(self.db())
                .await?;
        }
        Ok(())
    }

    pub async fn save_end_user_budget(&mut self, run: RunId, cap: SpendingCap) -> Result<()> {
        let insert = sql::query("INSERT INTO end_user_budgets VALUES ($1, $2, $3, $4)").bind(Text(run));
        let insert = insert.bind(Text(cap.period)).bind(to_column(cap.max_cost_micros));
        insert.bind(to_column(cap.max_total_tokens)).defer(self.db()).await
    }

    /// Fails if a root run that has just become live is one too many. It has to take the transaction's last locks.
    pub async fn require_room_for_live_run(&mut self, run: RunId) -> Result<()> {
        let select = "SELECT t.id, t.kind, t.key, t.value, b.max_live_runs FROM run_tags rt CROSS JOIN tags t CROSS JOIN budgets b
                      WHERE rt.run_id = $1 AND t.id = rt.tag_id AND b.dimension = t.dimension
                      AND (b.value IS NULL OR b.value = t.value) AND b.max_live_runs IS NOT NULL ORDER BY t.id";
        type Cap = (i64, Text<TagKind>, String, String, i64);
        let caps: Vec<Cap> = sql::query_as(select).bind(Text(run)).fetch_all(self.db()).await?;
        for (tag_id, Text(kind), key, value, max_live_runs) in caps {
            // Starts under one cap take turns from here to their commits, so each counts those before it.
            let lock = sql::query("SELECT 1 FROM tags WHERE id = $1").push(self.sql().for_update());
            lock.bind(tag_id).defer(self.db()).await?;
            let count = having_tag(sql::query_scalar("SELECT count(*) FROM runs r WHERE ").push(LIVE_ROOT), tag_id);
            let live_runs = count.fetch_one(self.db()).await?;
            require_room_for_run(&Tag { kind, key, value }, live_runs, max_live_runs).map_err(Error::TooManyRuns)?;
        }
        Ok(())
    }
}
