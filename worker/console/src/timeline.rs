//! Renders a run's events, one page at a time.

use abide_api::{WatchRunRequest, watch_run_response::Update};
use abide_dsl::problem::Problem;
use abide_proto::{
    event::{CallName, Event, EventKind, TaskName, View},
    id::RunId,
    question::Action,
    run::{CallOutcome, Decision},
    wording,
    wording::{asker, count, excerpt, file_name, length, line, short, text},
};
use axum::extract::Path;
use maud::{Markup, html};
use serde::Deserialize;
use tonic::Status;

use crate::{
    Result,
    components::{self, Icon},
    layout::Section,
    markdown,
    user::{Api, User},
};

const PAGE_SIZE: u32 = 200;
/// The most bytes of a message in the timeline. An event's own page shows the rest.
const MAX_MESSAGE_BYTES: usize = 32 << 10;
const MAX_RESULT_BYTES: usize = 4 << 10;

#[derive(Deserialize)]
pub struct TimelineQuery {
    before: Option<u64>,
}

pub async fn section(user: &mut User, run: RunId, TimelineQuery { before }: TimelineQuery) -> Result<Markup> {
    // If the browser has the timeline already, the stream keeps it current.
    let events =
        if user.has_cached("timeline") { Vec::new() } else { fetch(&mut user.api, run, before, PAGE_SIZE).await? };
    let first = events.first().map_or(1, |event| event.seq);
    let last = events.last().map_or(0, |event| event.seq);
    let stream = if before.is_none() { Some(format!("/runs/{run}/stream")) } else { None };
    Ok(html! { section #timeline data-keep="timeline" data-stream=[stream] data-after=(last) {
        header.between {
            h2 { "Timeline" }
            @if events.len() > 30 { a href="#latest" { "Jump to the end" } }
        }
        a.button #earlier href={ "?before=" (first) "#latest" } hidden[first <= 1] { "Earlier events" }
        ol.timeline #entries { @for event in &events { @if let Some(entry) = render_event(run, event, false) { (entry) } } }
        ol.timeline #draft aria-label="The reply on its way" {}
        div.pager #latest { @if before.is_some() {
            a.button href={ "?before=" (last + 1 + u64::from(PAGE_SIZE)) } hidden[before > Some(last + 1)] { "Later events" }
            a.button href={ "/runs/" (run) "#latest" } { "Latest" }
        } }
    } })
}

pub async fn event_page(mut user: User, Path((run, seq)): Path<(RunId, u64)>) -> Result<Markup> {
    let is_cached = user.has_cached("event");
    let event = fetch(&mut user.api, run, Some(seq.saturating_add(1)), u32::from(!is_cached)).await?.pop();
    let entry = event.filter(|event| event.seq == seq).and_then(|event| render_event(run, &event, true));
    if entry.is_none() && !is_cached {
        return Err(Status::not_found(format!("run {run} has no event {seq} to show")).into());
    }
    let body = html! {
        header.heading { div { p.crumbs { a href="/runs" { "Runs" } " / " a.id href={ "/runs/" (run) } { (short(run)) } } h1 { "Event " (seq) } } }
        ol.timeline.whole data-keep="event" { (entry.unwrap_or_default()) }
    };
    user.page(Section::Runs, &format!("Event {seq}"), body).await
}

async fn fetch(api: &mut Api, run: RunId, before: Option<u64>, last: u32) -> Result<Vec<Event>> {
    let run = run.to_string();
    let view = Some(View::Debug.to_string());
    let request = WatchRunRequest { run, view, before, last: Some(last), ..Default::default() };
    let mut updates = api.watch_run(request).await?.into_inner();
    let mut events = Vec::new();
    while let Some(response) = updates.message().await? {
        if let Some(Update::Event(event)) = response.update {
            events.push(event.try_into()?);
        }
    }
    Ok(events)
}

pub fn draft(so_far: &str) -> Markup {
    html! { li.busy { span.mark { (Icon::SPEECH) } div.said { (markdown::render(so_far)) } } }
}

/// Returns `None` for an event that tells a person nothing.
pub fn render_event(run: RunId, event: &Event, whole: bool) -> Option<Markup> {
    let (tone, icon, body) = EventView { run, event, whole }.describe()?;
    Some(
        html! { li.(tone) data-seq=(event.seq) { span.mark { (icon) } div.said { (body) } (components::time(event.at, "clock")) } },
    )
}

struct EventView<'a> {
    run: RunId,
    event: &'a Event,
    whole: bool,
}

