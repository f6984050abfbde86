//! Streams a run's new events and its partial reply as server-sent events. Each carries rendered markup as a JSON
//! string.

use std::{convert::Infallible, time::Duration};

use abide_api::{WatchRunRequest, watch_run_response::Update};
use abide_proto::{
    event::{Delta, Event, EventKind, View},
    id::RunId,
};
use axum::{
    extract::{Path, Query},
    response::{IntoResponse, Sse, sse},
};
use futures::StreamExt;
use serde::Deserialize;
use serde_json::Value;

use crate::{timeline, user::User};

/// How often a run that has ended is looked at again, since it can be recovered.
const POLL_INTERVAL: Duration = Duration::from_secs(2);
/// All of a draft is rendered again for each piece, so it stops growing here.
const MAX_DRAFT_BYTES: usize = 64 << 10;

#[derive(Deserialize)]
pub struct Cursor {
    after: u64,
}

/// The stream ends at any error. The script then reconnects, and continues after the last event that it has.
pub async fn follow(
    mut user: User,
    Path(run): Path<RunId>,
    Query(Cursor { mut after }): Query<Cursor>,
) -> impl IntoResponse {
    let message = |name: &str, markup: String| sse::Event::default().event(name).data(Value::from(markup).to_string());
    let messages = async_stream::stream! {
    let mut draft = String::new();
    let mut finished_step = 0;
            loop {
                let view = Some(View::Debug.to_string());
                let request = WatchRunRequest { run: run.to_string(), after, follow: true, view, ..Default::default() };
                let Ok(mut updates) = user.api.watch_run(request).await.map(tonic::Response::into_inner) else { return };
                while let Some(response) = updates.next().await {
                    let Ok(response) = response else { return };
                    let had_draft = !draft.is_empty();
                    match response.update {
                        Some(Update::Event(event)) => {
                            let Ok(event) = Event::try_from(event) else { return };
                            after = event.seq;
                            match event.kind {
                                EventKind::AssistantMessage { step, .. } => (draft, finished_step) = (String::new(), step),
                                EventKind::Remark | EventKind::Ended { .. } | EventKind::Retry { .. } => draft.clear(),
                                _ => {}
                            }
                            if let Some(entry) = timeline::render_event(run, &event, false) {
                                yield message("entry", entry.0);
                            }
                        }
                        Some(Update::Delta(delta)) => match delta.into() {
                            Delta::Text { step, text, .. } if step > finished_step && draft.len() < MAX_DRAFT_BYTES => {
                                draft += &text;
                                yield message("draft", timeline::draft(&draft).0);
                            }
                            Delta::Text { .. } => {}
                            Delta::Reset { .. } => draft.clear(),
                        },
                        _ => yield message("change", String::new()),
                    }
                    if had_draft && draft.is_empty() {
                        yield message("draft", String::new());
                    }
                }
                tokio::time::sleep(POLL_INTERVAL).await;
            }
        };
    Sse::new(messages.map(Ok::<_, Infallible>)).keep_alive(sse::KeepAlive::default())
}
