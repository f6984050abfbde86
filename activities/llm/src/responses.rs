//! The OpenAI Responses format. Nothing is stored with the provider, so each request holds the whole conversation.

use abide_proto::message::{Message, Part, Role, ToolCall, calls_of, text_of};
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::{
    Decoder, Error, Format, Model, NO_OUTPUT, Reply, Request, StopReason, TokenCounts, cached_message::RawJson,
    image::ImageSelection, sanitize_name, schema,
};

/// Marks an opaque part that holds the `phase` of the message after it, which has to go back with that message.
const PHASE: &str = "abide.phase";

#[derive(Serialize)]
pub(crate) struct Body<'a> {
    #[serde(flatten)]
    rest: Value,
    input: Vec<RawJson<'a>>,
}

pub(crate) fn body<'a>(model: &Model, request: &Request<'a>) -> Body<'a> {
    let selection = ImageSelection::new(model, &request.messages);
    let tool = |tool: &crate::Tool<'_>| json!({"type": "function", "name": tool.name, "description": tool.description, "parameters": schema::adapt(tool.schema), "strict": false});
    let format = |(schema, strict): (Value, bool)| json!({"format": {"type": "json_schema", "name": "reply", "schema": schema, "strict": strict}});
    let mut body = json!({
        "model": model.api_id(),
        "stream": true,
        "store": false,
        // Reasoning models are those that take no temperature. Other models reject this field.
        "include": (!model.takes_temperature()).then_some(["reasoning.encrypted_content"]),
        "instructions": Some(request.system).filter(|system| !system.is_empty()),
        "temperature": if model.takes_temperature() { request.temperature.clone() } else { None },
        "max_output_tokens": request.max_output,
        "prompt_cache_key": request.cache_key,
        "text": request.reply_schema.map(schema::for_reply).map(format),
        "tools": (!request.tools.is_empty()).then(|| request.tools.iter().map(tool).collect::<Vec<_>>()),
    });
    if let Some(fields) = body.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
    }
    let input = request.messages.iter().flat_map(|cached| {
        cached.to_raw_json(Format::Responses, model, |is_same_provider| items(cached, is_same_provider, &selection))
    });
    Body { rest: body, input: input.collect() }
}

