//! Each request holds the whole conversation again, so a message is serialised once and keeps its JSON.

use std::{borrow::Cow, ops::Deref, sync::OnceLock};

use abide_proto::message::{Message, Part, Role};
use serde::Serialize;
use serde_json::{Value, value::RawValue};

use crate::{Format, Model};

/// An immutable message, with its JSON from the first request that held it.
pub struct CachedMessage {
    message: Message,
    cached_json: OnceLock<(CacheKey, Vec<Box<RawValue>>)>,
}

/// All that the JSON of a message without images depends on.
#[derive(Clone, Copy, PartialEq)]
struct CacheKey {
    format: Format,
    /// Whether the message is a reply from the provider that the request goes to.
    is_same_provider: bool,
}

/// One serialised element of an array in a request.
pub(crate) type RawJson<'a> = Cow<'a, RawValue>;

pub(crate) fn raw_json<'a>(value: &impl Serialize) -> RawJson<'a> {
    Cow::Owned(serde_json::value::to_raw_value(value).expect("a request has only strings as keys"))
}

impl CachedMessage {
    pub fn user(text: impl Into<String>) -> Self {
        Message::user(text).into()
    }

    /// Returns the cached JSON, or calls `render`. Its argument says whether the same provider wrote the message.
    pub(crate) fn to_raw_json(
        &self,
        format: Format,
        model: &Model,
        mut render: impl FnMut(bool) -> Vec<Value>,
    ) -> Vec<RawJson<'_>> {
        let is_same_provider =
            matches!(&self.role, Role::Assistant { model: author } if model.has_same_provider(author));
        let key = CacheKey { format, is_same_provider };
        // Whether an image is shown depends on the images after it.
        if !self.parts.iter().any(|part| matches!(part, Part::Image { .. })) {
            let render_for_cache =
                || (key, render(is_same_provider).iter().map(|value| raw_json(value).into_owned()).collect());
            let (cached_key, cached_json) = self.cached_json.get_or_init(render_for_cache);
            if *cached_key == key {
                return cached_json.iter().map(|json| Cow::Borrowed(&**json)).collect();
            }
        }
        render(is_same_provider).iter().map(raw_json).collect()
    }
}

impl From<Message> for CachedMessage {
    fn from(message: Message) -> Self {
        Self { message, cached_json: OnceLock::new() }
    }
}

impl Deref for CachedMessage {
    type Target = Message;

    fn deref(&self) -> &Message {
        &self.message
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::Registry;

    #[test]
    fn a_message_is_rendered_again_only_for_another_format_or_provider_or_with_an_image() {
        let renderings = |parts: Vec<Part>| {
            let cached =
                CachedMessage::from(Message { role: Role::Assistant { model: "openai/gpt-5.2".into() }, parts });
            let mut count = 0;
            let targets = [
                (Format::Chat, "gpt-5.2"),
                (Format::Chat, "gpt-5.4-mini"),
                (Format::Chat, "ollama/qwen3"),
                (Format::Responses, "gpt-5.2"),
            ];
            targets.map(|(format, model)| {
                let render = |is_same_provider| {
                    count += 1;
                    vec![json!([count, is_same_provider])]
                };
                cached.to_raw_json(format, &Registry::default().model(model).unwrap(), render)[0].to_string()
            })
        };
        assert_eq!(renderings(Vec::new()), ["[1,true]", "[1,true]", "[2,false]", "[3,true]"]);
        let image = Part::Image { media_type: String::new(), base64: String::new() };
        assert_eq!(renderings(vec![image]), ["[1,true]", "[2,true]", "[3,false]", "[4,true]"]);
    }
}
