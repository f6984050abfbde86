//! What a harness is told at the start of a turn: what is new, and whatever of the past it may lack.

use abide_harness::Answer;
use abide_peers::Received;
use abide_proto::{
    harness::HarnessPermission,
    id::Digest,
    message::{Message, Part, Role, calls_of, clip, text_of},
};
use abide_store::StepInputs;
use serde_json::Value;

use super::{Live, Work};
use crate::{
    Result,
    llm_call::{guards::Notices, transcript::Transcript},
};

const DIGEST_CHARS: usize = 48_000;
const ENTRY_CHARS: usize = 4_000;
const INTERRUPTED: &str = "[abide] Your last turn was cut short. Where your own record says that a call failed or has no result, \
    this is what holds:";

pub(super) const NOT_SENT: &str =
    "[abide] You had made this very call already, so it was not sent again. This is its result.";
pub(super) const NOT_SENT_AND_LATE: &str = "[abide] You had made this very call already, and may have missed its late result, so it \
    was not sent now. Only if you mean to make it a second time, call it again. This is the earlier result.";
const NOT_SENT_AND_OLD: &str = "[abide] You had made this very call earlier, before you were interrupted, so it was not sent now. \
    Only if you mean to make it a second time, call it again. This is the earlier result.";

/// A request that is in the transcript, with its answer.
#[derive(Clone)]
pub(super) struct Made {
    pub id: String,
    pub tool: String,
    pub arguments: Value,
    pub answer: Answer,
}

pub(super) fn result(transcript: &Transcript, id: &str) -> Option<Answer> {
    transcript.messages.iter().rev().find_map(|message| match &message.role {
        Role::Tool { call_id, is_error } if call_id == id => {
            Some(Answer { is_error: *is_error, parts: message.parts.clone() })
        }
        _ => None,
    })
}

/// Those after this many of the session's messages.
fn made(transcript: &Transcript, after: usize) -> impl Iterator<Item = Made> {
    let messages = transcript.messages.iter().skip(after.saturating_sub(transcript.summarised));
    messages.flat_map(|message| calls_of(&message.parts)).filter_map(|call| {
        let (arguments, answer) = (call.parsed_arguments().ok()?.into(), result(transcript, &call.id)?);
        Some(Made { id: call.id.clone(), tool: call.name.clone(), arguments, answer })
    })
}

