//! The AI SDK's UI message stream, which `useChat` reads. One run is one assistant message.

mod chunks;
mod input;
mod parts;
#[cfg(test)]
mod tests;

use std::collections::HashSet;

use abide_http::{ApiClient, ApiError, event_stream};
use axum::{
    Json,
    body::Body,
    extract::{Path, Query},
    http::StatusCode,
    response::{IntoResponse, Response, sse},
};
use serde::Deserialize;
use serde_json::{Value, json};

use self::{
    chunks::ChunkWriter,
    input::{Input, Intent},
};
use crate::{
    chat::{Chat, Follower},
    request,
};

/// Takes a new message, or the responses to what the reply has asked, and streams the reply.
pub async fn send(client: ApiClient, Path(agent): Path<String>, body: Body) -> Result<Response, ApiError> {
    let input: Input = request::parse(&client.read_body(body).await?)?;
    let permit = client.reserve_stream()?;
    let chat = Chat { client, agent, id: input.id.clone() };
    let run = match input.intent()? {
        Intent::Send(message) => chat.send(message).await?,
        Intent::Regenerate(message) => Box::pin(chat.send_again(message)).await?,
        Intent::Continue { run, parts, responses } => {
            let responded = chat.respond(&chat.run(run).await?.waiting, responses).await?;
            return Ok(stream(chat.follow(permit, run, responded).await?, ChunkWriter::continuing(&parts)));
        }
    };
    Ok(stream(chat.follow(permit, run, HashSet::new()).await?, ChunkWriter::default()))
}

/// Streams the latest reply from its start. The client replaces the message that has the same id.
///
/// A run that has ended is sent too, since the client may have lost its connection before that end.
pub async fn resume(client: ApiClient, Path((agent, id)): Path<(String, String)>) -> Result<Response, ApiError> {
    let permit = client.reserve_stream()?;
    let chat = Chat { client, agent, id };
    let Some(run) = chat.latest_run().await? else { return Ok(StatusCode::NO_CONTENT.into_response()) };
    Ok(stream(chat.follow(permit, run.id, HashSet::new()).await?, ChunkWriter::default()))
}

#[derive(Deserialize)]
pub struct PageQuery {
    cursor: Option<String>,
}

/// Returns the stored conversation, as `useChat` takes it in `messages`.
pub async fn messages(
    client: ApiClient,
    Path((agent, id)): Path<(String, String)>,
    Query(page): Query<PageQuery>,
) -> Result<Json<Value>, ApiError> {
    let history = Chat { client, agent, id }.history(page.cursor).await?;
    let messages: Vec<_> = history.replies.iter().flat_map(parts::messages_of).collect();
    let mut answer = json!({"messages": messages});
    if let Some(cursor) = history.next_cursor {
        answer["next_cursor"] = cursor.into();
    }
    Ok(Json(answer))
}

fn stream(mut follower: Follower, mut writer: ChunkWriter) -> Response {
    let event = |chunk: Value| sse::Event::default().data(chunk.to_string());
    let events = async_stream::stream! {
        loop {
            for chunk in writer.write(&follower.reply) {
                yield event(chunk);
            }
            if writer.has_finished() {
                break;
            }
            if let Err(status) = follower.advance().await {
                yield event(chunks::error(status.message()));
                break;
            }
        }
        yield sse::Event::default().data("[DONE]");
    };
    ([("x-vercel-ai-ui-message-stream", "v1")], event_stream(events)).into_response()
}
