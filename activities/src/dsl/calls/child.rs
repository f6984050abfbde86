//! `call: agent` and `run: workflow`, which start a child run and wait for its end.

use std::sync::Arc;

use abide_documents::{
    GitSource, Kind,
    run_inputs::{EntrySource, RunInputs, WorkspaceEntry},
};
use abide_dsl::{
    Callee, FALLBACK,
    problem::{Problem, Trouble},
};
use abide_proto::{
    failure::Code,
    id::RunId,
    message::clip,
    run::{Run, RunState},
    workspace::is_file_name,
};
use abide_store::{Error, MAX_DEPTH, NewRun, Parent, TaskState};
use serde_json::{Value, json};

use super::{Called, With, items, pairs, plain};
use crate::{
    Order,
    dsl::{Flowing, Stop, Task, record_of},
    llm_call::guards,
};

impl Task<'_> {
    pub(super) async fn child(&mut self, callee: Callee, with: &With) -> Flowing<Called> {
        let (store, key) = (&self.services.store, self.step.task.to_string());
        let child = match self.row.child_id {
            Some(child) if self.record.memo["revives"] == true => {
                store.revive_child(child.0, self.order(callee, with).await?).await.map_err(refusal)?;
                self.record.memo = Value::Null;
                self.save(TaskState::Open).await.map(|()| child.0)?
            }
            Some(child) => child.0,
            // It is a run of its own, which this one neither waits for nor stops.
            None if with.shown["await"] == false => {
                let request = Some((key, store.keyed_digest(&Value::Null)));
                let id: RunId =
                    store.create_run(NewRun { request, ..self.order(callee, with).await? }).await.map_err(refusal)?;
                return Ok(Called::Done(json!({"id": id})));
            }
            None => {
                let parent = Some(Parent {
                    run: self.step.run,
                    key,
                    task: Some((self.step.task, self.node.name.clone())),
                    is_sub_agent: false,
                });
                store.create_run(NewRun { parent, ..self.order(callee, with).await? }).await.map_err(refusal)?
            }
        };
        let Run { id, agent: name, state, output, reason, usage, .. } = store.run(child).await?;
        self.record.usage = Some(usage);
        let (output, code) = (output.unwrap_or_default(), reason.as_ref().map(|reason| reason.code));
        let summary = |structured: Option<Value>| json!({"final_text": output, "structured": structured, "agent_execution_id": id, "usage_summary": usage});
        Ok(match state {
            _ if !state.is_final() => Called::Waiting(id.into(), None),
            RunState::Completed if callee == Callee::Workflow => Called::Done(output),
            RunState::Completed => {
                Called::Done(summary(with.shown.get("schema").and_then(|_| plain(&output).parse().ok())))
            }
            _ if code == Some(Code::LlmSchemaValidation) && with.shown["on_invalid"] == FALLBACK => {
                Called::Routed(summary(None), FALLBACK.into())
            }
            // No `catch` may spend on.
            _ if let Some(spent) = guards::spent_budget(&store.budgets(self.step.run).await?, guards::NOTHING)
                .filter(|_| code == Some(Code::BudgetExceeded)) =>
            {
                return Err(Stop::Interrupted(spent.into()));
            }
            // With its own type and status, so that no retry takes a write's unknown outcome for something else.
            _ if code == Some(Code::TaskFailed) => {
                let mut error =
                    self.load_any(&record_of(&store.task_row(id, id.root_task()).await?.record).output).await?;
                let place = format!("in {} of {name}, run {}", plain(&error["instance"].take()), &id.to_string()[..8]);
                error["detail"] =
                    clip(format!("{} ({place})", plain(&error["detail"])).trim_start().to_owned(), 4000).into();
                return Err(Problem(error).into());
            }
            _ => {
                let trouble =
                    if code == Some(Code::LlmSchemaValidation) { Trouble::Validation } else { Trouble::Runtime };
                let why = reason.map(|reason| format!(" ({}): {}", reason.code, reason.message)).unwrap_or_default();
                return Err(trouble
                    .because(format!("run {} of {name} ended as {state}{why}", &id.to_string()[..8]))
                    .into());
            }
        })
    }

    async fn order(&self, callee: Callee, With { shown, real }: &With) -> Flowing<NewRun> {
        let (context, parent, limits) = (self.context, &self.context.pin, &shown["run_config"]);
        let is_agent = callee == Callee::Agent;
        let order = Order {
            org: context.org.clone(),
            kind: Some(if is_agent { Kind::Agent } else { Kind::Workflow }),
            name: plain(if is_agent { &shown["agent"] } else { &shown["name"] }),
            version: shown.get("version").map(plain).filter(|version| version != "latest"),
            input: match shown.get(if is_agent { "message" } else { "input" }) {
                Some(input) => Some(input.clone()),
                None => Some(self.load(&self.input()).await?),
            },
            model: ["model", "model_name"]
                .into_iter()
                .find_map(|key| limits[key].as_str())
                .or(parent.model.as_deref())
                .map(Into::into),
            environments: parent
                .environments
                .iter()
                .cloned()
                .chain(items(&shown["environment_refs"]).map(|name| plain(name.get("slug").unwrap_or(name))))
                .collect(),
            values: context
                .variables
                .for_children()
                .into_iter()
                .chain(context.variables.agent.clone())
                .chain(pairs(&real["env"]))
                .collect(),
            setting: self.setting(&shown["workspace_entries"])?,
            by: format!("the workflow {}", parent.agent.slug),
        };
        let mut new = self.services.prepare(order).await?.map_err(|why| Trouble::Configuration.because(why))?;
        new.variables.inherit(&context.variables);
        // Whoever waits for the tree hears of it from its root.
        new.notify.retain(|_| shown["await"] == false);
        let (pin, generation) = (&mut new.pin, parent.workflow.as_ref().map_or(0, |own| own.generation + 1));
        if i64::from(generation) > MAX_DEPTH {
            return Err(Trouble::Configuration.because(format!("runs may start one another {MAX_DEPTH} deep")).into());
        }
        pin.workflow.iter_mut().for_each(|workflow| Arc::make_mut(workflow).generation = generation);
        pin.approve_all = parent.approve_all || limits["approve_all"] == true;
        pin.unattended |= parent.unattended || limits["unattended"] == true;
        pin.corrections = if shown["on_invalid"] == "fail" {
            Some(0)
        } else {
            shown["max_retries"].as_u64().map(|count| count as u32)
        };
        let config = &mut pin.agent.spec.execution_config;
        config.max_cost_usd = limits["max_cost_usd"].as_f64().or(config.max_cost_usd);
        config.max_total_tokens = limits["max_total_tokens"].as_u64().or(config.max_total_tokens);
        config.max_tool_rounds =
            limits["max_tool_rounds"].as_u64().map(|rounds| rounds as u32).or(config.max_tool_rounds);
        config.structured_output_schema = shown.get("schema").cloned().or(config.structured_output_schema.take());
        Ok(new)
    }

    /// Without entries of its own, a child gets the `--workspace` of the run.
    fn setting(&self, entries: &Value) -> Flowing<RunInputs> {
        let own = &self.context.pin.setting;
        let entry = |entry: &Value| {
            let (name, git) = (plain(&entry["name"]), &entry["git"]);
            let source =
                serde_json::from_value::<GitSource>(if git.is_string() { json!({"url": git}) } else { git.clone() });
            let origin = match (source, entry["path"].as_str()) {
                (Ok(source), None) if source.fault().is_none() => EntrySource::Git(source),
                (Err(_), Some(path)) => {
                    EntrySource::Folder(self.context.pin.agent.origin.join(path).canonicalize().ok()?)
                }
                _ => return None,
            };
            (is_file_name(&name) || (name.is_empty() && items(entries).count() == 1))
                .then_some(WorkspaceEntry { name, origin })
        };
        let unusable = || {
            Trouble::Configuration.because("each of `workspace_entries` needs a `git` without a login or a `path` that exists, and among several a `name`")
        };
        let given = items(entries).map(entry).collect::<Option<Vec<_>>>().ok_or_else(unusable)?;
        let entries = [given, own.entries().to_vec()].into_iter().find(|entries| !entries.is_empty());
        Ok(RunInputs { entries, machine: own.machine.clone(), ..RunInputs::default() })
    }
}

fn refusal(error: Error) -> Stop {
    if let Error::Refused(why) = error { Trouble::Configuration.because(why).into() } else { error.into() }
}
