//! Turns a click in Slack into a call of `Decide` with its person's own token, so that it meets the same checks and audit.

use abide_api::DecideRequest;
use abide_channel::ApprovalClick;
use abide_proto::access::{Permission, Token};
use abide_store::Channel;
use tonic::{Code, Status};

use super::{AuthorizingService, Bearer, Result, access::AuthorizedRequest};

impl AuthorizingService {
    /// The caller has checked the click's signature. The error's message is for the person who has clicked.
    pub async fn decide_by_click(&self, channel: &Channel, click: &ApprovalClick) -> Result<(), Status> {
        let decided = self.decide_with_tokens(channel, click).await;
        let message = (click.message.conversation.as_str(), click.message.ts.as_str());
        if let Err(error) = self.api.store.refresh_posted_message(channel, click.approval, message).await {
            tracing::warn!(%error, "a message in Slack that was clicked may stay out of date");
        }
        Ok(decided?)
    }

    /// A person's tokens can differ in their groups and limits, so each is tried until the call is decided.
    async fn decide_with_tokens(&self, channel: &Channel, click: &ApprovalClick) -> Result<()> {
        let tokens = self.tokens_of_click(channel, click).await?;
        let approval = self.api.runs.approval_of_click(channel, click).await?;
        let mut outcome = Ok(());
        let mut has_counted = false;
        for token in tokens {
            let request = DecideRequest {
                org: channel.org.clone(),
                approval: approval.id.to_string(),
                decision: click.decision.to_string(),
                ..Default::default()
            };
            let decide = |api: super::Api, request| async move { api.save_decision(request).await };
            match Box::pin(self.audited(Bearer::of_token(token), request, decide)).await {
                Ok(approval) if approval.pending_progress().is_none() => return Ok(()),
                Ok(_) => has_counted = true,
                Err(status) if matches!(status.code(), Code::PermissionDenied | Code::NotFound) => {
                    outcome = Err(status.into());
                }
                Err(status) => return Err(status.into()),
            }
        }
        if has_counted { Ok(()) } else { outcome }
    }

    /// Returns the person's tokens that may approve now, one for each set of groups and limits. There is at least one.
    async fn tokens_of_click(&self, channel: &Channel, click: &ApprovalClick) -> Result<Vec<Token>> {
        let Some(person) = channel.spec.person_of_slack_user(&click.slack_user) else {
            let who = format!("Slack user {}", click.slack_user);
            let why = format!("{who} is not in `slack.approvals.people` of the channel `{}`", channel.slug);
            return self.deny_click(channel, click, &who, why).await;
        };
        let mut tokens: Vec<Token> = Vec::new();
        for token in self.api.store.tokens_in_force_of(&channel.org, person).await? {
            let is_like_another = tokens.iter().any(|other| {
                other.groups == token.groups && other.agents == token.agents && other.environments == token.environments
            });
            if token.permissions.iter().any(|held| held.includes(Permission::Approve)) && !is_like_another {
                tokens.push(token);
            }
        }
        if tokens.is_empty() {
            let why = format!("`{person}` has no token in force with the permission `approve`");
            return self.deny_click(channel, click, person, why).await;
        }
        Ok(tokens)
    }

    async fn deny_click<T>(&self, channel: &Channel, click: &ApprovalClick, who: &str, why: String) -> Result<T> {
        let store = &self.api.store;
        let subject = format!("{} {}", click.decision, click.approval);
        let entry = store.audit(&channel.org, who, None, DecideRequest::RPC, &subject).await?;
        store.conclude_audit(entry, "denied", None).await?;
        Err(Status::permission_denied(why).into())
    }
}
