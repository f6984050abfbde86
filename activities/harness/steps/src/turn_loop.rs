//! Follows a harness until it asks for something, ends its turn, crashes or stalls.

use std::time::Duration;

use abide_harness::{Answer, HarnessEvent, OwnCall, Request, TurnEnd};
use abide_llm::StopReason;
use abide_proto::{
    failure::{Code, Failure},
    message::{Part, ToolCall, text_of},
};
use abide_rules::run_limits::Notices;
use abide_rules::spending::ModelUsage;
use abide_runtime::{
    Result,
    hosting::running_harness::{AnsweredCall, RunningHarness},
    reply::streaming::Streamer,
};
use serde_json::Value;
use tokio::time::{Instant, timeout_at};

use super::{
    earlier_calls::{NOT_SENT, NOT_SENT_AND_LATE},
    gateway_tools::unwrap_request,
    live_text::LiveText,
    step::StepRunner,
    stored_answers::stored_answer,
};

/// Requests that arrive this soon after the first one join the same step, so they are approved and run concurrently.
const BATCH_WINDOW: Duration = Duration::from_millis(50);
/// How long one of the harness's own tools may be silent.
const MAX_TOOL_SILENCE: Duration = Duration::from_secs(3600);
/// After this wait a harness may have given a call up without saying so. MCP clients often wait for 60 s.
const LATE_ANSWER: Duration = Duration::from_secs(30);
const MAX_TEXT_BYTES: usize = 4 << 20;

