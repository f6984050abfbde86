//! Writes a stream as server-sent events.

use std::{convert::Infallible, future::ready, time::Duration};

use axum::response::{
    IntoResponse, Response,
    sse::{Event, KeepAlive, Sse},
};
use futures::{Stream, StreamExt};
use serde_json::json;
use tonic::Status;

use crate::error::ApiError;

/// Proxies commonly close a response that has been silent for 30 or 60 s.
const KEEP_ALIVE_EVERY: Duration = Duration::from_secs(25);

/// The stream is polled only as fast as its client reads, so nothing piles up for a slow one.
pub fn event_stream(events: impl Stream<Item = Event> + Send + 'static) -> Response {
    let events = Sse::new(events.map(Ok::<_, Infallible>)).keep_alive(KeepAlive::new().interval(KEEP_ALIVE_EVERY));
    // Without this header, nginx would hold the events back.
    ([("x-accel-buffering", "no")], events).into_response()
}

/// The status has been sent by the time that a stream fails, so its last event is the error.
pub(crate) fn ending_at_error(events: impl Stream<Item = Result<Event, Status>>) -> impl Stream<Item = Event> {
    events.scan(false, |has_failed, event| {
        if *has_failed {
            return ready(None);
        }
        *has_failed = event.is_err();
        ready(Some(event.unwrap_or_else(error_event)))
    })
}

fn error_event(status: Status) -> Event {
    Event::default().event("error").data(json!({"error": ApiError::from(status).to_json()}).to_string())
}
