//! Writes the events that turn the messages that a client has into the reply as it stands.
//!
//! Events can only add. To take text back, or to fill in what the client has missed, a snapshot replaces its messages.

use std::collections::HashMap;

use abide_proto::{id::RunId, json::items, run::RunState};
use serde_json::{Value, json};

use super::messages;
use crate::{
    ids,
    reply::{Call, Reply, SteeringMessage},
};

const PROTOCOL_VERSION: &str = "1.0";

/// The ids that the client has chosen for its request.
pub struct RunIds {
    pub thread: String,
    pub run: String,
}

impl RunIds {
    /// Returns the events for a thread that has no message yet.
    pub fn empty_run(&self) -> [Value; 2] {
        [self.started(), self.finished(json!({"type": "success"}))]
    }

    fn started(&self) -> Value {
        json!({"type": "RUN_STARTED", "threadId": self.thread, "runId": self.run, "protocolVersion": PROTOCOL_VERSION})
    }

    fn finished(&self, outcome: Value) -> Value {
        json!({"type": "RUN_FINISHED", "threadId": self.thread, "runId": self.run, "outcome": outcome})
    }
}

pub fn run_error(code: &str, message: &str) -> Value {
    json!({"type": "RUN_ERROR", "code": code, "message": message})
}

/// Whether the client has the conversation before the reply.
#[derive(PartialEq)]
enum EarlierMessages {
    Current,
    Missing,
    /// An earlier reply has not ended, and will have when this one begins.
    StillChanging,
}

/// Keeps track of the client's messages of one reply.
pub struct EventWriter {
    ids: RunIds,
    earlier: EarlierMessages,
    /// The text of each message and the arguments of each call, by their ids.
    shown: HashMap<String, String>,
    /// The message that has begun, and has not ended.
    open_message: Option<String>,
    /// How many steps have been sent with all their text.
    finished_steps: usize,
    status: Value,
    has_finished: bool,
    events: Vec<Value>,
}

impl EventWriter {
    pub fn new(ids: RunIds) -> Self {
        Self {
            ids,
            earlier: EarlierMessages::Current,
            shown: HashMap::new(),
            open_message: None,
            finished_steps: 0,
            status: Value::Null,
            has_finished: false,
            events: Vec::new(),
        }
    }

    pub fn behind_another_reply(ids: RunIds) -> Self {
        Self { earlier: EarlierMessages::StillChanging, ..Self::new(ids) }
    }

    pub fn continuing(ids: RunIds, run: RunId, messages: &[Value]) -> Self {
        let mut writer = Self::new(ids);
        writer.note_shown(run, messages);
        if writer.shown.is_empty() {
            writer.earlier = EarlierMessages::Missing;
        }
        writer
    }

    pub fn run_started(&self) -> Value {
        self.ids.started()
    }

    pub fn has_finished(&self) -> bool {
        self.has_finished
    }

    pub fn needs_snapshot(&self, reply: &Reply) -> bool {
        let has_void_text = |place| {
            let shown = self.shown.get(&messages::id_of_step(reply.run, place));
            shown.is_some_and(|shown| !reply.text_at(place).starts_with(shown.as_str()))
        };
        match self.earlier {
            EarlierMessages::Missing => true,
            EarlierMessages::StillChanging => {
                !reply.steps.is_empty() || !reply.draft.is_empty() || reply.state.is_final()
            }
            EarlierMessages::Current => (self.finished_steps..=reply.steps.len()).any(has_void_text),
        }
    }

    pub fn write_snapshot(&mut self, earlier: &[Reply], reply: &Reply) {
        self.end_message();
        let messages: Vec<_> = earlier.iter().chain([reply]).flat_map(messages::of_reply).collect();
        self.earlier = EarlierMessages::Current;
        self.shown.clear();
        self.note_shown(reply.run, &messages);
        // A client keeps the messages that it knows in their places, and appends the others. It knows the user's
        // messages under ids of its own, so they would come last if its list were not emptied first.
        self.events.push(json!({"type": "MESSAGES_SNAPSHOT", "messages": []}));
        self.events.push(json!({"type": "MESSAGES_SNAPSHOT", "messages": messages}));
    }

