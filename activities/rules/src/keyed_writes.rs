//! What an error means for a write that has an idempotency key, and how long the write waits before it is sent again.
//!
//! Most servers check credentials and rate limits before they look at the key. So an error that answers a resend says
//! nothing about an earlier send, unless the server marks it as the stored answer, or is declared to replay its errors.

use std::time::Duration;

use abide_documents::McpServerSpec;
use abide_proto::{backoff::ExponentialBackoff, tool::ToolDefinition};
use serde_json::Value;

const BACKOFF: ExponentialBackoff =
    ExponentialBackoff { first_delay: Duration::from_millis(250), max_delay: Duration::from_secs(300) };
/// The resends end at this many errors that may be lasting, if the last one refuses the request.
const MAX_ERRORS_UNTIL_REFUSAL: u32 = 5;
/// A server that fails gets more time to recover, which is about two minutes.
const MAX_ERRORS_UNTIL_FAILURE: u32 = 10;
/// A tool that wraps an API says with these that it has had no answer itself.
const NO_ANSWER_PHRASES: [&str; 7] =
    ["timed out", "etimedout", "fetch failed", "socket hang up", "econnreset", "connection reset", "connection closed"];
/// The codes with which Stripe and Resend say that a request with the same key is under way.
const IN_PROGRESS_CODES: [&str; 2] = ["idempotency_key_in_use", "concurrent_idempotent_requests"];
/// These say the same if they answer a resend.
const IN_PROGRESS_PHRASES: [&str; 5] =
    ["in progress", "in-progress", "in_progress", "still processing", "being processed"];
/// Resend answers 409 with this code if it knows the key with another body. Waiting does not change that.
const KEY_MISMATCH_CODE: &str = "invalid_idempotent_request";
/// An error with one of these may come from a check of credentials or limits, which is made before the key is looked up.
const EARLY_CHECK_PHRASES: [&str; 12] = [
    "unauthori",
    "authenticat",
    "forbidden",
    "permission",
    "credential",
    "api key",
    "api_key",
    "token",
    "rate limit",
    "rate_limit",
    "too many requests",
    "quota",
];
const MAX_SUGGESTIONS: usize = 5;

/// What a connection knows of an error, besides its text.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ErrorDetails {
    pub status: Option<u16>,
    pub retry_after: Option<Duration>,
    /// The server says that this is the stored answer to the key.
    pub is_replayed: bool,
    /// The server says that a request with this key is under way.
    pub is_in_progress: bool,
    /// The answer does not say whether the request has run, whatever its status is.
    pub is_inconclusive: bool,
    /// The tool's declaration says that its server replays errors without a mark.
    pub server_replays_errors: bool,
}

