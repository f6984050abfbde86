//! Plays a run's events into a reply, for the tests of both protocols.

use abide_proto::{
    event::Delta,
    id::{ApprovalId, RunId},
    question::{Question, Request},
    run::{Approval, PolicySource, Run, RunKind, RunState, Usage, Waiting},
};
use serde_json::{Value, json};

use crate::reply::Reply;

pub fn uuid(number: u32) -> String {
    format!("00000000-0000-4000-8000-{number:012}")
}

pub fn run_id() -> RunId {
    uuid(999).parse().unwrap()
}

pub fn approval(number: u32) -> Approval {
    Approval {
        id: uuid(number).parse().unwrap(),
        run: run_id(),
        agent: "support".into(),
        path: "support".into(),
        server: "shop".into(),
        tool: "charge".into(),
        arguments: json!({"n": 1}),
        source: PolicySource::Pinned,
        message: "Charge order 1".into(),
        asked_at: Default::default(),
        progress: None,
        for_staff: false,
    }
}

pub fn question(number: u32, request: Request) -> Question {
    Question {
        id: uuid(number).parse().unwrap(),
        run: run_id(),
        agent: "support".into(),
        path: "support".into(),
        server: "shop".into(),
        request,
        asked_at: Default::default(),
        progress: None,
        for_staff: false,
    }
}

/// Returns the `type` of each chunk or event.
pub fn types(written: &[Value]) -> String {
    let types: Vec<_> = written.iter().map(|item| item["type"].as_str().unwrap()).collect();
    types.join(" ")
}

pub struct Script {
    pub reply: Reply,
    pub output: Option<Value>,
    seq: u64,
}

impl Script {
    pub fn new() -> Self {
        Self::responding_to(&[])
    }

    pub fn responding_to(waits: &[u32]) -> Self {
        let responded = waits.iter().map(|number| uuid(*number).parse::<ApprovalId>().unwrap().into()).collect();
        let mut script = Self { reply: Reply::new(run_id(), responded), output: None, seq: 0 };
        script.logs(json!({"type": "user_message", "text": "go"})).is(RunState::Running, Waiting::default());
        script
    }

    pub fn logs(&mut self, mut event: Value) -> &mut Self {
        self.seq += 1;
        event["seq"] = self.seq.into();
        event["at"] = "2026-01-01T00:00:00Z".into();
        self.reply.apply_event(serde_json::from_str(&event.to_string()).unwrap());
        self
    }

    pub fn streams(&mut self, step: u32, offset: u32, text: &str) -> &mut Self {
        self.reply.apply_delta(Delta::Text { step, text: text.into(), offset });
        self
    }

    pub fn says(&mut self, step: u32, text: &str) -> &mut Self {
        self.logs(
            json!({"type": "assistant_message", "step": step, "calls": 0, "usage": Usage::default(), "text": text}),
        )
    }

    pub fn calls(&mut self, step: u32, index: u32) -> &mut Self {
        self.logs(json!({"type": "call", "call": call(step, index), "arguments": {"n": 1}}))
    }

    pub fn returns(&mut self, step: u32, index: u32, outcome: &str) -> &mut Self {
        self.logs(json!({"type": "result", "call": call(step, index), "outcome": outcome, "text": "a result"}))
    }

    pub fn asks(&mut self, step: u32, index: u32, approval: Approval) -> &mut Self {
        self.logs(json!({
            "type": "approval_requested",
            "call": call(step, index),
            "approval": approval.id,
            "source": "pinned",
            "message": "",
        }));
        let for_staff = approval.for_staff;
        self.is(RunState::Waiting, Waiting { approvals: vec![approval], for_staff, ..Waiting::default() })
    }

    pub fn logs_decision(&mut self, step: u32, index: u32, approval: u32, decision: &str) -> &mut Self {
        self.logs(json!({
            "type": "approval_decided",
            "call": call(step, index),
            "approval": uuid(approval),
            "decision": decision,
            "by": "ann",
        }))
    }

    pub fn ends(&mut self, state: RunState) -> &mut Self {
        self.is(state, Waiting::default())
    }

    pub fn is(&mut self, state: RunState, waiting: Waiting) -> &mut Self {
        self.reply.apply_run(Run {
            id: run_id(),
            session: uuid(998).parse().unwrap(),
            org: "default".into(),
            agent: "support".into(),
            kind: RunKind::Agent,
            parent: None,
            model: None,
            state,
            output: self.output.clone(),
            artifacts: Vec::new(),
            reason: None,
            usage: Usage::default(),
            last_request: None,
            cache_warning: None,
            waiting,
            stuck: None,
            created_at: Default::default(),
            ended_at: None,
        });
        self
    }
}

fn call(step: u32, index: u32) -> Value {
    json!({"step": step, "index": index, "server": "shop", "tool": "charge"})
}
