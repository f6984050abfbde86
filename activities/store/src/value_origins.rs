//! Reads where the variables of a run or a session came from.

use abide_documents::{Document, Kind, Spec};
use abide_proto::id::{RunId, SessionId};
use abide_rules::{plan::RunSpec, value_origins::ValueOrigins};
use sqlx::types::Text;

use crate::{Result, Store, from_json, sql};

impl Store {
    /// `run_spec` is the run's own.
    pub async fn run_value_origins(&self, run: RunId, run_spec: &RunSpec) -> Result<ValueOrigins> {
        let mut origins = ValueOrigins::of(run_spec);
        if run_spec.from_environments.is_some() {
            return Ok(origins);
        }
        // A `RunSpec` of storage format 1 does not say which keys its environments supplied. Their versions of that time do.
        let select = "SELECT v.document FROM runs r JOIN resources e ON e.org = r.org AND e.kind = $2 AND e.slug = $3
                      JOIN resource_versions v ON v.resource_id = e.id AND v.applied_at <= r.created_at
                      WHERE r.id = $1 ORDER BY v.version DESC LIMIT 1";
        for slug in &origins.environments {
            let select = sql::query_scalar(select).bind(Text(run)).bind(Text(Kind::Environment)).bind(slug);
            let document: Option<String> = select.fetch_optional(&self.db.read).await?;
            let document: Option<Document> = document.map(from_json).transpose()?;
            let Some(Spec::Environment(environment)) = document.map(|document| document.spec) else { continue };
            for key in environment.data.into_keys() {
                if run_spec.declares(&key) && !origins.given.contains(&key) {
                    origins.from_environments.insert(key, slug.clone());
                }
            }
        }
        Ok(origins)
    }

    /// Returns what a session had been given by the run `up_to`, which is by default its latest. `run_spec` is that run's.
    pub async fn session_value_origins(
        &self,
        session: SessionId,
        up_to: Option<RunId>,
        run_spec: &RunSpec,
    ) -> Result<ValueOrigins> {
        if run_spec.from_environments.is_some() {
            return Ok(ValueOrigins::of(run_spec));
        }
        // A run of storage format 1 took nothing over from the run before it, so each run's own `RunSpec` has to be read.
        let select = "SELECT id FROM runs WHERE session_id = $1 AND turn IN (
                          SELECT MAX(s.turn) FROM runs s WHERE s.session_id = $1
                          AND s.turn <= COALESCE((SELECT l.turn FROM runs l WHERE l.id = $2), s.turn) GROUP BY s.pin
                      ) ORDER BY turn";
        let select = sql::query_scalar(select).bind(Text(session)).bind(up_to.map(Text));
        let runs: Vec<Text<RunId>> = select.fetch_all(&self.db.read).await?;
        let mut origins = ValueOrigins::default();
        for Text(run) in runs {
            let run_spec = self.run_spec(run).await?;
            origins.extend(self.run_value_origins(run, &run_spec).await?);
        }
        Ok(origins)
    }
}
