//! An agent's commands, and the one notice that the model gets of each one's end.

use abide_proto::{
    event::EventKind,
    id::{Digest, RunId},
};
use abide_rules::hosting::HostEpoch;
use abide_workspace_storage::{Command, CommandState};
use serde::Serialize;
use sqlx::types::Text;

use crate::{Result, Store, sql};

type Row = (String, String, Option<i64>, Option<Text<Digest>>);

fn command((id, state, status, output): Row) -> Command {
    let state = match status {
        Some(status) => CommandState::Exited(status as i32),
        None if state == "lost" => CommandState::Lost,
        None => CommandState::Running,
    };
    Command { id, state, output: output.map(|digest| digest.0) }
}

impl Store {
    pub async fn begin_command(&self, run: RunId, epoch: HostEpoch, id: &str) -> Result<()> {
        let (mut tx, run) = self.begin_on(run).await?;
        run.is_hosted_under(epoch)?;
        let insert = "INSERT INTO commands (run_id, id, seq, state) SELECT id, $2, events, 'running' FROM runs WHERE id = $1 ON CONFLICT DO NOTHING";
        sql::query(insert).bind(Text(run.id())).bind(id).execute(tx.db()).await?;
        tx.commit().await
    }

    pub async fn end_command(
        &self,
        run: RunId,
        epoch: HostEpoch,
        id: &str,
        status: i32,
        output: &impl Serialize,
    ) -> Result<()> {
        let packed = self.pack(output).await?;
        let (mut tx, run) = self.begin_on(run).await?;
        run.is_hosted_under(epoch)?;
        let output = tx.put(&packed).await?;
        let update = "UPDATE commands SET state = 'exited', status = $3, output = $4, notice = TRUE
                      WHERE run_id = $1 AND id = $2 AND state = 'running'";
        let update = sql::query(update).bind(Text(run.id())).bind(id).bind(i64::from(status)).bind(Text(output));
        if update.execute(tx.db()).await?.rows_affected() == 1 {
            tx.log(&run, EventKind::CommandEnded { command: id.into(), status: Some(status) }, None).await?;
        }
        tx.commit().await
    }

    /// Marks the running commands of a run and its sub-agents as lost. A new host calls this, since it has none of their
    /// processes.
    pub async fn lose_commands(&self, run: RunId, epoch: HostEpoch) -> Result<()> {
        let (mut tx, run) = self.begin_on(run).await?;
        run.is_hosted_under(epoch)?;
        let update = "UPDATE commands SET state = 'lost', notice = TRUE 
                      WHERE run_id IN (SELECT id FROM runs WHERE family_id = $1) AND state = 'running' RETURNING id";
        for command in sql::query_scalar(update).bind(Text(run.id())).fetch_all(tx.db()).await? {
            tx.log(&run, EventKind::CommandEnded { command, status: None }, None).await?;
        }
        tx.commit().await
    }

    /// Returns the command with this id, or the run's latest if there is no id.
    pub async fn command(&self, run: RunId, id: Option<&str>) -> Result<Option<Command>> {
        let select = "SELECT id, state, status, output FROM commands WHERE run_id = $1 AND id = COALESCE($2, id) ORDER BY seq DESC LIMIT 1";
        Ok(sql::query_as(select).bind(Text(run)).bind(id).fetch_optional(&self.db.read).await?.map(command))
    }

    /// Cancels the notice of a command's end, because the model has seen that end in a result.
    pub async fn withdraw_notice(&self, run: RunId, id: &str) -> Result<()> {
        let update = sql::query("UPDATE commands SET notice = FALSE WHERE run_id = $1 AND id = $2 AND notice");
        update.bind(Text(run)).bind(id).execute(&self.db.write).await?;
        Ok(())
    }

    pub(crate) async fn unannounced_commands(&self, run: RunId) -> Result<Vec<Command>> {
        let select = "SELECT id, state, status, output FROM commands WHERE run_id = $1 AND notice ORDER BY seq";
        Ok(sql::query_as(select).bind(Text(run)).fetch_all(&self.db.read).await?.into_iter().map(command).collect())
    }
}
