//! Lays out a call that waits for approval as a Slack message, and reads a click on one of its buttons.
//!
//! Whatever a model or a tool has written goes into `text` elements of rich text, in which Slack reads no markup.

use abide_proto::{
    id::{ApprovalId, Digest},
    run::{Approval, Decision},
    wording,
};
use serde_json::{Value, json};

use crate::{items, text};

/// Slack refuses a message whose blocks have over about 12,000 characters together, and does not say how it counts them.
/// The other parts of the message take less than 4,000.
const MAX_CALL_LENGTH: usize = 8000;
const MAX_HEADING_LENGTH: usize = 600;
const MAX_STATUS_LENGTH: usize = 1500;
const MAX_LINK_LENGTH: usize = 500;
const TOO_LONG: &str = "This call is too long to be shown here. It can be approved only in the console, or with `abide \
                        approve`.";
const APPROVE: &str = "abide_approve";
const REJECT: &str = "abide_reject";

/// What Slack shows of an approval.
#[derive(Clone, Copy)]
pub struct ApprovalMessage<'a> {
    pub approval: &'a Approval,
    /// Says who has approved and who is missing, or how the call was decided.
    pub status: &'a str,
    /// Only an open approval has buttons.
    pub is_open: bool,
    /// The address of the run's page.
    pub link: Option<&'a str>,
}

/// A message that Slack has posted.
#[derive(Clone, Debug, PartialEq)]
pub struct PostedMessage {
    pub conversation: String,
    /// Slack's id for the message within its conversation.
    pub ts: String,
}

/// A person's click on a button of an [`ApprovalMessage`].
#[derive(Debug, PartialEq)]
pub struct ApprovalClick {
    pub slack_user: String,
    pub message: PostedMessage,
    pub approval: ApprovalId,
    pub decision: Decision,
    /// The digest of the call, if the message has shown it whole.
    shown_call: Option<String>,
}

/// The texts that a person has to read before they approve.
struct ShownCall {
    message: String,
    arguments: String,
}

impl ShownCall {
    /// Returns `None` if they do not fit a message. A part of them is never shown, since it could mislead.
    fn of(approval: &Approval) -> Option<Self> {
        let message = literal(&approval.message);
        let arguments = literal(&format!("{:#}", approval.arguments));
        if length(&message) + length(&arguments) > MAX_CALL_LENGTH {
            return None;
        }
        Some(Self { message, arguments })
    }

    fn digest(&self) -> String {
        Digest::of_bytes(self.arguments.as_bytes()).to_string()
    }
}

impl ApprovalClick {
    /// Whether the clicked message has shown the approval's present arguments, and all of them.
    pub fn has_shown(&self, approval: &Approval) -> bool {
        ShownCall::of(approval).is_some_and(|call| self.shown_call == Some(call.digest()))
    }

    /// Reads the `payload` of an interaction. Returns `None` for anything except a click on one of these buttons.
    pub(crate) fn read(payload: &Value) -> Option<Self> {
        if payload["type"] != "block_actions" {
            return None;
        }
        let action = items(&payload["actions"]).next()?;
        let decision = match text(&action["action_id"]) {
            APPROVE => Decision::Approved,
            REJECT => Decision::Rejected,
            _ => return None,
        };
        let mut value = text(&action["value"]).split(' ');
        let container = &payload["container"];
        Some(Self {
            slack_user: payload["user"]["id"].as_str()?.into(),
            message: PostedMessage {
                conversation: container["channel_id"].as_str()?.into(),
                ts: container["message_ts"].as_str()?.into(),
            },
            approval: value.next()?.parse().ok()?,
            decision,
            shown_call: value.next().map(Into::into),
        })
    }
}

