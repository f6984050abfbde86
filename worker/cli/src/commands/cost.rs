//! `abide cost` and `abide budgets`.

use abide_api::{
    BudgetStatus, GetSpendingRequest, GetSpendingResponse, ListBudgetsRequest, SpendingRow, SpendingTotals,
};
use abide_proto::wording::number;
use anyhow::Result;
use clap::{Args, ValueEnum};
use jiff::{SignedDuration, Timestamp, tz::TimeZone};
use serde_json::{Value, json};

use crate::{
    exit::Exit,
    globals::Globals,
    output,
    output::{excerpt, line},
    spreadsheet, time_span,
    values::metadata_pairs,
};

const MAX_LABEL_CHARS: usize = 60;
/// A spreadsheet keeps this many digits of a number.
const EXACT_DIGITS: usize = 15;

#[derive(Args)]
pub struct CostArgs {
    /// What to have a row for each of: agent, model, day, end_user or a key of metadata; several with commas
    #[arg(long, value_name = "WHAT", value_delimiter = ',', default_value = "agent")]
    by: Vec<String>,
    /// The first day, in UTC, such as 2027-01-31, 2027-01 or 7d; by default the month's first
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
    /// The last day; by default today
    #[arg(long, value_name = "TIME")]
    until: Option<String>,
    /// Only the calls that this agent or workflow has made itself
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// Only runs whose session has this metadata
    #[arg(long, value_name = "KEY=VALUE")]
    metadata: Option<String>,
    /// How to print the report
    #[arg(long, value_enum, default_value = "table")]
    format: Format,
    /// The same as --format csv
    #[arg(long, conflicts_with_all = ["format", "json"])]
    csv: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Table,
    Json,
    Csv,
}

pub async fn cost(globals: &Globals, args: CostArgs) -> Result<Exit> {
    let report = fetch_report(globals, &args).await?;
    if args.csv || args.format == Format::Csv {
        print_csv(&args.by, &report)?;
    } else if globals.json || args.format == Format::Json {
        output::json(&json!({
            "since": report.since,
            "until": report.until,
            "rows": report.rows.iter().map(|row| row_json(&args.by, row)).collect::<Value>(),
            "total": totals_json(report.total.unwrap_or_default()),
            "unpriced_models": report.unpriced_models,
        }));
        return Ok(Exit::Done);
    } else if report.rows.is_empty() {
        output::note(format_args!("Nothing was spent from {} to {}.", report.since, report.until));
    } else {
        output::note(format_args!("From {} to {}, in UTC.", report.since, report.until));
        print_table(&args.by, &report);
    }
    if let Some(notice) = report.unpriced_notice() {
        output::note(notice);
    }
    Ok(Exit::Done)
}

async fn fetch_report(globals: &Globals, args: &CostArgs) -> Result<GetSpendingResponse> {
    let now = Timestamp::now().to_zoned_datetime(TimeZone::UTC);
    let day = |time: Timestamp| TimeZone::UTC.to_datetime(time).date().to_string();
    let mut request = GetSpendingRequest {
        org: globals.org.clone(),
        by: args.by.clone(),
        agent: args.agent.clone(),
        metadata: metadata_pairs(args.metadata.as_slice())?,
        ..Default::default()
    };
    if let Some(since) = &args.since {
        request.since = Some(day(time_span::read("--since", since, &now)?.start));
    }
    if let Some(until) = &args.until {
        let end = time_span::read("--until", until, &now)?.end;
        request.until = Some(day(end.checked_sub(SignedDuration::from_millis(1))?));
    }
    let api = globals.api().await?;
    let fetch_page = |request| {
        let mut api = api.clone();
        async move { api.get_spending(request).await }
    };
    Ok(abide_api::whole_report(request, fetch_page).await?)
}

fn print_table(by: &[String], report: &GetSpendingResponse) {
    let figures = |totals: SpendingTotals| {
        let counts = [totals.runs, totals.input_tokens, totals.output_tokens, totals.unpriced_tokens];
        counts.map(number).into_iter().chain([totals.cost_text()])
    };
    let mut header: Vec<_> = by.iter().map(|name| line(name).to_uppercase()).collect();
    header.extend(["RUNS", "TOKENS IN", "TOKENS OUT", "UNPRICED", "COST"].map(String::from));
    let rows = report.rows.iter().map(|row| {
        let labels = by.iter().map(|name| excerpt(&row.label(name), MAX_LABEL_CHARS));
        labels.chain(figures(row.totals.unwrap_or_default())).collect()
    });
    let mut total = vec![String::new(); by.len()];
    total[0] = "total".into();
    total.extend(figures(report.total.unwrap_or_default()));
    output::grid(header, rows.chain([total]));
}

