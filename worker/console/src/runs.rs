//! The page that lists runs.

use abide_api::ListRunsRequest;
use abide_proto::{
    id::RunId,
    run::{Run, RunKind, RunState},
    wording,
    wording::length,
};
use axum::extract::Query;
use maud::{Markup, html};
use serde::Deserialize;

use crate::{
    Result,
    components::{self, Icon},
    layout::Section,
    user::User,
};

const PAGE_SIZE: usize = 50;
const TABS: [(&str, Option<RunState>); 6] = [
    ("All", None),
    ("Running", Some(RunState::Running)),
    ("Waiting", Some(RunState::Waiting)),
    ("Paused", Some(RunState::Paused)),
    ("Failed", Some(RunState::Failed)),
    ("Completed", Some(RunState::Completed)),
];

#[derive(Clone, Copy, Default, Deserialize)]
pub struct Filter {
    state: Option<RunState>,
    session: Option<abide_proto::id::SessionId>,
    before: Option<RunId>,
}

impl Filter {
    fn link(self) -> String {
        let mut query = url::form_urlencoded::Serializer::new(String::new());
        query.extend_pairs(self.state.map(|state| ("state", state.to_string())));
        query.extend_pairs(self.session.map(|session| ("session", session.to_string())));
        query.extend_pairs(self.before.map(|run| ("before", run.to_string())));
        format!("/runs?{}", query.finish()).trim_end_matches('?').into()
    }
}

pub async fn page(mut user: User, Query(filter): Query<Filter>) -> Result<Markup> {
    let request = ListRunsRequest {
        state: filter.state.map(|state| state.to_string()),
        session: filter.session.map(|session| session.to_string()),
        before: filter.before.map(|run| run.to_string()),
        limit: PAGE_SIZE as u32 + 1,
        ..Default::default()
    };
    let runs = user.api.list_runs(request).await?.into_inner().runs;
    let mut runs = runs.into_iter().map(Run::try_from).collect::<Result<Vec<_>, _>>()?;
    let older =
        if runs.len() > PAGE_SIZE { Some(Filter { before: Some(runs[PAGE_SIZE - 1].id), ..filter }) } else { None };
    runs.truncate(PAGE_SIZE);

    let newest = Filter { before: None, ..filter };
    let tabs = TABS.map(|(name, state)| (name.into(), Filter { state, ..newest }.link(), state == filter.state));
    let about = match filter.session {
        Some(session) => format!("The turns of session {}, newest first.", wording::short(session)),
        None => "Agents and workflows, newest first.".into(),
    };
    let body = html! {
        (components::heading("Runs", &about, components::tabs("States", tabs)))
        @if runs.is_empty() {
            @let title = filter.state.map_or("No runs yet".into(), |state| format!("No {state} runs"));
            (components::empty(Icon::PULSE, &title, html! { "Start one with " code { "abide run" } "." }))
        } @else {
            table.list #runs {
                thead { tr { th { "Run" } th { "State" } th.wide { "Model" } th { "Started" } th.wide.figure { "Took" } th.wide.figure { "Cost" } } }
                tbody { @for run in &runs { (row(run)) } }
            }
        }
        @if older.is_some() || filter.before.is_some() {
            nav.pager #pager aria-label="Pages" {
                @if filter.before.is_some() { a.button href=(newest.link()) { "Newest" } }
                @if let Some(older) = older { a.button href=(older.link()) { "Older" } }
            }
        }
    };
    user.page(Section::Runs, "Runs", body).await
}

fn row(run: &Run) -> Markup {
    html! { tr #{ "run-" (run.id) } {
        th scope="row" { (components::run_link(run.id, &run.agent)) }
        td { (components::badge(run.state)) }
        td.wide.muted { @if run.kind == RunKind::Workflow { "workflow" } @else { (run.model.as_deref().map(wording::model).unwrap_or_default()) } }
        td.muted { (components::time(run.created_at, "ago")) }
        td.wide.figure.muted { (duration(run).unwrap_or_default()) }
        td.wide.figure { (components::dollars(run.usage.cost_micros)) }
    } }
}

pub fn duration(run: &Run) -> Option<String> {
    run.ended_at.map(|ended| length((ended.as_millisecond() - run.created_at.as_millisecond()).max(0) as u64))
}
