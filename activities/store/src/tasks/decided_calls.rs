//! Reads how far a call has got since a person decided on it.

use abide_contract::UnixMillis;
use abide_proto::{
    event::{CallName, EventKind},
    id::CallId,
    run::CallOutcome,
};
use abide_rules::{task_stops::awaits_result, tool_kind::ToolKind};
use sqlx::types::Text;

use crate::{Result, sql, to_json, waiting::open_waits};

/// What has come of a decision on a call.
pub(super) enum DecidedCall {
    UnderWay,
    /// The call waits for a person again, or has been without a result for too long.
    Stalled,
    /// The call got its result at this time, or started the child run that will give it.
    Settled(UnixMillis),
}

const CALL: &str = concat!(
    "SELECT c.server, c.tool, c.outcome,
           (SELECT captured_at FROM operations WHERE id = $4 AND state = 'sending') AS sent_at,
           EXISTS (SELECT 1 FROM (",
    open_waits!("run_id = $1"),
    ") AS w
               WHERE (w.kind = 'approval' AND w.id = c.approval_id)
                  OR (w.kind = 'question' AND w.id IN (SELECT id FROM questions WHERE run_id = $1 AND server = c.server))
                  OR (w.kind = 'operation' AND w.id = $4)) AS waits_for_person,
           EXISTS (SELECT 1 FROM steps WHERE run_id = $1 AND ordinal > $2) AS has_later_step,
           (SELECT created_at FROM runs WHERE parent_id = $1 AND parent_key = $5) AS child_started_at,
           (SELECT pause IS NOT NULL FROM runs WHERE id = $1) AS is_paused,
           (SELECT now FROM clock) AS now
    FROM calls c WHERE c.run_id = $1 AND c.step = $2 AND c.ordinal = $3"
);

sql::row! {
    struct CallRow {
        server: String,
        tool: String,
        outcome: Option<Text<CallOutcome>>,
        /// This is set while the call is a write in flight.
        sent_at: Option<i64>,
        waits_for_person: bool,
        has_later_step: bool,
        child_started_at: Option<i64>,
        is_paused: bool,
        now: i64,
    }
}

/// `stop_delayed_since` is when a worker first tried to stop the call, if one has.
pub(super) async fn progress(
    mut db: sql::QueryTarget<'_>,
    call: CallId,
    decided_at: UnixMillis,
    stop_delayed_since: Option<UnixMillis>,
) -> Result<DecidedCall> {
    let select = sql::query_as(CALL).bind(Text(call.run)).bind(i64::from(call.step)).bind(i64::from(call.index));
    let row: CallRow = select.bind(Text(call.operation())).bind(call.child_key()).fetch_one(db.reborrow()).await?;
    // A child may wait for a person, whose decision would be refused while the stop waited for the child.
    if let Some(started_at) = row.child_started_at {
        return Ok(DecidedCall::Settled(started_at));
    }
    let Some(Text(outcome)) = row.outcome else {
        let is_under_way = match row.sent_at {
            Some(sent_at) => awaits_result(decided_at, sent_at, row.now),
            None if row.waits_for_person => false,
            None if row.is_paused => true,
            // The time does not count from the decision, because there may have been no worker to make the call.
            None => stop_delayed_since.is_none_or(|since| awaits_result(decided_at, since, row.now)),
        };
        return Ok(if is_under_way { DecidedCall::UnderWay } else { DecidedCall::Stalled });
    };

    let is_permission = matches!(ToolKind::of(&row.server, &row.tool), ToolKind::HarnessPermission(_));
    let name = CallName { step: call.step, index: call.index, server: row.server, tool: row.tool };
    let select = sql::query_scalar("SELECT at FROM events WHERE run_id = $1 AND kind = $2 ORDER BY seq DESC LIMIT 1");
    let select = select.bind(Text(call.run)).bind(to_json(&EventKind::Result { call: name, outcome }));
    let settled_at = select.fetch_optional(db).await?.unwrap_or(decided_at);

    // The result of a harness's request is only the permission. The harness runs its tool in the next step.
    let is_unused_permission = is_permission && outcome == CallOutcome::Ok && !row.has_later_step;
    if is_unused_permission && awaits_result(decided_at, settled_at, row.now) {
        return Ok(DecidedCall::UnderWay);
    }
    Ok(DecidedCall::Settled(settled_at))
}
