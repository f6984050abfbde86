//! Starts the session that an agent asks for with `session_create`. It has its own agent's tools and workspace.

use abide_documents::Kind;
use abide_proto::{caller::Caller, id::RunId};
use abide_store::{Parent, RunLinks};
use serde_json::Value;

use super::ParentRun;
use crate::{
    Error, Result, Runs,
    prepare::{RunOptions, RunTarget},
};

impl Runs {
    /// `caller` is whom the parent acts for. The same `key` gives the same child.
    pub async fn start_peer(
        &self,
        parent: ParentRun<'_>,
        caller: &Caller,
        key: String,
        agent: &str,
        message: Value,
        session_name: Option<String>,
    ) -> Result<RunId> {
        let target = RunTarget { kind: Some(Kind::Agent), name: agent, version: None };
        let options = RunOptions { input: Some(message), ..parent.inherited_options() };
        let run = self.prepare_by_name(parent.org, target, options).await?;
        // A channel's sender or an end user has been given this one agent to talk to.
        if caller.sender().is_some() && run.run_spec.agent.slug != parent.run_spec.agent.slug {
            return Err(Error::refused("a run for a channel's sender or an end user can start no agent but its own"));
        }
        let parent = Some(Parent { run: parent.id, key, task: None, is_sub_agent: false });
        Ok(self.store.create_run(run, RunLinks { parent, session_name, ..RunLinks::default() }).await?)
    }
}
