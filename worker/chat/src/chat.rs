//! One chat, reached through the API. Its id is only a key among the caller's own sessions with the agent.

use std::collections::HashSet;

use abide_api::{
    AnswerRequest, DecideRequest, FindSessionRequest, GetRunRequest, Json, ListRunsRequest, StartRunRequest,
    WatchRunRequest, WatchRunResponse, watch_run_response::Update,
};
use abide_http::{ApiClient, ApiError, StreamPermit};
use abide_proto::{
    event::View,
    id::{RunId, WaitId},
    question::Request,
    run::{Run, RunState, Waiting},
};
use futures::{Stream, StreamExt, stream::BoxStream};
use tonic::{Code, Status};

use crate::{
    ids,
    reply::Reply,
    request::{Response, UserMessage},
};

/// How many of the user's messages, with their replies, are read for one request.
const TURNS_PER_PAGE: u32 = 100;

pub struct Chat {
    pub client: ApiClient,
    pub agent: String,
    pub id: String,
}

/// The latest turns before a cursor, oldest first.
#[derive(Default)]
pub struct History {
    pub replies: Vec<Reply>,
    pub next_cursor: Option<String>,
}

impl Chat {
    /// Starts the run for a message. A message that has been sent before gives the run that it has started then.
    pub async fn send(&self, message: UserMessage) -> Result<RunId, Status> {
        if let Some(run) = ids::run_of(&message.id) {
            self.run(run).await?;
            if self.read(run).await?.user_message != Some(message.text) {
                return Err(Status::failed_precondition("a message that has been sent cannot be edited"));
            }
            return Ok(run);
        }
        let request = StartRunRequest {
            name: self.agent.clone(),
            message: Some(message.text),
            session_key: Some(self.id.clone()),
            request_id: Some(message.id),
            ..Default::default()
        };
        Ok(read_run(self.client.api().start_run(request).await?.into_inner().run)?.id)
    }

    /// Does the same as [`Self::send`], except that the chat's last message gets a new run if its reply has broken off.
    ///
    /// The new run continues the session, so its model sees what the broken one has done.
    pub async fn send_again(&self, message: UserMessage) -> Result<RunId, Status> {
        let text = message.text.clone();
        let latest = self.latest_run().await?;
        let first = self.run(self.send(message).await?).await?;
        let Some(latest) = latest else { return Ok(first.id) };
        if !has_broken_off(&first) || latest.created_at < first.created_at {
            return Ok(first.id);
        }
        // The latest run is the first one, or an earlier retry of it, unless the user has said something else since.
        if self.read(latest.id).await?.user_message.as_ref() != Some(&text) {
            return Ok(first.id);
        }
        if !has_broken_off(&latest) {
            return Ok(latest.id);
        }
        self.send(UserMessage { id: format!("retry-of-{}", latest.id), text }).await
    }

    /// Returns a run that the client has named, if it is one of this chat's.
    pub async fn run(&self, id: RunId) -> Result<Run, Status> {
        let request = GetRunRequest { run: id.to_string(), ..Default::default() };
        let run = read_run(self.client.api().get_run(request).await?.into_inner().run)?;
        if self.session().await? != Some(run.session.to_string()) {
            return Err(Status::not_found("this chat has no such message"));
        }
        Ok(run)
    }

    pub async fn latest_run(&self) -> Result<Option<Run>, Status> {
        let (runs, _) = self.runs(1, None).await?;
        Ok(runs.into_iter().next())
    }

    pub async fn history(&self, cursor: Option<String>) -> Result<History, Status> {
        let (runs, next_cursor) = self.runs(TURNS_PER_PAGE, cursor).await?;
        let mut replies = Vec::new();
        for run in runs.iter().rev() {
            replies.push(self.read(run.id).await?);
        }
        Ok(History { replies, next_cursor })
    }

    /// Passes on the responses to what still waits, and returns the ids of those. A client repeats its old responses,
    /// and somebody else may have been first, so the others are ignored. The stream then shows what stands.
    pub async fn respond(
        &self,
        waiting: &Waiting,
        responses: Vec<(String, Response)>,
    ) -> Result<HashSet<WaitId>, Status> {
        let mut responded = HashSet::new();
        for (id, response) in responses {
            let approval = waiting.approvals.iter().find(|approval| approval.id.to_string() == id);
            let question = waiting.questions.iter().find(|question| question.id.to_string() == id);
            match (response, approval, question) {
                (Response::Decision { decision, comment, arguments }, Some(approval), _) => {
                    let request = DecideRequest {
                        approval: id,
                        decision: decision.to_string(),
                        comment,
                        arguments: arguments.as_ref().map(Json::from),
                        ..Default::default()
                    };
                    self.client.api().decide(request).await?;
                    responded.insert(approval.id.into());
                }
                // The login's callback closes its question.
                (Response::Accept { .. }, _, Some(question)) if matches!(question.request, Request::Login { .. }) => {
                    responded.insert(question.id.into());
                }
                (Response::Accept { content }, _, Some(question)) => {
                    let content = content.as_ref().map(Json::from);
                    self.client.api().answer(AnswerRequest { question: id, content, ..Default::default() }).await?;
                    responded.insert(question.id.into());
                }
                (Response::Decline, _, Some(question)) => {
                    let request = AnswerRequest { question: id, decline: true, ..Default::default() };
                    self.client.api().answer(request).await?;
                    responded.insert(question.id.into());
                }
                _ => {}
            }
        }
        Ok(responded)
    }