fn print_csv(by: &[String], report: &GetSpendingResponse) -> Result<()> {
    let figures =
        ["runs", "input_tokens", "output_tokens", "cached_tokens", "unpriced_tokens", "cost_usd", "is_cost_complete"];
    let header = by.iter().map(String::as_str).chain(figures);
    spreadsheet::print_row(header.map(|name| spreadsheet::cell(&name.into())))?;
    for row in &report.rows {
        let SpendingTotals {
            runs,
            input_tokens,
            output_tokens,
            cached_tokens,
            unpriced_tokens,
            cost_micros,
            is_cost_complete,
        } = row.totals.unwrap_or_default();
        let mut cells: Vec<_> = by.iter().map(|name| label_cell(row, name)).collect();
        cells
            .extend([runs, input_tokens, output_tokens, cached_tokens, unpriced_tokens].map(|count| count.to_string()));
        cells
            .push(cost_micros.map_or("unknown".into(), |cost| format!("{}.{:06}", cost / 1_000_000, cost % 1_000_000)));
        cells.push(is_cost_complete.to_string());
        spreadsheet::print_row(cells.into_iter())?;
    }
    Ok(())
}

fn label_cell(row: &SpendingRow, by: &str) -> String {
    let label = row.label(by);
    let is_value = !matches!(by, "day" | "agent" | "model") && row.value.is_some();
    if is_value { value_cell(label) } else { spreadsheet::cell(&label.into()) }
}

/// A spreadsheet reads `1-2` as a date, `50%` as a number, and so on. It shows an id such as `7` as it is written.
///
/// A value in parentheses could be taken for the row `(none)` or `(erased)`.
fn value_cell(value: String) -> String {
    if value.len() <= EXACT_DIGITS && value.parse::<u64>().is_ok_and(|id| id.to_string() == value) {
        return value;
    }
    let lower_case = value.trim().to_lowercase();
    let mut words = lower_case.split(|character: char| !character.is_alphabetic()).filter(|word| !word.is_empty());
    let is_number_or_time = value.contains(char::is_numeric) && words.all(is_word_of_time);
    if is_number_or_time || matches!(lower_case.as_str(), "true" | "false") || value.starts_with('(') {
        return format!("'{value}");
    }
    spreadsheet::cell(&value.into())
}

fn is_word_of_time(word: &str) -> bool {
    const MONTHS: &str = "january february march april may june july august september october november december";
    matches!(word, "am" | "pm") || (word.len() >= 3 && MONTHS.split(' ').any(|month| month.starts_with(word)))
}

fn row_json(by: &[String], row: &SpendingRow) -> Value {
    let mut shown = totals_json(row.totals.unwrap_or_default());
    for name in by {
        match name.as_str() {
            "day" => shown["day"] = json!(row.day),
            "model" => shown["model"] = json!(row.model),
            "agent" => {
                shown["agent"] = json!(row.agent);
                shown["kind"] = json!(row.kind);
            }
            _ => {
                shown["value"] = json!(row.value);
                shown["is_erased"] = json!(row.is_erased);
            }
        }
    }
    shown
}

fn totals_json(totals: SpendingTotals) -> Value {
    json!({
        "runs": totals.runs,
        "input_tokens": totals.input_tokens,
        "output_tokens": totals.output_tokens,
        "cached_tokens": totals.cached_tokens,
        "cost_micros": totals.cost_micros,
        "unpriced_tokens": totals.unpriced_tokens,
        "is_cost_complete": totals.is_cost_complete,
    })
}

pub async fn budgets(globals: &Globals) -> Result<Exit> {
    let api = globals.api().await?;
    let request = ListBudgetsRequest { org: globals.org.clone(), ..Default::default() };
    let budgets: Vec<BudgetStatus> = abide_api::list_all!(api.list_budgets(request).budgets)?;
    if globals.json {
        output::json(&budgets.iter().map(budget_json).collect::<Value>());
    } else if budgets.is_empty() {
        output::note("There are no budgets. A document with `kind: Organization` sets them.");
    } else {
        let row = |budget: &BudgetStatus| [budget.subject(), format!("{}%", budget.percent_used), budget.use_text()];
        output::table(["BUDGET", "USED", "LIMITS"], budgets.iter().map(row));
    }
    Ok(Exit::Done)
}

fn budget_json(budget: &BudgetStatus) -> Value {
    json!({
        "agent": budget.agent,
        "for_each": budget.for_each,
        "value": budget.value,
        "period": budget.period,
        "max_cost_micros": budget.max_cost_micros,
        "max_total_tokens": budget.max_total_tokens,
        "max_live_runs": budget.max_live_runs,
        "cost_micros": budget.cost_micros,
        "total_tokens": budget.total_tokens,
        "live_runs": budget.live_runs,
        "percent_used": budget.percent_used,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_neither_run_nor_changed_nor_taken_for_another_row() {
        let numbers = ["007", "+7", "1234567890123456", "1e5", "1,000", "50%", "$5"];
        let others = ["=cmd()", "@a", "1-2", "12:30 pm", "MAR-1", "TRUE", "(none)", "'7"];
        for value in numbers.into_iter().chain(others) {
            assert_eq!(value_cell(value.into()), format!("'{value}"));
        }
        for value in ["7", "acme", "cus_7", "may", ""] {
            assert_eq!(value_cell(value.into()), value);
        }
        let row = SpendingRow { day: Some("2027-01-04".into()), ..Default::default() };
        assert_eq!([label_cell(&row, "day"), label_cell(&row, "customer")], ["2027-01-04", "(none)"]);
    }
}
