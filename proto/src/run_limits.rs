//! The rules that stop a run which would never end: its budget, and the detection of loops.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString};

use crate::run::Usage;

/// A calendar day or month, in UTC.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Display, EnumString, schemars::JsonSchema,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Period {
    #[default]
    Day,
    Month,
}

/// The most that all runs of one end user may spend in a period, as a token of theirs sets it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SpendingCap {
    pub period: Period,
    pub max_cost_micros: Option<u64>,
    pub max_total_tokens: Option<u64>,
}

impl SpendingCap {
    pub fn fault(self) -> Option<&'static str> {
        match (self.max_cost_micros, self.max_total_tokens) {
            (None, None) => Some("a budget needs a limit on cost or on tokens"),
            (Some(0), _) | (_, Some(0)) => Some("a budget's limit must be above zero; leave it out to have none"),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Budget {
    pub cost_micros: Option<u64>,
    pub tokens: Option<u64>,
}

/// What a limit wants done about a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LimitLevel {
    Fine,
    Warn,
    Stop,
}

impl Budget {
    /// The warning begins at 80% of a limit.
    pub fn level(self, usage: Usage) -> LimitLevel {
        let level = |used: u64, limit: Option<u64>| match limit {
            Some(limit) if used >= limit => LimitLevel::Stop,
            Some(limit) if used >= limit - limit / 5 => LimitLevel::Warn,
            _ => LimitLevel::Fine,
        };
        level(usage.cost_micros.unwrap_or(0), self.cost_micros)
            .max(level(usage.input_tokens + usage.output_tokens, self.tokens))
    }
}

const LONGEST_CYCLE: usize = 4;
pub const WARN_AT_CYCLES: usize = 5;
pub const STOP_AT_CYCLES: usize = 10;
/// How many rounds [`looping`] needs to see.
pub const LOOP_WINDOW: usize = LONGEST_CYCLE * STOP_AT_CYCLES;

/// Detects rounds that repeat, and warns once for each loop. A round is its calls and results. The newest is last.
pub fn detect_loop<Round: PartialEq>(rounds: &[Round]) -> LimitLevel {
    let level = |cycle: usize| {
        let repeated = rounds.iter().rev().zip(rounds.iter().rev().skip(cycle)).take_while(|(a, b)| a == b).count();
        (repeated >= cycle * (WARN_AT_CYCLES - 1)).then_some(match repeated + cycle {
            length if length >= cycle * STOP_AT_CYCLES => LimitLevel::Stop,
            length if length == cycle * WARN_AT_CYCLES => LimitLevel::Warn,
            _ => LimitLevel::Fine,
        })
    };
    (1..=LONGEST_CYCLE).find_map(level).unwrap_or(LimitLevel::Fine)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cycle_of_up_to_four_is_warned_of_once_and_then_stopped() {
        for cycle in 1..=5 {
            let rounds: Vec<_> = [9].into_iter().chain((0..cycle).cycle().take(50)).collect();
            let at = |level| (0..50).filter(|count| detect_loop(&rounds[..=*count]) == level).collect::<Vec<_>>();
            let expected = if cycle <= 4 { (vec![5 * cycle], Some(10 * cycle)) } else { (vec![], None) };
            assert_eq!((at(LimitLevel::Warn), at(LimitLevel::Stop).first().copied()), expected);
        }
    }

    #[test]
    fn either_limit_counts() {
        let budget = Budget { cost_micros: Some(100), tokens: Some(1000) };
        let level = |cost, tokens| {
            budget.level(Usage { input_tokens: tokens, output_tokens: 1, cost_micros: Some(cost), ..Usage::default() })
        };
        assert_eq!(
            [level(79, 798), level(80, 0), level(0, 799), level(100, 0), level(0, 999)],
            [LimitLevel::Fine, LimitLevel::Warn, LimitLevel::Warn, LimitLevel::Stop, LimitLevel::Stop]
        );
    }
}
