//! Writes the chunks that turn the message that a client has into the reply as it stands.

use std::collections::BTreeMap;

use abide_proto::{
    id::{ApprovalId, RunId},
    question::Request,
    run::RunState,
};
use serde_json::{Value, json};

use super::parts;
use crate::{ids, reply::Reply};

/// Keeps track of the client's message.
#[derive(Default)]
pub struct ChunkWriter {
    /// How many steps the message has begun.
    steps: usize,
    /// The text of its last step.
    text: ShownText,
    /// Its calls, questions and steering messages, by their ids.
    parts: BTreeMap<String, ShownPart>,
    /// It is none until the stream has begun.
    metadata: Option<Value>,
    has_finished: bool,
    chunks: Vec<Value>,
}

#[derive(Default)]
enum ShownText {
    #[default]
    None,
    Streaming(String),
    Done,
    /// An earlier stream has left it unfinished, and a later one cannot add to it.
    BrokenOff,
}

struct ShownPart {
    /// How many steps the message had when the part was added.
    step: usize,
    part: Value,
}

pub fn error(message: &str) -> Value {
    json!({"type": "error", "errorText": message})
}

impl ChunkWriter {
    /// After a decision or an answer, the client adds the new stream to the message that it has.
    pub fn continuing(parts: &[Value]) -> Self {
        let mut writer = Self::default();
        for part in parts {
            match part["type"].as_str() {
                Some("step-start") => {
                    writer.steps += 1;
                    writer.text = ShownText::None;
                }
                Some("text") if part["state"] == "streaming" => writer.text = ShownText::BrokenOff,
                Some("text") => writer.text = ShownText::Done,
                _ => {
                    if let Some(id) = id_of(part) {
                        writer.parts.insert(id.into(), ShownPart { step: writer.steps, part: part.clone() });
                    }
                }
            }
        }
        writer
    }

    pub fn has_finished(&self) -> bool {
        self.has_finished
    }

    pub fn write(&mut self, reply: &Reply) -> Vec<Value> {
        self.write_metadata(reply);
        if self.last_step_is_void(reply) {
            self.reset_step();
        }
        let places = reply.steps.len() + usize::from(!reply.draft.is_empty());
        for place in 0..places {
            if place == self.steps {
                self.begin_step();
            }
            if place + 1 == self.steps {
                self.write_text(reply, place);
            }
            if let Some(step) = reply.steps.get(place) {
                parts::after_text(reply, step).into_iter().for_each(|part| self.write_part(part));
            }
        }
        let outside_steps = parts::outside_steps(reply);
        self.close_parts_that_no_longer_wait(reply, &outside_steps);
        outside_steps.into_iter().for_each(|part| self.write_part(part));
        self.write_end(reply);
        std::mem::take(&mut self.chunks)
    }

    fn write_metadata(&mut self, reply: &Reply) {
        let metadata = parts::metadata(reply);
        match &self.metadata {
            Some(shown) if *shown == metadata => return,
            Some(_) => self.chunks.push(json!({"type": "message-metadata", "messageMetadata": metadata})),
            None => {
                let id = ids::of_reply(reply.run);
                self.chunks.push(json!({"type": "start", "messageId": id, "messageMetadata": metadata}));
            }
        }
        self.metadata = Some(metadata);
    }

    /// Whether the last step has text of an attempt that broke, or a call that `parts::after_text` now leaves out.
    fn last_step_is_void(&self, reply: &Reply) -> bool {
        let Some(place) = self.steps.checked_sub(1) else { return false };
        let has_void_text = match &self.text {
            ShownText::Streaming(shown) => !reply.text_at(place).starts_with(shown.as_str()),
            ShownText::BrokenOff => true,
            ShownText::None | ShownText::Done => false,
        };
        let Some(step) = reply.steps.get(place) else { return has_void_text };
        if reply.approvals_for_caller().next().is_none() {
            return has_void_text;
        }
        let kept = parts::after_text(reply, step);
        let is_left_out = |id: &str| self.parts.contains_key(id) && kept.iter().all(|part| id_of(part) != Some(id));
        has_void_text || step.calls.iter().any(|call| is_left_out(&call.id))
    }

    fn reset_step(&mut self) {
        self.chunks.push(json!({"type": "reset-step"}));
        self.text = ShownText::None;
        self.parts.retain(|_, shown| shown.step != self.steps);
    }

    fn begin_step(&mut self) {
        if self.steps > 0 {
            self.chunks.push(json!({"type": "finish-step"}));
        }
        self.chunks.push(json!({"type": "start-step"}));
        self.steps += 1;
        self.text = ShownText::None;
    }

    fn write_text(&mut self, reply: &Reply, place: usize) {
        let text = reply.text_at(place);
        let id = place.to_string();
        if matches!(self.text, ShownText::None) && !text.is_empty() {
            self.chunks.push(json!({"type": "text-start", "id": id}));
            self.text = ShownText::Streaming(String::new());
        }
        let ShownText::Streaming(shown) = &mut self.text else { return };
        let more = &text[shown.len()..];
        if !more.is_empty() {
            self.chunks.push(json!({"type": "text-delta", "id": id, "delta": more}));
            *shown += more;
        }
        if place < reply.steps.len() {
            self.chunks.push(json!({"type": "text-end", "id": id}));
            self.text = ShownText::Done;
        }
    }

