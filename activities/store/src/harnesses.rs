//! A session's outside harness: which it is, and where it stands.

use abide_proto::{
    event::EventKind,
    harness::Notes,
    id::{Digest, RunId, SessionId},
};
use abide_rules::plan::RunSpec;
use sqlx::types::Text;

use crate::{HostEpoch, Result, Store, from_json, sql, to_json};

impl Store {
    pub async fn harness_notes(&self, session: SessionId) -> Result<Notes> {
        let select = sql::query_scalar("SELECT harness FROM sessions WHERE id = $1").bind(Text(session));
        select
            .fetch_one(&self.db.read)
            .await
            .and_then(|notes: Option<String>| notes.map_or(Ok(Notes::default()), from_json))
    }

    pub async fn save_harness_notes(&self, run: RunId, tenure: HostEpoch, notes: &Notes) -> Result<()> {
        let (mut tx, run) = self.begin_on(run).await?;
        run.is_hosted_under(tenure)?;
        let update = sql::query("UPDATE sessions SET harness = $2 WHERE id = $1").bind(Text(run.session()));
        update.bind(to_json(notes)).execute(tx.db()).await?;
        tx.commit().await
    }

    /// A session keeps the harness, or the native loop, of its first run that has made a step: a harness has a memory of its
    /// own, which would lack what another has done. Gives a warning if the agent names another by now.
    pub(crate) async fn keep_harness(&self, session: SessionId, pin: &mut RunSpec) -> Result<Option<EventKind>> {
        let select = sql::query_scalar(
            "SELECT pin FROM runs r WHERE session_id = $1 AND EXISTS (SELECT 1 FROM steps WHERE run_id = r.id) ORDER BY turn LIMIT 1",
        );
        let Some(Text::<Digest>(first)) = select.bind(Text(session)).fetch_optional(&self.db.read).await? else {
            return Ok(None);
        };
        let first: RunSpec = self.content(&first).await?;
        let differs = first.harness().map(|it| it.name()) != pin.harness().map(|it| it.name());
        if differs {
            pin.agent.spec.harness = first.agent.spec.harness;
            pin.setting.entries = pin.setting.entries.take().or(first.setting.entries);
        }
        let message =
            "the agent's `harness` has changed, and this session keeps its first; a new session gets the new one";
        Ok(differs.then(|| EventKind::Warning { message: message.into() }))
    }
}
