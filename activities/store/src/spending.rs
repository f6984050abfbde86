//! Reads the totals of usage as a cost report.

use std::{collections::BTreeSet, ops::RangeInclusive};

use abide_rules::{
    spending::{Grouping, MetadataValue, RowKey, Rows, Totals, add_remainder, day_of_period},
    tags::{Tag, TagKind},
};
use jiff::civil::Date;

use crate::{Result, Store, sql, usage::today};

const SUMMED_COLUMNS: [&str; 7] =
    ["runs", "input_tokens", "output_tokens", "cached_tokens", "cost_micros", "unpriced_tokens", "unpriced_calls"];

#[derive(Clone)]
pub struct SpendingQuery {
    /// The days are in UTC.
    pub days: RangeInclusive<Date>,
    pub grouping: Grouping,
    /// The slug of the agent or the workflow that has made the calls.
    pub agent: Option<String>,
    /// The tag that the runs have to have. A key in `grouping` has to be this one's.
    pub tag: Tag,
}

pub struct SpendingReport {
    pub rows: Rows,
    pub total: Totals,
    pub unpriced_models: BTreeSet<String>,
}

/// The tags whose totals are read.
#[derive(Clone, Copy)]
enum TagChoice {
    One { dimension: i64, id: i64 },
    Each { dimension: i64 },
}

sql::row! {
    struct SumRow {
        period: i64,
        value: Option<String>,
        agent: String,
        kind: String,
        model: String,
        runs: i64,
        input_tokens: i64,
        output_tokens: i64,
        cached_tokens: i64,
        cost_micros: i64,
        unpriced_tokens: i64,
        unpriced_calls: i64,
    }
}

impl Store {
    pub async fn spending(&self, org: &str, query: &SpendingQuery) -> Result<SpendingReport> {
        self.tag_older_runs().await?;
        let mut report =
            SpendingReport { rows: Rows::new(), total: Totals::default(), unpriced_models: BTreeSet::new() };
        let Some(id) = self.tag_id(org, &query.tag).await? else { return Ok(report) };
        let own_tag = TagChoice::One { dimension: query.tag.dimension(org), id };

        let grouping = &query.grouping;
        let with_models = Grouping { by_model: true, ..grouping.clone() };
        let mut whole = Rows::new();
        for (mut key, totals) in self.sums(own_tag, query, &with_models).await? {
            report.total += totals;
            if totals.unpriced_calls > 0 {
                report.unpriced_models.insert(key.model.clone());
            }
            if !grouping.by_model {
                key.model.clear();
            }
            if grouping.metadata_key.is_none() || query.tag.kind != TagKind::Metadata {
                key.value = MetadataValue::Absent;
            }
            *whole.entry(key).or_default() += totals;
        }
        match &grouping.metadata_key {
            Some(key) if query.tag.kind != TagKind::Metadata => {
                let dimension = Tag::metadata(key, "").dimension(org);
                report.rows = self.sums(TagChoice::Each { dimension }, query, grouping).await?;
                add_remainder(&mut report.rows, whole);
            }
            _ => report.rows = whole,
        }
        Ok(report)
    }

    /// Returns what each value of the tag's key has spent on these days.
    pub(crate) async fn spending_by_value(&self, org: &str, tag: &Tag, days: RangeInclusive<Date>) -> Result<Rows> {
        let query = SpendingQuery { days, grouping: Grouping::default(), agent: None, tag: tag.clone() };
        self.sums(TagChoice::Each { dimension: tag.dimension(org) }, &query, &query.grouping).await
    }

    async fn sums(&self, tags: TagChoice, query: &SpendingQuery, grouping: &Grouping) -> Result<Rows> {
        let mut rows = Rows::new();
        for periods in grouping.periods(&query.days, today()) {
            for row in select_sums(tags, &periods, query.agent.as_deref(), grouping).fetch_all(&self.db.read).await? {
                let SumRow { period, value, agent, kind, model, .. } = row;
                let day = if grouping.by_day { day_of_period(period) } else { None };
                let value = value.map_or(MetadataValue::Erased, MetadataValue::Known);
                *rows.entry(RowKey { day, value, agent, kind, model }).or_default() += Totals {
                    runs: row.runs,
                    input_tokens: row.input_tokens,
                    output_tokens: row.output_tokens,
                    cached_tokens: row.cached_tokens,
                    cost_micros: row.cost_micros,
                    unpriced_tokens: row.unpriced_tokens,
                    unpriced_calls: row.unpriced_calls,
                };
            }
        }
        Ok(rows)
    }
}

fn select_sums(
    tags: TagChoice,
    periods: &RangeInclusive<i64>,
    agent: Option<&str>,
    grouping: &Grouping,
) -> sql::Query<SumRow, SumRow> {
    // Months are few. Keeping them apart lets SQLite sum in the order of the primary key, with no sort.
    let by_period = grouping.by_day || day_of_period(*periods.start()).is_none();
    let choices = [
        ("period", by_period, "0"),
        ("tag_id", true, "0"),
        ("agent", grouping.by_agent, "''"),
        ("kind", grouping.by_agent, "''"),
        ("model", grouping.by_model, "''"),
    ];
    let mut grouped = Vec::new();
    let mut selected = Vec::new();
    for (column, is_grouped, blank) in choices {
        if is_grouped {
            grouped.push(column);
            selected.push(column.to_owned());
        } else {
            selected.push(format!("{blank} AS {column}"));
        }
    }
    selected.extend(SUMMED_COLUMNS.map(|column| format!("CAST(sum({column}) AS BIGINT) AS {column}")));
    let (TagChoice::One { dimension, .. } | TagChoice::Each { dimension }) = tags;
    let only_tag = if let TagChoice::One { id, .. } = tags { Some(id) } else { None };
    let select = format!(
        "SELECT sums.*, (SELECT value FROM tags WHERE id = sums.tag_id) AS value FROM (
             SELECT {} FROM usage_totals WHERE dimension = $1 AND period BETWEEN $2 AND $3
             AND ($4 IS NULL OR tag_id = $4) AND ($5 IS NULL OR agent = $5) GROUP BY {}
         ) sums",
        selected.join(", "),
        grouped.join(", ")
    );
    sql::composed(select).bind(dimension).bind(periods.start()).bind(periods.end()).bind(only_tag).bind(agent)
}
