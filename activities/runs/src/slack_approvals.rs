//! Keeps approvals' messages in Slack up to date, and checks a click on one before it is decided like any other.
//!
//! A message is posted at least once, like a notification: one that is lost would leave a run waiting unseen, and a second
//! one can decide nothing twice.

use std::time::Duration;

use abide_channel::{ApprovalClick, ApprovalMessage, ChannelClient, PostedMessage, SendError};
use abide_proto::{
    channel::retry_delay,
    event::EventKind,
    run::{Approval, Decision},
};
use abide_store::{ApprovalPost, ApprovalToPost, Channel, PostOutcome};
use tokio::time::timeout;

use crate::{
    Error, Result, Runs,
    signing_secret::{SECRET_NOT_HIDDEN, has_hidden_signing_secret},
};

const ATTEMPT_LIMIT: Duration = Duration::from_secs(15);
const LEASE: Duration = Duration::from_secs(20);
/// For how many attempts a decided call's message is tried. That is about a day.
const MAX_FAILURES_AFTER_DECISION: i64 = 300;
const MAX_PAUSE: Duration = Duration::from_secs(300);

impl Runs {
    /// Sends what one channel has due, in order. In `run_url`, `{run}` stands for a run's id.
    pub async fn send_approval_posts(&self, channel_id: &str, run_url: Option<&str>) -> Result<()> {
        while let Some(post) = self.store.take_approval_post(channel_id, LEASE).await? {
            let Some((channel, subject)) = self.subject_of_post(channel_id, &post).await? else {
                self.store.put_approval_post_back(&post, PostOutcome::Over).await?;
                continue;
            };
            let link = run_url.map(|url| url.replace("{run}", &subject.approval.run.to_string()));
            let attempt = timeout(ATTEMPT_LIMIT, self.show_approval(&channel, &post, &subject, link.as_deref())).await;
            let error = match attempt.unwrap_or(Ok(Err(SendError::Lost("Slack did not answer in 15 s".into()))))? {
                Ok(()) => {
                    let outcome = if subject.decision.is_some() { PostOutcome::Over } else { PostOutcome::UpToDate };
                    self.store.put_approval_post_back(&post, outcome).await?;
                    continue;
                }
                Err(error) => error,
            };
            let outcome = self.report_failed_post(&channel, &post, &subject, &error).await?;
            self.store.put_approval_post_back(&post, outcome).await?;
            // Slack would throttle the channel's other messages too.
            if let SendError::Deferred(_, Some(pause)) = error {
                tokio::time::sleep(pause.min(MAX_PAUSE)).await;
            }
        }
        Ok(())
    }

    /// Returns the approval that the click is about, if this channel may decide it in that way.
    pub async fn approval_of_click(&self, channel: &Channel, click: &ApprovalClick) -> Result<Approval> {
        if !has_hidden_signing_secret(&self.store, channel).await? {
            return Err(Error::refused(SECRET_NOT_HIDDEN));
        }
        let Some(subject) = self.store.approval_to_post(&channel.org, click.approval).await? else {
            return Err(Error::NotFound("this approval no longer exists".into()));
        };
        if channel.spec.conversation_for_approvals(&subject.root_agent).is_none() {
            return Err(Error::refused("this agent's calls are no longer decided in Slack"));
        }
        if click.decision == Decision::Approved && !click.has_shown(&subject.approval) {
            return Err(Error::refused("the message did not show the call's present arguments"));
        }
        Ok(subject.approval)
    }

    /// Returns `None` if the channel is gone, is off, or does not cover the approval.
    async fn subject_of_post(
        &self,
        channel_id: &str,
        post: &ApprovalPost,
    ) -> Result<Option<(Channel, ApprovalToPost)>> {
        let Some(channel) = self.store.channel_by_id(channel_id).await? else { return Ok(None) };
        let Some(subject) = self.store.approval_to_post(&channel.org, post.approval()).await? else { return Ok(None) };
        if channel.spec.conversation_for_approvals(&subject.root_agent).is_none() {
            return Ok(None);
        }
        Ok(Some((channel, subject)))
    }

