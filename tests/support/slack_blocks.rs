//! What Slack refuses in a message's blocks. The limits are those that its SDKs check, and one that its users have measured.

use std::collections::BTreeSet;

use serde_json::Value;

const MAX_BLOCKS: usize = 50;
/// Slack does not document this limit, nor how it counts. Here all of the JSON counts.
const MAX_BLOCKS_BYTES: usize = 12_000;

/// Returns Slack's error for a message's `blocks`. Kinds of blocks that abide does not use count as invalid.
pub(crate) fn error_in_blocks(blocks: &Value) -> Option<&'static str> {
    if blocks.is_null() {
        None
    } else if !all(blocks, MAX_BLOCKS, is_block) {
        Some("invalid_blocks")
    } else if blocks.to_string().len() > MAX_BLOCKS_BYTES {
        Some("msg_blocks_too_long")
    } else {
        None
    }
}

fn is_block(block: &Value) -> bool {
    let elements = &block["elements"];
    let is_valid = match block["type"].as_str() {
        Some("rich_text") => all(elements, usize::MAX, is_rich_text_part),
        Some("actions") => all(elements, 25, is_button) && has_distinct_action_ids(elements),
        _ => false,
    };
    is_valid && has_only(block, &["type", "elements", "block_id"])
}

fn is_rich_text_part(part: &Value) -> bool {
    let kinds = ["rich_text_section", "rich_text_quote", "rich_text_preformatted"];
    kinds.iter().any(|kind| part["type"] == *kind)
        && has_only(part, &["type", "elements"])
        && all(&part["elements"], usize::MAX, is_rich_text_element)
}

fn is_rich_text_element(element: &Value) -> bool {
    match element["type"].as_str() {
        Some("text") => is_text(&element["text"], usize::MAX) && has_only(element, &["type", "text", "style"]),
        Some("link") => is_text(&element["url"], 3000) && has_only(element, &["type", "url", "text", "style"]),
        _ => false,
    }
}

fn is_button(button: &Value) -> bool {
    button["type"] == "button"
        && has_only(button, &["type", "text", "action_id", "value", "style"])
        && button["text"]["type"] == "plain_text"
        && is_text(&button["text"]["text"], 75)
        && is_text(&button["action_id"], 255)
        && is_text(&button["value"], 2000)
        && matches!(button["style"].as_str(), None | Some("primary" | "danger"))
}

fn has_distinct_action_ids(elements: &Value) -> bool {
    let mut seen = BTreeSet::new();
    elements.as_array().unwrap().iter().all(|element| seen.insert(element["action_id"].as_str()))
}

fn all(list: &Value, max_items: usize, is_valid: fn(&Value) -> bool) -> bool {
    list.as_array().is_some_and(|list| (1..=max_items).contains(&list.len()) && list.iter().all(is_valid))
}

fn is_text(value: &Value, max_chars: usize) -> bool {
    value.as_str().is_some_and(|text| (1..=max_chars).contains(&text.chars().count()))
}

fn has_only(object: &Value, keys: &[&str]) -> bool {
    object.as_object().is_some_and(|object| object.keys().all(|key| keys.contains(&key.as_str())))
}
