//! Begins a session with the transcript of another.

use abide_proto::{
    event::EventKind,
    id::{CallId, Digest, RunId},
    message::Role,
    run::CallOutcome,
    tool::ToolResult,
};
use sqlx::types::Text;

use crate::{
    Error, Result,
    content::Packed,
    recovery::require_whole_record,
    sql,
    transaction::{LockedRun, Tx},
};

pub struct Fork {
    pub of: RunId,
    /// The last model call to keep, with its results. By default the latest.
    pub step: Option<u32>,
}

/// For a call that had no result when it was forked. It belongs to the other run, which may yet send it.
const INHERITED: &str = "This call belongs to the conversation that this one was forked from, and had no result yet. It may or may \
                         not be run there. Do not repeat it without checking.";

impl Tx<'_> {
    /// Without a message of its own, the new run takes up the other's, and an answer that it would end on is left out.
    pub async fn inherit(&mut self, run: &LockedRun, fork: &Fork, has_message: bool) -> Result<()> {
        let source = self.lock(fork.of).await?;
        require_whole_record(&source)?;
        let (of, from, into) = (Text(fork.of), Text(source.session()), Text(run.session()));
        let start = source.position.ok_or_else(|| {
            Error::Refused(format!("run {} has not got through its setup, so there is nothing to fork", fork.of))
        })?;
        let last: i64 = sql::query_scalar("SELECT COALESCE(MAX(ordinal), 0) FROM steps WHERE run_id = $1")
            .bind(of)
            .fetch_one(self.db())
            .await?;
        let step = fork.step.map_or(last, i64::from);
        if step > last {
            return Err(Error::Refused(format!("run {} has only the steps 0 to {last}", fork.of)));
        }
        let reply: Option<i64> = sql::query_scalar("SELECT position FROM steps WHERE run_id = $1 AND ordinal = $2")
            .bind(of)
            .bind(step)
            .fetch_optional(self.db())
            .await?;
        let select = sql::query_as(
            "SELECT ordinal, provider_id, outcome, result FROM calls WHERE run_id = $1 AND step = $2 ORDER BY ordinal",
        );
        type Row = (i64, String, Option<Text<CallOutcome>>, Option<Text<Digest>>);
        let calls: Vec<Row> = select.bind(of).bind(step).fetch_all(self.db()).await?;
        let cut =
            reply.map_or(source.began_at.unwrap_or(start), |reply| reply - i64::from(calls.is_empty() && !has_message));

        for copy in [
            "INSERT INTO messages SELECT $2, position, run_id, role, content FROM messages WHERE session_id = $1 AND position <= $3",
            "INSERT INTO compactions SELECT $2, position, summary FROM compactions WHERE session_id = $1 AND position <= $3",
            "UPDATE sessions SET messages = $3, (lineage, metadata, context) = (SELECT lineage, metadata, context FROM sessions WHERE id = $1) WHERE id = $2",
        ] {
            sql::query(copy).bind(from).bind(into).bind(cut).execute(self.db()).await?;
        }
        for (index, call_id, outcome, result) in calls {
            let result = match result {
                Some(Text(result)) => result,
                None => {
                    let call = CallId { run: fork.of, step: step as u32, index: index as u32 };
                    let lost = crate::operations::load_unknown_outcome(self.db(), call).await?;
                    let result = lost.map_or(ToolResult::text(CallOutcome::Unknown, INHERITED), |lost| {
                        ToolResult::unknown(call.operation(), &lost.cause)
                    });
                    self.put(&Packed::inline(&result.parts)).await?
                }
            };
            self.append(
                run,
                &Role::Tool { call_id, is_error: outcome.map(|outcome| outcome.0) != Some(CallOutcome::Ok) },
                &result,
            )
            .await?;
        }
        if !has_message {
            let update = "UPDATE runs SET position = $2, message = $3, began_at = (SELECT messages FROM sessions WHERE id = session_id) WHERE id = $1";
            sql::query(update).bind(Text(run.id())).bind(start).bind(&source.message).execute(self.db()).await?;
        }
        self.inherit_workspace(run, fork.of, step).await?;
        self.log(run, EventKind::Forked { run: fork.of, step: step as u32 }, None).await
    }
}
