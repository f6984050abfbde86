//! The guards around a model call: what the model is warned of, and what stops the run.

use abide_contract::{ModelStep, RemainingRounds};
use abide_proto::{
    failure::{Code, Failure},
    guard,
    guard::{Budget, GuardLevel, STOP_AT_CYCLES, WARN_AT_CYCLES},
    run::Usage,
    wording::dollars,
};
use abide_store::StepInputs;

use abide_tools::builtin::describe_state;

pub(crate) const NOTHING: Usage = Usage { input_tokens: 0, output_tokens: 0, cost_micros: Some(0) };

pub(crate) struct Notices {
    lines: Vec<String>,
    pub warns_of_budget: bool,
}

impl Notices {
    pub fn text(&self) -> Option<String> {
        (!self.lines.is_empty()).then(|| format!("[abide] {}", self.lines.join(" ")))
    }
}

pub(crate) fn before(step: ModelStep, outlook: &StepInputs) -> Result<Notices, Failure> {
    if let Some(spent) = spent_budget(&outlook.budgets, NOTHING) {
        return Err(spent);
    }
    let mut lines = Vec::from_iter(match step.rounds {
        RemainingRounds::Enough => None,
        RemainingRounds::Few { left } => {
            Some(format!("Rounds of tool calls left in this run: {left}. Plan to finish within them."))
        }
        RemainingRounds::Spent => {
            Some("This run has no rounds of tool calls left. Answer now, with what you have.".into())
        }
    });
    match guard::detect_loop(&outlook.rounds) {
        GuardLevel::Fine => {}
        GuardLevel::Warn => lines.push(format!(
            "You have made the same calls with the same results {WARN_AT_CYCLES} times. Do something else, or answer: at {STOP_AT_CYCLES} the run is stopped."
        )),
        GuardLevel::Stop => {
            return Err(Code::LoopDetected.because(format!(
                "the model made the same calls with the same results {STOP_AT_CYCLES} times; continue the session with a message that tells it what to do"
            )));
        }
    }
    let warns_of_budget = !outlook.budget_warned
        && outlook.budgets.iter().any(|(budget, usage)| budget.level(*usage) == GuardLevel::Warn);
    lines.extend(warns_of_budget.then(|| "This run has used 80% of its budget. Finish soon.".into()));
    lines.extend(outlook.commands.iter().map(|command| {
        let hint = if command.output.is_some() { "; command_read has its output" } else { "" };
        format!("{}{hint}.", describe_state(&command.id, command.state))
    }));
    Ok(Notices { lines, warns_of_budget })
}

/// One budget covers a run and all of its descendants. `more` has not been charged yet.
pub(crate) fn spent_budget(budgets: &[(Budget, Usage)], more: Usage) -> Option<Failure> {
    let mut totals = budgets.iter().map(|(budget, usage)| (budget, *usage + more));
    let (_, usage) = totals.find(|(budget, usage)| budget.level(*usage) == GuardLevel::Stop)?;
    let cost = usage.cost_micros.map(|micros| format!(" and {}", dollars(Some(micros)))).unwrap_or_default();
    Some(Code::BudgetExceeded.because(format!(
        "the run has used its budget, with {} tokens{cost}; continue the session with another message, or raise \
         `max_cost_usd` or `max_total_tokens` and recover it",
        usage.input_tokens + usage.output_tokens
    )))
}