    fn write_part(&mut self, part: Value) {
        let id = id_of(&part).unwrap_or_default().to_owned();
        let shown = self.parts.get(&id);
        let step = shown.map_or(self.steps, |shown| shown.step);
        if part["type"] == "dynamic-tool" {
            let mut chunks = tool_chunks(shown.map_or(&Value::Null, |shown| &shown.part), &part);
            // The client looks for a call's input only in its last step, and would add the call again.
            chunks.retain(|chunk| step == self.steps || chunk["type"] != "tool-input-available");
            self.chunks.extend(chunks);
        } else if shown.is_none_or(|shown| shown.part["data"] != part["data"]) {
            // Such a part is its own chunk.
            self.chunks.push(part.clone());
        }
        self.parts.insert(id, ShownPart { step, part });
    }

    /// The log says nothing of the parts outside the steps, so they are closed once the run no longer waits for them.
    fn close_parts_that_no_longer_wait(&mut self, reply: &Reply, open: &[Value]) {
        let mut closed = Vec::new();
        for (id, shown) in &self.parts {
            if open.iter().any(|part| id_of(part) == Some(id)) {
                continue;
            }
            if shown.part["type"] == "data-question" && shown.part["data"]["open"] == true {
                let mut part = shown.part.clone();
                part["data"]["open"] = false.into();
                closed.push(part);
            } else if let Some(approval) = approval_alone(reply.run, id) {
                closed.extend(closed_approval(&shown.part, reply.has_responded_to(approval.into())));
            }
        }
        closed.into_iter().for_each(|part| self.write_part(part));
    }

    /// The stream ends with the run, or when the caller has to respond. A login needs no response, so it goes on then.
    fn write_end(&mut self, reply: &Reply) {
        let needs_answer = |request: &Request| !matches!(request, Request::Login { .. });
        // After `interrupted` the SDK sends nothing by itself, whatever decisions the message holds.
        let reason = match reply.state {
            RunState::Completed => "stop",
            RunState::Cancelled => "interrupted",
            RunState::Failed | RunState::Terminated => {
                let (_, message) = reply.error();
                self.chunks.push(error(&message));
                "error"
            }
            _ if reply.approvals_for_caller().next().is_some() => "tool-calls",
            _ if reply.questions_for_caller().any(|question| needs_answer(&question.request)) => "interrupted",
            _ => return,
        };
        if self.steps > 0 {
            self.chunks.push(json!({"type": "finish-step"}));
        }
        self.chunks.push(json!({"type": "finish", "finishReason": reason}));
        self.has_finished = true;
    }
}

fn id_of(part: &Value) -> Option<&str> {
    part["toolCallId"].as_str().or(part["id"].as_str())
}

/// Returns the approval that a part stands for, if the part is not one of the reply's calls.
fn approval_alone(run: RunId, part_id: &str) -> Option<ApprovalId> {
    let approval = ids::last_uuid(part_id).parse().ok()?;
    (ids::of_part(run, approval) == part_id).then_some(approval)
}

/// No result will come for such a part, so its output only repeats the decision.
fn closed_approval(shown: &Value, is_callers_decision: bool) -> Option<Value> {
    if shown["state"] != "approval-requested" && shown["state"] != "approval-responded" {
        return None;
    }
    let mut part = shown.clone();
    if !is_callers_decision {
        part["state"] = "output-error".into();
        part["errorText"] = "This no longer waits for your decision.".into();
    } else if shown["approval"]["approved"] == true {
        part["state"] = "output-available".into();
        part["output"] = "approved".into();
    } else {
        part["state"] = "output-denied".into();
    }
    Some(part)
}

/// Returns the chunks that take a call from the state that the client shows, which is null if it has none, to another.
fn tool_chunks(shown: &Value, part: &Value) -> Vec<Value> {
    let call = &part["toolCallId"];
    let approval = &part["approval"];
    let has_same_approval = approval.is_null() || approval["id"] == shown["approval"]["id"];
    let has_same_input = shown["input"] == part["input"];
    if shown["state"] == part["state"] && has_same_approval && has_same_input {
        return Vec::new();
    }
    let mut chunks = Vec::new();
    if !has_same_input || part["state"] == "input-available" {
        chunks.push(json!({
            "type": "tool-input-available",
            "toolCallId": call,
            "toolName": part["toolName"],
            "input": part["input"],
            "dynamic": true,
            "providerExecuted": true,
        }));
    }
    if !has_same_approval || part["state"] == "approval-requested" {
        let mut request = json!({"type": "tool-approval-request", "toolCallId": call, "approvalId": approval["id"]});
        if let Some(reason) = approval.get("requestReason") {
            request["reason"] = reason.clone();
        }
        chunks.push(request);
    }
    if let Some(approved) = approval.get("approved")
        && (!chunks.is_empty() || *approved != shown["approval"]["approved"])
    {
        chunks.push(json!({"type": "tool-approval-response", "approvalId": approval["id"], "approved": approved}));
    }
    chunks.extend(match part["state"].as_str() {
        Some("output-available") => {
            Some(json!({"type": "tool-output-available", "toolCallId": call, "output": part["output"]}))
        }
        Some("output-error") => {
            Some(json!({"type": "tool-output-error", "toolCallId": call, "errorText": part["errorText"]}))
        }
        Some("output-denied") => Some(json!({"type": "tool-output-denied", "toolCallId": call})),
        _ => None,
    });
    chunks
}
