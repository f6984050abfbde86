//! Stores model calls. A step is one call of the model, with the tool calls in its reply.

use abide_contract::{CallProgress, CallSummary, NextStep, ReplySummary};
use abide_peers::ReceivedMessage;
use abide_proto::{
    event::{CallName, EventKind},
    failure::Failure,
    id::{ApprovalId, Digest, HostId, StepId},
    message::{Part, Role},
    run::Usage,
};
use abide_rules::{
    approval::{ApprovalRequest, gate::GateDecision},
    lifecycle::reply::{ReplyFacts, next_step, tool_name_for_history},
    prompt_cache::LastRequest,
    request_prefix::RequestPrefix,
    spending::ModelUsage,
};
use serde_json::Value;
use sqlx::types::Text;

use crate::{
    Error, ModelCall, Result, Store,
    content::Packed,
    from_json, sql, to_json,
    transaction::{LockedRun, Tx},
};

/// A reply of the model, with all that the model was given beside the transcript.
pub struct NewStep {
    pub id: StepId,
    pub model: String,
    /// What abide told the model just before this reply.
    pub notice: Option<String>,
    /// Whether the notice holds the warning that the budget is nearly spent.
    pub warns_of_budget: bool,
    /// The background commands whose end the notice reports.
    pub announces: Vec<String>,
    /// The number of the last steering message that the model was given.
    pub steered_to: i64,
    /// The messages of peers that the model was given after the steering messages.
    pub mail: Vec<ReceivedMessage>,
    /// What the model is told of an answer that does not fit the output schema.
    pub schema_violation: Option<String>,
    /// Why a guard stops the run after this reply.
    pub stop: Option<Failure>,
    pub parts: Vec<Part>,
    pub usage: Usage,
    /// The request that got this reply. A harness makes its own, so it has none.
    pub request: Option<LastRequest>,
    /// Whether the reply had only cut-off or invalid calls.
    pub faulty: bool,
    pub calls: Vec<NewCall>,
    pub warning: Option<String>,
}

/// A tool call in a reply.
pub struct NewCall {
    pub provider_id: String,
    /// The server's slug. It is empty for a built-in tool, and for a tool that does not exist.
    pub server: String,
    pub tool: String,
    pub arguments: Value,
    pub repeatable: bool,
    pub gate_decision: GateDecision,
}

sql::row! {
    /// A step with one of its calls. A step without calls has one row, with no tool.
    struct SummaryRow {
        faulty: bool,
        sequel: String,
        server: Option<String>,
        tool: Option<String>,
        repeatable: Option<bool>,
        is_settled: bool,
        open_approval: Option<Text<ApprovalId>>,
    }
}

fn select_summary(step: StepId) -> sql::Query<SummaryRow, SummaryRow> {
    let select = "SELECT s.faulty, s.sequel, c.server, c.tool, c.repeatable, c.outcome IS NOT NULL AS is_settled, a.id AS open_approval
                  FROM steps s LEFT JOIN calls c ON c.run_id = s.run_id AND c.step = s.ordinal
                  LEFT JOIN approvals a ON a.id = c.approval_id AND a.decision IS NULL
                  WHERE s.run_id = $1 AND s.ordinal = $2 ORDER BY c.ordinal";
    sql::query_as(select).bind(Text(step.run)).bind(i64::from(step.ordinal))
}

fn summary_of(rows: Vec<SummaryRow>) -> Result<Option<ReplySummary>> {
    let Some(first) = rows.first() else { return Ok(None) };
    let mut summary = ReplySummary { calls: Vec::new(), faulty: first.faulty, next_step: from_json(&first.sequel)? };
    for row in rows {
        let (Some(server), Some(tool), Some(repeatable)) = (row.server, row.tool, row.repeatable) else { continue };
        let progress = if row.is_settled {
            Some(CallProgress::Settled)
        } else {
            row.open_approval.map(|id| CallProgress::Gated(id.0.into()))
        };
        summary.calls.push(CallSummary { tool: tool_name_for_history(&server, &tool), repeatable, progress });
    }
    Ok(Some(summary))
}

