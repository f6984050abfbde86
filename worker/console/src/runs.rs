//! The page that lists runs.

use abide_api::{Convert, ListRunsRequest, ListRunsResponse};
use abide_proto::{
    run::{Run, RunKind, RunState},
    wording,
    wording::length,
};
use axum::extract::Query;
use jiff::{civil::Date, tz::Offset};
use maud::{Markup, html};
use serde::Deserialize;

use crate::{
    Result,
    components::{self, Icon},
    filters,
    layout::Section,
    user::User,
};

const PAGE_SIZE: u32 = 50;
const TABS: [(&str, Option<RunState>); 6] = [
    ("All", None),
    ("Running", Some(RunState::Running)),
    ("Waiting", Some(RunState::Waiting)),
    ("Paused", Some(RunState::Paused)),
    ("Failed", Some(RunState::Failed)),
    ("Completed", Some(RunState::Completed)),
];

/// The form sends its empty fields too, and those count as absent.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Filter {
    pub state: Option<RunState>,
    pub session: Option<abide_proto::id::SessionId>,
    pub agent: String,
    /// It has the form `KEY=VALUE`.
    pub metadata: String,
    pub reason: String,
    /// The days are in UTC.
    pub since: String,
    pub until: String,
    pub cursor: String,
}

impl Filter {
    pub fn link(&self) -> String {
        let state = self.state.map(|state| state.to_string()).unwrap_or_default();
        let session = self.session.map(|session| session.to_string()).unwrap_or_default();
        let mut fields = vec![("state", &state), ("session", &session), ("cursor", &self.cursor)];
        fields.extend(self.searched());
        filters::link("/runs", fields)
    }

    fn searched(&self) -> [(&'static str, &String); 5] {
        let Self { agent, metadata, reason, since, until, .. } = self;
        [("agent", agent), ("metadata", metadata), ("reason", reason), ("since", since), ("until", until)]
    }

    fn request(&self) -> Result<ListRunsRequest> {
        let midnight = |day: Date| Offset::UTC.to_timestamp(day.into()).ok();
        Ok(ListRunsRequest {
            state: self.state.map(|state| state.to_string()),
            session: self.session.map(|session| session.to_string()),
            agent: filters::given(&self.agent),
            reason: filters::given(&self.reason),
            metadata: filters::metadata(&self.metadata)?,
            since: filters::day(&self.since)?.and_then(midnight).into_api(),
            until: filters::day(&self.until)?.and_then(|day| midnight(day.tomorrow().ok()?)).into_api(),
            cursor: filters::given(&self.cursor),
            limit: PAGE_SIZE,
            ..Default::default()
        })
    }

    fn form(&self) -> Markup {
        filters::form(
            "/runs",
            html! {
                @if let Some(state) = self.state { input type="hidden" name="state" value=(state); }
                @if let Some(session) = self.session { input type="hidden" name="session" value=(session); }
                (filters::text_field("Agent or workflow", "agent", &self.agent, ""))
                (filters::text_field("Metadata", "metadata", &self.metadata, "customer=7"))
                (filters::text_field("Reason", "reason", &self.reason, "BUDGET_EXCEEDED"))
                (filters::day_fields(&self.since, &self.until))
            },
        )
    }
}

pub async fn page(mut user: User, Query(filter): Query<Filter>) -> Result<Markup> {
    let ListRunsResponse { runs, next_cursor } = user.api.list_runs(filter.request()?).await?.into_inner();
    let runs = runs.into_iter().map(Run::try_from).collect::<Result<Vec<_>, _>>()?;
    let older = next_cursor.map(|cursor| Filter { cursor, ..filter.clone() });
    let is_newest = filter.cursor.is_empty();
    let is_search = filter.searched().iter().any(|(_, value)| !value.is_empty());

    let newest = Filter { cursor: String::new(), ..filter.clone() };
    let tabs =
        TABS.map(|(name, state)| (name.into(), Filter { state, ..newest.clone() }.link(), state == filter.state));
    let about = match filter.session {
        Some(session) => format!("The turns of session {}, newest first.", wording::short(session)),
        None => "Agents and workflows, newest first.".into(),
    };
    let body = html! {
        (components::heading("Runs", &about, components::tabs("States", tabs)))
        (filter.form())
        @if runs.is_empty() && is_search {
            (components::empty(Icon::PULSE, "No such runs", html! { "No run meets all of the filters." }))
        } @else if runs.is_empty() {
            @let title = filter.state.map_or("No runs yet".into(), |state| format!("No {state} runs"));
            (components::empty(Icon::PULSE, &title, html! { "Start one with " code { "abide run" } "." }))
        } @else {
            table.list #runs {
                thead { tr { th { "Run" } th { "State" } th.wide { "Model" } th { "Started" } th.wide.figure { "Took" } th.wide.figure { "Cost" } } }
                tbody { @for run in &runs { (row(run)) } }
            }
        }
        @if older.is_some() || !is_newest {
            nav.pager #pager aria-label="Pages" {
                @if !is_newest { a.button href=(newest.link()) { "Newest" } }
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
