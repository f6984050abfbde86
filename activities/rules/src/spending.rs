//! Sums of usage, the periods for which they are kept, and the rows of a cost report.

use std::{
    collections::BTreeMap,
    ops::{AddAssign, Neg, RangeInclusive},
};

use abide_proto::{run::Usage, run_limits::Period};
use jiff::civil::Date;
use serde::{Deserialize, Serialize};

use crate::{run_limits::NO_USAGE, tags::metadata_key};

/// Nothing was spent earlier, and the number of a much earlier day could be taken for a month's.
const FIRST_DAY: Date = Date::constant(1970, 1, 1);

/// What requests to one model have used.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ModelUsage {
    /// `provider/name`. It is empty for usage that was stored without its model.
    pub model: String,
    pub usage: Usage,
}

impl ModelUsage {
    pub fn new(model: impl ToString, usage: Usage) -> Self {
        Self { model: model.to_string(), usage }
    }
}

pub fn total_usage(parts: &[ModelUsage]) -> Usage {
    parts.iter().fold(NO_USAGE, |total, part| total + part.usage)
}

/// Summed usage. Unlike in a [`Usage`], a call without a price does not hide the cost of the others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    /// The runs whose first model call is among the calls.
    pub runs: i64,
    pub input_tokens: i64,
    pub output_tokens: i64,
    pub cached_tokens: i64,
    /// The cost of the calls that have a price.
    pub cost_micros: i64,
    pub unpriced_tokens: i64,
    /// A harness may report no tokens, so only this tells whether `cost_micros` is the whole cost.
    pub unpriced_calls: i64,
}

impl From<Usage> for Totals {
    fn from(usage: Usage) -> Self {
        let mut totals = Self {
            input_tokens: usage.input_tokens as i64,
            output_tokens: usage.output_tokens as i64,
            cached_tokens: usage.cached_tokens as i64,
            ..Self::default()
        };
        match usage.cost_micros {
            Some(cost) => totals.cost_micros = cost as i64,
            None => {
                totals.unpriced_tokens = totals.input_tokens + totals.output_tokens;
                totals.unpriced_calls = 1;
            }
        }
        totals
    }
}

impl Totals {
    /// Returns none if no call has cost anything, except those without a price.
    pub fn known_cost_micros(self) -> Option<u64> {
        if self.unpriced_calls > 0 && self.cost_micros <= 0 {
            return None;
        }
        Some(self.cost_micros.max(0) as u64)
    }

    /// An estimate that is taken back on the day after it was charged can leave that day below zero.
    pub fn at_least_zero(self) -> Self {
        self.combine(self, |count, _| count.max(0))
    }

    fn combine(self, other: Self, each: fn(i64, i64) -> i64) -> Self {
        Self {
            runs: each(self.runs, other.runs),
            input_tokens: each(self.input_tokens, other.input_tokens),
            output_tokens: each(self.output_tokens, other.output_tokens),
            cached_tokens: each(self.cached_tokens, other.cached_tokens),
            cost_micros: each(self.cost_micros, other.cost_micros),
            unpriced_tokens: each(self.unpriced_tokens, other.unpriced_tokens),
            unpriced_calls: each(self.unpriced_calls, other.unpriced_calls),
        }
    }
}

impl AddAssign for Totals {
    fn add_assign(&mut self, more: Self) {
        *self = self.combine(more, i64::saturating_add);
    }
}

impl Neg for Totals {
    type Output = Self;

    fn neg(self) -> Self {
        Self::default().combine(self, i64::saturating_sub)
    }
}

/// Returns the number under which totals are stored: `20270104` for a day, and `202701` for its month.
pub fn period_number(period: Period, day: Date) -> i64 {
    let month = i64::from(day.year()) * 100 + i64::from(day.month());
    match period {
        Period::Day => month * 100 + i64::from(day.day()),
        Period::Month => month,
    }
}

/// Returns none for the number of a month.
pub fn day_of_period(number: i64) -> Option<Date> {
    if number < period_number(Period::Day, FIRST_DAY) {
        return None;
    }
    Date::new((number / 10_000) as i16, (number / 100 % 100) as i8, (number % 100) as i8).ok()
}

/// What a report has a row for each of.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Grouping {
    pub by_day: bool,
    pub by_agent: bool,
    pub by_model: bool,
    pub metadata_key: Option<String>,
}

impl Grouping {
    /// Each name is `day`, `agent`, `model`, or a key of metadata.
    pub fn parse(names: &[String]) -> Result<Self, String> {
        let mut grouping = Self::default();
        for name in names {
            match name.as_str() {
                "day" => grouping.by_day = true,
                "agent" => grouping.by_agent = true,
                "model" => grouping.by_model = true,
                "" => return Err("group by `agent`, `model`, `day`, `end_user` or a key of metadata".into()),
                // As a key that no session has, this would give a report that looks right and is not.
                _ if name.contains(',') && metadata_key(name) == name => {
                    return Err("each `by` takes one name, with no comma".into());
                }
                _ if grouping.metadata_key.is_some() => {
                    return Err("a report can be grouped by only one key of metadata".into());
                }
                key => grouping.metadata_key = Some(metadata_key(key).into()),
            }
        }
        Ok(grouping)
    }