    /// The outer error is the store's, and the inner one is Slack's.
    async fn show_approval(
        &self,
        channel: &Channel,
        post: &ApprovalPost,
        subject: &ApprovalToPost,
        link: Option<&str>,
    ) -> Result<Result<(), SendError>> {
        let client = ChannelClient::new(channel.spec.clone(), self.store.credentials(channel).await?);
        let status = status_line(subject);
        let is_open = subject.decision.is_none();
        let message = ApprovalMessage { approval: &subject.approval, status: &status, is_open, link };

        if let (Some(conversation), Some(ts)) = (post.conversation.clone(), post.ts.clone()) {
            let posted = PostedMessage { conversation, ts };
            let updated = client.update_approval(&posted, message).await;
            if updated.is_ok() && is_open && post.reminders > 0 {
                return Ok(match client.remind_of_approval(&posted, &status).await {
                    // A conversation may forbid replies. The message itself still has to be updated later.
                    Err(SendError::Refused(_)) => Ok(()),
                    reminded => reminded,
                });
            }
            return Ok(updated);
        }
        if !is_open || !awaits_staff(&subject.approval) {
            return Ok(Ok(()));
        }
        let conversation = channel.spec.conversation_for_approvals(&subject.root_agent).unwrap_or_default();
        match client.post_approval(conversation, message).await {
            Ok(posted) => Ok(Ok(self.store.save_posted_message(post, &posted.conversation, &posted.ts).await?)),
            Err(error) => Ok(Err(error)),
        }
    }

    async fn report_failed_post(
        &self,
        channel: &Channel,
        post: &ApprovalPost,
        subject: &ApprovalToPost,
        error: &SendError,
    ) -> Result<PostOutcome> {
        let (why, asked_delay) = match error {
            SendError::Deferred(why, delay) => (why, *delay),
            SendError::Refused(why) | SendError::Lost(why) => (why, None),
        };
        let run = subject.approval.run;
        tracing::warn!(%run, channel = channel.slug, why, "an approval's message was not sent to Slack");

        // An update is refused for good, as when its message was deleted. A post succeeds once the app has been invited.
        let is_update_refused = post.ts.is_some() && matches!(error, SendError::Refused(_));
        if is_update_refused || (subject.decision.is_some() && post.failures >= MAX_FAILURES_AFTER_DECISION) {
            return Ok(PostOutcome::Over);
        }
        let warns = !post.has_warned && post.ts.is_none() && asked_delay.is_none();
        if warns {
            let message = format!("the channel `{}` cannot post an approval, and keeps trying: {why}", channel.slug);
            self.store.log(run, EventKind::Warning { message }).await?;
        }
        let retry_in = asked_delay.map_or(retry_delay(post.failures as u32), |delay| delay.min(MAX_PAUSE));
        Ok(PostOutcome::Failed { retry_in, has_warned: post.has_warned || warns })
    }
}

/// A call that only its end user has to confirm is no business of staff's.
fn awaits_staff(approval: &Approval) -> bool {
    let Some(progress) = &approval.progress else { return true };
    progress.missing.iter().any(|missing| missing.anybody || !missing.approvers.is_empty())
}

fn status_line(ApprovalToPost { approval, decision, .. }: &ApprovalToPost) -> String {
    let progress = approval.progress.as_ref();
    let Some((decision, by)) = decision else {
        return progress.map(|progress| format!("So far: {progress}.")).unwrap_or_default();
    };
    match (decision, progress) {
        (Decision::Approved, Some(progress)) if !progress.approved_by.is_empty() => {
            format!("Approved by {}.", progress.approved_by.join(", "))
        }
        (Decision::Approved, _) => format!("Approved by {by}."),
        (Decision::Rejected, _) => format!("Rejected by {by}."),
        (Decision::Skipped, _) => format!("Skipped by {by}."),
        (Decision::Withdrawn, _) => "Withdrawn, since the call has changed or its run has stopped.".into(),
    }
}
