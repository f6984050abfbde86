//! Folds a run's events, state and streamed text into one turn of a conversation. Both protocols show this.

use std::collections::HashSet;

use abide_proto::{
    event::{CallName, Delta, Event, EventKind},
    failure::Failure,
    id::{ApprovalId, RunId, WaitId},
    question::Question,
    run::{Approval, CallOutcome, Decision, Run, RunState, Waiting},
    tool::model_facing_name,
};
use serde_json::{Value, json};

use crate::ids;

/// The user's message, and what the agent has done about it so far.
pub struct Reply {
    pub run: RunId,
    pub user_message: Option<String>,
    /// Steps come only from stored events, so each has the same place in every stream.
    pub steps: Vec<Step>,
    /// The streamed text of the step that comes next. It is void if that model call is made again.
    pub draft: String,
    pub state: RunState,
    pub failure: Option<Failure>,
    /// An answer that follows the agent's schema.
    pub structured_output: Option<Value>,
    /// What the run and its children wait for. For a queued run, it is what the run ahead of it waits for.
    waiting: Waiting,
    /// The approvals and questions that this request has responded to. They can still wait for other people.
    responded: HashSet<WaitId>,
    /// The approvals and questions that the log has closed. The log can be ahead of `waiting`.
    closed: HashSet<WaitId>,
    last_model_call: u32,
}

#[derive(Default)]
pub struct Step {
    pub text: String,
    pub calls: Vec<Call>,
    /// What people have said to the run after this step.
    pub steering: Vec<SteeringMessage>,
}

pub struct SteeringMessage {
    pub id: String,
    pub text: String,
}

pub struct Call {
    pub id: String,
    pub tool: String,
    /// It is an empty object if the caller may not see the arguments.
    pub arguments: Value,
    /// The latest approval that the call has needed.
    pub approval: Option<CallApproval>,
    pub result: Option<CallResult>,
}

pub struct CallApproval {
    pub id: ApprovalId,
    pub decision: Option<Decision>,
}

pub struct CallResult {
    pub outcome: CallOutcome,
    pub text: String,
}

impl CallResult {
    /// Returns the text, or else the outcome's name if the caller may not see the text.
    pub fn text_or_outcome(&self) -> String {
        if self.text.is_empty() { self.outcome.to_string() } else { self.text.clone() }
    }
}

impl Reply {
    pub fn new(run: RunId, responded: HashSet<WaitId>) -> Self {
        Self {
            run,
            user_message: None,
            steps: Vec::new(),
            draft: String::new(),
            state: RunState::Pending,
            failure: None,
            structured_output: None,
            waiting: Waiting::default(),
            responded,
            closed: HashSet::new(),
            last_model_call: 0,
        }
    }

    pub fn apply_event(&mut self, event: Event) {
        let text = event.text.unwrap_or_default();
        match event.kind {
            EventKind::UserMessage => self.user_message = Some(text),
            EventKind::AssistantMessage { step, .. } => {
                self.last_model_call = step;
                self.end_draft(text);
            }
            EventKind::Remark => self.end_draft(text),
            EventKind::Steered { .. } => {
                let id = ids::of_part(self.run, format_args!("steering-{}", event.seq));
                self.last_step().steering.push(SteeringMessage { id, text });
            }
            EventKind::HarnessCall { kind, title, outcome } => {
                let call = Call {
                    id: ids::of_part(self.run, format_args!("harness-call-{}", event.seq)),
                    tool: kind.to_string(),
                    arguments: json!({"title": title}),
                    approval: None,
                    result: Some(CallResult { outcome, text }),
                };
                self.steps.push(Step { calls: vec![call], ..Step::default() });
            }
            EventKind::Call { call, .. } => {
                let call = Call {
                    id: self.id_of(&call),
                    tool: model_facing_name(&call.server, &call.tool),
                    arguments: event.arguments.unwrap_or_else(|| json!({})),
                    approval: None,
                    result: None,
                };
                self.last_step().calls.push(call);
            }
            EventKind::ApprovalRequested { call, approval, .. } => {
                self.set_approval(&call, CallApproval { id: approval, decision: None }, event.arguments);
            }
            EventKind::ApprovalDecided { call, approval, decision, .. } => {
                self.closed.insert(approval.into());
                self.set_approval(&call, CallApproval { id: approval, decision: Some(decision) }, event.arguments);
            }
            EventKind::QuestionAnswered { question, .. } => {
                self.closed.insert(question.into());
            }
            EventKind::Result { call, outcome } => {
                if let Some(call) = self.find_call(&call) {
                    call.result = Some(CallResult { outcome, text });
                }
            }
            _ => {}
        }
    }

    /// Only text without a gap is kept. A piece that does not fit is dropped, since the stored step will have it.
    pub fn apply_delta(&mut self, delta: Delta) {
        match delta {
            Delta::Text { step, .. } | Delta::Reset { step } if step <= self.last_model_call => {}
            Delta::Reset { .. } => self.draft.clear(),
            Delta::Text { text, offset: 0, .. } => self.draft = text,
            Delta::Text { text, offset, .. } if offset as usize == self.draft.len() => self.draft += &text,
            Delta::Text { .. } => {}
        }
    }

    pub fn apply_run(&mut self, run: Run) {
        self.state = run.state;
        self.failure = run.reason;
        match run.output {
            // A workflow has no model's text, so its output is the reply.
            Some(Value::String(text)) if self.steps.iter().all(|step| step.text.is_empty()) => self.end_draft(text),
            Some(Value::String(_)) | None => {}
            output => self.structured_output = output,
        }
        self.waiting = run.waiting;
        if self.state.is_final() {
            self.draft.clear();
            self.waiting = Waiting::default();
        }
    }

