//! The card for a call that waits for approval, and the handler of its form.

use abide_api::DecideRequest;
use abide_documents::builtin::blanket_approval_scope;
use abide_proto::{
    run::Approval,
    wording::{approval_reason, excerpt, text, tool_name},
};
use axum::{Form, extract::Path};
use maud::{Markup, html};
use serde::Deserialize;

use super::{Card, MAX_TITLE_CHARS};
use crate::{Result, components, user::FormClient};

pub fn card(approval: &Approval, may_decide: bool) -> Markup {
    let Approval { id, run, path, server, tool, arguments, source, message, asked_at, .. } = approval;
    let others =
        if server.is_empty() { blanket_approval_scope("", tool).to_string() } else { format!("calls to {server}") };
    let card = Card {
        id: format!("approval-{id}"),
        kind: "Approval",
        title: excerpt(message, MAX_TITLE_CHARS),
        run: *run,
        path,
        since: Some(*asked_at),
    };
    card.render(html! {
        p.muted { code { (tool_name(server, tool)) } " asks because " (approval_reason(*source)) " (" (source) ")." }
        @if message.chars().count() > MAX_TITLE_CHARS && !server.is_empty() { p.quote { (text(message)) } }
        (components::arguments(arguments))
        (components::approvers(approval.progress.as_ref()))
        @if may_decide {
            // Without `autocomplete`, going back would bring an abandoned edit back, folded away.
            form.stack method="post" autocomplete="off" action={ "/approvals/" (id) } data-keep {
                @let json = text(&format!("{arguments:#}"));
                details.more {
                    summary { "Edit or comment" }
                    div.stack {
                        label.field {
                            span { "Arguments as JSON" }
                            textarea.mono name="arguments" rows=(json.lines().count().min(16)) spellcheck="false" data-only-if-edited { (json) }
                        }
                        label.field { span { "Comment, for the model" } textarea name="comment" rows="1" {} }
                        label.choice { input type="checkbox" name="all" value="true"; "Also approve this run's other " (others) }
                    }
                }
                div.actions {
                    button.primary name="decision" value="approved" { "Approve" span.if-edited { " as edited" } }
                    button name="decision" value="rejected" { "Reject" }
                    button.quiet name="decision" value="skipped" { "Skip" }
                }
            }
        }
    })
}

#[derive(Deserialize)]
pub struct ApprovalForm {
    decision: String,
    /// The browser sends the arguments only if they were edited.
    arguments: Option<String>,
    comment: Option<String>,
    #[serde(default)]
    all: bool,
}

pub async fn decide(
    FormClient(mut api): FormClient,
    Path(approval): Path<String>,
    Form(form): Form<ApprovalForm>,
) -> Result<String> {
    let ApprovalForm { decision, arguments, comment, all } = form;
    let approves = decision == "approved";
    let request = DecideRequest {
        approval,
        decision: decision.clone(),
        comment,
        arguments: if approves { arguments.map(|text| abide_api::Json { text }) } else { None },
        all: all && approves,
        ..Default::default()
    };
    let decided = api.decide(request).await?.into_inner().approval.unwrap_or_default();
    let decided = Approval::try_from(decided)?;
    let tool = tool_name(&decided.server, &decided.tool);
    Ok(match decided.pending_progress() {
        Some(progress) => format!("{tool} still waits: {progress}."),
        None => format!("{tool} is {decision}."),
    })
}