    pub async fn follow(
        &self,
        permit: StreamPermit,
        run: RunId,
        responded: HashSet<WaitId>,
    ) -> Result<Follower, ApiError> {
        let request = WatchRunRequest { follow: true, ..whole_log(run) };
        let mut updates = self.client.watch_run_with(permit, request).await?;
        let mut reply = Reply::new(run, responded);
        catch_up(&mut updates, &mut reply).await?;
        Ok(Follower { updates, reply })
    }

    /// Returns a run's turn as it stands.
    async fn read(&self, run: RunId) -> Result<Reply, Status> {
        let mut updates = self.client.api().watch_run(whole_log(run)).await?.into_inner();
        let mut reply = Reply::new(run, HashSet::new());
        catch_up(&mut updates, &mut reply).await?;
        Ok(reply)
    }

    /// A chat has no session until its first message.
    async fn session(&self) -> Result<Option<String>, Status> {
        let request =
            FindSessionRequest { name: self.agent.clone(), session_key: self.id.clone(), ..Default::default() };
        match self.client.api().find_session(request).await {
            Ok(found) => Ok(Some(found.into_inner().session)),
            Err(status) if status.code() == Code::NotFound => Ok(None),
            Err(status) => Err(status),
        }
    }

    /// Returns a page of runs, newest first, and the cursor of the next page.
    async fn runs(&self, limit: u32, cursor: Option<String>) -> Result<(Vec<Run>, Option<String>), Status> {
        let Some(session) = self.session().await? else { return Ok(Default::default()) };
        let request = ListRunsRequest { session: Some(session), limit, cursor, ..Default::default() };
        let page = self.client.api().list_runs(request).await?.into_inner();
        let runs: Result<_, _> = page.runs.into_iter().map(|run| read_run(Some(run))).collect();
        Ok((runs?, page.next_cursor))
    }
}

/// Keeps a reply up to date with its run.
pub struct Follower {
    updates: BoxStream<'static, Result<WatchRunResponse, Status>>,
    pub reply: Reply,
}

impl Follower {
    /// Waits for the next update, and applies it.
    pub async fn advance(&mut self) -> Result<(), Status> {
        let update = next_update(&mut self.updates).await?;
        apply(&mut self.reply, update)
    }
}

fn has_broken_off(run: &Run) -> bool {
    run.state.is_final() && run.state != RunState::Completed
}

fn whole_log(run: RunId) -> WatchRunRequest {
    WatchRunRequest { run: run.to_string(), view: Some(View::Debug.to_string()), ..Default::default() }
}

/// Applies all that is stored. The API sends the run itself after those events.
async fn catch_up(
    updates: &mut (impl Stream<Item = Result<WatchRunResponse, Status>> + Unpin),
    reply: &mut Reply,
) -> Result<(), Status> {
    loop {
        let update = next_update(updates).await?;
        let is_last = matches!(update, Some(Update::Run(_)));
        apply(reply, update)?;
        if is_last {
            return Ok(());
        }
    }
}

async fn next_update(
    updates: &mut (impl Stream<Item = Result<WatchRunResponse, Status>> + Unpin),
) -> Result<Option<Update>, Status> {
    let response = updates.next().await.ok_or_else(|| Status::unavailable("the run's stream has ended early"))?;
    Ok(response?.update)
}

fn apply(reply: &mut Reply, update: Option<Update>) -> Result<(), Status> {
    match update {
        Some(Update::Event(event)) => reply.apply_event(event.try_into().map_err(unreadable)?),
        Some(Update::Delta(delta)) => reply.apply_delta(delta.into()),
        Some(Update::Run(run)) => reply.apply_run(read_run(Some(run))?),
        Some(Update::Outage(_)) | None => {}
    }
    Ok(())
}

fn read_run(run: Option<abide_api::Run>) -> Result<Run, Status> {
    run.unwrap_or_default().try_into().map_err(unreadable)
}

fn unreadable(error: impl std::fmt::Display) -> Status {
    Status::internal(format!("the API's answer cannot be read: {error}"))
}
