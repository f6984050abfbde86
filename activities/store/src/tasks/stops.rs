//! Puts people's decisions and the stops of their tasks in one order. [`abide_rules::task_stops`] has the rules.
//!
//! A decision and a stop each lock the tree of runs, so whichever commits second sees the other.

use abide_contract::{LaneMode, TaskStep, UnixMillis};
use abide_proto::id::{QuestionId, RunId, TaskId};
use abide_rules::{
    task_stops::{StoppingTask, TIME_TO_ACT, must_delay_stop, next_stop_attempt, require_no_competing_decision},
    tasks::TaskState,
};
use serde_json::{Value, json};
use sqlx::types::Text;

use super::{
    enclosing_tasks::{LoadedTask, enclosing_tasks, load_task},
    unfinished_decisions::{self, StopScope},
};
use crate::{Error, Result, Store, from_json, sql, transaction::Tx};

impl Store {
    /// Whether a decision in this task, or inside it, has yet to be acted on, or was acted on after `since`.
    pub async fn has_unfinished_decision(&self, step: &TaskStep, since: UnixMillis) -> Result<bool> {
        let scope = StopScope { run: step.run, task: step.task, round: i64::from(step.round) - 1 };
        Ok(!unfinished_decisions::find((&self.db.read).into(), scope, since).await?.is_empty())
    }

    /// If the end of this task stops the other lanes, this stores that, and later decisions in them are refused.
    ///
    /// Returns when to ask again if an earlier decision delays the stop. The workflow must not hear of the end until
    /// this returns `None`.
    pub async fn stop_other_lanes(&self, step: &TaskStep) -> Result<Option<UnixMillis>> {
        let Some(place) = step.place else { return Ok(None) };
        let parent = load_task((&self.db.read).into(), step.run, place.parent).await?;
        let Some(lanes) = parent.facts.lanes else { return Ok(None) };
        if matches!(lanes.spread, LaneMode::Once | LaneMode::Chain { .. }) {
            return Ok(None);
        }
        let task = load_task((&self.db.read).into(), step.run, step.task).await?;
        if !task.facts.stops_other_lanes(task.row.state(), &lanes) {
            return Ok(None);
        }

        let (mut tx, _) = self.begin_on(step.run).await?;
        let parent = load_task(tx.db(), step.run, place.parent).await?;
        if parent.row.state() != TaskState::Open || parent.row.round != i64::from(place.round) + 1 {
            return Ok(None);
        }
        let now = tx.now().await?;
        let stop = match &parent.facts.stopped_by {
            Some(earlier) => earlier.clone(),
            None => {
                let stop = StoppingTask { name: task.row.name, lane: place.lane, at: now };
                tx.save_stop(&parent, &stop).await?;
                stop
            }
        };
        let scope = StopScope { run: step.run, task: place.parent, round: place.round.into() };
        let decisions = unfinished_decisions::find(tx.db(), scope, now - TIME_TO_ACT).await?;
        tx.commit().await?;
        Ok(if must_delay_stop(place.lane, &decisions) { Some(next_stop_attempt(&stop, now)) } else { None })
    }
}

impl Tx<'_> {
    /// Refuses an answer if a stop of its task has been decided, or if a competing branch may be about to win.
    pub(crate) async fn admit_answer(&mut self, run: RunId, question: QuestionId) -> Result<()> {
        let select = sql::query_scalar("SELECT id FROM tasks WHERE run_id = $1 AND question_id = $2");
        let asker: Option<Text<TaskId>> = select.bind(Text(run)).bind(Text(question)).fetch_optional(self.db()).await?;
        if let Some(Text(asker)) = asker {
            let tasks = self.admit_decision(run, Some(asker)).await?;
            return self.require_first_in_races(&tasks).await;
        }
        // A server has asked, in the middle of a call.
        let select = "SELECT t.id FROM questions q CROSS JOIN tasks t CROSS JOIN calls c
                      WHERE q.id = $2 AND t.run_id = $1 AND t.state = 'open'
                        AND c.run_id = $1 AND c.step = t.step AND c.server = q.server AND c.outcome IS NULL
                      ORDER BY c.step LIMIT 1";
        let select = sql::query_scalar(select).bind(Text(run)).bind(Text(question));
        let caller: Option<Text<TaskId>> = select.fetch_optional(self.db()).await?;
        self.admit_decision(run, caller.map(|task| task.0)).await.map(drop)
    }

    /// Refuses the verdict on an approval if a stop of its task has been decided. It then changes nothing.
    pub(crate) async fn admit_verdict(&mut self, run: RunId, approval: &str) -> Result<()> {
        let select = "SELECT t.id FROM approvals p CROSS JOIN tasks t
                      WHERE p.id = $2 AND t.run_id = $1 AND t.state = 'open' AND t.step = p.step";
        let caller: Option<Text<TaskId>> =
            sql::query_scalar(select).bind(Text(run)).bind(approval).fetch_optional(self.db()).await?;
        self.admit_decision(run, caller.map(|task| task.0)).await.map(drop)
    }

    /// Returns the tasks around the decision, the innermost first.
    async fn admit_decision(&mut self, run: RunId, task: Option<TaskId>) -> Result<Vec<LoadedTask>> {
        let tasks = enclosing_tasks(self.db(), run, task).await?;
        let now = self.now().await?;
        for task in &tasks {
            task.facts.require_not_stopped(&task.row.name, now).map_err(Error::Refused)?;
        }
        // A task may have found no decision a moment ago, and be about to time out. Now it makes that step again.
        for task in &tasks {
            let update = sql::query("UPDATE tasks SET revision = revision + 1 WHERE run_id = $1 AND id = $2");
            update.bind(Text(task.run)).bind(Text(task.id)).execute(self.db()).await?;
        }
        Ok(tasks)
    }

    /// Only one branch of a race can win, so two answers that may each win it cannot both be accepted.
    async fn require_first_in_races(&mut self, tasks: &[LoadedTask]) -> Result<()> {
        for (branch, race) in tasks.iter().zip(&tasks[1..]) {
            if !race.facts.lanes.is_some_and(|lanes| lanes.spread == LaneMode::Branches { compete: true }) {
                continue;
            }
            let scope = StopScope { run: race.run, task: race.id, round: branch.row.parent_round };
            let decisions = unfinished_decisions::find(self.db(), scope, UnixMillis::MAX).await?;
            require_no_competing_decision(&race.row.name, branch.row.lane as u32, &decisions)
                .map_err(Error::Refused)?;
        }
        Ok(())
    }

    async fn save_stop(&mut self, task: &LoadedTask, stop: &StoppingTask) -> Result<()> {
        let mut checkpoint: Value = from_json(&task.row.record)?;
        checkpoint["stopped_by"] = json!(stop);
        let update = sql::query("UPDATE tasks SET record = $3, revision = revision + 1 WHERE run_id = $1 AND id = $2");
        update.bind(Text(task.run)).bind(Text(task.id)).bind(checkpoint.to_string()).execute(self.db()).await?;
        Ok(())
    }

    pub(crate) async fn now(&mut self) -> Result<UnixMillis> {
        sql::query_scalar("SELECT now FROM clock").fetch_one(self.db()).await
    }
}
