//! A retry does not send a write again that has succeeded in an earlier attempt, at the same place and with the same
//! request. The write's task takes over the earlier output.

use abide_dsl::{Action, Callee};
use abide_proto::{channel::SendOutcome, id::Digest};
use serde_json::{Value, json};

use super::CallArguments;
use crate::dsl::{Task, TaskError, TaskResult, parse_record};

impl Task<'_> {
    /// Returns a key for the write that is the same in every attempt, or `None` if no retry reuses the call's result.
    pub(super) async fn write_key(&self, callee: Callee, with: &CallArguments) -> TaskResult<Option<Digest>> {
        if !matches!(callee, Callee::Http | Callee::Openapi | Callee::Grpc | Callee::Mcp | Callee::Channel) {
            return Ok(None);
        }
        let Some(place) = self.place_in_retry().await? else { return Ok(None) };
        // A request stays the same request when a secret's value changes. But some arguments cannot be evaluated
        // without their secrets.
        let request = if with.shown == json!({}) { &with.real } else { &with.shown };
        // An endpoint may be a template, which is filled from the task's input.
        let mut addresses = Vec::new();
        for endpoint in
            [&request["endpoint"], &request["document"]["endpoint"], &request["transport"]["http"]["endpoint"]]
        {
            match self.address(endpoint, &Value::Null).await {
                Ok(address) => addresses.push(String::from(address)),
                Err(TaskError::Fault(_)) => {}
                Err(stop) => return Err(stop),
            }
        }
        Ok(Some(self.services.store.keyed_digest(&json!([place, request, addresses]))))
    }

    /// The output of the write that an earlier attempt has sent with this key.
    pub(super) async fn earlier_output(&self, key: &Digest) -> TaskResult<Option<Digest>> {
        if self.row.step.is_some() {
            return Ok(None);
        }
        let record = self.services.store.earlier_write(self.step.run, key).await?;
        Ok(record.and_then(|record| parse_record(&record).call_output))
    }

    /// Returns the path from this task up to the outermost `try` that retries, without attempt numbers.
    async fn place_in_retry(&self) -> TaskResult<Option<Value>> {
        let retries = |action: &Action| matches!(action, Action::Try { catch, .. } if catch.retry.is_some());
        if !self.program.nodes.iter().any(|node| retries(&node.action)) {
            return Ok(None);
        }
        let store = &self.services.store;
        let run = self.step.run;
        let mut path = Vec::new();
        let mut outermost = None;
        let mut task = store.task_row(run, self.step.task).await?;
        while let Some(parent_id) = task.parent_id {
            let parent = store.task_row(run, parent_id.0).await?;
            let action = &self.program.nodes[parent.node as usize].action;
            let round = if matches!(action, Action::Try { .. }) { 0 } else { task.parent_round };
            path.push((task, round));
            if retries(action) {
                outermost = Some((parent_id.0, path.len()));
            }
            task = parent;
        }
        let Some((try_task, depth)) = outermost else { return Ok(None) };
        let mut place = Vec::new();
        for (task, round) in &path[..depth] {
            place.push([task.node, *round, task.lane, store.earlier_visits(run, task).await?]);
        }
        Ok(Some(json!([try_task, place])))
    }
}

/// A message that its provider has refused is an output and no error, but it was not sent.
pub(super) fn has_taken_effect(callee: Callee, output: &Value) -> bool {
    callee != Callee::Channel || output["outcome"] != json!(SendOutcome::Refused)
}