    /// Returns the text at this place, which is the draft's just after the last step.
    pub fn text_at(&self, place: usize) -> &str {
        match self.steps.get(place) {
            Some(step) => &step.text,
            None if place == self.steps.len() => &self.draft,
            None => "",
        }
    }

    pub fn calls(&self) -> impl Iterator<Item = &Call> {
        self.steps.iter().flat_map(|step| &step.calls)
    }

    /// Returns the call that an approval is for. There is none if it is another run's, or is hidden from the caller.
    pub fn call_of(&self, approval: ApprovalId) -> Option<&Call> {
        self.calls().find(|call| call.approval.as_ref().is_some_and(|own| own.id == approval))
    }

    pub fn approvals_for_caller(&self) -> impl Iterator<Item = &Approval> {
        self.waiting.approvals.iter().filter(|approval| !approval.for_staff && self.is_unanswered(approval.id.into()))
    }

    pub fn questions_for_caller(&self) -> impl Iterator<Item = &Question> {
        self.waiting.questions.iter().filter(|question| !question.for_staff && self.is_unanswered(question.id.into()))
    }

    pub fn has_responded_to(&self, wait: WaitId) -> bool {
        self.responded.contains(&wait)
    }

    /// Whether the run waits for something that is not the caller's to settle.
    pub fn waits_for_staff(&self) -> bool {
        let Waiting { approvals, questions, reviews, operations, for_staff } = &self.waiting;
        if *for_staff || !reviews.is_empty() || !operations.is_empty() {
            return true;
        }
        let approvals = approvals.iter().map(|approval| WaitId::from(approval.id));
        // A login stays open after the caller's response, but nobody else can complete it.
        let questions = questions.iter().filter(|question| question.login_user().is_none());
        let mut waits = approvals.chain(questions.map(|question| question.id.into()));
        waits.any(|wait| self.responded.contains(&wait) && !self.closed.contains(&wait))
    }

    /// Returns what both protocols tell a client of the run itself.
    pub fn status(&self) -> Value {
        json!({"run": self.run, "state": self.state, "waitsForStaff": self.waits_for_staff()})
    }

    /// Returns the code and the message of a run that has failed or was terminated.
    pub fn error(&self) -> (String, String) {
        match &self.failure {
            Some(failure) => (failure.code.to_string(), failure.message.clone()),
            None => (self.state.to_string().to_uppercase(), format!("the run has ended as {}", self.state)),
        }
    }

    fn is_unanswered(&self, wait: WaitId) -> bool {
        !self.closed.contains(&wait) && !self.responded.contains(&wait)
    }

    fn end_draft(&mut self, text: String) {
        self.draft.clear();
        self.steps.push(Step { text, ..Step::default() });
    }

    fn last_step(&mut self) -> &mut Step {
        if self.steps.is_empty() {
            self.steps.push(Step::default());
        }
        self.steps.last_mut().expect("there is a step")
    }

    fn id_of(&self, call: &CallName) -> String {
        ids::of_part(self.run, format_args!("call-{}-{}", call.step, call.index))
    }

    fn find_call(&mut self, name: &CallName) -> Option<&mut Call> {
        let id = self.id_of(name);
        self.steps.iter_mut().rev().flat_map(|step| &mut step.calls).find(|call| call.id == id)
    }

    fn set_approval(&mut self, name: &CallName, approval: CallApproval, edited_arguments: Option<Value>) {
        let Some(call) = self.find_call(name) else { return };
        call.approval = Some(approval);
        if let Some(arguments) = edited_arguments {
            call.arguments = arguments;
        }
    }
}

#[cfg(test)]
mod tests {
    use abide_proto::run::RunState;

    use crate::fixtures::{Script, approval};

    #[test]
    fn an_output_of_text_is_shown_once_whether_or_not_a_model_has_said_it() {
        let (mut workflow, mut agent) = (Script::new(), Script::new());
        agent.says(1, "Done");
        for script in [&mut workflow, &mut agent] {
            script.output = Some("Done".into());
            let steps = &script.ends(RunState::Completed).reply.steps;
            assert_eq!((steps.len(), steps[0].text.as_str()), (1, "Done"));
        }
    }

    #[test]
    fn a_draft_has_no_gap_and_no_text_of_an_earlier_attempt() {
        let mut script = Script::new();
        assert_eq!(script.streams(1, 6, "late").reply.draft, "");
        assert_eq!(script.streams(1, 0, "Hé").streams(1, 3, "llo").streams(1, 9, "gap").reply.draft, "Héllo");
        assert_eq!(script.streams(1, 0, "Again").reply.draft, "Again");
        assert_eq!(script.says(1, "Again!").streams(1, 0, "Again").reply.draft, "");
    }

    #[test]
    fn an_approval_that_the_log_has_closed_is_not_asked_again() {
        let mut script = Script::new();
        script.says(1, "").calls(1, 0).asks(1, 0, approval(1));
        assert_eq!(script.reply.approvals_for_caller().count(), 1);
        script.logs_decision(1, 0, 1, "approved");
        assert_eq!(script.reply.approvals_for_caller().count(), 0);
        assert!(!script.reply.waits_for_staff());
    }

    #[test]
    fn an_approval_that_outlasts_the_callers_own_decision_waits_for_staff() {
        let mut script = Script::responding_to(&[1]);
        script.says(1, "").calls(1, 0).asks(1, 0, approval(1));
        assert_eq!(script.reply.approvals_for_caller().count(), 0);
        assert!(script.reply.waits_for_staff());
    }
}
