//! Budgets that many runs share: when they warn, and when they stop a run.

use abide_documents::BudgetSpec;
use abide_proto::{
    failure::{Code, Failure},
    names::slugify,
    run::Usage,
    run_limits::{Budget, LimitLevel, Period},
    wording::{dollars, number},
};

use crate::tags::{Tag, metadata_key};

/// A limit on what the runs with one tag spend, and how much of it they have used in the current period.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SharedBudget {
    pub tag: Tag,
    pub period: Period,
    pub limit: Budget,
    /// Its cost is that of the calls that have a price.
    pub spent: Usage,
    /// Whether an end user's token has set it, and not the organisation's document.
    pub is_from_token: bool,
}

/// The shared budgets that cover one run.
#[derive(Clone, Debug, Default)]
pub struct SharedBudgets {
    pub budgets: Vec<SharedBudget>,
    /// Whether the run's log has a warning of one of them.
    pub was_warned: bool,
}

/// Returns the tag that a budget covers. With `for_each` its value is empty, and stands for any.
pub fn covered_tag(spec: &BudgetSpec) -> Tag {
    match (&spec.agent, &spec.for_each) {
        (Some(agent), _) => Tag::agent(&slugify(agent)),
        (None, Some(key)) => Tag::metadata(metadata_key(key), ""),
        (None, None) => Tag::organization(),
    }
}

impl SharedBudgets {
    /// Fails if a model may not be called. `more` has been spent, and not been charged yet.
    pub fn require_room(&self, more: Usage) -> Result<(), Failure> {
        let Some((budget, spent)) = self.first_to_reach(LimitLevel::Stop, more) else { return Ok(()) };
        let remedy = if budget.is_from_token {
            "continue the session with a token that has a higher one"
        } else {
            "raise the budget in the Organization document and recover it"
        };
        Err(Code::BudgetExceeded.because(format!(
            "{} has used up its budget ({}); recover the run once the {} is over in UTC, or {remedy}",
            budget.tag,
            budget.describe(spent),
            budget.period
        )))
    }

    /// `more` has been spent, and not been charged yet. The warning is for people, since a model can do nothing about it.
    pub fn warning(&self, more: Usage) -> Option<String> {
        if self.was_warned {
            return None;
        }
        let (budget, spent) = self.first_to_reach(LimitLevel::Warn, more)?;
        Some(format!("{} has used 80% or more of its budget ({})", budget.tag, budget.describe(spent)))
    }

    /// Also returns what has been spent under that budget, with `more`.
    fn first_to_reach(&self, level: LimitLevel, more: Usage) -> Option<(&SharedBudget, Usage)> {
        let more = Usage { cost_micros: Some(more.cost_micros.unwrap_or(0)), ..more };
        let mut totals = self.budgets.iter().map(|budget| (budget, budget.spent + more));
        totals.find(|(budget, spent)| budget.limit.level(*spent) >= level)
    }

    pub fn limits_cost(&self) -> bool {
        self.budgets.iter().any(|budget| budget.limit.cost_micros.is_some())
    }
}

impl SharedBudget {
    fn describe(&self, spent: Usage) -> String {
        let mut parts = Vec::new();
        if self.limit.cost_micros.is_some() {
            parts.push(format!("{} of {}", dollars(spent.cost_micros), dollars(self.limit.cost_micros)));
        }
        if let Some(limit) = self.limit.tokens {
            parts.push(format!("{} of {} tokens", number(spent.input_tokens + spent.output_tokens), number(limit)));
        }
        format!("{} a {}", parts.join(" and "), self.period)
    }
}

/// `live_runs` counts the run that is about to begin.
pub fn require_room_for_run(tag: &Tag, live_runs: i64, max_live_runs: i64) -> Result<(), String> {
    if live_runs <= max_live_runs {
        return Ok(());
    }
    Err(format!(
        "{tag} has as many live runs as its budget allows ({max_live_runs}); try again when one has ended, or raise \
         `max_live_runs` in the Organization document"
    ))
}

/// How near the runs with one tag are to the limits of one of an organisation's budgets.
#[derive(Clone, Debug, PartialEq)]
pub struct BudgetStatus {
    pub spec: BudgetSpec,
    pub tag: Tag,
    pub spent: Usage,
    pub live_runs: u64,
}

impl BudgetStatus {
    /// Returns how much is used of the limit that is nearest, rounded down.
    pub fn percent_used(&self) -> u64 {
        let limit = self.spec.limit();
        let pairs = [
            (self.spent.cost_micros.unwrap_or(0), limit.cost_micros),
            (self.spent.input_tokens + self.spent.output_tokens, limit.tokens),
            (self.live_runs, self.spec.max_live_runs.map(u64::from)),
        ];
        let percents = pairs.into_iter().filter_map(|(used, limit)| used.saturating_mul(100).checked_div(limit?));
        percents.max().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::run_limits::NO_USAGE;

    #[test]
    fn a_shared_budget_warns_once_from_80_percent_and_stops_at_its_limit() {
        let cost = |micros| Usage { cost_micros: Some(micros), ..NO_USAGE };
        let having_spent = |micros| SharedBudgets {
            budgets: vec![SharedBudget {
                tag: Tag::metadata("customer", "7"),
                period: Period::Month,
                limit: Budget { cost_micros: Some(1_000_000), tokens: None },
                spent: cost(micros),
                is_from_token: false,
            }],
            was_warned: false,
        };
        assert_eq!(having_spent(700_000).warning(cost(99_999)), None);
        let warning = having_spent(700_000).warning(cost(100_000)).unwrap();
        assert_eq!(warning, "customer=7 has used 80% or more of its budget ($0.80 of $1.00 a month)");
        assert!(having_spent(800_000).warning(Usage::default()).is_some());
        assert_eq!(SharedBudgets { was_warned: true, ..having_spent(900_000) }.warning(NO_USAGE), None);
        assert_eq!(having_spent(999_999).require_room(NO_USAGE), Ok(()));
        assert_eq!(having_spent(999_999).require_room(cost(1)).unwrap_err().code, Code::BudgetExceeded);
    }
}
