//! The page of one run, with its state and its controls.

use abide_api as api;
use abide_dsl::graph::Task;
use abide_proto::{
    run::{Run, RunKind, RunState, RunTreeNode},
    wording,
    wording::{line, short, text},
};
use axum::{
    Form,
    body::Body,
    extract::{Path, Query},
    http::header::{CONTENT_DISPOSITION, CONTENT_TYPE},
    response::IntoResponse,
};
use futures::TryStreamExt;
use maud::{Markup, html};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;

use crate::{
    Result,
    components::{self, Icon, number},
    graph, inbox,
    layout::Section,
    markdown,
    runs::duration,
    timeline::{self, TimelineQuery},
    user::{Api, FormClient, User},
};

/// The most cards of each kind on a run's page. The inbox shows the rest.
const MAX_CARDS: usize = 10;

pub async fn fetch(api: &mut Api, run: String) -> Result<Run> {
    let request = api::GetRunRequest { run, ..Default::default() };
    Ok(api.get_run(request).await?.into_inner().run.unwrap_or_default().try_into()?)
}

pub async fn page(mut user: User, Path(id): Path<String>, Query(earlier): Query<TimelineQuery>) -> Result<Markup> {
    let request = api::GetRunRequest { run: id, ..Default::default() };
    let api::GetRunResponse { run, may_control } = user.api.get_run(request).await?.into_inner();
    let mut run = Run::try_from(run.unwrap_or_default())?;
    let api = &mut user.api;
    let id = run.id.to_string();
    let tree = api.get_tree(api::GetTreeRequest { run: id.clone(), ..Default::default() }).await?.into_inner();
    let graph = api.get_graph(api::GetGraphRequest { run: id.clone(), ..Default::default() }).await?.into_inner();
    let tree = RunTreeNode::try_from(tree.tree.unwrap_or_default())?;
    let tasks: Vec<Task> = api::convert_all(graph.tasks)?;
    let status = api.get_status(api::GetStatusRequest::default()).await?.into_inner();
    let namespace = utf8_percent_encode(&status.temporal_namespace, NON_ALPHANUMERIC);
    let history = status.temporal_ui.as_ref().map(|ui| format!("{ui}/namespaces/{namespace}/workflows/{id}"));
    let timeline = timeline::section(&mut user, run.id, earlier).await?;

    let waits = run.waiting.len();
    let is_in_review = run.waiting.reviews.iter().any(|review| review.run == run.id);
    run.waiting.approvals.truncate(MAX_CARDS);
    run.waiting.reviews.truncate(MAX_CARDS);
    run.waiting.questions.truncate(MAX_CARDS);
    run.waiting.operations.truncate(MAX_CARDS);
    let workflow_output = if run.kind == RunKind::Workflow { run.output.as_ref() } else { None };
    let body = html! {
        header.heading {
            div {
                p.crumbs { a href="/runs" { "Runs" } " / " span.id { (short(run.id)) } }
                div.title { h1 { (line(&run.agent)) } span #state { (components::badge(run.state)) } }
            }
            @if may_control { (controls(&run)) }
        }
        div.columns {
            div.stack.loose {
                @if let Some(reason) = &run.reason { p.notice.bad #reason { code { (reason.code) } " " (text(&reason.message)) } }
                @if let Some(stuck) = &run.stuck { p.notice.warn #stuck { "Temporal cannot get on with this run: " (text(stuck)) } }
                @if let Some(warning) = &run.cache_warning { p.notice.warn #cache-warning { "In this run, " (text(warning)) "." } }
                (inbox::cards(&user, &run.waiting))
                @if waits > run.waiting.len() { p.notice #more-waits { (waits - run.waiting.len()) " more wait in " a href="/" { "the inbox" } "." } }
                @if let Some(output) = workflow_output {
                    section #result { h2 { "Result" } @match output.as_str() {
                        Some(words) => div.panel { (markdown::render(words)) },
                        None => (components::code(&format!("{output:#}"))),
                    } }
                }
                @if !tasks.is_empty() { section #graph { h2 { "Graph" } (graph::draw(&tasks)) } }
                (timeline)
                @if may_control && run.kind == RunKind::Agent && !run.state.is_final() && !is_in_review {
                    form.steer #steer method="post" autocomplete="off" action={ "/runs/" (id) } data-keep {
                        textarea name="message" rows="1" required aria-label="Steer" placeholder="Tell the agent something before its next step" {}
                        button name="command" value="steer" { "Send" }
                    }
                }
            }
            aside.stack aria-label="About this run" {
                (facts(&run, history))
                @if !tree.branches.is_empty() {
                    section.panel #tree { h2 { @if tasks.is_empty() { "Children" } @else { "Tasks and children" } } (branches(&tree)) }
                }
                @if !run.artifacts.is_empty() { (artifacts(&run)) }
            }
        }
    };
    user.page(Section::Runs, &format!("{} {}", line(&run.agent), short(run.id)), body).await
}

fn controls(run: &Run) -> Markup {
    // Each button has an id, so that the focus never stays on a button that has turned into another.
    let button = |command: &str, label: &str| html! { button #(command) name="command" value=(command) { (label) } };
    let confirmed = |command: &str, label: &str, consequence: &str| {
        html! {
            button #(command) type="button" popovertarget={ (command) "-it" } { (label) }
            div.panel.stack #{ (command) "-it" } popover role="dialog" aria-label={ (label) " this run" } {
                h2 { (label) " this run?" }
                p.muted { (consequence) }
                div.actions {
                    button.danger name="command" value=(command) { (label) " the run" }
                    button type="button" popovertarget={ (command) "-it" } popovertargetaction="hide" autofocus { "Keep it" }
                }
            }
        }
    };
    html! { form.actions #controls method="post" action={ "/runs/" (run.id) } {
        @match run.state {
            RunState::Failed if run.parent.is_none() => (button("recover", "Recover")),
            RunState::Paused => (button("resume", "Resume")),
            state if !state.is_final() => (button("pause", "Pause")),
            _ => {},
        }
        @if !run.state.is_final() {
            (confirmed("cancel", "Cancel", "Nothing new starts, and its children stop too. A write in flight gets a moment to answer."))
            (confirmed("terminate", "Terminate", "Like cancelling, but it also ends a run that is stuck."))
        }
    } }
}

fn facts(run: &Run, history: Option<String>) -> Markup {
    html! { section.panel #facts {
        h2 { "Details" }
        dl.facts {
            @if let Some(model) = &run.model { dt { "Model" } dd { (wording::model(model)) } }
            dt { "Started" } dd { (components::time(run.created_at, "date")) }
            @if let Some(took) = duration(run) { dt { "Took" } dd { (took) } }
            dt { "Tokens" } dd { (number(run.usage.input_tokens)) " in, " (number(run.usage.output_tokens)) " out" }
            @if run.usage.input_tokens > 0 {
                dt { "Input" } dd { (number(run.usage.cached_tokens)) " cached, " (number(run.usage.uncached_tokens())) " uncached" }
            }
            @if let Some(parts) = run.last_request {
                dt { "Last request" } dd #last-request { @for (name, tokens) in parts.named() { div { (number(tokens)) " " (name) } } }
            }
            dt { "Cost" } dd { (components::dollars(run.usage.cost_micros)) }
            dt { "Session" } dd { a.id href={ "/runs?session=" (run.session) } { (short(run.session)) } }
            @if let Some(parent) = run.parent { dt { "Parent" } dd { a.id href={ "/runs/" (parent) } { (short(parent)) } } }
        }
        @if let Some(history) = history { a.away #history href=(history) target="_blank" rel="noreferrer" { "History in Temporal" (Icon::EXTERNAL_LINK) } }
    } }
}

fn branches(branch: &RunTreeNode) -> Markup {
    html! { ul.tree {
        @if branch.more > 0 { li.muted { (number(branch.more.into())) " more" } }
        @for inner in &branch.branches { li {
            div {
                @match inner.run {
                    Some(run) => (components::run_link(run, &inner.name)),
                    None => span { (line(&inner.name)) },
                }
                (components::badge(&inner.state))
            }
            @if !inner.branches.is_empty() || inner.more > 0 { (branches(inner)) }
        } }
    } }
}

fn artifacts(run: &Run) -> Markup {
    html! { section.panel #artifacts {
        h2 { "Files" }
        ul.tree { @for artifact in &run.artifacts { li { div {
            a href={ "/runs/" (run.id) "/artifact?name=" (utf8_percent_encode(&artifact.name, NON_ALPHANUMERIC)) } download { (line(&artifact.name)) }
            span.muted { (number(artifact.size)) " B" }
        } } } }
    } }
}

#[derive(Deserialize)]
pub struct ControlForm {
    command: String,
    #[serde(default)]
    message: String,
}

pub async fn control(
    FormClient(mut api): FormClient,
    Path(run): Path<String>,
    Form(ControlForm { command, message }): Form<ControlForm>,
) -> Result<&'static str> {
    let confirmation = match command.as_str() {
        "recover" => {
            api.recover_run(api::RecoverRunRequest { run, ..Default::default() }).await?;
            return Ok("The run goes on from where it failed.");
        }
        "pause" => "The run pauses after its current step.",
        "resume" => "The run goes on.",
        "steer" => "The agent gets it before its next step.",
        _ => "The run has been told to stop.",
    };
    api.control_run(api::ControlRunRequest { run, command, message, ..Default::default() }).await?;
    Ok(confirmation)
}

#[derive(Deserialize)]
pub struct ArtifactQuery {
    name: String,
}

/// An artifact is always sent as a download and never displayed, because an agent has written it.
pub async fn artifact(
    mut user: User,
    Path(run): Path<String>,
    Query(ArtifactQuery { name }): Query<ArtifactQuery>,
) -> Result<impl IntoResponse> {
    let disposition = format!("attachment; filename*=UTF-8''{}", utf8_percent_encode(&name, NON_ALPHANUMERIC));
    let pieces = user.api.get_artifact(api::GetArtifactRequest { run, name, ..Default::default() }).await?.into_inner();
    let headers = [(CONTENT_TYPE, "application/octet-stream".into()), (CONTENT_DISPOSITION, disposition)];
    Ok((headers, Body::from_stream(pieces.map_ok(|response| response.piece))))
}