impl EventView<'_> {
    fn describe(&self) -> Option<(&'static str, Icon, Markup)> {
        use EventKind::*;
        let run = self.run;
        let content = self.event.text.as_deref().unwrap_or_default();
        let tool = |call: &CallName| html! { code { (wording::tool_name(&call.server, &call.tool)) } };
        let named = |task: &TaskName| html! { b { (line(&task.name)) } };
        let listed = |paths: &[String]| paths.iter().map(|path| file_name(path)).collect::<Vec<_>>().join(", ");
        let aside = |words: Markup| ("still", Icon::DOT, html! { p.muted { (words) } });
        let by_person = |by: &str, words: Markup| ("still", Icon::PERSON, html! { p { b { (line(by)) } " " (words) } });
        let warning = |words: Markup| ("warn", Icon::ALERT, html! { p { (words) } });
        Some(match &self.event.kind {
            kind if !kind.is_worth_showing() => return None,
            Phase { .. } | Captured { .. } => return None,
            AssistantMessage { .. } if content.trim().is_empty() => return None,
            // This is the message of a workflow with no input.
            UserMessage if content == "{}" => return None,

            UserMessage => ("still", Icon::PERSON, self.bubble()),
            Steered { by } => ("still", Icon::PERSON, html! { p.muted { (line(by)) " steers" } (self.bubble()) }),
            PeerMessage { from, .. } => (
                "still",
                Icon::SPEECH,
                html! { p.muted { "The peer " (wording::peer(from)) " writes" } (self.bubble()) },
            ),
            HarnessCall { title, outcome, .. } => {
                let summary = html! { (line(title)) @if *outcome != CallOutcome::Ok { " (" (outcome) ")" } };
                (
                    "still",
                    Icon::DOT,
                    if content.is_empty() {
                        html! { p.muted { (summary) } }
                    } else {
                        self.collapsed(summary)
                    },
                )
            }
            AssistantMessage { .. } | Remark => {
                ("busy", Icon::SPEECH, self.clipped(content, MAX_MESSAGE_BYTES, markdown::render))
            }
            Notice => ("still", Icon::DOT, self.collapsed(html! { "abide tells the model" })),
            ResultsCleared { results, tokens } => aside(
                html! { "Cleared for the model: " (count(*results as usize, "old result")) ", of about " (tokens) " tokens" },
            ),
            Compacted { messages, .. } => {
                ("still", Icon::DOT, self.collapsed(html! { "The first " (messages) " messages are summarised" }))
            }
            Started { model, tools } => {
                aside(html! { (wording::model(model)) ", with " (count(*tools as usize, "tool")) })
            }
            Progress { message } => aside(html! { (line(message)) }),
            Warning { message } => warning(html! { (components::sentence(&line(message))) }),
            Delivery { channel, recipient, outcome, reason } => {
                let words = html! { (components::sentence(&wording::delivery(channel, recipient, *outcome, reason.as_deref()))) };
                if reason.is_some() { warning(words) } else { aside(words) }
            }
            Retry { wait_ms, message, .. } => {
                warning(html! { "Trying again in " (length(*wait_ms)) ": " (line(message)) })
            }

            Call { call, .. } => ("still", Icon::OUT, self.collapsed(tool(call))),
            Result { call, outcome: CallOutcome::Ok } => ("good", Icon::BACK, self.collapsed(tool(call))),
            Result { call, outcome } => {
                let (tone, what) = match outcome {
                    CallOutcome::Unknown => ("warn", "outcome unknown".into()),
                    other => ("bad", other.to_string().replace('_', " ")),
                };
                (tone, Icon::BACK, self.collapsed(html! { (tool(call)) " " span.badge.(tone) { (what) } }))
            }
            LateReply { call, .. } => ("warn", Icon::BACK, self.collapsed(html! { (tool(call)) " was answered late" })),
            ApprovalRequested { call, message, .. } => {
                warning(html! { (tool(call)) " asks for approval: " (excerpt(message, 160)) })
            }
            ApprovalDecided { call, decision: Decision::Withdrawn, .. } => {
                aside(html! { "The approval of " (tool(call)) " was withdrawn" })
            }
            ApprovalDecided { call, decision, by, comment, .. } => {
                let (tone, icon, words) = by_person(
                    by,
                    html! { (decision) " " (tool(call)) @if let Some(comment) = comment { ": " (text(comment)) } },
                );
                (
                    tone,
                    icon,
                    html! { (words) @if self.event.arguments.is_some() { (self.collapsed(html! { "With other arguments" })) } },
                )
            }
            ApprovalUpdated { change, by, comment, progress, .. } => aside(html! {
                "Approvers: " (line(&progress.describe(*change, by.as_deref())))
                @if let Some(comment) = comment { " (" (text(comment)) ")" }
            }),
            QuestionAsked { server, message, .. } => {
                warning(html! { "A question from " (asker(server)) ": " (excerpt(message, 160)) })
            }
            QuestionAnswered { server, action: Action::Cancel, .. } => {
                aside(html! { "The question of " (asker(server)) " was withdrawn" })
            }
            QuestionAnswered { server, action, by, .. } => by_person(
                by,
                html! { @if *action == Action::Accept { "answered" } @else { "declined" } " the question of " (asker(server)) },
            ),
            OperationAwaited { call, cause, .. } => {
                warning(html! { "Somebody has to find out what became of " (tool(call)) ": " (line(cause)) })
            }
            OperationResolved { call, happened, by, .. } => by_person(
                by,
                html! { "found that " (tool(call)) @if *happened { " took effect" } @else { " had no effect" } },
            ),
            CommandEnded { command, status: Some(status) } => {
                aside(html! { "Command " (line(command)) " exited with status " (status) })
            }
            CommandEnded { command, status: None } => {
                warning(html! { "Command " (line(command)) " was lost with its worker" })
            }

            Published { artifact } => {
                ("still", Icon::FILE, html! { p { "Published " code { (line(&artifact.name)) } } })
            }
            ChangesCaptured { files, .. } => (
                "still",
                Icon::FILE,
                html! { p { "The run has changed " a href={ "/runs/" (run) "/review" } { (count(*files as usize, "file")) } } },
            ),
            ReviewDecided { decision, files, paths, by } => by_person(
                by,
                html! { (decision) " " @if *files > 3 { (count(*files as usize, "file")) } @else { (listed(paths)) } },
            ),
            ReviewConflict { paths } => warning(html! { "Changed by somebody else meanwhile: " (listed(paths)) }),
            Reconciled { approved, restored } => {
                aside(html! { (count(*approved as usize, "file")) " approved, " (restored) " taken back" })
            }
            Pushed { url, branch, commit, left_out } => (
                "good",
                Icon::EXTERNAL_LINK,
                html! { p {
                    "Pushed " code { (short(commit)) } " to " (line(branch)) " of " (line(url))
                    @if !left_out.is_empty() { ", without what holds a secret: " (listed(left_out)) }
                } },
            ),

            TaskStarted { task } => ("still", Icon::OUT, html! { p { (named(task)) " " span.muted { (task.kind) } } }),
            TaskSkipped { task } => aside(html! { (named(task)) " is skipped" }),
            TaskCompleted { task, duration_ms, usage } => (
                "good",
                Icon::CHECK,
                html! { p {
                    (named(task)) " " span.muted { (length(*duration_ms)) @if let Some(usage) = usage { ", " (components::dollars(usage.cost_micros)) } }
                } },
            ),
            TaskFailed { task, error, .. } => {
                ("bad", Icon::CROSS, html! { p { (named(task)) " " (line(&Problem(error.clone()).to_string())) } })
            }
            TaskRetrying { task, wait_ms } => {
                warning(html! { "Trying " (named(task)) " again in " (length(*wait_ms)) ", attempt " (task.attempt) })
            }
            ChildStarted { run, name } => {
                ("still", Icon::PULSE, html! { p { (components::run_link(*run, name)) " has started" } })
            }
            ChildEnded { run, name, state } => (
                "still",
                Icon::PULSE,
                html! { p { (components::run_link(*run, name)) " " (components::badge(state)) } },
            ),
            Signalled { event_type, by } => by_person(by, html! { "sent the event " code { (line(event_type)) } }),

            Paused { by } => by_person(by, html! { "paused the run" }),
            Resumed { by } => by_person(by, html! { "resumed the run" }),
            Recovered { by } => by_person(by, html! { "recovered the run" }),
            CancelRequested { by } => by_person(by, html! { "asked to cancel the run" }),
            Forked { run, step } => {
                aside(html! { "Forked from step " (step) " of " (components::run_link(*run, "run")) })
            }
            Ended { state, reason } => {
                let tone = components::tone(&state.to_string());
                let words = html! { p { b { "The run has ended: " (state) } @if let Some(reason) = reason { ". " (components::sentence(&text(&reason.message))) } } };
                (tone, if tone == "good" { Icon::CHECK } else { Icon::CROSS }, words)
            }
        })
    }

    fn bubble(&self) -> Markup {
        let content = self.event.text.as_deref().unwrap_or_default();
        self.clipped(content, MAX_MESSAGE_BYTES, |content| html! { p.bubble dir="auto" { (text(content)) } })
    }

    /// Renders one line that expands to the event's arguments or text.
    fn collapsed(&self, title: Markup) -> Markup {
        let json = self.event.arguments.as_ref().map(ToString::to_string);
        let content = json.as_deref().or(self.event.text.as_deref()).unwrap_or_default();
        html! { details open[self.whole] {
            summary { span { (title) } " " span.excerpt { (excerpt(content, 160)) } }
            @match &self.event.arguments {
                Some(arguments) if self.whole || content.len() <= MAX_RESULT_BYTES => (components::arguments(arguments)),
                _ => (self.clipped(content, MAX_RESULT_BYTES, components::code)),
            }
        } }
    }

    fn clipped(&self, content: &str, limit: usize, show: impl Fn(&str) -> Markup) -> Markup {
        let shown = if self.whole { content } else { &content[..content.floor_char_boundary(limit)] };
        html! {
            (show(shown))
            @if shown.len() < content.len() {
                p { a href={ "/runs/" (self.run) "/events/" (self.event.seq) } { "Show all " (components::number(content.len() as u64)) " bytes" } }
            }
        }
    }
}
