//! Reads what an activity has to know to work for a run: its documents, its variables and its caller.

use abide_documents::variables::Variables;
use abide_proto::{
    caller::Caller,
    id::{Digest, RunId, SessionId},
};
use abide_rules::plan::RunSpec;
use sqlx::types::Text;

use crate::{Error, Result, Store, error::unknown_run, from_json, sql};

/// What an activity has to know to work for a run.
pub struct StoredRunContext {
    pub org: String,
    pub caller: Caller,
    /// The user whose own logins it uses.
    pub login_user: Option<String>,
    pub context: Option<String>,
    pub session: SessionId,
    /// The run whose workspace it works in. That is the run itself, unless it is a sub-agent.
    pub family: RunId,
    pub family_session: SessionId,
    pub run_spec: RunSpec,
    pub variables: Variables,
}

impl Store {
    pub async fn run_context(&self, run: RunId) -> Result<StoredRunContext> {
        let select = "SELECT r.org, s.id, s.creator, s.metadata, s.context, r.pin, r.variables, r.family_id, f.session_id, r.login_user
                      FROM runs r JOIN sessions s ON s.id = r.session_id JOIN runs f ON f.id = r.family_id WHERE r.id = $1";
        type Row = (
            String,
            Text<SessionId>,
            String,
            String,
            Text<Digest>,
            Text<Digest>,
            Option<Vec<u8>>,
            Text<RunId>,
            Text<SessionId>,
            Option<String>,
        );
        let row: Option<Row> = sql::query_as(select).bind(Text(run)).fetch_optional(&self.db.read).await?;
        let (
            org,
            session,
            creator,
            metadata,
            context,
            run_spec,
            variables,
            Text(family),
            Text(family_session),
            login_user,
        ) = row.ok_or_else(|| unknown_run(run))?;
        let caller = Caller::of_session(session.0, &from_json(metadata)?, &creator);
        let variables = self.key.open(&run.to_string(), &variables.ok_or(Error::Stopped)?)?;
        Ok(StoredRunContext {
            org,
            caller,
            login_user,
            family,
            family_session,
            context: self.content(&context).await?,
            session: session.0,
            run_spec: self.content(&run_spec).await?,
            variables,
        })
    }

    /// Returns the identity that the session's runs act for.
    pub async fn caller(&self, session: SessionId) -> Result<Caller> {
        let select = sql::query_as("SELECT metadata, creator FROM sessions WHERE id = $1").bind(Text(session));
        let (metadata, creator): (String, String) = select.fetch_one(&self.db.read).await?;
        Ok(Caller::of_session(session, &from_json(metadata)?, &creator))
    }

    /// Returns the documents that were frozen for the run.
    pub async fn run_spec(&self, run: RunId) -> Result<RunSpec> {
        let select = sql::query_scalar("SELECT pin FROM runs WHERE id = $1").bind(Text(run));
        let run_spec: Option<Text<Digest>> = select.fetch_optional(&self.db.read).await?;
        self.content(&run_spec.ok_or_else(|| unknown_run(run))?.0).await
    }
}