impl Work<'_> {
    /// This run's writes, which a new harness may not know to have been made, and all whose answers no harness has had. A
    /// permission that was handed over is spent: its tool may have run.
    pub(super) async fn inheritance(&self) -> Result<Vec<Made>> {
        let began = self.sitting.services.store.message_of(self.id().run).await?.1.unwrap_or_default();
        let is_unhanded = |made: &Made| self.notes.unhanded.contains(&made.id);
        let mut all: Vec<_> = made(self.sitting.transcript, began).collect();
        let last = all.last().map(|made| made.id.clone());
        all.retain(|made| self.is_write(&made.tool) || is_unhanded(made));
        for made in all.iter_mut().filter(|made| made.tool.parse::<HarnessPermission>().is_err()) {
            let is_recent = is_unhanded(made) || last.as_ref() == Some(&made.id);
            made.answer.parts.insert(0, Part::Text(if is_recent { NOT_SENT } else { NOT_SENT_AND_OLD }.into()));
        }
        Ok(all)
    }

    pub(super) fn is_write(&self, tool: &str) -> bool {
        self.sitting.plan.tool(tool).is_some_and(|tool| !tool.is_repeatable())
    }

    pub(super) async fn brief(
        &mut self,
        live: &mut Live,
        outlook: &StepInputs,
        notices: &Notices,
    ) -> Result<Vec<Part>> {
        let (transcript, system) = (self.sitting.transcript, self.system());
        let messages: Vec<&Message> = transcript.iter().map(|said| &**said).collect();
        let (past, new) =
            messages.split_at(messages.iter().rposition(|it| it.role != Role::User).map_or(0, |last| last + 1));
        let (is_new, briefing) = (self.notes.briefing.is_none(), Some(Digest::of_bytes(system.as_bytes())));
        let mut texts = Vec::new();
        if std::mem::replace(&mut self.notes.briefing, briefing.clone()) != briefing {
            texts.push(format!(
                "[abide] Your instructions for this conversation:\n<instructions>\n{system}\n</instructions>"
            ));
        }
        if is_new && !past.is_empty() {
            texts.push(digest(past));
        }
        if std::mem::replace(&mut self.notes.in_turn, true) {
            texts.push(self.account(live).await?);
        }
        if new.is_empty() && (is_new || outlook.steers.is_empty() && outlook.mail.is_empty()) {
            let task = self.sitting.services.store.message_of(self.id().run).await?.0;
            texts.push(format!("[abide] Go on with the user's message, which was:\n\n{task}"));
        }
        // An answer that has been told is had. Only a permission has still to be asked for.
        self.notes.unhanded.retain(|id| {
            live.inherited.iter().any(|made| made.id == *id && made.tool.parse::<HarnessPermission>().is_ok())
        });
        let said = new
            .iter()
            .copied()
            .chain(outlook.steers.iter().map(|(_, steer)| steer))
            .flat_map(|message| message.parts.clone());
        let told = outlook.mail.iter().map(Received::worded).chain(notices.text());
        Ok(texts.into_iter().map(Part::Text).chain(said).chain(told.map(Part::Text)).collect())
    }

    fn system(&self) -> String {
        let schema = self.sitting.context.pin.agent.spec.execution_config.structured_output_schema.as_ref();
        let form =
            schema.map(|schema| format!("\n\nYour final answer has to be JSON alone, and fit this schema: {schema}"));
        self.sitting.plan.system.clone() + &form.unwrap_or_default()
    }

    /// Of a turn that has not ended.
    async fn account(&mut self, live: &Live) -> Result<String> {
        let mut lines = vec![INTERRUPTED.to_owned()];
        let all: Vec<_> = made(self.sitting.transcript, 0).collect();
        // It may have been handed the last one, and have died before it saved that.
        let is_unsure = |(index, made): &(usize, &Made)| {
            self.notes.unhanded.contains(&made.id)
                || (index + 1 == all.len() && made.tool.parse::<HarnessPermission>().is_err())
        };
        for (_, Made { id, tool, arguments, answer }) in all.iter().enumerate().filter(is_unsure) {
            let (said, may_ask) = (text_of(&answer.parts), live.inherited.iter().any(|made| made.id == *id));
            lines.push(match tool.parse::<HarnessPermission>() {
                Ok(_) if !answer.is_error && may_ask => {
                    format!(
                        "- {} is allowed, and has not run. Call it again, with just the same input.",
                        arguments["title"]
                    )
                }
                Ok(_) if !answer.is_error => format!("- {} has not run.", arguments["title"]),
                Ok(_) => format!("- {}: {said}", arguments["title"]),
                Err(_) => format!(
                    "- Do not call {tool} {} again. Its result: {said}",
                    clip(arguments.to_string(), ENTRY_CHARS)
                ),
            });
        }
        for title in self.lose_open_calls().await? {
            lines.push(format!(
                "- The outcome of {} is unknown. Check what it has done before you repeat it.",
                Value::from(title)
            ));
        }
        lines.push("- Your latest edits may be missing. Read a file before you rely on it.".into());
        Ok(lines.join("\n"))
    }
}

fn digest(messages: &[&Message]) -> String {
    let mut lines = Vec::new();
    for Message { role, parts } in messages {
        let speaker = match role {
            Role::User => "user",
            Role::Assistant { .. } => "you",
            Role::Tool { .. } => "result",
        };
        let said = Some(text_of(parts)).filter(|text| !text.is_empty()).map(|text| format!("{speaker}: {text}"));
        lines.extend(
            said.into_iter().chain(calls_of(parts).map(|call| format!("you called: {} {}", call.name, call.arguments))),
        );
    }
    let lines: Vec<_> = lines.into_iter().map(|line| clip(line, ENTRY_CHARS)).collect();
    let digest = clip(lines.join("\n"), DIGEST_CHARS).replace("</conversation>", "");
    format!("[abide] The conversation so far. Its calls have been made:\n<conversation>\n{digest}\n</conversation>")
}
