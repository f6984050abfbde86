//! The page that lists MCP servers, with the verdict on each tool.

use abide_api::{ListServersRequest, convert_all, list_all};
use abide_proto::{
    catalog::{KnownServer, is_toolset_source},
    wording::{approval_reason, count, excerpt, line, text},
};
use axum::extract::Query;
use maud::{Markup, html};

use crate::{
    Result,
    components::{self, Icon, Paging},
    layout::Section,
    user::User,
};

/// A server's list of tools is collapsed if it has more than this many.
const MAX_EXPANDED_TOOLS: usize = 12;

pub async fn page(user: User, Query(paging): Query<Paging>) -> Result<Markup> {
    let api = &user.api;
    let all = list_all!(api.list_servers(ListServersRequest::default()).servers)?;
    let paging = paging.within(all.len() as u64);
    let servers: Vec<KnownServer> = convert_all(paging.of(&all).to_vec())?;
    let body = html! {
        (components::heading("Servers", "Their tools as last seen, and which of them ask first. An agent's file can overrule that.", html! {}))
        @if servers.is_empty() {
            (components::empty(Icon::SERVER, "No servers yet", html! { "Add those of another host with " code { "abide apply -f .mcp.json" } "." }))
        }
        div.stack #servers { @for known in &servers { (server(known)) } }
        (paging.links(all.len() as u64))
    };
    user.page(Section::Servers, "Servers", body).await
}

fn server(KnownServer { name, description, endpoint: reaches, protocol, tools }: &KnownServer) -> Markup {
    let gated = tools.iter().filter(|(tool, _)| tool.requires_approval).count();
    html! { article.card #{ "server-" (name) } {
        header { h2 { (name) } @match protocol {
            Some(source) if is_toolset_source(source) => span.muted { "toolset from " (line(source)) },
            Some(protocol) => span.muted { "protocol " (line(protocol)) },
            None => (components::badge("not connected")),
        } }
        @if !description.is_empty() { p { (text(description)) } }
        p.mono.muted { (line(reaches)) }
        @if protocol.is_none() {
            p.muted { "Its first run finds its tools, and so does " code { "abide connect " (name) } "." }
        } @else {
            details.more open[tools.len() <= MAX_EXPANDED_TOOLS] {
                summary { (count(tools.len(), "tool")) ", " (gated) " with approval" }
                table.list.plain {
                    thead { tr { th { "Tool" } th { "Verdict" } th.wide { "Source" } } }
                    tbody { @for (tool, about) in tools { tr {
                        th scope="row" { code { (line(&tool.name)) } p.muted { (excerpt(about, 140)) } }
                        td { (components::badge(tool.verdict())) }
                        td.wide.muted title=[tool.requires_approval.then(|| approval_reason(tool.source))] { (tool.source) }
                    } } }
                }
            }
        }
    } }
}
