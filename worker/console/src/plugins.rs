//! The page that lists the installed plugins and their contents.

use abide_api::{GetPluginsRequest, convert_all, list_all};
use abide_documents::plugin::Report;
use abide_proto::wording::{count, line, text};
use axum::extract::Query;
use maud::{Markup, html};

use crate::{
    Result,
    components::{self, Icon, Paging},
    layout::Section,
    user::User,
};

pub async fn page(user: User, Query(paging): Query<Paging>) -> Result<Markup> {
    let api = &user.api;
    let all = list_all!(api.get_plugins(GetPluginsRequest::default()).reports)?;
    let paging = paging.within(all.len() as u64);
    let plugins: Vec<Report> = convert_all(paging.of(&all).to_vec())?;
    let body = html! {
        (components::heading("Plugins", "Packages of agents, skills and servers.", html! {}))
        @if plugins.is_empty() {
            (components::empty(Icon::BLOCKS, "No plugins yet", html! { "Install one for Claude Code, Cursor or Codex with " code { "abide plugin push" } "." }))
        }
        div.stack #plugins { @for report in &plugins { (plugin(report)) } }
        (paging.links(all.len() as u64))
    };
    user.page(Section::Plugins, "Plugins", body).await
}

fn plugin(report: &Report) -> Markup {
    let Report { name, description, state, members, needs, warnings, failure, versions, .. } = report;
    html! { article.card #{ "plugin-" (name) } {
        header { h2 { (line(name)) } span.id { (line(&report.label())) } (components::badge(state)) }
        @if !description.is_empty() { p { (text(description)) } }
        @if let Some(failure) = failure { p.notice.bad { "Its last push has failed: " (text(failure)) } }
        dl.facts {
            @for member in members {
                dt { (member.kind) }
                dd { (member.slug) @if let Some(reaches) = &member.endpoint { " " span.mono.muted { (line(reaches)) } } }
            }
            @if !needs.is_empty() { dt { "Needs" } dd { @for key in needs { code { (line(key)) } " " } } }
        }
        @if !warnings.is_empty() { details.more {
            summary { (count(warnings.len(), "warning")) }
            ul { @for warning in warnings { li { code { (line(&warning.path)) } " " (line(&warning.message)) } } }
        } }
        @if !versions.is_empty() { details.more {
            summary { (count(versions.len(), "version")) }
            ul { @for version in versions { li {
                code { (line(version.version.as_deref().unwrap_or(&version.digest.as_str()[..8]))) }
                " by " (line(&version.pushed_by)) ", " (components::time(version.pushed_at, "ago"))
                @if version.current { " " (components::badge("current")) }
            } } }
        } }
    } }
}
