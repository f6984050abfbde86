//! What model calls have cost, and how much of each budget is used.

use std::collections::BTreeMap;

use abide_api::{BudgetStatus, GetSpendingRequest, GetSpendingResponse, ListBudgetsRequest, SpendingRow};
use abide_proto::wording::excerpt;
use axum::extract::Query;
use jiff::{Timestamp, ToSpan, civil::Date, tz::Offset};
use maud::{Markup, html};
use serde::Deserialize;

use crate::{
    Result,
    components::{self, Icon, dollars, number},
    filters,
    layout::Section,
    runs,
    user::User,
};

/// This many agents or models get a colour of their own, and the rest share one.
const COLOURS: usize = 5;
const CHART_HEIGHT: f64 = 200.0;
const DEFAULT_DAYS: u32 = 30;
const MAX_CHART_DAYS: usize = 366;
const ROWS_PER_PAGE: usize = 100;
const MAX_LABEL_CHARS: usize = 80;

/// The form sends its empty fields too, and those count as absent.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct CostQuery {
    /// The report ends with `until` and has this many days, unless `since` is given.
    days: Option<u32>,
    since: String,
    until: String,
    by: String,
    metadata: String,
    /// It counts from 0.
    page: usize,
}

impl CostQuery {
    fn by(&self) -> &str {
        if self.by.trim().is_empty() { "agent" } else { self.by.trim() }
    }

    fn days(&self) -> u32 {
        self.days.unwrap_or(DEFAULT_DAYS).clamp(1, MAX_CHART_DAYS as u32)
    }

    fn link(&self) -> String {
        let days = self.days.map(|days| days.to_string()).unwrap_or_default();
        let page = if self.page > 0 { self.page.to_string() } else { String::new() };
        let Self { since, until, by, metadata, .. } = self;
        let fields =
            [("days", &days), ("since", since), ("until", until), ("by", by), ("metadata", metadata), ("page", &page)];
        filters::link("/cost", fields)
    }

    /// Returns the address of the row's runs, if the list of runs has a filter for them.
    fn runs_link(&self, row: &SpendingRow) -> Option<String> {
        let mut filter = runs::Filter { metadata: self.metadata.clone(), ..Default::default() };
        match self.by() {
            "agent" => filter.agent = row.agent().into(),
            "model" => return None,
            "day" => {
                filter.since = row.day().into();
                filter.until = row.day().into();
            }
            key => filter.metadata = format!("{key}={}", row.value.as_ref()?),
        }
        Some(filter.link())
    }
}

pub async fn page(user: User, Query(query): Query<CostQuery>) -> Result<Markup> {
    let until = filters::day(&query.until)?.unwrap_or_else(|| Offset::UTC.to_datetime(Timestamp::now()).date());
    let since = filters::day(&query.since)?.unwrap_or(until.saturating_sub(i64::from(query.days() - 1).days()));
    let request = GetSpendingRequest {
        since: Some(since.to_string()),
        until: Some(until.to_string()),
        metadata: filters::metadata(&query.metadata)?,
        ..Default::default()
    };
    let api = user.api.clone();
    let fetch = |by: &[&str]| {
        let api = api.clone();
        let request = GetSpendingRequest { by: by.iter().map(|name| (*name).into()).collect(), ..request.clone() };
        abide_api::whole_report(request, move |request| {
            let mut api = api.clone();
            async move { api.get_spending(request).await }
        })
    };
    let by = query.by();
    let report = fetch(&[by]).await?;
    // Customers are too many to tell apart in a chart.
    let is_coloured = matches!(by, "agent" | "model");
    let daily = if is_coloured { fetch(&["day", by]).await? } else { fetch(&["day"]).await? };
    let budgets = abide_api::list_all!(api.list_budgets(ListBudgetsRequest::default()).budgets)?;

    let colour = |row: &SpendingRow| {
        let label = row.label(by);
        let place = report.rows.iter().take(COLOURS).position(|leader| leader.label(by) == label);
        if is_coloured { place.unwrap_or(COLOURS) } else { 0 }
    };
    let total = report.total.unwrap_or_default();
    let dates: Vec<Date> = since.series(1.day()).take_while(|day| *day <= until).take(MAX_CHART_DAYS + 1).collect();
    let tabs = [7, 30, 90].map(|days| {
        let own = CostQuery {
            days: Some(days),
            by: query.by.clone(),
            metadata: query.metadata.clone(),
            ..Default::default()
        };
        (format!("{days} days"), own.link(), days == query.days() && query.since.is_empty() && query.until.is_empty())
    });
    let body = html! {
        (components::heading("Cost", "What models have cost. A call counts on its day in UTC, under the agent that made it.", components::tabs("Periods", tabs)))
        (form(&query))
        div.stack #spent {
            @if report.rows.is_empty() {
                (components::empty(Icon::BARS, "Nothing was spent", html! { "No model was called from " (since) " to " (until) "." }))
            } @else {
                dl.totals {
                    @for (name, figure) in [("Cost", total.cost_text()), ("Runs", number(total.runs)), ("Tokens", number(total.tokens()))] {
                        div.panel { dt.muted { (name) } dd { (figure) } }
                    }
                }
                @if let Some(notice) = report.unpriced_notice() { p.notice { (notice) } }
                @if total.cost_micros() > 0 && dates.len() <= MAX_CHART_DAYS { (chart(&daily.rows, &dates, colour)) }
                (table(&query, &report, |row| is_coloured.then(|| colour(row))))
            }
            @if !budgets.is_empty() { (budgets_table(&budgets)) }
        }
    };
    user.page(Section::Cost, "Cost", body).await
}

