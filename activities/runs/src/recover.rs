//! Recovers a run that has failed, for a person or for the workflow that started it.
//!
//! The run is prepared as it would start today. The store decides what it takes from that, and what it keeps.

use abide_documents::{Kind, run_inputs::RunInputs};
use abide_proto::{
    id::{RunId, SessionId},
    run::Run,
};
use abide_rules::plan::RunSpec;
use abide_store::{NewRun, Recovery};

use crate::{
    Error, GivenValues, LimitOverrides, ParentRun, Result, Runs, WorkflowCall,
    prepare::{RunOptions, is_unattended_by_document},
};

impl Runs {
    /// Finds a run that a person may ask to recover. A child is recovered only through its parent.
    pub async fn find_run_to_recover(&self, org: &str, prefix: &str) -> Result<Run> {
        let run = self.store.run(self.store.find_run(org, prefix).await?).await?;
        if let Some(parent) = run.parent {
            return Err(Error::refused(format!(
                "this run is part of run {parent}; recover that one, and it goes on too"
            )));
        }
        Ok(run)
    }

    /// Recovers a run with the flags that it was started with. `earlier` is its stored `RunSpec`.
    pub async fn recover(&self, run: &Run, earlier: &RunSpec, mut values: GivenValues, by: &str) -> Result<()> {
        let store = &self.store;
        values.keep_environments_of(&store.run_value_origins(run.id, earlier).await?);
        let kind = if earlier.workflow.is_some() { Kind::Workflow } else { Kind::Agent };
        let resource = store.resource(&run.org, kind, &earlier.agent.slug).await?;
        let channel = match &earlier.answers_on {
            Some(name) => store.channel(&run.org, name).await?,
            None => None,
        };
        let options = RunOptions {
            model: earlier.model_of_caller(),
            values,
            inputs: self.inputs_to_recover(run.session, earlier).await?,
            approve_all: earlier.approve_all,
            unattended: is_unattended_by_caller(earlier),
            answers_on: earlier.answers_on.clone(),
            limits: channel.as_ref().map(LimitOverrides::of_channel).unwrap_or_default(),
            ..RunOptions::default()
        };
        let today = self.prepare(&run.org, &resource, options).await?;
        self.recover_as(run.id, today, by).await
    }

    /// Recovers the child of a workflow that is being recovered, as its task would start it now.
    pub async fn recover_workflow_child(&self, child: RunId, parent: ParentRun<'_>, call: WorkflowCall) -> Result<()> {
        let today = self.prepare_workflow_child(parent, call).await?;
        self.recover_as(child, today, "its parent").await
    }

    async fn recover_as(&self, run: RunId, today: NewRun, by: &str) -> Result<()> {
        let recovery =
            Recovery { run_spec: today.run_spec, variables: today.variables, notify: today.notify, by: by.into() };
        Ok(self.store.recover(run, recovery).await?)
    }

    /// A repository that the agent's document named, and that could never be cloned, may have been corrected there.
    async fn inputs_to_recover(&self, session: SessionId, earlier: &RunSpec) -> Result<RunInputs> {
        let mut inputs = earlier.inputs.clone();
        let is_from_document = self.entries_of_document(&earlier.agent).is_ok_and(|own| own == inputs.entries);
        if is_from_document && self.store.latest_snapshot(session).await?.is_none() {
            inputs.entries = None;
        }
        Ok(inputs)
    }
}

/// Whether `--unattended` or a channel made the run unattended, which a change of its document does not undo.
fn is_unattended_by_caller(run_spec: &RunSpec) -> bool {
    run_spec.unattended && (run_spec.answers_on.is_some() || !is_unattended_by_document(run_spec))
}
