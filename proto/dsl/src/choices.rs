//! Refuses a question whose outcomes lead to the same place.
//!
//! A refusal that abide does not recognise, such as `hold`, would otherwise go on like an approval.

use std::{cell::LazyCell, collections::BTreeMap};

use super::{
    Action, Callee, FlowDirective, NodeRange, Program, ValidationError,
    loops::Point,
    outcome_reads::{OutcomeUse, outcome_use},
    outcomes::Outcomes,
};

/// The outcomes of a `call: human`, and the pointer to them in the definition.
pub(super) struct Choice {
    pub outcomes: Outcomes,
    pub pointer: String,
}

/// Where a run goes on after a task.
#[derive(Clone, Copy, PartialEq)]
enum NextPlace {
    Task(u32),
    /// One branch or one pass of the task at this node ends.
    EndOfPart(u32),
    EndOfWorkflow,
}

type Parents = [Option<(u32, NodeRange)>];

impl Program {
    /// `choices` has the questions by their tasks' references.
    pub(super) fn choices_without_effect(&self, choices: &BTreeMap<String, Choice>) -> Vec<ValidationError> {
        let parents = self.parents();
        let is_last =
            |index: u32| self.next_place(index, self.nodes[index as usize].then, &parents) == NextPlace::EndOfWorkflow;
        let usage = LazyCell::new(|| outcome_use(self, is_last));
        let mut faults = Vec::new();
        for (node, index) in self.nodes.iter().zip(0..) {
            let Action::Call { callee: Callee::Human, routes, .. } = &node.action else { continue };
            let Some(Choice { outcomes, pointer }) = choices.get(&node.reference) else { continue };
            let onward = self.next_place(index, node.then, &parents);
            let going_on = outcomes.going_on(routes);
            // The first outcome that is not a refusal may go on without saying so, unless another one jumps to that task.
            let another_jumps_onward = routes.iter().any(|(name, flow)| {
                matches!(flow, FlowDirective::Goto(_))
                    && !outcomes.stops_the_workflow(name)
                    && self.next_place(index, *flow, &parents) == onward
            });
            let may_go_on =
                |name: &str| !another_jumps_onward && outcomes.approval().is_some_and(|first| first == name);
            let Some(&unclear) = going_on.iter().rfind(|name| !may_go_on(name)) else { continue };
            let mut alike = Vec::new();
            for (name, flow) in routes {
                if onward != NextPlace::EndOfWorkflow && self.next_place(index, *flow, &parents) == onward {
                    alike.push(name.as_str());
                }
            }
            alike.extend(&going_on);
            if alike.len() < 2 {
                continue;
            }
            let has_effect = match *usage {
                OutcomeUse::Unread => false,
                OutcomeUse::OnlyStored => !self.call_follows(index, &parents),
                OutcomeUse::HasEffect => true,
            };
            if !has_effect {
                let message = format!(
                    "the outcomes `{}` lead to the same place, so the person's choice has no effect; give each that \
                     must not go on a `then`, as in `{{name: {unclear}, then: end}}`, or test `.outcome` in a later \
                     `switch` or `if`",
                    alike.join("`, `")
                );
                faults.push(ValidationError::new(pointer, message));
            }
        }
        faults
    }

    fn next_place(&self, mut index: u32, mut flow: FlowDirective, parents: &Parents) -> NextPlace {
        loop {
            let (parent, onward) = match self.point_after_end(index, flow, parents[index as usize]) {
                None => return NextPlace::EndOfWorkflow,
                Some(Point::Starts(next)) => return NextPlace::Task(next),
                Some(Point::Ends(parent, onward)) => (parent, onward),
            };
            match &self.nodes[parent as usize].action {
                // An extension passes on the flow directive of its task.
                Action::Extended { task, .. } if task.has(index) => {}
                Action::Do(_) | Action::Try { .. } | Action::Function { .. } => flow = onward,
                _ => return NextPlace::EndOfPart(parent),
            }
            index = parent;
        }
    }

    /// Whether a call that does more than ask or validate can run after the task at this node.
    fn call_follows(&self, index: u32, parents: &Parents) -> bool {
        let mut pending = vec![Point::Ends(index, self.nodes[index as usize].then)];
        let mut has_started = vec![false; self.nodes.len()];
        while let Some(point) = pending.pop() {
            match point {
                Point::Starts(index) if has_started[index as usize] => {}
                Point::Starts(index) => {
                    if let Action::Call { callee, .. } = &self.nodes[index as usize].action
                        && !matches!(callee, Callee::Human | Callee::Validate)
                    {
                        return true;
                    }
                    has_started[index as usize] = true;
                    pending.extend(self.points_after_start(index));
                }
                Point::Ends(index, flow) => {
                    // Another pass or another stage of such a task may follow.
                    let action = &self.nodes[index as usize].action;
                    if matches!(action, Action::For(_) | Action::Listen(_) | Action::Extended { .. }) {
                        pending.push(Point::Starts(index));
                    }
                    pending.extend(self.point_after_end(index, flow, parents[index as usize]));
                }
            }
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use abide_documents::read;

    const PAY: &str = "pay: {call: http, with: {method: post, endpoint: 'https://shop.example', body: '${ .sum }'}}";

    fn is_refused(outcomes: &str, between: &str) -> bool {
        let ask = format!("ask: {{call: human, with: {{prompt: Pay, outcomes: {outcomes}}}}}");
        let text = format!("document: {{dsl: 1.0.0, name: a}}\ndo: [{ask}, {between} {PAY}]");
        let errors = format!("{:?}", read("a.yaml", text.as_bytes()).errors);
        assert!(errors == "[]" || errors.contains("lead to the same place"), "{errors}");
        errors != "[]"
    }

    #[test]
    fn an_outcome_without_a_then_may_not_land_where_another_does() {
        for outcomes in
            ["[{name: pay, then: pay}, hold]", "[hold, {name: pay, then: pay}]", "[{name: pay, then: continue}, hold]"]
        {
            assert!(is_refused(outcomes, ""), "{outcomes}");
        }
        for outcomes in
            ["[pay, {name: tip, then: continue}]", "[{name: pay, then: pay}, reject]", "[{name: a, then: end}, pay]"]
        {
            assert!(!is_refused(outcomes, ""), "{outcomes}");
        }
        assert!(!is_refused("[{name: pay, then: pay}, hold]", "held: {set: 1, then: end},"));
    }

    #[test]
    fn a_read_of_the_outcome_counts_where_it_can_have_an_effect() {
        let log = "log: {set: {decision: '${ .outcome }', sum: '${ .form_data.sum }'}},";
        let stop_if = |test: &str| format!("stop: {{switch: [held: {{when: '{test} == \"hold\"', then: end}}]}},");
        assert!(is_refused("[pay, hold]", log));
        assert!(is_refused("[pay, hold]", &format!("{log} {}", stop_if(".sum"))));
        for between in [
            stop_if(".outcome"),
            format!("{log} {}", stop_if(".decision")),
            format!(
                "{log} keep: {{set: 1, export: {{as: '{{kept: $input.decision}}'}}}}, {}",
                stop_if("$context.kept")
            ),
            format!("only: {{set: '${{ .outcome }}'}}, {}", stop_if(".")),
            "note: {set: {sum: '${ .outcome }'}},".to_owned(),
        ] {
            assert!(!is_refused("[pay, hold]", &between), "{between}");
        }
    }
}
