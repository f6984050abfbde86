//! Follows a harness until it asks for something, ends its turn, crashes or stalls.

use std::time::Duration;

use abide_harness::{Answer, Happening, OwnCall, Request};
use abide_llm::Stop;
use abide_proto::{
    event::EventKind,
    failure::{Code, Failure},
    message::{Part, ToolCall, text_of},
    run::CallOutcome,
};
use serde_json::Value;
use tokio::time::{Instant, timeout_at};

use super::{
    Live, Work,
    live_text::LiveText,
    prompt::{self, Made, NOT_SENT, NOT_SENT_AND_LATE},
};
use crate::{
    Result,
    llm_call::{guards::Notices, streaming::Streamer},
};

/// Requests that arrive this soon after the first one join the same step, so they are approved and run concurrently.
const COMPANY: Duration = Duration::from_millis(50);
/// How long one of the harness's own tools may be silent.
const LONGEST_TOOL: Duration = Duration::from_secs(3600);
/// After this wait a harness may have given a call up without saying so. MCP clients often wait for 60 s.
const LATE_ANSWER: Duration = Duration::from_secs(30);
const MAX_TEXT_BYTES: usize = 4 << 20;

impl Live {
    /// Returns the stored call that this request repeats, if there is one.
    fn made_before(&mut self, request: &Request) -> Option<Made> {
        let is_same = |made: &Made| (&made.tool, &made.arguments) == (&request.tool, &request.arguments);
        let retried = self.answered.iter().find(|(made, at)| is_same(made) && request.asked_at < *at);
        let retried = retried.map(|(made, _)| made.clone());
        retried.or_else(|| self.inherited.iter().rposition(is_same).map(|index| self.inherited.remove(index)))
    }
}

