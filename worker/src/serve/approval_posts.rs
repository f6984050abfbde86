//! Sends approvals' messages to Slack. Each channel has a task of its own, so that a slow one holds up no other.

use std::{collections::HashSet, time::Duration};

use abide_runs::Runs;
use anyhow::Result;
use tokio::{task::JoinSet, time::sleep};

const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// In `run_url`, `{run}` stands for a run's id.
pub async fn send(runs: Runs, run_url: Option<String>) -> Result<()> {
    let mut senders = JoinSet::new();
    let mut busy_channels = HashSet::new();
    loop {
        sleep(POLL_INTERVAL).await;
        while let Some(ended) = senders.try_join_next() {
            busy_channels.remove(&ended?);
        }
        for channel_id in runs.store.channels_with_due_posts().await.unwrap_or_default() {
            if !busy_channels.insert(channel_id.clone()) {
                continue;
            }
            let runs = runs.clone();
            let run_url = run_url.clone();
            senders.spawn(async move {
                if let Err(error) = Box::pin(runs.send_approval_posts(&channel_id, run_url.as_deref())).await {
                    tracing::warn!(%error, "cannot send approvals to Slack for now");
                }
                channel_id
            });
        }
    }
}
