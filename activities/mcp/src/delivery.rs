//! Reads what came back from a call: a result, proof that it did not run, or neither.

use abide_dispatch::Delivery;
use abide_proto::{
    failure::{chain, root_cause},
    message::Part,
    run::CallOutcome,
    tool::ToolResult,
};
use rmcp::{
    ServiceError,
    model::{CallToolResult, ContentBlock, EmbeddedResource, ResourceContents, ServerResult},
    transport::{DynamicTransportError, streamable_http_client::StreamableHttpError},
};

pub(crate) const MAX_RESULT_BYTES: usize = 64 << 20;

type HttpError = StreamableHttpError<reqwest::Error>;

pub(crate) fn of(response: Result<ServerResult, ServiceError>) -> Delivery {
    let error = |text: String| Delivery::Answered(ToolResult::text(CallOutcome::Error, text));
    match response {
        Ok(ServerResult::CallToolResult(result)) => Delivery::Answered(convert(result)),
        Ok(_) => Delivery::Lost("the server's answer was not a tool result".into()),
        Err(ServiceError::McpError(refusal)) => {
            error(format!("The server answered with error {}: {}", refusal.code.0, refusal.message))
        }
        Err(ServiceError::ResponseTooLarge { .. }) => {
            error("The server answered, but with over 128 MiB, which is too much to read.".into())
        }
        Err(ServiceError::TransportSend(failure)) if proves_not_run(&failure) => {
            Delivery::NotSent(format!("{}.", describe(&failure)))
        }
        Err(ServiceError::TransportSend(failure)) => Delivery::Lost(describe(&failure)),
        Err(ServiceError::TransportClosed) => Delivery::Lost("the connection to the server closed".into()),
        Err(ServiceError::Timeout { timeout }) => {
            Delivery::Lost(format!("the server was silent for {} s", timeout.as_secs()))
        }
        Err(other) => Delivery::Lost(chain(&other)),
    }
}

pub(crate) fn ends_the_session(error: &ServiceError) -> bool {
    match error {
        ServiceError::TransportClosed => true,
        // One failed request leaves an HTTP session, and the state in it, as it was.
        ServiceError::TransportSend(failure) => {
            !matches!(failure.error.downcast_ref::<HttpError>(), Some(HttpError::Client(_) | HttpError::HttpStatus(_)))
        }
        _ => false,
    }
}

/// When in doubt this says no, since yes lets a write be sent again.
fn proves_not_run(failure: &DynamicTransportError) -> bool {
    match failure.error.downcast_ref::<HttpError>() {
        Some(HttpError::Client(error)) => error.is_connect(),
        Some(HttpError::SessionExpired | HttpError::AuthRequired(_) | HttpError::InsufficientScope(_)) => true,
        Some(HttpError::UnexpectedServerResponse(text)) => text.starts_with("HTTP 401"),
        _ => false,
    }
}

pub(crate) fn describe(failure: &DynamicTransportError) -> String {
    match failure.error.downcast_ref::<HttpError>() {
        Some(HttpError::Client(error)) if let Some(url) = error.url().filter(|_| error.is_connect()) => {
            format!(
                "cannot reach {} ({}); check that it runs, and its `url`",
                url.origin().ascii_serialization(),
                root_cause(error)
            )
        }
        Some(HttpError::Client(error)) => root_cause(error),
        Some(HttpError::SessionExpired) => "the server no longer knows the session".into(),
        Some(HttpError::AuthRequired(_)) => "the server refused the credentials (HTTP 401); check its `headers`".into(),
        Some(HttpError::UnexpectedServerResponse(text)) => {
            format!(
                "the server answered {}",
                text.chars().take(300).collect::<String>().trim_end_matches([':', ' ', '\n'])
            )
        }
        _ => chain(&*failure.error),
    }
}

fn convert(result: CallToolResult) -> ToolResult {
    let mut parts: Vec<_> = result.content.into_iter().map(part).collect();
    // Servers are meant to repeat structured content as text, and not all do.
    if let Some(structured) =
        result.structured_content.filter(|_| !parts.iter().any(|part| matches!(part, Part::Text(_))))
    {
        parts.push(Part::Text(structured.to_string()));
    }
    ToolResult { outcome: if result.is_error == Some(true) { CallOutcome::Error } else { CallOutcome::Ok }, parts }
}

fn part(block: ContentBlock) -> Part {
    match block {
        ContentBlock::Text(text) => Part::Text(text.text),
        ContentBlock::Image(image) => Part::Image { media_type: image.mime_type, base64: image.data },
        ContentBlock::ResourceLink(link) => Part::Text(format!("[resource {}: {}]", link.name, link.uri)),
        ContentBlock::Resource(EmbeddedResource {
            resource: ResourceContents::TextResourceContents { text, .. },
            ..
        }) => Part::Text(text),
        _ => Part::Text("[The result holds audio or binary content here, which cannot be shown.]".into()),
    }
}

pub(crate) fn cut_to_limit(parts: &mut Vec<Part>) {
    let mut room = MAX_RESULT_BYTES;
    let size = |part: &Part| match part {
        Part::Text(text) | Part::Image { base64: text, .. } => text.len(),
        Part::Call(_) | Part::Opaque(_) => 0,
    };
    let Some(over) = parts.iter().position(|part| room.checked_sub(size(part)).map(|left| room = left).is_none())
    else {
        return;
    };
    parts.truncate(over + 1);
    if let Some(Part::Text(mut text)) = parts.pop() {
        text.truncate(text.floor_char_boundary(room));
        parts.push(Part::Text(text));
    }
    parts.push(Part::Text("[The result was cut here, at the limit of 64 MiB.]".into()));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_result_is_cut_at_the_limit_and_says_so() {
        let mut parts =
            vec![Part::Text("a".repeat(MAX_RESULT_BYTES - 3)), Part::Text("éé".into()), Part::Text("rest".into())];
        cut_to_limit(&mut parts);
        assert_eq!(
            parts[1..],
            [Part::Text("é".into()), Part::Text("[The result was cut here, at the limit of 64 MiB.]".into())]
        );
    }
}