impl Work<'_> {
    /// Delivers the results of the last step's calls to the harness.
    pub(super) async fn hand_over(&mut self, live: &mut Live, notices: &Notices) -> Result<()> {
        live.answered.clear();
        for (id, request) in std::mem::take(&mut live.pending) {
            let mut answer = prompt::result(self.sitting.transcript, &id)
                .expect("a harness is only reused if all its calls have results");
            let stored = |note: &str| {
                let parts = [Part::Text(note.into())].into_iter().chain(answer.parts.clone()).collect();
                let tool = request.tool.clone();
                let arguments = request.arguments.clone();
                Made { id: id.clone(), tool, arguments, answer: Answer { parts, is_error: answer.is_error } }
            };
            let write = if self.is_write(&request.tool) { Some(stored(NOT_SENT)) } else { None };
            if write.is_some() && request.own_call.is_none() && request.asked_at.elapsed() > LATE_ANSWER {
                live.inherited.push(stored(NOT_SENT_AND_LATE));
            }
            answer.parts.extend(notices.text().map(Part::Text));
            self.answer(live, &id, request, answer).await?;
            live.answered.extend(write.map(|write| (write, std::time::Instant::now())));
        }
        Ok(())
    }

    /// Stops a harness, and records the updates of its own calls that it sent while the run waited.
    pub(super) async fn dismiss(&mut self, mut live: Live) -> Result<()> {
        let backlog = live.harness.backlog();
        let mut asking = Vec::from_iter(live.pending.drain(..).map(|(_, request)| request));
        drop(live);
        let mut calls = Vec::new();
        for happening in backlog {
            match happening {
                Happening::OwnCall(call) => calls.push(call),
                Happening::Request(request) => asking.push(request),
                _ => {}
            }
        }
        let has_not_run = |call: &&OwnCall| asking.iter().flat_map(|it| &it.own_call).any(|it| it.id() == call.id());
        for call in calls.iter().filter(|call| !has_not_run(call)) {
            self.track(call).await?;
        }
        Ok(())
    }

    async fn answer(&mut self, live: &mut Live, id: &str, request: Request, answer: Answer) -> Result<()> {
        self.notes.unhanded.remove(id);
        match &request.own_call {
            Some(call) if answer.is_error => {
                let why = text_of(&answer.parts);
                live.untold.push((
                    format!("[abide] About {}: {why}", Value::from(call.title())),
                    why.contains(abide_dispatch::COMMENT),
                ));
            }
            Some(call) => {
                self.note_call_permitted(call).await?;
                self.open(call).await?;
            }
            None => {}
        }
        self.save().await?;
        request.answer(answer);
        Ok(())
    }

    /// Handles the harness's events until the step's reply is complete in `self.reply`. The inner error means that the
    /// harness is worth restarting.
    pub(super) async fn listen(&mut self, live: &mut Live) -> Result<Result<(), Failure>> {
        let name = self.sitting.model.name().to_owned();
        let stall = self.sitting.services.settings.harness.stall;
        let mut text = LiveText::default();
        let mut requests = Vec::<Request>::new();
        let mut company = None;
        loop {
            let patience = if self.notes.open.is_empty() { stall } else { LONGEST_TOOL.max(stall) };
            match self.hear(live, &mut text, patience, company).await {
                None if company.is_some() => break,
                None => {
                    let why = format!("the harness `{name}` has been silent for {} s", patience.as_secs());
                    return Ok(Err(Code::HarnessStalled.because(why)));
                }
                Some(Happening::Gone(why)) => {
                    return Ok(Err(Code::HarnessFailed.because(format!("the harness `{name}` has stopped: {why}"))));
                }
                Some(Happening::OwnCall(call)) => {
                    if !call.is_gateways() && !self.notes.open.contains_key(&call.id()) {
                        self.remark(text.take()).await?;
                    }
                    // A call that waits for its permission is not running.
                    if requests.iter().flat_map(|request| &request.own_call).all(|asking| asking.id() != call.id()) {
                        self.track(&call).await?;
                    }
                }
                Some(Happening::Request(request)) if request.is_withdrawn() => {}
                Some(Happening::Request(mut request)) => {
                    request.arguments = self.veil(request.arguments).await?;
                    if let Some(call) = &request.own_call {
                        self.notes.open.remove(&call.id());
                    }
                    match live.made_before(&request) {
                        Some(made) => {
                            if request.own_call.is_none() {
                                let tool = &made.tool;
                                self.warn(format!(
                                    "the harness has repeated a call of {tool}, and gets its stored result"
                                ))
                                .await?;
                            }
                            self.answer(live, &made.id, request, made.answer).await?;
                        }
                        None => {
                            company.get_or_insert(Instant::now() + COMPANY);
                            requests.push(request);
                        }
                    }
                }
                Some(Happening::Unanswerable(call)) => {
                    let title = Value::from(self.masked_title(&call).await?);
                    self.warn(format!("{title} is refused, since the harness offers no way to allow it just once"))
                        .await?;
                }
                Some(Happening::TurnEnded(ending)) => {
                    requests = Vec::new();
                    company = None;
                    self.reply.stop = match ending {
                        Ok(true) => Stop::CutOff,
                        Ok(false) => Stop::Finished,
                        Err(Failure { code, message }) => {
                            return Err(code.because(self.veil_text(message).await?).into());
                        }
                    };
                    self.lose_open_calls().await?;
                    // Some harnesses end their turn at a refusal, and no harness has been told the reason yet.
                    let untold = std::mem::take(&mut live.untold);
                    if untold.iter().all(|(_, has_reason)| !has_reason && !text.whole.trim().is_empty()) {
                        self.notes.in_turn = false;
                        break;
                    }
                    self.remark(text.take()).await?;
                    live.harness.prompt(untold.into_iter().map(|(why, _)| Part::Text(why)).collect());
                }
                Some(Happening::Text(_) | Happening::Spent(_) | Happening::Alive) => {}
            }
        }
        let text = self.veil_text(text.take()).await?;
        if !text.is_empty() || requests.is_empty() {
            self.reply.parts.push(Part::Text(text));
        }
        for (index, request) in requests.into_iter().enumerate() {
            let id = self.id().call(index as u32).operation().to_string();
            let name = request.tool.clone();
            let arguments = request.arguments.to_string();
            self.reply.parts.push(Part::Call(ToolCall { id: id.clone(), name, arguments, opaque: Default::default() }));
            self.notes.unhanded.insert(id.clone());
            live.pending.push((id, request));
        }
        Ok(Ok(()))
    }

    /// Streams the harness's text, and returns the next event that needs handling. Returns `None` after too long a
    /// silence, or at the deadline.
    async fn hear(
        &mut self,
        live: &mut Live,
        text: &mut LiveText,
        patience: Duration,
        deadline: Option<Instant>,
    ) -> Option<Happening> {
        let streamer = Streamer::new(&self.sitting.services.store, self.id(), &self.sitting.context.mask);
        let mask = self.mask.current();
        let heard = async {
            loop {
                match timeout_at(deadline.unwrap_or(Instant::now() + patience), live.harness.next()).await {
                    Ok(Happening::Text(piece)) if text.whole.len() < MAX_TEXT_BYTES => {
                        // Lines that cannot be masked are not streamed.
                        if let Some(lines) = text.push(&piece, &mask)
                            && let Ok(Value::String(lines)) = self.workspace.veil(lines.into()).await
                        {
                            streamer.push(&lines);
                        }
                    }
                    Ok(Happening::Text(_)) => {
                        return Err(Some(Happening::Gone("it has written 4 MiB without a pause".into())));
                    }
                    Ok(Happening::Spent(spent)) => {
                        self.reply.tokens.input += spent.input_tokens;
                        self.reply.tokens.output += spent.output_tokens;
                    }
                    Ok(Happening::Alive) => {}
                    Ok(gone @ Happening::Gone(_)) => return Err(Some(gone)),
                    Err(_) if deadline.is_none() => return Err(None),
                    other => return Ok(other.ok()),
                }
            }
        };
        // After an error, watchers are told that the text so far is void.
        streamer.alongside(heard).await.unwrap_or_else(|broken| broken)
    }

    async fn open(&mut self, call: &OwnCall) -> Result<()> {
        let title = self.masked_title(call).await?;
        self.notes.open.insert(call.id(), (call.kind(), title));
        Ok(())
    }

    async fn track(&mut self, call: &OwnCall) -> Result<()> {
        match call.has_succeeded() {
            _ if call.is_gateways() => drop(self.notes.open.remove(&call.id())),
            None => self.open(call).await?,
            Some(has_succeeded) => {
                self.note_call_ended(call).await?;
                let outcome = if has_succeeded { CallOutcome::Ok } else { CallOutcome::Error };
                let title = self.masked_title(call).await?;
                let output = self.veil_text(call.output()).await?;
                self.log(EventKind::HarnessCall { kind: call.kind(), title, outcome }, OwnCall::shortened(output))
                    .await?;
                self.notes.open.remove(&call.id());
            }
        }
        self.save().await
    }

    /// Logs the open calls with an unknown outcome, and returns their titles.
    pub(super) async fn lose_open_calls(&mut self) -> Result<Vec<String>> {
        let mut titles = Vec::new();
        for (kind, title) in std::mem::take(&mut self.notes.open).into_values() {
            titles.push(title.clone());
            self.log(EventKind::HarnessCall { kind, title, outcome: CallOutcome::Unknown }, String::new()).await?;
        }
        Ok(titles)
    }

    /// Cleans up after a step that ends without a reply, once its harness has stopped. The notes stay for the session's
    /// next harness.
    pub(super) async fn give_up(&mut self) -> Result<()> {
        self.lose_open_calls().await?;
        let usage = self.sitting.model.usage(self.reply.tokens);
        self.sitting.services.store.charge(self.id().run, usage).await?;
        self.snapshot().await
    }

    /// Logs text that the harness wrote between its calls. Such text is not part of its answer.
    async fn remark(&self, text: String) -> Result<()> {
        if text.trim().is_empty() { Ok(()) } else { self.log(EventKind::Remark, self.veil_text(text).await?).await }
    }

    pub(super) async fn warn(&self, message: String) -> Result<()> {
        self.log(EventKind::Warning { message: self.veil_text(message).await? }, String::new()).await
    }

    async fn log(&self, kind: EventKind, text: String) -> Result<()> {
        Ok(self.sitting.services.store.log_text(self.id().run, kind, text).await?)
    }

    /// A harness reads the workspace's secret files for itself, so their values are masked along with the run's secrets and its login.
    async fn veil(&self, value: Value) -> Result<Value> {
        Ok(self.workspace.veil(self.mask.current().json(&value)).await?)
    }

    async fn masked_title(&self, call: &OwnCall) -> Result<String> {
        Ok(OwnCall::shortened_title(self.veil_text(call.whole_title().into()).await?))
    }

    pub(super) async fn veil_text(&self, text: String) -> Result<String> {
        Ok(self.veil(text.into()).await?.as_str().unwrap_or_default().into())
    }
}