impl ErrorDetails {
    /// `header` looks up a header of the response by its name in lowercase.
    pub fn of_http<'a>(status: u16, retry_after: Option<Duration>, header: impl Fn(&str) -> Option<&'a str>) -> Self {
        let is_true = |name| header(name).is_some_and(|value| value.eq_ignore_ascii_case("true"));
        let is_replayed = is_true("idempotent-replayed") || is_true("idempotency-replayed");
        Self { status: Some(status), retry_after, is_replayed, ..Self::default() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AfterError {
    /// The error is the write's result.
    Accept,
    /// The error is transient.
    Resend,
    /// The error may be lasting, so it counts towards a limit.
    ResendAndCount,
    /// No resend will tell what became of the write.
    GiveUp,
}

/// What has happened to a keyed write before an error came.
#[derive(Clone, Copy, Debug, Default)]
pub struct SendHistory {
    /// The resends so far, with the one that the error answers. This is 0 for the first send.
    pub resends: u32,
    /// The earlier errors that may be lasting. A send that got no answer is not among them.
    pub counted_errors: u32,
}

pub fn after_error(details: ErrorDetails, text: &str, history: SendHistory) -> AfterError {
    let text = text.to_lowercase();
    let has_any = |phrases: &[&str]| phrases.iter().any(|phrase| text.contains(phrase));
    let status = details.status.or_else(|| relayed_status(&text));
    let is_inconclusive = match status {
        _ if details.is_inconclusive => true,
        // A redirect follows a form whether or not it was taken.
        Some(status) => matches!(status, 301 | 302 | 500..),
        None => !details.is_replayed && has_any(&NO_ANSWER_PHRASES),
    };
    let max_errors = if is_inconclusive { MAX_ERRORS_UNTIL_FAILURE } else { MAX_ERRORS_UNTIL_REFUSAL };
    // Some APIs answer a bad credential with 400, so the words count whatever the status is.
    let may_precede_lookup =
        status.is_some_and(|status| status < 400 || matches!(status, 401 | 403 | 407)) || has_any(&EARLY_CHECK_PHRASES);
    match status {
        // Stripe stores a 500 like any other answer, and says that such a request may have had effects.
        _ if details.is_replayed && is_inconclusive => AfterError::GiveUp,
        _ if details.is_replayed => AfterError::Accept,
        _ if details.is_in_progress || has_any(&IN_PROGRESS_CODES) => AfterError::Resend,
        Some(408 | 502..=504) => AfterError::Resend,
        _ if history.resends == 0 && !is_inconclusive => AfterError::Accept,
        _ if text.contains(KEY_MISMATCH_CODE) => AfterError::GiveUp,
        Some(409 | 425 | 429) => AfterError::Resend,
        _ if has_any(&IN_PROGRESS_PHRASES) => AfterError::Resend,
        _ if details.server_replays_errors && !is_inconclusive && !may_precede_lookup => AfterError::Accept,
        _ if history.counted_errors + 1 < max_errors => AfterError::ResendAndCount,
        _ => AfterError::GiveUp,
    }
}

/// A tool that wraps an HTTP API often quotes that API's error as JSON. A null status says that the tool got no answer
/// itself, which a gateway would report as 504.
fn relayed_status(lowercase_text: &str) -> Option<u16> {
    let json = &lowercase_text[lowercase_text.find('{')?..];
    let error = serde_json::Deserializer::from_str(json).into_iter::<Value>().next()?.ok()?;
    match ["statuscode", "status_code"].into_iter().find_map(|name| error.get(name)) {
        Some(Value::Null) => Some(504),
        status => {
            let status = status.unwrap_or(&error["status"]).as_u64()?;
            if (400..600).contains(&status) { Some(status as u16) } else { None }
        }
    }
}

/// Returns the wait before the next send. It is never shorter than what the server has asked for.
pub fn wait_before_resend(resends: u32, retry_after: Option<Duration>) -> Duration {
    BACKOFF.delay(resends).max(retry_after.unwrap_or_default())
}

/// Names the tools that seem to take a key and have no declaration. A name proves nothing, so abide never acts on it.
pub fn suggestion_for_server(server: &McpServerSpec, tools: &[ToolDefinition]) -> Option<String> {
    let is_undeclared = |tool: &&ToolDefinition| {
        !server.idempotent_tools.contains_key(&tool.name)
            && !server.repeatable_tools.contains(&tool.name)
            && tool.read_only != Some(true)
    };
    let declaration = |tool: &ToolDefinition| Some(format!("{}: {{{}, window: …}}", tool.name, suggestion(tool)?));
    let mut declarations: Vec<_> = tools.iter().filter(is_undeclared).filter_map(declaration).collect();
    if declarations.is_empty() {
        return None;
    }
    let left_out = declarations.split_off(declarations.len().min(MAX_SUGGESTIONS)).len();
    let more = if left_out > 0 { format!(", and the same for {left_out} more") } else { String::new() };
    Some(format!(
        "some tools seem to take an idempotency key, with which abide could send a lost call again. If their documentation \
         agrees, take the window from there, and add `idempotent_tools: {{{}}}`{more}",
        declarations.join(", ")
    ))
}

/// Returns the start of a declaration, such as `argument: idempotencyKey`, if the tool's schema seems to take a key.
pub fn suggestion(tool: &ToolDefinition) -> Option<String> {
    let name_of_key = |schema: &Value| {
        let is_key = |name: &&String| name.to_lowercase().replace(['_', '-'], "").ends_with("idempotencykey");
        schema["properties"].as_object()?.keys().find(is_key).cloned()
    };
    match name_of_key(&tool.input_schema) {
        Some(name) if name.contains('-') => Some(format!("header: {name}")),
        Some(name) => Some(format!("argument: {name}")),
        None => {
            let mut properties = tool.input_schema["properties"].as_object()?.iter();
            properties.find_map(|(parent, schema)| Some(format!("argument: {parent}.{}", name_of_key(schema)?)))
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{AfterError::*, *};

    /// Returns the decisions for the first send, for a resend after a long outage, and for the tenth error.
    fn decisions(details: ErrorDetails, text: &str) -> [AfterError; 3] {
        let histories = [(0, 0), (30, 0), (9, 9)];
        histories.map(|(resends, counted_errors)| after_error(details, text, SendHistory { resends, counted_errors }))
    }

    fn http(status: u16, replayed: Option<&'static str>) -> ErrorDetails {
        ErrorDetails::of_http(status, None, |name| if name == "idempotent-replayed" { replayed } else { None })
    }

    #[test]
    fn a_refusal_of_a_resend_is_never_the_result() {
        for status in [400, 401, 402, 403, 404, 422] {
            assert_eq!(decisions(http(status, None), ""), [Accept, ResendAndCount, GiveUp], "{status}");
            assert_eq!(decisions(http(status, Some("true")), ""), [Accept; 3], "{status}");
        }
        assert_eq!(decisions(ErrorDetails::default(), "Invalid API key"), [Accept, ResendAndCount, GiveUp]);
    }

    #[test]
    fn an_error_that_the_server_is_declared_to_replay_is_the_result() {
        let declared = |status| ErrorDetails { status, server_replays_errors: true, ..Default::default() };
        for status in [None, Some(400), Some(402), Some(404), Some(422)] {
            assert_eq!(decisions(declared(status), "The card was declined."), [Accept; 3], "{status:?}");
        }
        for (status, text) in [
            (Some(401), ""),
            (Some(403), ""),
            (Some(400), "API key is invalid"),
            (None, r#"{"statusCode": 400, "message": "API key is invalid"}"#),
            (None, "Invalid API key"),
            (None, "Quota exceeded"),
        ] {
            assert_eq!(decisions(declared(status), text), [Accept, ResendAndCount, GiveUp], "{status:?} {text}");
        }
        assert_eq!(decisions(declared(Some(409)), ""), [Accept, Resend, Resend]);
        assert_eq!(decisions(declared(Some(500)), ""), [ResendAndCount, ResendAndCount, GiveUp]);
        assert_eq!(decisions(declared(None), "Request timed out"), [ResendAndCount, ResendAndCount, GiveUp]);
    }

    #[test]
    fn a_request_that_is_under_way_is_waited_out() {
        for status in [409, 425, 429] {
            assert_eq!(decisions(http(status, None), ""), [Accept, Resend, Resend], "{status}");
        }
        assert_eq!(decisions(http(409, None), "idempotency_key_in_use"), [Resend; 3]);
        assert_eq!(decisions(http(409, None), "invalid_idempotent_request"), [Accept, GiveUp, GiveUp]);
        assert_eq!(decisions(ErrorDetails::default(), "It is still in progress."), [Accept, Resend, Resend]);
        assert_eq!(decisions(ErrorDetails { is_in_progress: true, ..Default::default() }, ""), [Resend; 3]);
    }

    #[test]
    fn a_server_error_is_never_the_result() {
        assert_eq!(decisions(http(503, None), ""), [Resend; 3]);
        assert_eq!(decisions(http(500, None), ""), [ResendAndCount, ResendAndCount, GiveUp]);
        assert_eq!(decisions(http(500, Some("true")), ""), [GiveUp; 3]);
    }

    #[test]
    fn an_answer_that_proves_nothing_is_neither_the_result_nor_asked_for_without_end() {
        let inconclusive = ErrorDetails { is_inconclusive: true, ..http(404, None) };
        for (details, text) in
            [(http(301, None), ""), (inconclusive, ""), (ErrorDetails::default(), "Request timed out")]
        {
            assert_eq!(decisions(details, text), [ResendAndCount, ResendAndCount, GiveUp], "{details:?}");
        }
        assert_eq!(decisions(inconclusive, "It is still in progress."), [Resend; 3]);
        assert_eq!(decisions(http(400, None), "The checkout has timed out.")[0], Accept);
    }

    #[test]
    fn an_error_that_a_tool_relays_counts_by_its_status() {
        let relayed =
            |status: &str| decisions(ErrorDetails::default(), &format!("Failed: {{\"statusCode\":{status}}}."));
        assert_eq!(relayed("null"), [Resend; 3]);
        assert_eq!(relayed("429"), [Accept, Resend, Resend]);
        assert_eq!(relayed("422"), [Accept, ResendAndCount, GiveUp]);
    }

    #[test]
    fn the_wait_doubles_and_heeds_the_server() {
        assert_eq!([0, 3, 40].map(|resends| wait_before_resend(resends, None).as_millis()), [250, 2000, 300_000]);
        assert_eq!(wait_before_resend(0, Some(Duration::from_secs(900))).as_secs(), 900);
    }

    #[test]
    fn a_key_is_suggested_only_by_its_name() {
        let suggested = |properties: Value| {
            suggestion(&ToolDefinition { input_schema: json!({"properties": properties}), ..Default::default() })
        };
        assert_eq!(suggested(json!({"idempotencyKey": {}})).unwrap(), "argument: idempotencyKey");
        assert_eq!(suggested(json!({"Idempotency-Key": {}})).unwrap(), "header: Idempotency-Key");
        let body = json!({"body": {"properties": {"idempotency_key": {}}}});
        assert_eq!(suggested(body).unwrap(), "argument: body.idempotency_key");
        assert_eq!(suggested(json!({"key": {}, "request_id": {}})), None);

        let input_schema = json!({"properties": {"idempotencyKey": {}}});
        let tools = [ToolDefinition { name: "send".into(), input_schema, ..Default::default() }];
        let hint = suggestion_for_server(&McpServerSpec::default(), &tools).unwrap();
        assert!(hint.ends_with("`idempotent_tools: {send: {argument: idempotencyKey, window: …}}`"), "{hint}");
        let declared = json!({"idempotent_tools": {"send": {"argument": "idempotencyKey", "window": "24h"}}});
        assert_eq!(suggestion_for_server(&serde_json::from_value(declared).unwrap(), &tools), None);
    }
}