fn form(query: &CostQuery) -> Markup {
    let fields = html! {
        @if let Some(days) = query.days { input type="hidden" name="days" value=(days); }
        label.field { span { "Group by" } input type="text" name="by" list="groupings" value=(query.by) placeholder="agent, or a key"; }
        datalist #groupings { @for name in ["agent", "model", "day", "end_user", "customer"] { option value=(name) {} } }
        (filters::text_field("Metadata", "metadata", &query.metadata, "customer=7"))
        (filters::day_fields(&query.since, &query.until))
    };
    filters::form("/cost", fields)
}

fn table(query: &CostQuery, report: &GetSpendingResponse, colour: impl Fn(&SpendingRow) -> Option<usize>) -> Markup {
    let pages: Vec<_> = report.rows.chunks(ROWS_PER_PAGE).collect();
    let page = query.page.min(pages.len() - 1);
    let link_to = |page| CostQuery { page, ..query.clone() }.link();
    let heading = match query.by() {
        "agent" => "Agent or workflow".into(),
        "model" => "Model".into(),
        "day" => "Day".into(),
        key => excerpt(key, MAX_LABEL_CHARS),
    };
    html! {
        table.list #spending {
            thead { tr { th { (heading) } th.figure { "Runs" } th.figure.wide { "Tokens" } th.figure.wide { "Without a price" } th.figure { "Cost" } } }
            tbody { @for row in pages[page] { tr {
                @let totals = row.totals.unwrap_or_default();
                @let label = excerpt(&row.label(query.by()), MAX_LABEL_CHARS);
                th scope="row" {
                    @if let Some(colour) = colour(row) { span.swatch.{ "colour-" (colour) } {} }
                    @if let Some(link) = query.runs_link(row) { a href=(link) { (label) } } @else { (label) }
                }
                td.figure { (number(totals.runs)) }
                td.figure.wide { (number(totals.tokens())) }
                td.figure.wide { (number(totals.unpriced_tokens)) }
                td.figure { (totals.cost_text()) }
            } } }
        }
        @if pages.len() > 1 {
            nav.pager #pager aria-label="Pages" {
                @if page > 0 { a.button href=(link_to(page - 1)) { "Previous" } }
                @if page + 1 < pages.len() { a.button href=(link_to(page + 1)) { "Next" } }
            }
        }
    }
}

fn budgets_table(budgets: &[BudgetStatus]) -> Markup {
    html! { table.list #budgets {
        thead { tr { th { "Budget" } th { "Limits" } th.figure { "Used" } } }
        tbody { @for budget in budgets { tr {
            th scope="row" { (excerpt(&budget.subject(), MAX_LABEL_CHARS)) }
            td.muted.wraps { (budget.use_text()) }
            td.figure { span.badge.(if budget.is_nearly_used() { "warn" } else { "still" }) { (budget.percent_used) "%" } }
        } } }
    } }
}

/// Widths are percentages, so that the chart fits any screen and its text keeps its size.
fn chart(rows: &[SpendingRow], dates: &[Date], colour: impl Fn(&SpendingRow) -> usize) -> Markup {
    let days = dates.len() as u32;
    let mut stacks = BTreeMap::<Date, [u64; COLOURS + 1]>::new();
    for row in rows {
        let Ok(day) = row.day().parse() else { continue };
        stacks.entry(day).or_default()[colour(row)] += row.totals.unwrap_or_default().cost_micros();
    }
    let top = round_up(stacks.values().map(|stack| stack.iter().sum()).max().unwrap_or_default());
    let y = |cost: u64| CHART_HEIGHT * (1.0 - cost as f64 / top as f64);
    let share = |slots: f64| format!("{:.3}%", slots * 100.0 / f64::from(days));
    let day = |date: &Date| date.strftime("%-d %b").to_string();
    html! { div.panel.chart {
        svg width="100%" height=(CHART_HEIGHT + 24.0) role="img" aria-label={ "Cost by day, up to " (dollars(Some(top))) } {
            @for cost in [0, top / 2, top] {
                line x1="0" x2="100%" y1=(y(cost)) y2=(y(cost)) {}
                text x="-8" y=(y(cost) + 4.0) text-anchor="end" { (dollars(Some(cost))) }
            }
            @for (slot, date) in (0..).map(f64::from).zip(dates) {
                @let stack = stacks.get(date).copied().unwrap_or_default();
                g {
                    title { (day(date)) ": " (dollars(Some(stack.iter().sum()))) }
                    @for (colour, cost) in stack.iter().enumerate().filter(|(_, cost)| **cost > 0) {
                        rect.{ "colour-" (colour) } x=(share(slot + 0.15)) width=(share(0.7)) y=(y(stack[..=colour].iter().sum())) height=(CHART_HEIGHT - y(*cost)) {}
                    }
                }
            }
            text x="0" y=(CHART_HEIGHT + 20.0) { (day(&dates[0])) }
            text x=(share(f64::from(days / 2) + 0.5)) y=(CHART_HEIGHT + 20.0) text-anchor="middle" { (day(&dates[dates.len() / 2])) }
            text x="100%" y=(CHART_HEIGHT + 20.0) text-anchor="end" { (day(&dates[dates.len() - 1])) }
        }
    } }
}

/// Rounds up to a round number whose half is also round.
fn round_up(micros: u64) -> u64 {
    let unit = 10_u64.pow(micros.max(100).ilog10());
    micros.max(1).div_ceil(2 * unit) * 2 * unit
}