    /// Returns ranges of period numbers that cover the days exactly once, with whole months wherever those will do.
    pub fn periods(&self, days: &RangeInclusive<Date>, today: Date) -> Vec<RangeInclusive<i64>> {
        let first = FIRST_DAY.max(*days.start());
        let last = *days.end();
        let first_day = period_number(Period::Day, first);
        let last_day = period_number(Period::Day, last);
        let mut first_month = period_number(Period::Month, first);
        let mut last_month = period_number(Period::Month, last);
        let begins_with_month = first.day() == 1;
        let ends_with_month = last >= today || last == last.last_of_month();
        let is_part_of_one_month = first_month == last_month && !(begins_with_month && ends_with_month);
        if self.by_day || is_part_of_one_month || last < first {
            return vec![first_day..=last_day];
        }
        let mut ranges = Vec::new();
        if !begins_with_month {
            ranges.push(first_day..=first_month * 100 + 31);
            first_month += 1;
        }
        if !ends_with_month {
            ranges.push(last_month * 100 + 1..=last_day);
            last_month -= 1;
        }
        ranges.push(first_month..=last_month);
        ranges
    }
}

/// The value that the runs of a report's row have for its key of metadata.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum MetadataValue {
    Known(String),
    /// The customer has been forgotten.
    Erased,
    #[default]
    Absent,
}

/// What tells the rows of a report apart. Whatever it is not grouped by has its default.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RowKey {
    pub day: Option<Date>,
    pub value: MetadataValue,
    pub agent: String,
    /// `agent` or `workflow`.
    pub kind: String,
    pub model: String,
}

pub type Rows = BTreeMap<RowKey, Totals>;

/// Adds rows for the usage of runs that lack the key of metadata, so that the rows add up to `whole`.
pub fn add_remainder(rows: &mut Rows, mut whole: Rows) {
    for (key, totals) in rows.iter() {
        let RowKey { day, agent, kind, model, .. } = key;
        let (agent, kind, model) = (agent.clone(), kind.clone(), model.clone());
        *whole.entry(RowKey { day: *day, value: MetadataValue::Absent, agent, kind, model }).or_default() += -*totals;
    }
    for (key, remainder) in whole {
        if remainder.at_least_zero() != Totals::default() {
            rows.insert(key, remainder);
        }
    }
}

/// Splits what an earlier release stored of one run into what has a price and what has none.
///
/// Such a release dropped a run's whole cost at its first call without a price. `calls` are those that its log has.
pub fn recover_totals(own: Usage, calls: &[Usage]) -> Totals {
    let mut totals = Totals::from(own);
    if own.cost_micros.is_some() {
        return totals;
    }
    for call in calls {
        if let Some(cost) = call.cost_micros {
            totals.cost_micros += cost as i64;
            totals.unpriced_tokens -= (call.input_tokens + call.output_tokens) as i64;
        }
    }
    // Otherwise it was a child's call that had no price.
    let has_unpriced_call = totals.unpriced_tokens > 0 || calls.iter().any(|call| call.cost_micros.is_none());
    totals.unpriced_calls = has_unpriced_call.into();
    totals.at_least_zero()
}

#[cfg(test)]
mod tests {
    use jiff::{ToSpan, civil::date};

    use super::*;

    fn usage(input_tokens: u64, cost_micros: Option<u64>) -> Usage {
        Usage { input_tokens, cost_micros, ..Usage::default() }
    }

    #[test]
    fn a_list_of_names_is_not_taken_for_a_key() {
        assert!(Grouping::parse(&["model,day".into()]).is_err());
        assert_eq!(Grouping::parse(&["metadata.a,b".into()]).unwrap().metadata_key.unwrap(), "a,b");
    }

    #[test]
    fn the_periods_of_a_report_cover_each_of_its_days_once() {
        let today = date(2027, 2, 10);
        let days: Vec<Date> = date(2026, 11, 28).series(1.day()).take_while(|day| *day <= today).collect();
        for first in &days {
            for last in &days {
                let ranges = Grouping::default().periods(&(*first..=*last), today);
                for day in &days {
                    let numbers = [Period::Day, Period::Month].map(|period| period_number(period, *day));
                    let times = ranges.iter().filter(|range| numbers.iter().any(|it| range.contains(it))).count();
                    assert_eq!(times, usize::from(first <= day && day <= last), "{day} in {first} to {last}");
                }
            }
        }
        assert_eq!(Grouping::default().periods(&(date(2027, 2, 1)..=today), today), [202702..=202702]);
        assert_eq!([20270210, 202702].map(day_of_period), [Some(today), None]);
    }

    #[test]
    fn a_call_without_a_price_is_neither_free_nor_hides_other_costs() {
        let mut totals = Totals::from(usage(50, None));
        totals += usage(0, Some(0)).into();
        assert_eq!(totals.known_cost_micros(), None);
        totals += usage(10, Some(1_330_000)).into();
        assert_eq!((totals.known_cost_micros(), totals.unpriced_tokens), (Some(1_330_000), 50));
    }

    #[test]
    fn a_dropped_cost_is_recovered_from_the_log() {
        let mixed = recover_totals(usage(30, None), &[usage(10, Some(7)), usage(20, None)]);
        assert_eq!((mixed.cost_micros, mixed.unpriced_tokens, mixed.unpriced_calls), (7, 20, 1));
        let with_unpriced_child = recover_totals(usage(10, None), &[usage(10, Some(7))]);
        assert_eq!(with_unpriced_child, usage(10, Some(7)).into());
    }
}
