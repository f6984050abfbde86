//! `call: agent` and `run: workflow`, which start a child run and wait for its end.

use abide_documents::{
    GitSource, Kind,
    run_inputs::{EntrySource, WorkspaceEntry},
};
use abide_dsl::{
    Callee, FALLBACK,
    problem::{Problem, ProblemType},
};
use abide_proto::{
    failure::Code,
    message::clip,
    run::{Run, RunState},
    workspace::is_file_name,
};
use abide_rules::{run_limits, tasks::TaskState};
use abide_runs::{LimitOverrides, WorkflowCall};
use serde_json::{Value, json};

use super::{CallArguments, CallResult, items, pairs, plain};
use crate::{Task, TaskError, TaskResult, parse_checkpoint};

impl Task<'_> {
    pub(super) async fn child(&mut self, callee: Callee, with: &CallArguments) -> TaskResult<CallResult> {
        let store = &self.services.store;
        let runs = &self.services.runs;
        let returned =
            |output: Value| CallResult::Done(if with.shown["return"] == "none" { Value::Null } else { output });
        let child = match self.row.child_id {
            Some(child) if self.checkpoint.memo["revives"] == true => {
                let call = self.workflow_call(callee, with).await?;
                runs.recover_workflow_child(child.0, self.context.as_parent(), call).await.map_err(refusal)?;
                self.checkpoint.memo = Value::Null;
                self.save(TaskState::Open).await?;
                child.0
            }
            Some(child) => child.0,
            None => {
                let call = self.workflow_call(callee, with).await?;
                let is_awaited = call.is_awaited;
                let child = runs.start_workflow_child(self.context.as_parent(), call).await.map_err(refusal)?;
                if !is_awaited {
                    return Ok(returned(json!({"id": child})));
                }
                child
            }
        };
        let Run { id, agent: name, state, output, reason, usage, .. } = store.run(child).await?;
        self.checkpoint.usage = Some(usage);
        let output = output.unwrap_or_default();
        let code = reason.as_ref().map(|reason| reason.code);
        let summary = |structured: Option<Value>| json!({"final_text": output, "structured": structured, "agent_execution_id": id, "usage_summary": usage});
        Ok(match state {
            _ if !state.is_final() => CallResult::Waiting(id.into(), None),
            RunState::Completed if callee == Callee::Workflow => returned(output),
            RunState::Completed => {
                CallResult::Done(summary(with.shown.get("schema").and_then(|_| plain(&output).parse().ok())))
            }
            _ if code == Some(Code::LlmSchemaValidation) && with.shown["on_invalid"] == FALLBACK => {
                CallResult::Routed(summary(None), FALLBACK.into())
            }
            // A spent budget ends the workflow too, so that no `catch` can spend more.
            _ if code == Some(Code::BudgetExceeded)
                && let (own, shared) = Box::pin(store.all_budgets(self.step.run)).await?
                && let Some(spent) = run_limits::spent_budget(&own, run_limits::NO_USAGE)
                    .or(shared.require_room(run_limits::NO_USAGE).err()) =>
            {
                return Err(TaskError::Interrupted(spent.into()));
            }
            // The error keeps its type and status, so that no retry takes a write's unknown outcome for something else.
            _ if code == Some(Code::TaskFailed) => {
                let root = parse_checkpoint(&store.task_row(id, id.root_task()).await?.record);
                self.checkpoint.raised_in_child = root.raised || root.raised_in_child;
                let mut error = self.load_any(&root.output).await?;
                let place = format!("in {} of {name}, run {}", plain(&error["instance"].take()), &id.to_string()[..8]);
                error["detail"] =
                    clip(format!("{} ({place})", plain(&error["detail"])).trim_start().to_owned(), 4000).into();
                return Err(Problem(error).into());
            }
            _ => {
                let problem_type = if code == Some(Code::LlmSchemaValidation) {
                    ProblemType::Validation
                } else {
                    ProblemType::Runtime
                };
                let why = reason.map(|reason| format!(" ({}): {}", reason.code, reason.message)).unwrap_or_default();
                return Err(problem_type
                    .because(format!("run {} of {name} ended as {state}{why}", &id.to_string()[..8]))
                    .into());
            }
        })
    }

    async fn workflow_call(
        &self,
        callee: Callee,
        CallArguments { shown, real }: &CallArguments,
    ) -> TaskResult<WorkflowCall> {
        let (kind, name_field, input_field) =
            if callee == Callee::Agent { (Kind::Agent, "agent", "message") } else { (Kind::Workflow, "name", "input") };
        let input = match shown.get(input_field) {
            Some(input) => input.clone(),
            None => self.load(&self.input()).await?,
        };
        let config = &shown["run_config"];
        let corrections = if shown["on_invalid"] == "fail" { Some(0) } else { shown["max_retries"].as_u64() };
        Ok(WorkflowCall {
            task: self.step.task,
            task_name: self.node.name.clone(),
            is_awaited: shown["await"] != false,
            kind,
            name: plain(&shown[name_field]),
            namespace: shown["child_namespace"].as_str().map(Into::into),
            version: shown.get("version").map(plain).filter(|version| version != "latest"),
            input,
            model: config["model"].as_str().or(config["model_name"].as_str()).map(Into::into),
            environments: items(&shown["environment_refs"])
                .map(|name| plain(name.get("slug").unwrap_or(name)))
                .collect(),
            env: pairs(&real["env"]).collect(),
            workspace_entries: self.workspace_entries(&shown["workspace_entries"])?,
            approve_all: config["approve_all"] == true,
            unattended: config["unattended"] == true,
            limits: LimitOverrides {
                max_cost_usd: config["max_cost_usd"].as_f64(),
                max_total_tokens: config["max_total_tokens"].as_u64(),
                max_tool_rounds: config["max_tool_rounds"].as_u64().map(|rounds| rounds as u32),
            },
            answer_schema: shown.get("schema").cloned(),
            corrections: corrections.map(|count| count as u32),
        })
    }

    fn workspace_entries(&self, entries: &Value) -> TaskResult<Vec<WorkspaceEntry>> {
        let entry = |entry: &Value| {
            let name = plain(&entry["name"]);
            let git = &entry["git"];
            let source =
                serde_json::from_value::<GitSource>(if git.is_string() { json!({"url": git}) } else { git.clone() });
            let origin = match (source, entry["path"].as_str()) {
                (Ok(source), None) if source.fault().is_none() => EntrySource::Git(source),
                (Err(_), Some(path)) => {
                    EntrySource::Folder(self.context.run_spec.agent.origin.join(path).canonicalize().ok()?)
                }
                _ => return None,
            };
            (is_file_name(&name) || (name.is_empty() && items(entries).count() == 1))
                .then_some(WorkspaceEntry { name, origin })
        };
        let unusable = || {
            ProblemType::Configuration.because("each of `workspace_entries` needs a `git` without a login or a `path` that exists, and among several a `name`")
        };
        Ok(items(entries).map(entry).collect::<Option<Vec<_>>>().ok_or_else(unusable)?)
    }
}

fn refusal(error: abide_runs::Error) -> TaskError {
    match error.into_refusal() {
        Ok(why) => ProblemType::Configuration.because(why).into(),
        Err(error) => error.into(),
    }
}
