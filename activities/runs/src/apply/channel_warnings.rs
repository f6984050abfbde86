//! Warns of what keeps a channel that has just been applied from working.

use abide_channel::ChannelClient;
use abide_documents::{Diagnostic, Kind, LocatedDocument, Severity, Spec, WorkspaceSpec};
use abide_store::Store;

use crate::{
    Result,
    signing_secret::{SECRET_NOT_HIDDEN, has_hidden_signing_secret},
};

pub(super) async fn channel_warnings(
    store: &Store,
    org: &str,
    located: &LocatedDocument,
    receives_webhooks: bool,
) -> Result<Vec<Diagnostic>> {
    let Spec::AgentChannel(_) = located.document.spec else { return Ok(Vec::new()) };
    let Some(channel) = store.channel(org, &located.document.metadata.slug).await? else {
        return Ok(Vec::new());
    };
    let warning = |at, message| located.diagnose(Severity::Warning, at, message);
    if !channel.spec.enabled {
        return Ok(vec![warning("/spec/enabled", "this channel is off; add `enabled: true` to use it".into())]);
    }
    let lacks =
        ChannelClient::new(channel.spec.clone(), store.credentials(&channel).await?).missing_credentials().join(", ");
    let lacking = format!("this channel needs {lacks}, in an Environment that `app_ref` or `environment_refs` names");
    let no_listener = "no message reaches this channel until config.toml has `webhooks_listen`";
    let agent = store.find_resource(org, Kind::Agent, &channel.spec.agent_ref.slug).await?;
    let problem = agent.and_then(|agent| match agent.document.spec {
        Spec::Agent(agent) => workspace_problem(&agent.workspace?),
        _ => None,
    });
    let refuses_clicks =
        channel.spec.slack_approvals().is_some() && !has_hidden_signing_secret(store, &channel).await?;
    let warnings = [
        refuses_clicks.then(|| warning("/spec/slack/approvals", SECRET_NOT_HIDDEN.into())),
        problem.map(|why| warning("/spec/agent_ref", why.into())),
        (!lacks.is_empty()).then(|| warning("/spec/environment_refs", lacking)),
        (!receives_webhooks).then(|| warning("/spec/enabled", no_listener.into())),
    ];
    Ok(warnings.into_iter().flatten().collect())
}

/// Says how an agent's workspace would get in the way of a conversation.
fn workspace_problem(workspace: &WorkspaceSpec) -> Option<&'static str> {
    if workspace.entries.iter().any(|entry| entry.path.is_some()) {
        Some(
            "this agent works in a local folder, which all senders would share, and only one at a time; give it a repository",
        )
    } else if workspace.reviews() {
        Some(
            "when this agent changes a file, its answer waits until somebody has reviewed that; set `workspace.review: false`",
        )
    } else {
        None
    }
}