impl StepRunner<'_> {
    /// Delivers the results of the last step's calls to the harness.
    pub(super) async fn deliver_results(&mut self, running: &mut RunningHarness, notices: &Notices) -> Result<()> {
        running.answered.clear();
        let mut pending = std::mem::take(&mut running.pending);
        // The results of the gateway's calls go first, because a refused permission may end the turn.
        pending.sort_by_key(|(_, request)| request.own_call.is_some());
        for (id, request) in pending {
            let mut answer = stored_answer(self.step_context.transcript, &id)
                .expect("a harness is only reused if all its calls have results");
            let stored = |note: &str| {
                let parts = [Part::Text(note.into())].into_iter().chain(answer.parts.clone()).collect();
                let tool = request.tool.clone();
                let arguments = request.arguments.clone();
                AnsweredCall { id: id.clone(), tool, arguments, answer: Answer { parts, is_error: answer.is_error } }
            };
            let write = if self.is_write(&request.tool) { Some(stored(NOT_SENT)) } else { None };
            if write.is_some() && request.own_call.is_none() && request.asked_at.elapsed() > LATE_ANSWER {
                running.earlier_calls.push(stored(NOT_SENT_AND_LATE));
            }
            answer.parts.extend(notices.text().map(Part::Text));
            self.answer(running, &id, request, answer).await?;
            running.answered.extend(write.map(|write| (write, std::time::Instant::now())));
        }
        Ok(())
    }

    /// Stops a harness, and records the updates of its own calls that it sent while the run waited.
    pub(super) async fn stop_harness(&mut self, mut running: RunningHarness) -> Result<()> {
        let backlog = running.harness.backlog();
        let mut asking = Vec::from_iter(running.pending.drain(..).map(|(_, request)| request));
        drop(running);
        let mut calls = Vec::new();
        for event in backlog {
            match event {
                HarnessEvent::OwnCall(call) => calls.push(call),
                HarnessEvent::Request(request) => asking.push(request),
                _ => {}
            }
        }
        let has_not_run = |call: &&OwnCall| asking.iter().flat_map(|it| &it.own_call).any(|it| it.id() == call.id());
        for call in calls.iter().filter(|call| !has_not_run(call)) {
            self.track_own_call(call).await?;
        }
        Ok(())
    }

    async fn answer(&mut self, running: &mut RunningHarness, id: &str, request: Request, answer: Answer) -> Result<()> {
        self.notes.undelivered_results.remove(id);
        match &request.own_call {
            Some(call) if answer.is_error => {
                let why = text_of(&answer.parts);
                let has_reason = why.contains(abide_rules::approval::gate::COMMENT_PREFIX);
                if has_reason {
                    // Only a prompt can carry the reason, and the process may end before the next one.
                    self.notes.undelivered_results.insert(id.to_owned());
                }
                let refusal = format!("[abide] About {}: {why}", Value::from(call.title()));
                running.unreported_refusals.push((refusal, has_reason));
            }
            Some(call) => {
                self.note_call_permitted(call).await?;
                self.save_permitted_call(call, id).await?;
            }
            None => {}
        }
        self.save().await?;
        request.answer(answer);
        Ok(())
    }

    /// Handles the harness's events until the step's reply is complete in `self.reply`. The inner error means that the
    /// harness is worth restarting.
    pub(super) async fn collect_reply(&mut self, running: &mut RunningHarness) -> Result<Result<(), Failure>> {
        let name = self.step_context.model.name().to_owned();
        let stall = self.step_context.services.settings.harness.stall;
        let mut text = LiveText::default();
        let mut requests = Vec::<Request>::new();
        let mut batch_deadline = None;
        loop {
            let silence_limit = if self.notes.open.is_empty() { stall } else { MAX_TOOL_SILENCE.max(stall) };
            let event = self.next_event(running, &mut text, silence_limit, batch_deadline).await;
            if let Some(HarnessEvent::OwnCall(_) | HarnessEvent::Request(_) | HarnessEvent::TurnEnded(Ok(_))) = &event {
                running.harness.check_gateway_connection()?;
            }
            match event {
                None if batch_deadline.is_some() => break,
                None => {
                    let why = format!("the harness `{name}` has been silent for {} s", silence_limit.as_secs());
                    return Ok(Err(Code::HarnessStalled.because(why)));
                }
                Some(HarnessEvent::Exited(why)) => {
                    return Ok(Err(Code::HarnessFailed.because(format!("the harness `{name}` has stopped: {why}"))));
                }
                Some(HarnessEvent::OwnCall(call)) => {
                    if !call.is_gateway_call() && !self.notes.open.contains_key(&call.id()) {
                        self.log_remark(text.take()).await?;
                    }
                    // A call that waits for its permission is not running.
                    if requests.iter().flat_map(|request| &request.own_call).all(|asking| asking.id() != call.id()) {
                        self.track_own_call(&call).await?;
                    }
                }
                Some(HarnessEvent::Request(request)) if request.is_withdrawn() => {}
                Some(HarnessEvent::Request(mut request)) => {
                    unwrap_request(&mut request);
                    request.arguments = self.mask_json(request.arguments).await?;
                    if let Some(call) = &request.own_call {
                        self.notes.open.remove(&call.id());
                    }
                    match running.find_repeated_call(&request) {
                        Some(stored_call) => {
                            if request.own_call.is_none() {
                                let tool = &stored_call.tool;
                                self.warn(format!(
                                    "the harness has repeated a call of {tool}, and gets its stored result"
                                ))
                                .await?;
                            }
                            self.answer(running, &stored_call.id, request, stored_call.answer).await?;
                        }
                        None => {
                            batch_deadline.get_or_insert(Instant::now() + BATCH_WINDOW);
                            requests.push(request);
                        }
                    }
                }
                Some(HarnessEvent::PermissionRefused { call, reason }) => {
                    let title = Value::from(self.masked_title(&call).await?);
                    let refusal = format!("{title} is refused, since {reason}");
                    // The harness may end its turn at this refusal, as at a person's.
                    running.unreported_refusals.push((format!("[abide] {refusal}."), false));
                    self.warn(refusal).await?;
                }
                Some(HarnessEvent::TurnEnded(ending)) => {
                    requests = Vec::new();
                    batch_deadline = None;
                    let ending = match ending {
                        Ok(ending) => ending,
                        Err(Failure { code, message }) => {
                            return Err(code.because(self.mask_text(message).await?).into());
                        }
                    };
                    let Some(prompt) = self.end_turn(running, ending, &text.whole).await? else { break };
                    self.log_remark(text.take()).await?;
                    running.harness.prompt(prompt);
                }
                Some(HarnessEvent::Text(_) | HarnessEvent::TokenUsage(_) | HarnessEvent::OtherUpdate) => {}
            }
        }
        let text = self.mask_text(text.take()).await?;
        if !text.is_empty() || requests.is_empty() {
            self.reply.parts.push(Part::Text(text));
        }
        for (index, request) in requests.into_iter().enumerate() {
            let id = self.id().call(index as u32).operation().to_string();
            let name = request.tool.clone();
            let arguments = request.arguments.to_string();
            self.reply.parts.push(Part::Call(ToolCall { id: id.clone(), name, arguments, opaque: Default::default() }));
            self.notes.undelivered_results.insert(id.clone());
            running.pending.push((id, request));
        }
        Ok(Ok(()))
    }

    /// Returns a prompt if the harness is to go on. Some harnesses end their turn at a refusal, and no harness has been
    /// told the reason yet.
    async fn end_turn(
        &mut self,
        running: &mut RunningHarness,
        ending: TurnEnd,
        text: &str,
    ) -> Result<Option<Vec<Part>>> {
        let refusals = std::mem::take(&mut running.unreported_refusals);
        let has_reason = refusals.iter().any(|(_, has_reason)| *has_reason);
        let mut prompt: Vec<Part> = refusals.into_iter().map(|(why, _)| Part::Text(why)).collect();
        let transcript = self.step_context.transcript;
        self.notes.undelivered_results.retain(|id| stored_answer(transcript, id).is_none_or(|answer| !answer.is_error));

        if ending == TurnEnd::Cancelled {
            if prompt.is_empty() {
                let why =
                    "the harness has given up its turn, though abide has neither cancelled it nor refused anything";
                return Err(Code::HarnessFailed.because(why).into());
            }
            prompt.push(Part::Text(self.describe_cancelled_turn(running).await?));
            return Ok(Some(prompt));
        }
        self.close_open_calls_as_unknown().await?;
        if has_reason || (!prompt.is_empty() && text.trim().is_empty()) {
            return Ok(Some(prompt));
        }
        self.reply.stop = if ending == TurnEnd::CutOff { StopReason::CutOff } else { StopReason::Finished };
        self.notes.in_turn = false;
        Ok(None)
    }

    /// Streams the harness's text, and returns the next event that needs handling. Returns `None` after too long a
    /// silence, or at the deadline.
    async fn next_event(
        &mut self,
        running: &mut RunningHarness,
        text: &mut LiveText,
        silence_limit: Duration,
        deadline: Option<Instant>,
    ) -> Option<HarnessEvent> {
        let streamer = Streamer::new(&self.step_context.services.store, self.id(), &self.step_context.context.mask);
        let mask = self.mask.current();
        let next = async {
            loop {
                match timeout_at(deadline.unwrap_or(Instant::now() + silence_limit), running.harness.next()).await {
                    Ok(HarnessEvent::Text(piece)) if text.whole.len() < MAX_TEXT_BYTES => {
                        // Lines that cannot be masked are not streamed.
                        if let Some(lines) = text.push(&piece, &mask)
                            && let Ok(Value::String(lines)) = self.workspace.mask_secrets(lines.into()).await
                        {
                            streamer.push(&lines);
                        }
                    }
                    Ok(HarnessEvent::Text(_)) => {
                        return Err(Some(HarnessEvent::Exited("it has written 4 MiB without a pause".into())));
                    }
                    Ok(HarnessEvent::TokenUsage(usage)) => {
                        let cached = usage.cache_read + usage.cache_write;
                        self.reply.tokens.input += usage.input_tokens.saturating_sub(cached);
                        self.reply.tokens.cache_read += usage.cache_read;
                        self.reply.tokens.cache_write += usage.cache_write;
                        self.reply.tokens.output += usage.output_tokens;
                    }
                    Ok(HarnessEvent::OtherUpdate) => {}
                    Ok(gone @ HarnessEvent::Exited(_)) => return Err(Some(gone)),
                    Err(_) if deadline.is_none() => return Err(None),
                    other => return Ok(other.ok()),
                }
            }
        };
        // After an error, watchers are told that the text so far is void.
        streamer.stream_during(next).await.unwrap_or_else(|broken| broken)
    }

    /// Cleans up after a step that ends without a reply, once its harness has stopped. The notes stay for the session's
    /// next harness.
    pub(super) async fn abandon(&mut self) -> Result<()> {
        self.close_interrupted_calls().await?;
        let model = self.step_context.model;
        let spent = ModelUsage::new(model, model.usage(self.reply.tokens));
        self.step_context.services.store.add_usage(self.id().run, &spent).await?;
        self.snapshot().await
    }
}
