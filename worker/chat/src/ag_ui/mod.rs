//! AG-UI. An approval or a question ends its run as an interrupt, so one of abide's runs can span several of AG-UI's.

mod events;
mod input;
mod messages;
#[cfg(test)]
mod tests;

use std::collections::HashSet;

use abide_http::{ApiClient, ApiError, event_stream};
use axum::{
    body::Body,
    extract::Path,
    response::{Response, sse},
};
use futures::{StreamExt, stream};
use serde_json::Value;
use tonic::Status;

use self::{
    events::{EventWriter, RunIds},
    input::Input,
};
use crate::{
    chat::{Chat, Follower},
    reply::Reply,
    request,
};

/// Takes the responses to interrupts and a new message, if there are any, and streams the thread's latest reply.
pub async fn run(client: ApiClient, Path(agent): Path<String>, body: Body) -> Result<Response, ApiError> {
    let input: Input = request::parse(&client.read_body(body).await?)?;
    let message = input.new_message()?;
    let permit = client.reserve_stream()?;
    let ids = RunIds { thread: input.thread_id.clone(), run: input.run_id.clone() };
    let chat = Chat { client, agent, id: input.thread_id.clone() };

    let latest = chat.latest_run().await?;
    let responded = match &latest {
        Some(run) => chat.respond(&run.waiting, input.responses(&run.waiting)?).await?,
        None => HashSet::new(),
    };
    let (run, writer) = match (message, latest) {
        (Some(message), Some(latest)) if !latest.state.is_final() => {
            (chat.send(message).await?, EventWriter::behind_another_reply(ids))
        }
        (Some(message), _) => (chat.send(message).await?, EventWriter::new(ids)),
        (None, Some(latest)) => (latest.id, EventWriter::continuing(ids, latest.id, &input.messages)),
        (None, None) => return Ok(event_stream(stream::iter(ids.empty_run()).map(to_event))),
    };
    let follower = chat.follow(permit, run, responded).await?;
    Ok(stream_reply(chat, follower, writer))
}

fn stream_reply(chat: Chat, mut follower: Follower, mut writer: EventWriter) -> Response {
    let events = async_stream::stream! {
        yield writer.run_started();
        let failure = loop {
            if writer.needs_snapshot(&follower.reply) {
                match earlier_replies(&chat, &follower.reply).await {
                    Ok(earlier) => writer.write_snapshot(&earlier, &follower.reply),
                    Err(status) => break status,
                }
            }
            for event in writer.write(&follower.reply) {
                yield event;
            }
            if writer.has_finished() {
                return;
            }
            if let Err(status) = follower.advance().await {
                break status;
            }
        };
        let error = abide_api::Error::of(&failure);
        yield events::run_error(&error.code, &error.message);
    };
    event_stream(events.map(to_event))
}

async fn earlier_replies(chat: &Chat, reply: &Reply) -> Result<Vec<Reply>, Status> {
    let replies = Box::pin(chat.history(None)).await?.replies;
    Ok(replies.into_iter().take_while(|earlier| earlier.run != reply.run).collect())
}

fn to_event(event: Value) -> sse::Event {
    sse::Event::default().data(event.to_string())
}
