//! The conversions of a run's events and of its streamed text.

use abide_proto::event::{CallName, Delta, Event, EventKind, TaskName};
use heck::ToSnakeCase;
use serde_json::{Map, Value};

use super::{Convert, Result, field};
use crate::{self as api, watch_run_response};

/// Converts the kinds of events, and names each as its member of the oneof is named.
macro_rules! event_kinds {
    ($($variant:ident $fields:tt),* $(,)?) => {
        oneof!(EventKind => event::Kind { $($variant $fields),* });

        fn type_of(kind: &EventKind) -> String {
            let variant = match kind {
                $(EventKind::$variant { .. } => stringify!($variant),)*
            };
            variant.to_snake_case()
        }
    };
}

event_kinds! {
    UserMessage {},
    Phase { phase, duration_ms },
    Started { model, tools },
    Warning { message },
    Progress { message },
    Retry { step, attempt, wait_ms, message },
    Notice {},
    AssistantMessage { step, calls, usage },
    Remark {},
    HarnessCall { kind, title, outcome },
    Call { call, source },
    ApprovalRequested { call, approval, source, message },
    ApprovalDecided { call, approval, decision, by, comment },
    ApprovalUpdated { wait, change, by, comment, progress },
    QuestionAsked { server, question, message },
    QuestionAnswered { server, question, action, by },
    Captured { call, operation },
    Result { call, outcome },
    OperationResolved { call, operation, happened, by },
    OperationAwaited { call, operation, cause },
    LateReply { call, operation },
    CommandEnded { command, status },
    Published { artifact },
    ChangesCaptured { change_set, files },
    ReviewDecided { decision, files, paths, by },
    ReviewConflict { paths },
    Reconciled { approved, restored },
    Pushed { url, branch, commit, left_out },
    TaskStarted { task },
    TaskSkipped { task },
    TaskCompleted { task, duration_ms, usage },
    TaskFailed { task, duration_ms, error },
    TaskRetrying { task, wait_ms },
    ChildStarted { run, name },
    ChildEnded { run, name, state },
    Signalled { event_type, by },
    Delivery { channel, recipient, outcome, reason },
    Steered { by },
    PeerMessage { from, id, hops },
    Compacted { messages, usage },
    ResultsCleared { results, tokens },
    Paused { by },
    Resumed { by },
    Recovered { by },
    Forked { run, step },
    CancelRequested { by },
    Ended { state, reason },
}

message!(CallName => api::CallName { step, index, server, tool });
message!(TaskName => api::TaskName { name, reference, kind, attempt });

impl Convert<api::Event> for Event {
    fn into_api(self) -> api::Event {
        api::Event {
            seq: self.seq,
            at: self.at.into_api(),
            r#type: type_of(&self.kind),
            text: self.text,
            arguments: self.arguments.into_api(),
            kind: self.kind.into_api(),
        }
    }

    fn from_api(event: api::Event) -> Result<Self> {
        Ok(Self {
            seq: event.seq,
            at: field("at", event.at)?,
            kind: match event.kind {
                None => return Err(api::UnknownApiValue::new(event.r#type)),
                kind => Convert::from_api(kind)?,
            },
            text: event.text,
            arguments: field("arguments", event.arguments)?,
        })
    }
}

standard_conversions!(Event => api::Event);

/// A workflow can raise any object. A member that is not standard, or has another type, goes among the extensions.
impl Convert<Option<api::TaskError>> for Value {
    fn into_api(self) -> Option<api::TaskError> {
        let mut error = api::TaskError::default();
        let Value::Object(members) = self else { return None };
        for (name, member) in members {
            match (name.as_str(), member) {
                ("type", Value::String(text)) => error.r#type = Some(text),
                ("title", Value::String(text)) => error.title = Some(text),
                ("detail", Value::String(text)) => error.detail = Some(text),
                ("instance", Value::String(text)) => error.instance = Some(text),
                ("status", status) if status.is_i64() => error.status = status.as_i64(),
                (_, member) => drop(error.extensions.insert(name, api::Json::from(&member))),
            }
        }
        Some(error)
    }

    fn from_api(error: Option<api::TaskError>) -> Result<Self> {
        let Some(error) = error else { return Ok(Value::Null) };
        let standard = [
            ("type", error.r#type.map(Value::from)),
            ("status", error.status.map(Value::from)),
            ("title", error.title.map(Value::from)),
            ("detail", error.detail.map(Value::from)),
            ("instance", error.instance.map(Value::from)),
        ];
        let mut members: Map<_, _> =
            standard.into_iter().filter_map(|(name, member)| Some((name.to_owned(), member?))).collect();
        for (name, member) in error.extensions {
            members.insert(name, member.try_into()?);
        }
        Ok(members.into())
    }
}

impl From<Delta> for watch_run_response::Delta {
    fn from(delta: Delta) -> Self {
        match delta {
            Delta::Text { step, text, offset } => Self { step, text, offset, reset: false },
            Delta::Reset { step } => Self { step, text: String::new(), offset: 0, reset: true },
        }
    }
}

impl From<watch_run_response::Delta> for Delta {
    fn from(delta: watch_run_response::Delta) -> Self {
        let watch_run_response::Delta { step, text, offset, reset } = delta;
        if reset { Self::Reset { step } } else { Self::Text { step, text, offset } }
    }
}
