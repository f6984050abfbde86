//! Starts the child of a workflow's task, for `call: agent` and `run: workflow`.

use abide_documents::{Kind, run_inputs::WorkspaceEntry};
use abide_proto::{
    id::{RunId, TaskId},
    placeholders::Values,
};
use abide_rules::lifecycle::admission::MAX_DEPTH;
use abide_store::{NewRun, Parent, RunLinks};
use serde_json::Value;

use super::ParentRun;
use crate::{
    Error, LimitOverrides, Result, Runs,
    prepare::{RunOptions, RunTarget, WorkflowVersion},
};

/// What a task says about its child, once its expressions have been evaluated.
pub struct WorkflowCall {
    pub task: TaskId,
    pub task_name: String,
    /// A child that is not awaited is a run of its own, which the workflow does not stop either.
    pub is_awaited: bool,
    pub kind: Kind,
    pub name: String,
    /// A workflow's `document.namespace`.
    pub namespace: Option<String>,
    /// A workflow's `document.version`.
    pub version: Option<String>,
    pub input: Value,
    pub model: Option<String>,
    /// They come after the parent's, and so win over them.
    pub environments: Vec<String>,
    pub env: Values,
    /// If there are none, the child gets the parent's.
    pub workspace_entries: Vec<WorkspaceEntry>,
    pub approve_all: bool,
    pub unattended: bool,
    pub limits: LimitOverrides,
    pub answer_schema: Option<Value>,
    /// How often an answer that misses its schema is asked for again.
    pub corrections: Option<u32>,
}

impl Runs {
    /// The same task gives the same child.
    pub async fn start_workflow_child(&self, parent: ParentRun<'_>, call: WorkflowCall) -> Result<RunId> {
        let key = call.task.to_string();
        let task = Some((call.task, call.task_name.clone()));
        let is_awaited = call.is_awaited;
        let run = self.prepare_workflow_child(parent, call).await?;
        let mut links = RunLinks::default();
        if is_awaited {
            links.parent = Some(Parent { run: parent.id, key, task, is_sub_agent: false });
        } else {
            links.detached_from = Some(parent.id);
            links.request = Some((key, self.store.keyed_digest(&Value::Null)));
        }
        Ok(self.store.create_run(run, links).await?)
    }

    pub(crate) async fn prepare_workflow_child(&self, parent: ParentRun<'_>, call: WorkflowCall) -> Result<NewRun> {
        let parent_spec = parent.run_spec;
        let generation = parent_spec.generation_of_children();
        let mut options = RunOptions {
            input: Some(call.input),
            model: call.model.or(parent_spec.model.clone()),
            approve_all: parent_spec.approve_all || call.approve_all,
            limits: call.limits,
            answer_schema: call.answer_schema,
            corrections: call.corrections,
            generation,
            mutes_notifications: call.is_awaited,
            ..parent.inherited_options()
        };
        options.unattended |= call.unattended;
        options.values.environments.extend(call.environments);
        options.values.explicit = call.env;
        if !call.workspace_entries.is_empty() {
            options.inputs.entries = Some(call.workspace_entries);
        } else if !parent_spec.inputs.entries().is_empty() {
            options.inputs.entries = Some(parent_spec.inputs.entries().to_vec());
        }

        let mut target = RunTarget { kind: Some(call.kind), name: &call.name, version: None };
        if call.kind == Kind::Workflow {
            target.version =
                Some(WorkflowVersion { namespace: call.namespace.as_deref(), version: call.version.as_deref() });
        }
        let run = self.prepare_by_name(parent.org, target, options).await?;
        if i64::from(generation) > MAX_DEPTH {
            return Err(Error::refused(format!("runs may start one another {MAX_DEPTH} deep")));
        }
        Ok(run)
    }
}
