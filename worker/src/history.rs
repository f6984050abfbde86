//! Temporal histories: the JSON that Temporal's own tools read and write, and replay.

use std::sync::LazyLock;

use abide_workflows::register_all;
use anyhow::{Context, Result, anyhow, ensure};
use prost_reflect::{DescriptorPool, DeserializeOptions, DynamicMessage, MessageDescriptor};
use temporalio_common::protos::temporal::api::history::v1::History;
use temporalio_sdk::workflow_replayer::{WorkflowReplayer, WorkflowReplayerOptions};

/// The SDK's own JSON is another dialect, so the conversion goes by the message definitions.
static HISTORY: LazyLock<MessageDescriptor> = LazyLock::new(|| {
    let pool = DescriptorPool::decode(&include_bytes!(env!("TEMPORAL_DESCRIPTORS"))[..])
        .expect("the SDK's descriptors are valid");
    pool.get_message_by_name("temporal.api.history.v1.History").expect("the SDK defines History")
});

pub fn to_json(history: &History) -> Result<String> {
    let mut message = DynamicMessage::new(HISTORY.clone());
    message.transcode_from(history)?;
    Ok(serde_json::to_string_pretty(&message)?)
}

/// A run that continued as new has several histories, which follow one another in the text.
pub fn from_json(json: &str) -> Result<Vec<History>> {
    // A newer server may write fields that this build does not know.
    let options = DeserializeOptions::new().deny_unknown_fields(false);
    let read = |value: serde_json::Result<serde_json::Value>| {
        let history: History =
            DynamicMessage::deserialize_with_options(HISTORY.clone(), value?, &options)?.transcode_to()?;
        ensure!(!history.events.is_empty(), "it has no `events`");
        Ok(history)
    };
    let histories = serde_json::Deserializer::from_str(json).into_iter().map(read).collect::<Result<Vec<_>>>();
    histories
        .and_then(|histories| if histories.is_empty() { Err(anyhow!("it is empty")) } else { Ok(histories) })
        .context("this is not what `abide history` or `temporal workflow show -o json` writes")
}

/// Fails if this build's workflows would not have issued the commands that the history holds.
pub async fn replay(history: History) -> Result<()> {
    replay_with(register_all!(WorkflowReplayerOptions::new()).build(), history).await
}

pub async fn replay_with(workflows: WorkflowReplayerOptions, history: History) -> Result<()> {
    let replayer = WorkflowReplayer::new(workflows).map_err(|error| anyhow!("{error}"))?;
    replayer.replay_workflow(history.into()).await.map_err(|error| anyhow!("{error}"))
}
