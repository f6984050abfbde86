//! What runs have cost, by day and by agent.

use std::collections::BTreeMap;

use abide_api::{GetSpendingRequest, from_json};
use abide_proto::{
    run::Spending,
    wording::{count, line},
};
use axum::extract::Query;
use jiff::{Timestamp, ToSpan, civil::Date, tz::Offset};
use maud::{Markup, html};
use serde::Deserialize;

use crate::{
    Result,
    components::{self, Icon, dollars, number},
    layout::Section,
    user::User,
};

/// This many agents get a colour of their own, and the rest share one.
const COLOURS: usize = 5;
const CHART_HEIGHT: f64 = 200.0;

#[derive(Deserialize)]
pub struct PeriodQuery {
    days: Option<u32>,
}

#[derive(Default)]
struct Totals {
    runs: u64,
    unpriced: u64,
    tokens: u64,
    cost: u64,
}

impl Totals {
    fn add(&mut self, spending: &Spending) {
        self.runs += spending.runs;
        self.unpriced += spending.unpriced;
        self.tokens += spending.input_tokens + spending.output_tokens;
        self.cost += spending.cost_micros;
    }

    fn dollars(&self) -> String {
        dollars(if self.unpriced < self.runs { Some(self.cost) } else { None })
    }
}

pub async fn page(mut user: User, Query(period): Query<PeriodQuery>) -> Result<Markup> {
    let days = period.days.unwrap_or(30).clamp(1, 366);
    let spendings = user.api.get_spending(GetSpendingRequest { days, ..Default::default() }).await?.into_inner();
    let spendings = spendings.spendings_json.into_iter().map(from_json).collect::<Result<Vec<Spending>, _>>()?;
    let mut all = Totals::default();
    let mut agents = BTreeMap::<&str, Totals>::new();
    for spending in &spendings {
        all.add(spending);
        agents.entry(&spending.agent).or_default().add(spending);
    }
    let mut agents = Vec::from_iter(agents);
    agents.sort_by_key(|(_, sum)| std::cmp::Reverse(sum.cost));
    let colour = |agent: &str| agents.iter().take(COLOURS).position(|(name, _)| *name == agent).unwrap_or(COLOURS);

    let tabs = [7, 30, 90].map(|own| (format!("{own} days"), format!("/cost?days={own}"), own == days));
    let body = html! {
        (components::heading("Cost", "What models have cost. A run and its children count on the day it began, in UTC.", components::tabs("Periods", tabs)))
        @if spendings.is_empty() {
            (components::empty(Icon::BARS, "Nothing was spent", html! { "No run has begun in the last " (count(days as usize, "day")) "." }))
        } @else {
            div.stack #spent {
                dl.totals {
                    @for (name, figure) in [("Cost", all.dollars()), ("Runs", number(all.runs)), ("Tokens", number(all.tokens))] {
                        div.panel { dt.muted { (name) } dd { (figure) } }
                    }
                }
                @if all.unpriced > 0 {
                    p.notice { "The cost leaves out " (count(all.unpriced as usize, "run")) " on a model whose price is not known. " code { "models.toml" } " can give it one." }
                }
                @if all.cost > 0 { (chart(&spendings, days, colour)) }
                table.list {
                    thead { tr { th { "Agent or workflow" } th.figure { "Runs" } th.figure.wide { "Tokens" } th.figure { "Cost" } } }
                    tbody { @for (agent, sum) in &agents { tr {
                        th scope="row" { span.swatch.{ "colour-" (colour(agent)) } {} (line(agent)) }
                        td.figure { (number(sum.runs)) } td.figure.wide { (number(sum.tokens)) } td.figure { (sum.dollars()) }
                    } } }
                }
            }
        }
    };
    user.page(Section::Cost, "Cost", body).await
}

/// Widths are percentages, so that the chart fits any screen and its text keeps its size.
fn chart(spendings: &[Spending], days: u32, colour: impl Fn(&str) -> usize) -> Markup {
    let today = Offset::UTC.to_datetime(Timestamp::now()).date();
    let dates: Vec<Date> = (0..days).rev().map(|ago| today.saturating_sub(i64::from(ago).days())).collect();
    let mut stacks = BTreeMap::<Date, [u64; COLOURS + 1]>::new();
    for spending in spendings {
        stacks.entry(spending.day).or_default()[colour(&spending.agent)] += spending.cost_micros;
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
            @for (slot, date) in (0..).map(f64::from).zip(&dates) {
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
            text x="100%" y=(CHART_HEIGHT + 20.0) text-anchor="end" { (day(&today)) }
        }
    } }
}

/// Rounds up to a round number whose half is also round.
fn round_up(micros: u64) -> u64 {
    let unit = 10_u64.pow(micros.max(100).ilog10());
    micros.max(1).div_ceil(2 * unit) * 2 * unit
}
