//! The calls to Slack that keep an approval's message up to date, and that answer a click on it.

use serde_json::{Value, json};

use crate::{
    ApprovalClick, ApprovalMessage, ChannelClient, PostedMessage, SendError,
    http::ProviderResponse,
    slack::{call, escape, outcome},
};

/// Slack has posted nothing, since it cannot show the blocks.
const BLOCK_ERRORS: &[&str] = &["msg_blocks_too_long", "msg_too_long", "invalid_blocks"];

impl ChannelClient {
    pub async fn post_approval(
        &self,
        conversation: &str,
        message: ApprovalMessage<'_>,
    ) -> Result<PostedMessage, SendError> {
        let fields = json!({"channel": conversation, "mrkdwn": false, "unfurl_links": false, "unfurl_media": false});
        let answer = self.send_approval("chat.postMessage", fields, message).await?;
        // An update needs the conversation's id, which differs from a `#name` or a user's id.
        match (answer.body["channel"].as_str(), answer.body["ts"].as_str()) {
            (Some(conversation), Some(ts)) => Ok(PostedMessage { conversation: conversation.into(), ts: ts.into() }),
            _ => Err(SendError::Lost("Slack has not said where the message is".into())),
        }
    }

    pub async fn update_approval(&self, posted: &PostedMessage, message: ApprovalMessage<'_>) -> Result<(), SendError> {
        let fields = json!({"channel": posted.conversation, "ts": posted.ts, "parse": "none"});
        self.send_approval("chat.update", fields, message).await.map(drop)
    }

    /// Replies in the message's thread, and shows the reply in its conversation too.
    pub async fn remind_of_approval(&self, posted: &PostedMessage, status: &str) -> Result<(), SendError> {
        let text = escape(&format!("This call still waits for approval. {}", excerpt(status)));
        let body = json!({
            "channel": posted.conversation, "thread_ts": posted.ts, "reply_broadcast": true, "text": text.trim_end(),
            "mrkdwn": false, "unfurl_links": false, "unfurl_media": false,
        });
        self.call_slack("chat.postMessage", &body).await
    }

    /// Shows the text only to the person who has clicked.
    pub async fn answer_click(&self, click: &ApprovalClick, text: &str) -> Result<(), SendError> {
        let block = json!({"type": "rich_text_section", "elements": [{"type": "text", "text": excerpt(text)}]});
        let body = json!({
            "channel": click.message.conversation, "user": click.slack_user, "text": "Your click had no effect.",
            "blocks": [{"type": "rich_text", "elements": [block]}],
        });
        self.call_slack("chat.postEphemeral", &body).await
    }

    async fn call_slack(&self, method: &str, body: &Value) -> Result<(), SendError> {
        let answer = call(self, method, body).await;
        answer.and_then(|answer| outcome(&answer)).map_err(|error| self.masked_error(error))
    }

    /// If Slack refuses to show the call, the message goes without it, and without the button that approves.
    async fn send_approval(
        &self,
        method: &str,
        mut body: Value,
        message: ApprovalMessage<'_>,
    ) -> Result<ProviderResponse, SendError> {
        body["text"] = escape(&message.notification()).into();
        body["blocks"] = message.blocks();
        let sending = async {
            let mut answer = call(self, method, &body).await?;
            if BLOCK_ERRORS.iter().any(|error| answer.body["error"] == *error) {
                body["blocks"] = ApprovalMessage { link: None, ..message }.blocks_without_call();
                answer = call(self, method, &body).await?;
            }
            outcome(&answer).map(|()| answer)
        };
        sending.await.map_err(|error| self.masked_error(error))
    }
}

fn excerpt(text: &str) -> String {
    abide_proto::wording::excerpt(text, 700)
}