impl ApprovalMessage<'_> {
    /// Returns the text of Slack's notification. Slack reads markup in it, so it has only abide's words and the agent's slug.
    pub(crate) fn notification(&self) -> String {
        let state = if self.is_open { "waits for approval" } else { "no longer waits for approval" };
        format!("A call of {} {state}", self.approval.agent)
    }

    pub(crate) fn blocks(&self) -> Value {
        self.blocks_with(ShownCall::of(self.approval))
    }

    /// Returns the blocks for a call that Slack has refused to show.
    pub(crate) fn blocks_without_call(&self) -> Value {
        self.blocks_with(None)
    }

    fn blocks_with(&self, call: Option<ShownCall>) -> Value {
        let Approval { id, run, path, server, tool, .. } = self.approval;
        let heading = format!("{} in {}", wording::tool_name(server, tool), wording::line(path));
        let heading = json!({"type": "text", "text": clipped(&heading, MAX_HEADING_LENGTH), "style": {"bold": true}});
        let mut parts = vec![json!({"type": "rich_text_section", "elements": [heading]})];
        match &call {
            Some(call) => {
                if !call.message.trim().is_empty() {
                    parts.push(rich_text("rich_text_quote", &call.message));
                }
                parts.push(rich_text("rich_text_preformatted", &call.arguments));
            }
            None if self.is_open => parts.push(rich_text("rich_text_section", TOO_LONG)),
            None => {}
        }

        let ids = format!("Approval {} of run {}. ", wording::short(id), wording::short(run));
        let mut footer = rich_text("rich_text_section", &(ids + &clipped(self.status, MAX_STATUS_LENGTH) + " "));
        if let Some(link) = self.link.filter(|link| length(link) <= MAX_LINK_LENGTH)
            && let Some(elements) = footer["elements"].as_array_mut()
        {
            elements.push(json!({"type": "link", "url": link, "text": "Open the run"}));
        }

        let mut blocks =
            vec![json!({"type": "rich_text", "elements": parts}), json!({"type": "rich_text", "elements": [footer]})];
        if self.is_open {
            let mut buttons = Vec::new();
            if let Some(call) = &call {
                buttons.push(button("Approve", APPROVE, "primary", format!("{id} {}", call.digest())));
            }
            buttons.push(button("Reject", REJECT, "danger", id.to_string()));
            blocks.push(json!({"type": "actions", "elements": buttons}));
        }
        blocks.into()
    }
}

fn rich_text(kind: &str, content: &str) -> Value {
    json!({"type": kind, "elements": [{"type": "text", "text": content}]})
}

fn button(label: &str, action: &str, style: &str, value: String) -> Value {
    let label = json!({"type": "plain_text", "text": label});
    json!({"type": "button", "text": label, "action_id": action, "style": style, "value": value})
}

/// Escapes what a reader could not see, and what a Slack client could take for an entity. In JSON the escapes mean the same.
fn literal(untrusted: &str) -> String {
    let mut escaped = String::new();
    for character in wording::text(untrusted).chars() {
        if is_invisible(character) {
            for unit in character.encode_utf16(&mut [0; 2]) {
                escaped += &format!("\\u{unit:04x}");
            }
        } else {
            escaped.push(character);
        }
    }
    ["amp;", "lt;", "gt;"]
        .iter()
        .fold(escaped, |escaped, entity| escaped.replace(&format!("&{entity}"), &format!("\\u0026{entity}")))
}

/// These are the characters that Unicode lets a renderer ignore, such as joiners, fillers and variation selectors.
fn is_invisible(character: char) -> bool {
    matches!(
        character,
        '\u{ad}' | '\u{34f}' | '\u{61c}' | '\u{115f}'..='\u{1160}' | '\u{17b4}'..='\u{17b5}' | '\u{180b}'..='\u{180f}'
            | '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2060}'..='\u{206f}' | '\u{3164}'
            | '\u{fe00}'..='\u{fe0f}' | '\u{feff}' | '\u{ffa0}' | '\u{fff0}'..='\u{fff8}' | '\u{1bca0}'..='\u{1bca3}'
            | '\u{1d173}'..='\u{1d17a}' | '\u{e0000}'..='\u{e0fff}'
    )
}

/// Counts in the least favourable way, which is as ASCII JSON with HTML's signs escaped.
fn length(content: &str) -> usize {
    content.chars().map(length_of_character).sum()
}

fn length_of_character(character: char) -> usize {
    match character {
        '"' | '\\' | '/' | '\n' | '\t' => 2,
        '&' | '<' | '>' => 6,
        _ if character.is_ascii() => 1,
        _ => 6 * character.len_utf16(),
    }
}

