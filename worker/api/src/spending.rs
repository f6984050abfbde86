//! Cost reports, and the use of budgets.

use abide_api::{
    BudgetStatus, GetSpendingRequest, GetSpendingResponse, ListBudgetsRequest, ListBudgetsResponse, MAX_SPENDING_ROWS,
    Page, SpendingRow, SpendingTotals,
};
use abide_proto::names::slugify;
use abide_rules::{
    shared_budgets,
    spending::{Grouping, MetadataValue, RowKey, Totals},
    tags::{Tag, metadata_key},
};
use abide_store::SpendingQuery;
use jiff::civil::Date;
use tonic::Status;

use super::{Api, Result, parse};

impl Api {
    pub(super) async fn spending(&self, request: GetSpendingRequest) -> Result<GetSpendingResponse> {
        let query = spending_query(&request)?;
        let page = Page::<RowKey>::read_up_to("spending", request.limit, request.cursor.as_deref(), MAX_SPENDING_ROWS)?;
        let report = self.store.spending(&request.org, &query).await?;
        let (rows, next_cursor) = page.select(Vec::from_iter(report.rows), |(key, _)| key.clone());
        Ok(GetSpendingResponse {
            rows: rows.into_iter().map(|(key, totals)| row(&query.grouping, key, totals)).collect(),
            total: Some(totals(report.total)),
            unpriced_models: report.unpriced_models.into_iter().collect(),
            since: query.days.start().to_string(),
            until: query.days.end().to_string(),
            next_cursor,
        })
    }

    pub(super) async fn budgets(&self, request: ListBudgetsRequest) -> Result<ListBudgetsResponse> {
        let page = Page::<usize>::read("budgets", request.limit, request.cursor.as_deref())?;
        let statuses = self.store.budget_statuses(&request.org).await?;
        let (statuses, next_cursor) = page.select(statuses.into_iter().enumerate().collect(), |(place, _)| *place);
        Ok(ListBudgetsResponse {
            budgets: statuses.into_iter().map(|(_, status)| budget(status)).collect(),
            next_cursor,
        })
    }
}

fn spending_query(request: &GetSpendingRequest) -> Result<SpendingQuery, Status> {
    let grouping = Grouping::parse(&request.by).map_err(Status::invalid_argument)?;
    let day =
        |text: &Option<String>| text.as_deref().map(|text| parse::<Date>("date like 2027-01-31", text)).transpose();
    let until = day(&request.until)?.unwrap_or_else(abide_store::today);
    let since = day(&request.since)?.unwrap_or(until.first_of_month());
    if since > until {
        return Err(Status::invalid_argument(format!("the report would begin on {since}, after its end on {until}")));
    }
    let mut tag = Tag::organization();
    for (key, value) in &request.metadata {
        tag = Tag::metadata(metadata_key(key), value);
        if request.metadata.len() > 1 || grouping.metadata_key.as_ref().is_some_and(|grouped| *grouped != tag.key) {
            return Err(Status::invalid_argument(
                "a cost report can be filtered and grouped by only one key of metadata",
            ));
        }
    }
    Ok(SpendingQuery { days: since..=until, grouping, agent: request.agent.as_deref().map(slugify), tag })
}

fn row(grouping: &Grouping, key: RowKey, sums: Totals) -> SpendingRow {
    let mut row =
        SpendingRow { day: key.day.map(|day| day.to_string()), totals: Some(totals(sums)), ..Default::default() };
    match key.value {
        MetadataValue::Known(value) => row.value = Some(value),
        MetadataValue::Erased => row.is_erased = true,
        MetadataValue::Absent => {}
    }
    if grouping.by_agent {
        row.agent = Some(key.agent);
        row.kind = Some(key.kind);
    }
    if grouping.by_model {
        row.model = Some(key.model);
    }
    row
}

fn totals(sums: Totals) -> SpendingTotals {
    let sums = sums.at_least_zero();
    SpendingTotals {
        runs: sums.runs as u64,
        input_tokens: sums.input_tokens as u64,
        output_tokens: sums.output_tokens as u64,
        cached_tokens: sums.cached_tokens as u64,
        cost_micros: sums.known_cost_micros(),
        unpriced_tokens: sums.unpriced_tokens as u64,
        is_cost_complete: sums.unpriced_calls == 0,
    }
}

fn budget(status: shared_budgets::BudgetStatus) -> BudgetStatus {
    let percent_used = status.percent_used();
    let shared_budgets::BudgetStatus { spec, tag, spent, live_runs, .. } = status;
    // A budget that no value has used yet is listed once, with an empty one.
    let is_used = live_runs > 0 || spent.input_tokens > 0;
    let has_value = spec.for_each.is_some() && (is_used || !tag.value.is_empty());
    BudgetStatus {
        value: has_value.then_some(tag.value),
        period: spec.period.map(|period| period.to_string()),
        max_cost_micros: spec.limit().cost_micros,
        max_total_tokens: spec.max_total_tokens,
        max_live_runs: spec.max_live_runs,
        agent: spec.agent,
        for_each: spec.for_each,
        cost_micros: spent.cost_micros.unwrap_or(0),
        total_tokens: spent.input_tokens + spent.output_tokens,
        live_runs,
        percent_used,
    }
}