impl Store {
    /// Returns the step's stored reply, with the current progress of its calls.
    pub async fn reply_summary(&self, step: StepId) -> Result<Option<ReplySummary>> {
        summary_of(select_summary(step).fetch_all(&self.db.read).await?)
    }

    /// Stores a reply with its calls and their approvals. If the step has a reply already, that one is kept and returned.
    ///
    /// The usage is counted then too, and also if this fails with `Stopped`.
    pub async fn save_step(&self, step: NewStep) -> Result<ReplySummary> {
        self.save_claimed_step(step, None, None).await
    }

    /// Also settles `holder`'s claim on the call, and stores how the step's request began, for the session's later requests.
    ///
    /// Without a `prefix`, the stored one is kept.
    pub async fn save_claimed_step(
        &self,
        step: NewStep,
        prefix: Option<&RequestPrefix>,
        holder: Option<HostId>,
    ) -> Result<ReplySummary> {
        let prefix = match prefix {
            Some(prefix) => Some(self.pack(prefix).await?),
            None => None,
        };
        let reply = self.pack(&step.parts).await?;
        let mut arguments = Vec::new();
        for call in &step.calls {
            arguments.push(self.pack(&call.arguments).await?);
        }

        let run_id = Text(step.id.run);
        let ordinal = i64::from(step.id.ordinal);
        let select_steers =
            sql::query_as::<(i64, Text<Digest>)>("SELECT seq, content FROM steers WHERE run_id = $1 ORDER BY seq");
        let beginning = self.begin_on_with(step.id.run, |tx| {
            Ok((select_summary(step.id).queue(tx)?, select_steers.bind(run_id).queue(tx)?))
        });
        let (mut tx, run, (known, steers)) = beginning.await?;
        tx.add_usage_of(&run, &ModelUsage::new(&step.model, step.usage), step.request.as_ref()).await?;
        if let Some(holder) = holder {
            tx.settle_model_call(ModelCall::Step(step.id), holder).await?;
        }
        if let Some(known) = summary_of(known.fetch_all(tx.sql()).await?)? {
            tx.commit().await?;
            return Ok(known);
        }
        if run.stopping {
            tx.commit().await?;
            return Err(Error::Stopped);
        }

        let steers = steers.fetch_all(tx.sql()).await?;
        for (seq, content) in steers.iter().filter(|(seq, _)| *seq <= step.steered_to) {
            tx.append(&run, &Role::User, content).await?;
            sql::query("DELETE FROM steers WHERE run_id = $1 AND seq = $2")
                .bind(run_id)
                .bind(seq)
                .defer(tx.db())
                .await?;
        }
        for message in &step.mail {
            tx.mark_read(message, Some(&run)).await?;
            let worded = tx.put(&Packed::inline(&[Part::Text(message.to_text())])).await?;
            tx.append(&run, &Role::User, &worded).await?;
        }
        tx.append_notice(&run, step.notice).await?;
        for command in &step.announces {
            let update = sql::query("UPDATE commands SET notice = FALSE WHERE run_id = $1 AND id = $2");
            update.bind(run_id).bind(command).defer(tx.db()).await?;
        }
        let mut facts = ReplyFacts {
            stopped_by_guard: step.stop.as_ref().map(|failure| failure.code),
            has_tool_calls: !step.calls.is_empty(),
            violates_output_schema: step.schema_violation.is_some(),
            has_unread_steering: steers.iter().any(|(seq, _)| *seq > step.steered_to),
            has_unread_mail: false,
        };
        // Mail only matters to a reply that would be the answer, so the other steps save the query.
        if next_step(facts) == NextStep::Answer {
            facts.has_unread_mail = tx.has_mail(&run).await?;
        }
        let next = next_step(facts);

        let reply = tx.put(&reply).await?;
        tx.append(&run, &Role::Assistant { model: step.model }, &reply).await?;
        let session = Text(run.session());
        if let Some(prefix) = &prefix {
            let prefix = tx.put(prefix).await?;
            let insert = sql::query("INSERT INTO request_prefixes SELECT id, messages, $2 FROM sessions WHERE id = $1");
            insert.bind(session).bind(Text(prefix)).defer(tx.db()).await?;
        }
        sql::query("INSERT INTO steps VALUES ($1, $2, $3, (SELECT messages FROM sessions WHERE id = $4), $5, $6, $7)")
            .bind(run_id)
            .bind(ordinal)
            .bind(Text(&reply))
            .bind(session)
            .bind(step.faulty)
            .bind(step.schema_violation.is_some())
            .bind(to_json(&next))
            .defer(tx.db())
            .await?;
        let update_size =
            sql::query("UPDATE sessions SET context_tokens = $2, context_messages = messages WHERE id = $1");
        let context_tokens = (step.usage.input_tokens + step.usage.output_tokens) as i64;
        update_size.bind(session).bind(context_tokens).defer(tx.db()).await?;
        if step.warns_of_budget || step.stop.is_some() {
            let update = sql::query("UPDATE runs SET budget_warned = budget_warned OR $2, reason = $3 WHERE id = $1")
                .bind(run_id);
            update.bind(step.warns_of_budget).bind(step.stop.as_ref().map(to_json)).defer(tx.db()).await?;
        }
        let message_event =
            EventKind::AssistantMessage { step: step.id.ordinal, calls: step.calls.len() as u32, usage: step.usage };
        tx.log(&run, message_event, Some(&reply)).await?;
        if let Some(message) = step.warning {
            tx.log(&run, EventKind::Warning { message }, None).await?;
        }

        tx.append_notice(&run, step.schema_violation).await?;

        // All rows are inserted before any is settled, since the last call of a step to be settled moves the step's results into the transcript.
        for ((index, call), arguments) in (0..).zip(&step.calls).zip(&arguments) {
            let arguments = tx.put(arguments).await?;
            sql::query(
                "INSERT INTO calls (run_id, step, ordinal, provider_id, server, tool, arguments, repeatable)
                         VALUES ($1, $2, $3, $4, $5, $6, $7, $8)",
            )
            .bind(run_id)
            .bind(ordinal)
            .bind(i64::from(index))
            .bind(&call.provider_id)
            .bind(&call.server)
            .bind(&call.tool)
            .bind(Text(&arguments))
            .bind(call.repeatable)
            .defer(tx.db())
            .await?;
            let source = match &call.gate_decision {
                GateDecision::Free(source)
                | GateDecision::Skipped(source, _)
                | GateDecision::Gated(ApprovalRequest { source, .. }) => Some(*source),
                GateDecision::Refused(_) => None,
            };
            let call = CallName { step: step.id.ordinal, index, server: call.server.clone(), tool: call.tool.clone() };
            tx.log(&run, EventKind::Call { call, source }, Some(&arguments)).await?;
        }
        for (index, call) in (0..).zip(step.calls) {
            match call.gate_decision {
                GateDecision::Free(_) => {}
                GateDecision::Gated(gating) => {
                    tx.ask(&run, step.id.call(index), &gating).await?;
                }
                GateDecision::Skipped(_, result) | GateDecision::Refused(result) => {
                    tx.settle_with(&run, step.id.call(index), &result).await?
                }
            }
        }
        let stored = select_summary(step.id).queue(tx.sql())?;
        tx.commit().await?;
        Ok(summary_of(stored.rows_after_commit()?)?.expect("the step is stored"))
    }
}

impl Tx<'_> {
    /// Adds a notice from abide to the transcript and to the log.
    pub async fn append_notice(&mut self, run: &LockedRun, notice: Option<String>) -> Result<()> {
        let Some(text) = notice else { return Ok(()) };
        let notice = self.put(&Packed::inline(&[Part::Text(text)])).await?;
        self.append(run, &Role::User, &notice).await?;
        self.log(run, EventKind::Notice, Some(&notice)).await
    }
}
