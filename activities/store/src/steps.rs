//! The journal of model calls.

use abide_proto::{
    contract::{CallProgress, Turn, TurnCall},
    event::{CallName, EventKind},
    id::{ApprovalId, StepId},
    message::{Part, Role},
    run::{Source, Usage},
    tool::{ToolResult, model_facing_name},
};
use serde_json::Value;
use sqlx::types::Text;

use crate::{Gating, Result, Store};

pub struct NewStep {
    pub id: StepId,
    pub model: String,
    /// What abide told the model just before this reply.
    pub notice: Option<String>,
    pub parts: Vec<Part>,
    pub usage: Usage,
    pub faulty: bool,
    pub calls: Vec<NewCall>,
    pub warning: Option<String>,
}

pub struct NewCall {
    pub provider_id: String,
    /// Empty if the model named a tool that does not exist.
    pub server: String,
    pub tool: String,
    pub arguments: Value,
    pub repeatable: bool,
    pub fate: Fate,
}

pub enum Fate {
    Free(Source),
    Gated(Gating),
    /// It needs an approval, and nobody is there to ask.
    Skipped(Source, ToolResult),
    /// It never came to the gate.
    Refused(ToolResult),
}

impl Store {
    /// The step's stored reply, with its calls as they stand now.
    pub async fn turn(&self, step: StepId) -> Result<Option<Turn>> {
        let (run, ordinal) = (Text(step.run), i64::from(step.ordinal));
        let select = sqlx::query_scalar("SELECT faulty FROM steps WHERE run_id = $1 AND ordinal = $2");
        let Some(faulty) = select.bind(run).bind(ordinal).fetch_optional(&self.db.read).await? else { return Ok(None) };
        let select = "SELECT c.server, c.tool, c.repeatable, c.outcome IS NOT NULL, a.id
                      FROM calls c LEFT JOIN approvals a ON a.id = c.approval_id AND a.decision IS NULL
                      WHERE c.run_id = $1 AND c.step = $2 ORDER BY c.ordinal";
        type Row = (String, String, bool, bool, Option<Text<ApprovalId>>);
        let rows: Vec<Row> = sqlx::query_as(select).bind(run).bind(ordinal).fetch_all(&self.db.read).await?;
        let call = |(server, tool, repeatable, settled, open): Row| TurnCall {
            tool: if server.is_empty() { String::new() } else { model_facing_name(&server, &tool) },
            repeatable,
            progress: if settled {
                Some(CallProgress::Settled)
            } else {
                open.map(|id| CallProgress::Gated(id.0.into()))
            },
        };
        Ok(Some(Turn { calls: rows.into_iter().map(call).collect(), faulty }))
    }

    /// Stores a reply with its calls and their approvals. The first reply to a step stands, and is the one returned.
    pub async fn record_step(&self, step: NewStep) -> Result<Turn> {
        let id = step.id;
        self.insert_step(step).await?;
        Ok(self.turn(id).await?.expect("the step is stored"))
    }

    async fn insert_step(&self, step: NewStep) -> Result<()> {
        let reply = self.pack(&step.parts).await?;
        let notice = match step.notice {
            Some(text) => Some(self.pack(&[Part::Text(text)]).await?),
            None => None,
        };
        let mut arguments = Vec::new();
        for call in &step.calls {
            arguments.push(self.pack(&call.arguments).await?);
        }

        let (mut tx, run) = self.begin_on(step.id.run).await?;
        let (run_id, ordinal) = (Text(run.id()), i64::from(step.id.ordinal));
        let known = sqlx::query("SELECT 1 FROM steps WHERE run_id = $1 AND ordinal = $2").bind(run_id).bind(ordinal);
        if known.fetch_optional(tx.db()).await?.is_some() {
            return Ok(());
        }
        run.may_go_on()?;

        if let Some(notice) = notice {
            let notice = tx.put(&notice).await?;
            tx.append(&run, &Role::User, &notice).await?;
            tx.log(&run, EventKind::Notice, Some(&notice)).await?;
        }
        let reply = tx.put(&reply).await?;
        let position = tx.append(&run, &Role::Assistant { model: step.model }, &reply).await?;
        let insert = sqlx::query("INSERT INTO steps VALUES ($1, $2, $3, $4, $5)");
        insert.bind(run_id).bind(ordinal).bind(Text(&reply)).bind(position).bind(step.faulty).execute(tx.db()).await?;
        sqlx::query(
            "UPDATE runs SET input_tokens = input_tokens + $2, output_tokens = output_tokens + $3, cost_micros = cost_micros + $4
             WHERE id = $1",
        )
        .bind(run_id)
        .bind(step.usage.input_tokens as i64)
        .bind(step.usage.output_tokens as i64)
        .bind(step.usage.cost_micros.map(|cost| cost as i64))
        .execute(tx.db())
        .await?;
        let said =
            EventKind::AssistantMessage { step: step.id.ordinal, calls: step.calls.len() as u32, usage: step.usage };
        tx.log(&run, said, Some(&reply)).await?;
        if let Some(message) = step.warning {
            tx.log(&run, EventKind::Warning { message }, None).await?;
        }

        // All rows first: the last call of a step to be settled moves the step's results into the transcript.
        for ((index, call), arguments) in (0..).zip(&step.calls).zip(&arguments) {
            let arguments = tx.put(arguments).await?;
            sqlx::query(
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
            .execute(tx.db())
            .await?;
            let source = match &call.fate {
                Fate::Free(source) | Fate::Skipped(source, _) | Fate::Gated(Gating { source, .. }) => Some(*source),
                Fate::Refused(_) => None,
            };
            let call = CallName { step: step.id.ordinal, index, server: call.server.clone(), tool: call.tool.clone() };
            tx.log(&run, EventKind::Call { call, source }, Some(&arguments)).await?;
        }
        for (index, call) in (0..).zip(step.calls) {
            match call.fate {
                Fate::Free(_) => {}
                Fate::Gated(gating) => drop(tx.ask(&run, step.id.call(index), &gating).await?),
                Fate::Skipped(_, result) | Fate::Refused(result) => {
                    tx.settle_with(&run, step.id.call(index), &result).await?
                }
            }
        }
        tx.commit().await
    }
}
