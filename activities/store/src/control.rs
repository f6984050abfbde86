//! Pauses, resumes and steers runs. [`abide_rules::lifecycle::control`] has the rules.

use abide_contract::{NextStep, RunIncarnation};
use abide_proto::{
    event::EventKind,
    id::{RunId, WaitId},
    message::Part,
};
use abide_rules::lifecycle::control::{self, Requester};
use sqlx::types::Text;

use crate::{
    Error, OutboxMessage, Result, Store,
    content::Packed,
    error::unknown_run,
    mint, sql, to_json,
    transaction::{LockedRun, Tx},
};

/// The name under which a worker pauses a run by itself. Only a person can lift such a pause.
pub(crate) const WORKER_NAME: &str = "abide";

impl Store {
    /// Pauses the run and its descendants. Work that is under way finishes, and nothing new begins.
    pub async fn pause(&self, run: RunId, by: &str) -> Result<()> {
        let (mut tx, run) = self.begin_on(run).await?;
        tx.pause(&run, Requester::Person(by)).await?;
        tx.commit().await
    }

    pub async fn resume(&self, run: RunId, by: &str) -> Result<()> {
        let (mut tx, run) = self.begin_on(run).await?;
        tx.resume(&run, Requester::Person(by)).await?;
        tx.commit().await
    }

    /// Returns the id of the pause that the run is in.
    pub async fn paused(&self, run: RunId) -> Result<Option<WaitId>> {
        let select = sql::query_scalar("SELECT pause FROM runs WHERE id = $1 AND NOT stopping").bind(Text(run));
        let pause: Option<Option<Text<WaitId>>> = select.fetch_optional(&self.db.read).await?;
        Ok(pause.flatten().map(|pause| pause.0))
    }

    /// Queues a message for the next model call. A reply that is on its way can then not be the run's answer.
    pub async fn steer(&self, run: RunId, text: String, by: &str) -> Result<()> {
        let packed = self.pack(&[Part::Text(text)]).await?;
        let (mut tx, run) = self.begin_on(run).await?;
        tx.guard_logins_from(&run, by).await?;
        tx.add_requester(run.id(), by).await?;
        tx.steer(&run, &packed, by).await?;
        tx.commit().await
    }

    /// Returns the run's latest incarnation.
    pub async fn incarnation(&self, run: RunId) -> Result<RunIncarnation> {
        let select = sql::query_as("SELECT life, after_step FROM runs WHERE id = $1").bind(Text(run));
        let (number, after_step): (i64, i64) =
            select.fetch_optional(&self.db.read).await?.ok_or_else(|| unknown_run(run))?;
        Ok(RunIncarnation { run, number: number as u32, after_step: after_step as u32 })
    }
}

impl Tx<'_> {
    pub async fn pause(&mut self, run: &LockedRun, requester: Requester<'_>) -> Result<()> {
        control::require_live(&run.facts()).map_err(Error::Refused)?;
        let by = requester.name();
        for run in &self.with_descendants(run.id()).await? {
            if !control::pause_applies(&run.facts(), requester) {
                continue;
            }
            let update = sql::query("UPDATE runs SET pause = COALESCE(pause, $2), paused_by = $3 WHERE id = $1");
            update.bind(Text(run.id())).bind(Text(mint::<WaitId>())).bind(by).execute(self.db()).await?;
            self.log(run, EventKind::Paused { by: by.into() }, None).await?;
            self.refresh_state(run).await?;
        }
        Ok(())
    }

    pub async fn resume(&mut self, run: &LockedRun, requester: Requester<'_>) -> Result<()> {
        control::require_live(&run.facts()).map_err(Error::Refused)?;
        for run in self.with_descendants(run.id()).await? {
            let Some(Text(pause)) = run.pause else { continue };
            if !control::resume_applies(&run.facts(), requester) {
                continue;
            }
            sql::query("UPDATE runs SET pause = NULL WHERE id = $1").bind(Text(run.id())).execute(self.db()).await?;
            self.log(&run, EventKind::Resumed { by: requester.name().into() }, None).await?;
            self.refresh_state(&run).await?;
            if run.launched {
                self.enqueue(run.id(), OutboxMessage::Decided(pause)).await?;
            }
        }
        Ok(())
    }

    pub async fn steer(&mut self, run: &LockedRun, packed: &Packed, by: &str) -> Result<()> {
        let last = sql::query_scalar("SELECT sequel FROM steps WHERE run_id = $1 ORDER BY ordinal DESC LIMIT 1")
            .bind(Text(run.id()));
        let has_answered = last.fetch_optional(self.db()).await? == Some(to_json(&NextStep::Answer));
        control::require_steerable(&run.facts(), has_answered).map_err(Error::Refused)?;

        let content = self.put(packed).await?;
        self.log(run, EventKind::Steered { by: by.into() }, Some(&content)).await?;
        sql::query("INSERT INTO steers SELECT id, events, $2 FROM runs WHERE id = $1")
            .bind(Text(run.id()))
            .bind(Text(content))
            .execute(self.db())
            .await?;
        Ok(())
    }
}
