//! The events that are sent to workflows' runs. A run keeps each until one of its tasks has consumed it.

use abide_proto::{
    event::EventKind,
    id::{Digest, RunId, TaskId},
};
use serde_json::Value;
use sqlx::types::Text;

use crate::{
    Error, OutboxMessage, Result, Store,
    content::Packed,
    sql,
    transaction::{LockedRun, Tx},
};

impl Store {
    /// Sends an event to the run and its descendants. An emitted event goes to the run's whole tree, and to each run of the
    /// organisation that is listening.
    pub async fn signal(&self, run: RunId, event: &Value, by: &str, is_emitted: bool) -> Result<()> {
        let packed = self.pack(event).await?;
        let (mut tx, from) = self.begin_on(run).await?;
        tx.signal(&from, event, &packed, by, is_emitted).await?;
        // A workflow takes no steering message. A person steers it with an event, whose data its calls may use.
        if !is_emitted {
            tx.add_requester(run, by).await?;
        }
        tx.commit().await
    }

    /// Returns the first signal after this number that no task has consumed, with its own number.
    pub async fn next_signal(&self, run: RunId, after: i64) -> Result<Option<(i64, Digest)>> {
        let select = sql::query_as(
            "SELECT seq, content FROM signals WHERE run_id = $1 AND seq > $2 AND consumed_by IS NULL ORDER BY seq LIMIT 1",
        );
        Ok(select
            .bind(Text(run))
            .bind(after)
            .fetch_optional(&self.db.read)
            .await?
            .map(|(seq, Text(content))| (seq, content)))
    }
}

impl Tx<'_> {
    /// Does the work of [`Store::signal`]. `packed` is the event as it is stored.
    pub async fn signal(
        &mut self,
        from: &LockedRun,
        event: &Value,
        packed: &Packed,
        by: &str,
        is_emitted: bool,
    ) -> Result<()> {
        let run = from.id();
        let select = match is_emitted {
            true => "SELECT id FROM runs WHERE kind = 'workflow' AND NOT stopping AND id IN (
                         SELECT run_id FROM ancestors WHERE ancestor_id = (SELECT root_id FROM runs WHERE id = $1)
                         UNION SELECT t.run_id FROM tasks t JOIN runs r ON r.id = t.run_id WHERE t.listening AND r.org || '' = $2)",
            false => "SELECT r.id FROM ancestors a JOIN runs r ON r.id = a.run_id WHERE a.ancestor_id = $1 AND r.org || '' = $2 AND r.kind = 'workflow' AND NOT r.stopping",
        };
        let targets: Vec<Text<RunId>> =
            sql::query_scalar(select).bind(Text(run)).bind(&from.org).fetch_all(self.db()).await?;
        if targets.is_empty() && !is_emitted {
            return Err(Error::Refused(format!("run {run} has ended, or is not a workflow's, so it cannot listen")));
        }
        let content = self.put(packed).await?;
        let key = format!("{} {}", event["source"], event["id"]);
        for target in targets {
            let insert = "INSERT INTO signals (run_id, seq, event_id, content) VALUES ($1, (SELECT COALESCE(MAX(seq), 0) + 1 FROM signals WHERE run_id = $1), $2, $3)
                          ON CONFLICT (run_id, event_id) DO NOTHING";
            if sql::query(insert).bind(target).bind(&key).bind(Text(&content)).execute(self.db()).await?.rows_affected()
                == 0
            {
                continue;
            }
            let locked = self.lock(target.0).await?;
            let event_type = event["type"].as_str().unwrap_or_default().into();
            self.log(&locked, EventKind::Signalled { event_type, by: by.into() }, None).await?;
            self.wake_listeners(target.0).await?;
        }
        Ok(())
    }

    /// Gives a new child the signals that no run under its parent has consumed.
    pub async fn inherit_signals(&mut self, child: RunId, parent: RunId) -> Result<()> {
        let copy = "INSERT INTO signals (run_id, seq, event_id, content) SELECT $1, seq, event_id, content FROM signals s WHERE run_id = $2
                    AND NOT EXISTS (SELECT 1 FROM ancestors a JOIN signals o ON o.run_id = a.run_id
                                    WHERE a.ancestor_id = $2 AND o.event_id = s.event_id AND o.consumed_by IS NOT NULL)
                    AND (SELECT kind FROM runs WHERE id = $1) = 'workflow'";
        sql::query(copy).bind(Text(child)).bind(Text(parent)).execute(self.db()).await?;
        Ok(())
    }

    /// Releases the signals that were consumed by the losing branches of a race, if those branches only listened.
    pub async fn return_signals(&mut self, run: RunId, race: TaskId, winner: TaskId) -> Result<()> {
        let update = "UPDATE signals SET consumed_by = NULL WHERE run_id = $1
                      AND consumed_by IN (SELECT id FROM tasks WHERE run_id = $1 AND parent_id = $2 AND id <> $3 AND round = 0)";
        match sql::query(update)
            .bind(Text(run))
            .bind(Text(race))
            .bind(Text(winner))
            .execute(self.db())
            .await?
            .rows_affected()
        {
            0 => Ok(()),
            _ => self.wake_listeners(run).await,
        }
    }

    async fn wake_listeners(&mut self, run: RunId) -> Result<()> {
        let listening = sql::query_scalar("SELECT id FROM tasks WHERE run_id = $1 AND listening").bind(Text(run));
        for Text::<TaskId>(task) in listening.fetch_all(self.db()).await? {
            self.enqueue(run, OutboxMessage::Decided(task.into())).await?;
        }
        Ok(())
    }
}