    /// Call [`Self::write_snapshot`] first if [`Self::needs_snapshot`] says so.
    pub fn write(&mut self, reply: &Reply) -> Vec<Value> {
        let status = reply.status();
        if status != self.status {
            self.events.push(json!({"type": "CUSTOM", "name": "abide.status", "value": status}));
            self.status = status;
        }
        for (place, step) in reply.steps.iter().enumerate() {
            let id = messages::id_of_step(reply.run, place);
            if place >= self.finished_steps {
                self.write_text(&id, &step.text);
                self.end_message();
                self.finished_steps = place + 1;
            }
            step.calls.iter().for_each(|call| self.write_call(&id, call));
            step.calls.iter().for_each(|call| self.write_result(call));
            step.steering.iter().for_each(|message| self.write_steering(message));
        }
        self.write_text(&messages::id_of_step(reply.run, reply.steps.len()), &reply.draft);
        self.write_end(reply);
        std::mem::take(&mut self.events)
    }

    fn note_shown(&mut self, run: RunId, messages: &[Value]) {
        let mut note = |id: &Value, text: &Value| {
            if let Some(id) = id.as_str().filter(|id| ids::run_of(id) == Some(run)) {
                self.shown.insert(id.into(), text.as_str().unwrap_or_default().into());
            }
        };
        for message in messages {
            note(&message["id"], &message["content"]);
            items(&message["toolCalls"]).for_each(|call| note(&call["id"], &call["function"]["arguments"]));
        }
    }

    fn write_text(&mut self, id: &str, text: &str) {
        let shown = self.shown.get(id).map_or("", String::as_str);
        let Some(more) = text.strip_prefix(shown).filter(|more| !more.is_empty()) else { return };
        if self.open_message.as_deref() != Some(id) {
            self.end_message();
            self.events.push(json!({"type": "TEXT_MESSAGE_START", "messageId": id, "role": "assistant"}));
            self.open_message = Some(id.into());
        }
        self.events.push(json!({"type": "TEXT_MESSAGE_CONTENT", "messageId": id, "delta": more}));
        *self.shown.entry(id.into()).or_default() += more;
    }

    fn end_message(&mut self) {
        if let Some(id) = self.open_message.take() {
            self.events.push(json!({"type": "TEXT_MESSAGE_END", "messageId": id}));
        }
    }

    /// A call that begins again has its arguments replaced, which shows a person's edit.
    fn write_call(&mut self, message: &str, call: &Call) {
        let arguments = call.arguments.to_string();
        if self.shown.get(&call.id) == Some(&arguments) {
            return;
        }
        let id = &call.id;
        self.events.extend([
            json!({"type": "TOOL_CALL_START", "toolCallId": id, "toolCallName": call.tool, "parentMessageId": message}),
            json!({"type": "TOOL_CALL_ARGS", "toolCallId": id, "delta": arguments}),
            json!({"type": "TOOL_CALL_END", "toolCallId": id}),
        ]);
        self.shown.insert(id.clone(), arguments);
    }

    fn write_result(&mut self, call: &Call) {
        let id = messages::id_of_result(call);
        if self.shown.contains_key(&id) {
            return;
        }
        let Some(message) = messages::of_result(call) else { return };
        self.events.push(json!({
            "type": "TOOL_CALL_RESULT",
            "messageId": id,
            "toolCallId": call.id,
            "content": message["content"],
            "metadata": message["metadata"],
        }));
        self.shown.insert(id, String::new());
    }

    fn write_steering(&mut self, SteeringMessage { id, text }: &SteeringMessage) {
        if self.shown.insert(id.clone(), String::new()).is_none() {
            self.events.extend([
                json!({"type": "TEXT_MESSAGE_START", "messageId": id, "role": "user"}),
                json!({"type": "TEXT_MESSAGE_CONTENT", "messageId": id, "delta": text}),
                json!({"type": "TEXT_MESSAGE_END", "messageId": id}),
            ]);
        }
    }

    /// The stream ends with the run, or when the caller has to respond.
    fn write_end(&mut self, reply: &Reply) {
        let end = match reply.state {
            RunState::Completed => {
                let mut end = self.ids.finished(json!({"type": "success"}));
                if let Some(output) = reply.structured_output.as_ref().filter(|output| !output.is_null()) {
                    end["result"] = output.clone();
                }
                end
            }
            RunState::Cancelled => self.ids.finished(json!({"type": "cancelled"})),
            RunState::Failed | RunState::Terminated => {
                let (code, message) = reply.error();
                run_error(&code, &message)
            }
            _ => match messages::interrupts(reply) {
                interrupts if interrupts.is_empty() => return,
                interrupts => self.ids.finished(json!({"type": "interrupt", "interrupts": interrupts})),
            },
        };
        self.end_message();
        self.events.push(end);
        self.has_finished = true;
    }
}
