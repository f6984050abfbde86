//! Classifies a provider's errors as transient or fatal.

use std::time::{Duration, SystemTime};

use abide_proto::{
    failure::{Code, Failure, retry_after},
    mask::Mask,
};
use reqwest::header::HeaderMap;
use serde_json::Value;

use crate::Model;

/// Anthropic, vLLM, OpenRouter and Gemini report a context overflow with these phrases.
const CONTEXT_OVERFLOW_PHRASES: [&str; 4] =
    ["prompt is too long", "exceed context limit", "maximum context length", "exceeds the maximum number of tokens"];

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Fatal(#[from] Failure),
    #[error("{message}")]
    Transient { message: String, retry_after: Option<Duration> },
}

impl Error {
    /// Masks secrets and shortens the message, since a provider may quote the whole request.
    pub fn masked(mut self, mask: &Mask) -> Self {
        let (Self::Fatal(Failure { message, .. }) | Self::Transient { message, .. }) = &mut self;
        *message = mask.excerpt(message, 700);
        self
    }

    pub(crate) fn transient(message: impl Into<String>) -> Self {
        Self::Transient { message: message.into(), retry_after: None }
    }

    pub(crate) fn from_response(model: &Model, status: u16, headers: &HeaderMap, body: &Value) -> Self {
        let error = if body["error"].is_null() { body } else { &body["error"] };
        let provider_message =
            error["message"].as_str().or(error.as_str()).map_or_else(|| error.to_string(), str::to_owned);
        let provider_message: String = provider_message.split_whitespace().collect::<Vec<_>>().join(" ");
        let answer = format!("{} answered {status}: {}", model.provider, provider_message.trim_end_matches('.'));
        let is = |kind: &str| error["type"] == kind || error["code"] == kind;
        let key = model.key_setting();

        let (code, message) = match status {
            _ if status == 402
                || is("insufficient_quota")
                || is("billing_error")
                || ["credit balance is too low", "reached your specified API usage limits"]
                    .iter()
                    .any(|words| provider_message.contains(words)) =>
            {
                (Code::LlmQuotaExhausted, format!("the account has no quota left; add credit ({answer})"))
            }
            _ if status == 413
                || is("context_length_exceeded")
                || is("exceed_context_size_error")
                || CONTEXT_OVERFLOW_PHRASES.iter().any(|words| provider_message.contains(words)) =>
            {
                (Code::LlmContextOverflow, answer)
            }
            _ if ["content_filter", "content_policy_violation", "invalid_prompt"].into_iter().any(is) => {
                (Code::LlmRefused, format!("the provider refused to answer; reword the request ({answer})"))
            }
            408 | 429 | 500.. => {
                return Self::Transient { message: answer, retry_after: retry_after(headers, SystemTime::now()) };
            }
            401 => (Code::LlmAuthenticationError, format!("the key was refused; check {key} ({answer})")),
            403 => (Code::LlmPermissionDenied, format!("the key may not use {model}; check {key} ({answer})")),
            _ if status == 404 || is("model_not_found") => {
                let hint = model.hint.clone().unwrap_or(format!("; check its name and {}", model.address_setting()));
                (Code::LlmModelNotFound, format!("the model {model} was not found{hint} ({answer})"))
            }
            _ => (Code::LlmBadRequest, answer),
        };
        Self::Fatal(Failure { code, message })
    }

    /// Classifies an error that came as an event, after the HTTP status 200.
    pub(crate) fn from_stream_event(model: &Model, event: &Value) -> Self {
        let status = match event["error"]["type"].as_str() {
            _ if let Some(code @ 400..600) = event["error"]["code"].as_u64() => code as u16,
            Some("invalid_request_error") => 400,
            Some("rate_limit_error") => 429,
            _ if event["error"]["code"] == "rate_limit_exceeded" => 429,
            // The Responses format names a dozen faults of an image by their code alone.
            _ if event["error"]["code"].as_str().is_some_and(|code| code.contains("image")) => 400,
            Some("overloaded_error") => 529,
            _ => 500,
        };
        Self::from_response(model, status, &HeaderMap::new(), event)
    }
}
