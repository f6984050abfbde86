//! How front ends read and word cost reports and budgets.

use abide_proto::wording::{dollars, line, number};
use tonic::{Response, Status};

use crate::{BudgetStatus, GetSpendingRequest, GetSpendingResponse, SpendingRow, SpendingTotals};

/// Each page of a cost report sums the whole report again, so a page may be much longer than in other lists.
pub const MAX_SPENDING_ROWS: u32 = 100_000;
/// A budget is marked from here on.
const WARNING_PERCENT: u64 = 80;

impl SpendingTotals {
    pub fn cost_text(&self) -> String {
        let cost = dollars(self.cost_micros);
        if self.is_cost_complete || self.cost_micros.is_none() { cost } else { format!("at least {cost}") }
    }

    pub fn tokens(&self) -> u64 {
        self.input_tokens + self.output_tokens
    }
}

impl SpendingRow {
    /// Returns what the row has for one of the names that its report is grouped by. The text is not escaped.
    pub fn label(&self, by: &str) -> String {
        match by {
            "day" => self.day().into(),
            "agent" if self.kind() == "workflow" => format!("{} (workflow)", self.agent()),
            "agent" => self.agent().into(),
            "model" => model_name(self.model()).into(),
            _ if self.is_erased => "(erased)".into(),
            _ => self.value.clone().unwrap_or("(none)".into()),
        }
    }
}

fn model_name(model: &str) -> &str {
    if model.is_empty() { "(not stored)" } else { model }
}

/// Reads all pages of a report. Its earliest day comes first, and within a day the highest cost.
pub async fn whole_report<Fetch: Future<Output = Result<Response<GetSpendingResponse>, Status>>>(
    request: GetSpendingRequest,
    fetch: impl Fn(GetSpendingRequest) -> Fetch,
) -> Result<GetSpendingResponse, Status> {
    let page_after = |cursor| GetSpendingRequest { cursor, limit: MAX_SPENDING_ROWS, ..request.clone() };
    let mut report = fetch(page_after(None)).await?.into_inner();
    while report.next_cursor.is_some() {
        let page = fetch(page_after(report.next_cursor.take())).await?.into_inner();
        report.rows.extend(page.rows);
        report.next_cursor = page.next_cursor;
    }
    report.rows.sort_by_cached_key(|row| {
        let totals = row.totals.unwrap_or_default();
        (row.day.clone(), std::cmp::Reverse((totals.cost_micros(), totals.tokens())))
    });
    Ok(report)
}

impl GetSpendingResponse {
    /// Names the models whose calls the cost leaves out.
    pub fn unpriced_notice(&self) -> Option<String> {
        if self.unpriced_models.is_empty() {
            return None;
        }
        let models: Vec<_> = self.unpriced_models.iter().map(|model| line(model_name(model))).collect();
        Some(format!(
            "The cost leaves out {} tokens that have no price, of {}. A price in the worker's models.toml counts for later calls.",
            number(self.total.unwrap_or_default().unpriced_tokens),
            models.join(", ")
        ))
    }
}

impl BudgetStatus {
    /// Says whose budget it is.
    pub fn subject(&self) -> String {
        line(&match (&self.agent, &self.for_each, &self.value) {
            (Some(agent), ..) => format!("agent {agent}"),
            (None, Some(key), Some(value)) => format!("{key}={value}"),
            (None, Some(key), None) => format!("each {key}"),
            (None, None, _) => "organisation".into(),
        })
    }

    /// Says how much is used of each limit.
    pub fn use_text(&self) -> String {
        let period = if self.period() == "month" { "this month" } else { "today" };
        let mut parts = Vec::new();
        if self.max_cost_micros.is_some() {
            parts.push(format!("{} of {} {period}", dollars(Some(self.cost_micros)), dollars(self.max_cost_micros)));
        }
        if let Some(limit) = self.max_total_tokens {
            parts.push(format!("{} of {} tokens {period}", number(self.total_tokens), number(limit)));
        }
        if let Some(limit) = self.max_live_runs {
            parts.push(format!("{} of {} live runs", number(self.live_runs), number(limit.into())));
        }
        parts.join(", ")
    }

    pub fn is_nearly_used(&self) -> bool {
        self.percent_used >= WARNING_PERCENT
    }
}
