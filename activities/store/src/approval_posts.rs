//! The queue that keeps approvals' messages in Slack up to date.
//!
//! A row is written with its approval, and becomes due with each change of it. It holds no content: whoever takes it shows
//! the approval as it is then. So a repeated or a late update does no harm.

use std::time::Duration;

use abide_proto::{
    id::ApprovalId,
    run::{Approval, Decision},
};
use sqlx::types::Text;

use crate::{
    Channel, Result, Store, sql,
    transaction::{LockedRun, Tx},
};

/// Makes rows due. One that is being sent keeps its time, and its sender finds the new revision afterwards.
const MARK_CHANGED: &str =
    "UPDATE approval_posts SET revision = revision + 1, due_at = COALESCE(due_at, (SELECT now FROM clock))";

sql::row! {
    /// An approval's message that has to be posted or updated.
    pub struct ApprovalPost {
        seq: i64,
        revision: i64,
        approval_id: Text<ApprovalId>,
        pub conversation: Option<String>,
        pub ts: Option<String>,
        pub reminders: i64,
        /// How many attempts in a row have failed.
        pub failures: i64,
        /// Whether the run's log has a warning about this message.
        pub has_warned: bool,
    }
}

impl ApprovalPost {
    pub fn approval(&self) -> ApprovalId {
        self.approval_id.0
    }
}

/// An approval, open or closed, with what its message depends on.
pub struct ApprovalToPost {
    pub approval: Approval,
    pub root_agent: String,
    /// The decision and who has made it, once the approval is closed.
    pub decision: Option<(Decision, String)>,
}

/// What an attempt has made of an [`ApprovalPost`].
pub enum PostOutcome {
    /// Nothing is to be sent until the approval changes.
    UpToDate,
    /// Nothing is ever to be sent again.
    Over,
    Failed {
        retry_in: Duration,
        has_warned: bool,
    },
}

impl Store {
    /// Returns the ids of the channels that have something to send.
    pub async fn channels_with_due_posts(&self) -> Result<Vec<String>> {
        let select = "SELECT DISTINCT channel_id FROM approval_posts WHERE due_at <= (SELECT now FROM clock)";
        sql::query_scalar(select).fetch_all(&self.db.read).await
    }

    /// Takes the channel's row that has been due longest. It is due again after `lease`, in case this worker dies.
    pub async fn take_approval_post(&self, channel_id: &str, lease: Duration) -> Result<Option<ApprovalPost>> {
        let take = "UPDATE approval_posts SET due_at = (SELECT now FROM clock) + $2
                    WHERE due_at <= (SELECT now FROM clock) AND seq = (
                        SELECT seq FROM approval_posts WHERE channel_id = $1 AND due_at <= (SELECT now FROM clock)
                        ORDER BY due_at, seq LIMIT 1)
                    RETURNING seq, revision, approval_id, conversation, ts, reminders, failures, has_warned";
        sql::query_as(take).bind(channel_id).bind(lease.as_millis() as i64).fetch_optional(&self.db.write).await
    }

    /// Stores where Slack has put the message.
    pub async fn save_posted_message(&self, post: &ApprovalPost, conversation: &str, ts: &str) -> Result<()> {
        let update = sql::query("UPDATE approval_posts SET conversation = $2, ts = $3 WHERE seq = $1");
        update.bind(post.seq).bind(conversation).bind(ts).execute(&self.db.write).await.map(drop)
    }

    pub async fn put_approval_post_back(&self, post: &ApprovalPost, outcome: PostOutcome) -> Result<()> {
        let statement = match outcome {
            PostOutcome::UpToDate => sql::query(
                "UPDATE approval_posts SET failures = 0, reminders = CASE WHEN reminders > $3 THEN 1 ELSE 0 END,
                     due_at = CASE WHEN revision <> $2 THEN (SELECT now FROM clock) END WHERE seq = $1",
            )
            .bind(post.seq)
            .bind(post.revision)
            .bind(post.reminders),
            PostOutcome::Over => sql::query("DELETE FROM approval_posts WHERE seq = $1").bind(post.seq),
            PostOutcome::Failed { retry_in, has_warned } => sql::query(
                "UPDATE approval_posts SET failures = failures + 1, has_warned = $3, due_at = (SELECT now FROM clock) + $2
                 WHERE seq = $1",
            )
            .bind(post.seq)
            .bind(retry_in.as_millis() as i64)
            .bind(has_warned),
        };
        statement.execute(&self.db.write).await.map(drop)
    }

    /// Has this message updated, even if it is not known, as when a crash has kept its place from being stored.
    pub async fn refresh_posted_message(
        &self,
        channel: &Channel,
        approval: ApprovalId,
        (conversation, ts): (&str, &str),
    ) -> Result<()> {
        let update = sql::query(MARK_CHANGED)
            .push(" WHERE approval_id = $1 AND channel_id = $2 AND conversation = $3 AND ts = $4");
        let update = update.bind(Text(approval)).bind(&channel.id).bind(conversation).bind(ts);
        if update.execute(&self.db.write).await?.rows_affected() > 0 {
            return Ok(());
        }
        let insert = "INSERT INTO approval_posts (approval_id, channel_id, conversation, ts, due_at)
                      SELECT id, $2, $3, $4, now FROM approvals, clock WHERE id = $1 AND org = $5";
        let insert = sql::query(insert).bind(Text(approval)).bind(&channel.id).bind(conversation).bind(ts);
        insert.bind(&channel.org).execute(&self.db.write).await.map(drop)
    }

    /// Returns `None` if the organisation has no such approval.
    pub async fn approval_to_post(&self, org: &str, id: ApprovalId) -> Result<Option<ApprovalToPost>> {
        let select = "SELECT root.agent, a.decision, a.decided_by FROM approvals a JOIN runs r ON r.id = a.run_id
                      JOIN runs root ON root.id = r.root_id WHERE a.id = $1 AND a.org = $2";
        let row: Option<(String, Option<Text<Decision>>, Option<String>)> =
            sql::query_as(select).bind(Text(id)).bind(org).fetch_optional(&self.db.read).await?;
        let Some((root_agent, decision, decided_by)) = row else { return Ok(None) };
        // The approval is read second, so that a decision is never shown with arguments from before it.
        let approval = self.find_approval(org, &id.to_string()).await?;
        let decision = decision.map(|Text(decision)| (decision, decided_by.unwrap_or_default()));
        Ok(Some(ApprovalToPost { approval, root_agent, decision }))
    }
}

impl Tx<'_> {
    /// Adds a row for each channel that may post approvals. Its sender finds out whether the channel covers this one.
    pub async fn queue_approval_posts(&mut self, run: &LockedRun, approval: ApprovalId) -> Result<()> {
        let insert = r#"INSERT INTO approval_posts (approval_id, channel_id, due_at)
                        SELECT $1, r.id, (SELECT now FROM clock) FROM resources r
                        JOIN resource_versions v ON v.resource_id = r.id AND v.version = r.version
                        WHERE r.org = $2 AND r.kind = 'AgentChannel' AND v.document LIKE '%"approvals":%'"#;
        sql::query(insert).bind(Text(approval)).bind(&run.org).defer(self.db()).await
    }

    pub async fn update_approval_posts(&mut self, approval: &str) -> Result<()> {
        sql::query(MARK_CHANGED).push(" WHERE approval_id = $1").bind(approval).defer(self.db()).await
    }

    pub async fn remind_in_slack(&mut self, approval: &str) -> Result<()> {
        let update = sql::query(MARK_CHANGED).push(", reminders = reminders + 1 WHERE approval_id = $1");
        update.bind(approval).defer(self.db()).await
    }
}
