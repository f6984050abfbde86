//! Which outside harness a session uses, and the notes that it needs to go on.

use abide_proto::{
    event::EventKind,
    harness::HarnessSessionState,
    id::{Digest, RunId, SessionId},
};
use abide_rules::{hosting::HostEpoch, lifecycle::harness::keep_first_harness, plan::RunSpec};
use sqlx::types::Text;

use crate::{Result, Store, from_json, sql, to_json};

impl Store {
    pub async fn harness_notes(&self, session: SessionId) -> Result<HarnessSessionState> {
        let select = sql::query_scalar("SELECT harness FROM sessions WHERE id = $1").bind(Text(session));
        let notes: Option<String> = select.fetch_one(&self.db.read).await?;
        notes.map_or(Ok(HarnessSessionState::default()), from_json)
    }

    pub async fn save_harness_notes(&self, run: RunId, epoch: HostEpoch, notes: &HarnessSessionState) -> Result<()> {
        let (mut tx, run) = self.begin_on(run).await?;
        run.is_hosted_under(epoch)?;
        let update = sql::query("UPDATE sessions SET harness = $2 WHERE id = $1").bind(Text(run.session()));
        update.bind(to_json(notes)).execute(tx.db()).await?;
        tx.commit().await
    }

    /// Gives `run_spec` the harness of the session's first run that has made a step. Returns a warning if that changes it.
    pub(crate) async fn keep_harness(&self, session: SessionId, run_spec: &mut RunSpec) -> Result<Option<EventKind>> {
        let select = sql::query_scalar(
            "SELECT pin FROM runs r WHERE session_id = $1 AND EXISTS (SELECT 1 FROM steps WHERE run_id = r.id) ORDER BY turn LIMIT 1",
        );
        let Some(Text::<Digest>(first)) = select.bind(Text(session)).fetch_optional(&self.db.read).await? else {
            return Ok(None);
        };
        let first: RunSpec = self.content(&first).await?;
        let warning = keep_first_harness(first, run_spec);
        Ok(warning.map(|message| EventKind::Warning { message: message.into() }))
    }
}
