//! What a model call has to know of its run, beside the transcript.

use abide_peers::ReceivedMessage;
use abide_proto::{
    id::{Digest, RunId, StepId},
    message::{Message, Role},
    run::Usage,
    run_limits::{Budget, LOOP_WINDOW},
};
use abide_rules::{prompt_cache::LastRequest, shared_budgets::SharedBudgets};
use abide_workspace_storage::Command;
use futures::future::try_join4;
use sqlx::types::Text;

use crate::{Result, Store, error::unknown_run, from_json, sql};

/// What a model call has to know of its run, beside the transcript.
pub struct StepInputs {
    /// The budgets of the run and its ancestors, each with what has been spent under it.
    pub budgets: Vec<(Budget, Usage)>,
    pub budget_warned: bool,
    pub shared_budgets: SharedBudgets,
    /// Whether the model has answered in this incarnation.
    pub has_answered: bool,
    /// How many answers of this incarnation did not fit the output schema.
    pub schema_violations: u32,
    /// The steering messages that the model has not been given, each with its number.
    pub steers: Vec<(i64, Message)>,
    /// The messages of peers that enter with this step.
    pub mail: Vec<ReceivedMessage>,
    /// The calls and results of each of the latest steps, oldest first.
    pub rounds: Vec<String>,
    /// The model's own count of tokens, and how many of the session's messages that covered.
    pub measured: Option<(u64, usize)>,
    pub has_unknown_outcomes: bool,
    /// The digest of the session's latest `RequestPrefix`.
    pub request_prefix: Option<Digest>,
    pub last_request: Option<LastRequest>,
    /// The background commands whose end the model has not been told of.
    pub commands: Vec<Command>,
}

sql::row! {
    struct Row {
        budget_warned: bool,
        after_step: i64,
        context_tokens: i64,
        context_messages: i64,
        misfits: i64,
        has_unknown_outcomes: bool,
        request_prefix: Option<Text<Digest>>,
        last_request: Option<String>,
        has_notices: bool,
        has_mail: bool,
        has_steers: bool,
        org: String,
        session_id: String,
    }
}

impl Store {
    /// `corrections` is how many answers may be corrected, and so how far back violations of the schema are counted.
    pub async fn step_inputs(&self, step: StepId, corrections: u32) -> Result<StepInputs> {
        let select = "SELECT r.org, r.session_id, r.budget_warned, r.after_step, r.last_request, s.context_tokens, s.context_messages,
                          (SELECT count(*) FROM steps WHERE run_id = r.id AND ordinal > r.after_step AND ordinal >= $2 - $3 AND misfit) AS misfits,
                          EXISTS (SELECT 1 FROM operations WHERE lineage = s.lineage AND state = 'unknown'
                                  UNION ALL SELECT 1 FROM erased_writes WHERE lineage = s.lineage) AS has_unknown_outcomes,
                          (SELECT prefix FROM request_prefixes WHERE session_id = s.id ORDER BY position DESC LIMIT 1) AS request_prefix,
                          EXISTS (SELECT 1 FROM commands WHERE run_id = r.id AND notice) AS has_notices,
                          EXISTS (SELECT 1 FROM steers WHERE run_id = r.id) AS has_steers,
                          EXISTS (SELECT 1 FROM envelopes WHERE org = r.org AND recipient = s.id AND read_at IS NULL) AS has_mail
                      FROM runs r JOIN sessions s ON s.id = r.session_id WHERE r.id = $1";
        let run = Text(step.run);
        let ordinal = i64::from(step.ordinal);
        let select_row = sql::query_as::<Row>(select).bind(run).bind(ordinal).bind(i64::from(corrections));
        let select = "SELECT step, server || '/' || tool || arguments || COALESCE(result, '') FROM calls
                      WHERE run_id = $1 AND step > COALESCE((SELECT after_step FROM runs WHERE id = $1 AND after_step > $2), $2)
                      ORDER BY step, ordinal";
        let select_calls = sql::query_as::<(i64, String)>(select).bind(run).bind(ordinal - 1 - LOOP_WINDOW as i64);
        let db = &self.db.read;
        let reading = try_join4(
            select_row.fetch_optional(db),
            select_calls.fetch_all(db),
            self.budgets(step.run),
            self.shared_budgets(step.run),
        );
        let (row, calls, budgets, shared_budgets) = self.read_together(reading).await?;
        let row = row.ok_or_else(|| unknown_run(step.run))?;
        Ok(StepInputs {
            budgets,
            shared_budgets,
            budget_warned: row.budget_warned,
            has_answered: ordinal > row.after_step + 1,
            schema_violations: row.misfits as u32,
            steers: if row.has_steers { self.steers(step.run).await? } else { Vec::new() },
            mail: if row.has_mail { self.mail(&row.org, &row.session_id, false).await? } else { Vec::new() },
            rounds: calls
                .chunk_by(|a, b| a.0 == b.0)
                .map(|round| round.iter().map(|(_, call)| call.as_str()).collect())
                .collect(),
            measured: (row.context_tokens > 0).then_some((row.context_tokens as u64, row.context_messages as usize)),
            has_unknown_outcomes: row.has_unknown_outcomes,
            request_prefix: row.request_prefix.map(|digest| digest.0),
            last_request: row.last_request.map(from_json).transpose()?,
            commands: if row.has_notices { self.unannounced_commands(step.run).await? } else { Vec::new() },
        })
    }

    async fn steers(&self, run: RunId) -> Result<Vec<(i64, Message)>> {
        let select = sql::query_as("SELECT seq, content FROM steers WHERE run_id = $1 ORDER BY seq").bind(Text(run));
        let mut steers = Vec::new();
        for (seq, Text::<Digest>(content)) in select.fetch_all(&self.db.read).await? {
            steers.push((seq, Message { role: Role::User, parts: self.content(&content).await? }));
        }
        Ok(steers)
    }
}
