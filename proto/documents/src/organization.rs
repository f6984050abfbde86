//! `kind: Organization`: the settings that hold for all of an organisation's runs.

use abide_dsl::ValidationError;
use abide_proto::{
    names::slugify,
    run_limits::{Budget, Period},
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::fields::is_default;

/// Every model call reads the budgets that cover it.
const MAX_BUDGETS: usize = 200;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct OrganizationSpec {
    /// A run has to keep to every budget that covers it.
    #[serde(skip_serializing_if = "is_default")]
    pub budgets: Vec<BudgetSpec>,
    /// How long a session is kept after its last run has ended, such as `30d`. By default it is kept for good.
    #[serde(skip_serializing_if = "is_default")]
    pub retention: Option<String>,
}

/// Limits that many runs share. With neither `agent` nor `for_each`, those are all runs of the organisation.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct BudgetSpec {
    /// The agent or workflow whose runs it covers, with the runs that those start.
    #[serde(skip_serializing_if = "is_default")]
    pub agent: Option<String>,
    /// A key of sessions' metadata, or `end_user`. Each of its values has the limits to itself.
    #[serde(skip_serializing_if = "is_default")]
    pub for_each: Option<String>,
    /// The calendar day or month, in UTC, for which cost and tokens are counted.
    #[serde(skip_serializing_if = "is_default")]
    pub period: Option<Period>,
    #[serde(skip_serializing_if = "is_default")]
    pub max_cost_usd: Option<f64>,
    /// Input and output tokens together.
    #[serde(skip_serializing_if = "is_default")]
    pub max_total_tokens: Option<u64>,
    /// The most runs that may be live at once, not counting their children.
    #[serde(skip_serializing_if = "is_default")]
    pub max_live_runs: Option<u32>,
}

impl OrganizationSpec {
    /// Returns None if `retention` is absent or invalid. A bare number is invalid, since whoever means days must not get seconds.
    pub fn parsed_retention(&self) -> Option<std::time::Duration> {
        let text = self.retention.as_ref().filter(|text| text.trim().parse::<f64>().is_err())?;
        abide_dsl::duration::of_text(text).filter(|retention| retention.as_secs() > 0)
    }

    /// Whether these settings would remove a session that the earlier ones keep.
    pub fn keeps_less_than(&self, earlier: &Self) -> bool {
        self.parsed_retention().is_some_and(|own| earlier.parsed_retention().is_none_or(|earlier| own < earlier))
    }

    pub(super) fn check(&self) -> Vec<ValidationError> {
        let mut faults = Vec::new();
        if self.retention.is_some() && self.parsed_retention().is_none() {
            faults.push(ValidationError::new("/retention", "give a time with its unit, such as `30d`"));
        }
        if self.budgets.len() > MAX_BUDGETS {
            faults.push(ValidationError::new("/budgets", format!("there may be at most {MAX_BUDGETS} budgets")));
        }
        for (index, budget) in self.budgets.iter().enumerate() {
            if let Some(fault) = budget.fault() {
                faults.push(ValidationError::new(format!("/budgets/{index}"), fault));
            }
        }
        faults
    }
}

impl BudgetSpec {
    pub fn limit(&self) -> Budget {
        let cost_micros = self.max_cost_usd.map(|dollars| ((dollars * 1e6).round() as u64).max(1));
        Budget { cost_micros, tokens: self.max_total_tokens }
    }

    fn fault(&self) -> Option<&'static str> {
        let limits_spending = self.max_cost_usd.is_some() || self.max_total_tokens.is_some();
        if self.agent.is_some() && self.for_each.is_some() {
            return Some("a budget takes `agent` or `for_each`, and not both");
        }
        if self.agent.as_ref().is_some_and(|name| slugify(name).is_empty()) {
            return Some("`agent` must be the name of an agent or a workflow");
        }
        if self.for_each.as_ref().is_some_and(String::is_empty) {
            return Some("`for_each` must be a key of sessions' metadata, or `end_user`");
        }
        if !limits_spending && self.max_live_runs.is_none() {
            return Some("a budget needs `max_cost_usd`, `max_total_tokens` or `max_live_runs`");
        }
        if limits_spending && self.period.is_none() {
            return Some("a limit on cost or tokens needs `period: day` or `period: month`");
        }
        // In an agent's own limits zero means none, so it would be read in two ways here.
        if self.max_cost_usd.is_some_and(|dollars| dollars <= 0.0)
            || self.max_total_tokens == Some(0)
            || self.max_live_runs == Some(0)
        {
            return Some("a limit must be above zero; leave it out to have none");
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn retention_needs_a_unit_and_is_compared_as_a_time() {
        let keeping =
            |retention: Option<&str>| OrganizationSpec { retention: retention.map(Into::into), ..Default::default() };
        assert_eq!(keeping(Some("30")).check().len(), 1);
        assert!(keeping(Some("30d")).keeps_less_than(&keeping(None)));
        assert!(keeping(Some("36h")).keeps_less_than(&keeping(Some("2d"))));
        assert!(!keeping(Some("48h")).keeps_less_than(&keeping(Some("2d"))));
        assert!(!keeping(None).keeps_less_than(&keeping(Some("2d"))));
    }

    #[test]
    fn a_budget_that_limits_nothing_or_is_ambiguous_is_refused() {
        let fault = |budget| serde_json::from_value::<BudgetSpec>(budget).unwrap().fault().unwrap_or_default();
        assert_eq!(fault(json!({"for_each": "customer", "period": "month", "max_cost_usd": 0.5})), "");
        assert_eq!(fault(json!({"max_live_runs": 3})), "");
        assert!(fault(json!({"period": "day"})).contains("needs `max_cost_usd`"));
        assert!(fault(json!({"max_total_tokens": 5})).contains("needs `period"));
        assert!(fault(json!({"period": "day", "max_cost_usd": -1})).contains("above zero"));
        assert!(fault(json!({"agent": "a", "for_each": "b", "max_live_runs": 1})).contains("not both"));
    }
}
