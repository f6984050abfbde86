//! The card for a write whose outcome is unknown, and the page that lists all unresolved writes.

use abide_api::{ListOperationsRequest, ResolveOperationRequest, convert_all, list_all};
use abide_proto::{
    access::Permission,
    operation::Operation,
    wording::{line, tool_name},
};
use axum::{
    Form,
    extract::{Path, Query},
};
use maud::{Markup, html};
use serde::Deserialize;

use super::Card;
use crate::{
    Result,
    components::{self, Icon, Paging},
    layout::Section,
    user::{FormClient, User},
};

pub async fn page(user: User, Query(paging): Query<Paging>) -> Result<Markup> {
    let api = &user.api;
    let all = list_all!(api.list_operations(ListOperationsRequest::default()).operations)?;
    let paging = paging.within(all.len() as u64);
    let operations: Vec<Operation> = convert_all(paging.of(&all).to_vec())?;
    let body = html! {
        (components::heading("Unknown outcomes", "Writes that were sent, and got no answer. abide does not send them again.", html! {}))
        @if operations.is_empty() {
            (components::empty(Icon::CHECK, "Every write is accounted for", html! { "One that loses its answer, as in a crash, is listed here until it is resolved." }))
        }
        div.stack #operations { @for operation in &operations { (card(operation, user.may(Permission::Approve))) } }
        (paging.links(all.len() as u64))
    };
    user.page(Section::Operations, "Unknown outcomes", body).await
}

pub fn card(operation: &Operation, may_decide: bool) -> Markup {
    let Operation { id, run, agent, server, tool, arguments, captured_at, cause, .. } = operation;
    let title = format!("Did {} take effect?", tool_name(server, tool));
    Card { id: format!("operation-{id}"), kind: "Unknown outcome", title, run: *run, path: agent, since: Some(*captured_at) }.render(html! {
        p.muted { "It was sent, and no answer came: " (line(cause)) ". Check with the server, and say what you found." }
        (components::arguments(arguments))
        @if operation.sender_missing { p.notice.warn { "Its worker fell silent. If that is only paused, it may send the call yet." } }
        @if let Some(reply) = &operation.late_reply { div { p.muted { "An answer came late:" } (components::code(reply)) } }
        @if may_decide {
            form.actions #{ "resolve-" (id) } method="post" action={ "/operations/" (id) } {
                button name="happened" value="true" { "It happened" }
                button name="happened" value="false" { "It did not happen" }
            }
        }
    })
}

#[derive(Deserialize)]
pub struct ResolveForm {
    happened: bool,
}

pub async fn resolve(
    FormClient(mut api): FormClient,
    Path(operation): Path<String>,
    Form(ResolveForm { happened }): Form<ResolveForm>,
) -> Result<&'static str> {
    api.resolve_operation(ResolveOperationRequest { operation, happened, ..Default::default() }).await?;
    Ok(if happened { "It is on record that it happened." } else { "It is on record that it did not happen." })
}