fn items(message: &Message, is_same_provider: bool, selection: &ImageSelection<'_>) -> Vec<Value> {
    match &message.role {
        Role::User => return vec![json!({"role": "user", "content": output(&message.parts, false, selection)})],
        Role::Tool { call_id, is_error } => {
            return vec![
                json!({"type": "function_call_output", "call_id": sanitize_name(call_id), "output": output(&message.parts, *is_error, selection)}),
            ];
        }
        Role::Assistant { .. } => {}
    }
    let mut items = Vec::new();
    let mut phase = None;
    for part in &message.parts {
        match part {
            Part::Text(text) if !text.is_empty() => {
                let mut item =
                    json!({"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]});
                if let Some(phase) = phase.take() {
                    item["phase"] = phase;
                }
                items.push(item);
            }
            Part::Call(call) => {
                let arguments = if call.parsed_arguments().is_ok() && !call.arguments.trim().is_empty() {
                    &call.arguments
                } else {
                    "{}"
                };
                items.push(json!({"type": "function_call", "call_id": sanitize_name(&call.id), "name": sanitize_name(&call.name), "arguments": arguments}));
            }
            Part::Opaque(item) if is_same_provider && item["type"] == PHASE => phase = Some(item["phase"].clone()),
            // Without its encrypted content, the provider would look for the item among those that it has stored.
            Part::Opaque(item) if is_same_provider && item["encrypted_content"].is_string() => items.push(item.clone()),
            _ => {}
        }
    }
    // The provider rejects reasoning that no message or call follows.
    if items.iter().all(|item| item["type"] == "reasoning") { Vec::new() } else { items }
}

fn output(parts: &[Part], is_error: bool, selection: &ImageSelection<'_>) -> Value {
    let mut text = format!("{}{}", if is_error { "Error: " } else { "" }, text_of(parts));
    let mut images = Vec::new();
    for part in parts {
        let Part::Image { media_type, base64 } = part else { continue };
        match selection.media_type_of(media_type, base64) {
            Ok(media_type) => {
                images.push(json!({"type": "input_image", "image_url": format!("data:{media_type};base64,{base64}")}))
            }
            Err(placeholder) => text += &format!("\n{placeholder}"),
        }
    }
    match (text.is_empty(), images.is_empty()) {
        (true, true) => NO_OUTPUT.into(),
        (false, true) => text.into(),
        (empty, false) => {
            (!empty).then(|| json!({"type": "input_text", "text": text})).into_iter().chain(images).collect()
        }
    }
}

#[derive(Default)]
pub(crate) struct StreamDecoder {
    items: Vec<Value>,
    stop: Option<StopReason>,
    tokens: TokenCounts,
}

impl Decoder for StreamDecoder {
    fn accept(&mut self, event: &Value, on_text: &mut dyn FnMut(&str)) -> Result<(), Error> {
        let response = &event["response"];
        match event["type"].as_str().unwrap_or_default() {
            "response.output_text.delta" | "response.refusal.delta" => {
                on_text(event["delta"].as_str().unwrap_or_default())
            }
            "response.output_item.done" => self.items.push(event["item"].clone()),
            end @ ("response.completed" | "response.incomplete") => {
                let usage = &response["usage"];
                let count = |value: &Value| value.as_u64().unwrap_or(0);
                let cache_read =
                    count(&usage["input_tokens_details"]["cached_tokens"]).min(count(&usage["input_tokens"]));
                self.tokens = TokenCounts {
                    input: count(&usage["input_tokens"]) - cache_read,
                    output: count(&usage["output_tokens"]),
                    cache_read,
                    cache_write: 0,
                };
                if let Some(whole) = response["output"].as_array().filter(|whole| whole.len() > self.items.len()) {
                    self.items.clone_from(whole);
                }
                self.stop = Some(match end {
                    "response.completed" => StopReason::Finished,
                    _ if response["incomplete_details"]["reason"] == "content_filter" => StopReason::Refused,
                    _ => StopReason::CutOff,
                });
            }
            _ => {}
        }
        Ok(())
    }

    fn tokens(&self) -> TokenCounts {
        self.tokens
    }

    fn finish(self: Box<Self>) -> Option<Reply> {
        let mut parts = Vec::new();
        let mut stop = self.stop?;
        for item in self.items {
            let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
            match item["type"].as_str() {
                Some("function_call") => {
                    parts.push(Part::Call(ToolCall {
                        id: text(&item["call_id"]),
                        name: text(&item["name"]),
                        arguments: text(&item["arguments"]),
                        opaque: Map::new(),
                    }));
                }
                Some("message") => {
                    parts.extend(
                        item["phase"].as_str().map(|phase| Part::Opaque(json!({"type": PHASE, "phase": phase}))),
                    );
                    let content = item["content"].as_array().map(Vec::as_slice).unwrap_or_default();
                    if content.iter().any(|piece| piece["type"] == "refusal") {
                        stop = StopReason::Refused;
                    }
                    parts.push(Part::Text(
                        content.iter().map(|piece| text(&piece["text"]) + &text(&piece["refusal"])).collect(),
                    ));
                }
                _ => parts.push(Part::Opaque(item)),
            }
        }
        // llama.cpp says "completed" even where the limit fell inside a call.
        if stop == StopReason::Finished
            && calls_of(&parts).last().is_some_and(|call| call.parsed_arguments().is_err_and(|error| error.is_eof()))
        {
            stop = StopReason::CutOff;
        }
        Some(Reply { parts, stop, tokens: self.tokens })
    }
}