fn clipped(untrusted: &str, max_length: usize) -> String {
    let mut shown = String::new();
    let mut shown_length = 0;
    for character in literal(untrusted).chars() {
        shown_length += length_of_character(character);
        if shown_length > max_length {
            return shown + "…";
        }
        shown.push(character);
    }
    shown
}

#[cfg(test)]
mod tests {
    use super::*;

    fn approval(arguments: Value) -> Approval {
        let id = "3f2a91c0-0000-4000-8000-000000000000";
        Approval {
            id: id.parse().unwrap(),
            run: id.parse().unwrap(),
            agent: "clerk".into(),
            path: "clerk".into(),
            server: "shop".into(),
            tool: "refund".into(),
            arguments,
            source: abide_proto::run::PolicySource::Pinned,
            message: "Refund <!channel>".into(),
            asked_at: Default::default(),
            progress: None,
            for_staff: false,
        }
    }

    fn open(approval: &Approval) -> ApprovalMessage<'_> {
        ApprovalMessage { approval, status: "", is_open: true, link: None }
    }

    fn clicks(blocks: &Value) -> Vec<ApprovalClick> {
        let click = |button: &Value| {
            let container = json!({"channel_id": "C1", "message_ts": "1.1"});
            let payload =
                json!({"type": "block_actions", "user": {"id": "U1"}, "container": container, "actions": [button]});
            ApprovalClick::read(&payload).unwrap()
        };
        items(&blocks[2]["elements"]).map(click).collect()
    }

    #[test]
    fn the_arguments_read_back_as_they_are_and_hide_nothing() {
        let text = r#"{"n": 12345678901234567890123, "to": "``` <!here> &lt; \\&amp; a\u200b\ufe01\u3164\u202eb\udb40\udc41 :x:"}"#;
        let approval = approval(text.parse().unwrap());
        let blocks = open(&approval).blocks();
        let shown = blocks[0]["elements"][2]["elements"][0]["text"].as_str().unwrap();
        assert_eq!(shown.parse::<Value>().unwrap(), approval.arguments);
        assert!(shown.is_ascii() && shown.contains("``` <!here> \\u0026lt;"), "{shown}");
        assert!(!blocks.to_string().contains("mrkdwn") && !open(&approval).notification().contains('<'));
    }

    #[test]
    fn a_click_approves_only_what_its_message_has_shown_whole() {
        let small = approval(json!({"amount": 5}));
        let [approve, reject] = &clicks(&open(&small).blocks())[..] else { panic!("it has two buttons") };
        assert_eq!([approve.decision, reject.decision], [Decision::Approved, Decision::Rejected]);
        assert!(approve.has_shown(&small) && approve.approval == small.id);
        assert!(!approve.has_shown(&approval(json!({"amount": 5000}))) && !reject.has_shown(&small));

        let long_message = Approval { message: "x".repeat(8000), ..small.clone() };
        for long in
            [approval(json!({"note": "x".repeat(8000)})), approval(json!(["x", "語".repeat(1400)])), long_message]
        {
            let blocks = open(&long).blocks();
            let [reject] = &clicks(&blocks)[..] else { panic!("it has one button") };
            assert!(reject.decision == Decision::Rejected && !reject.has_shown(&long) && !approve.has_shown(&long));
            assert!(!blocks.to_string().contains("xx"));
        }
        assert_eq!(clicks(&open(&small).blocks_without_call()).len(), 1);
        assert!(clicks(&ApprovalMessage { is_open: false, ..open(&small) }.blocks()).is_empty());
    }

    #[test]
    fn the_largest_message_is_within_the_limit() {
        let large = Approval { path: "語".repeat(5000), ..approval(json!("x".repeat(7950))) };
        let link = "h".repeat(MAX_LINK_LENGTH);
        let blocks = ApprovalMessage { status: &"語".repeat(5000), link: Some(&link), ..open(&large) }.blocks();
        assert_eq!(clicks(&blocks).len(), 2);
        assert!(length(&blocks.to_string()) < 12_000, "{}", length(&blocks.to_string()));
    }
}
