//! The tools for runs and approvals. Each is a call of the API, with the client's token.

use abide_api as api;
use abide_api::{UnknownApiValue, list_all};
use abide_peers::{
    LONGEST_CLIENT_WAIT, PeerError, PeerErrorCode, PeerRequest, PeerTransport, definition, page_properties, wait_in,
    wait_property,
};
use abide_proto::{
    run::{Approval, Run, RunState, Waiting},
    tool::ToolDefinition,
};
use serde_json::{Value, json};
use strum::VariantNames;

use crate::connection::Connection;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString, strum::VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum RunTool {
    AgentsList,
    RunStart,
    RunsList,
    RunRead,
    RunControl,
    ApprovalsList,
    ApprovalDecide,
}

/// The most items that `approvals_list` returns, oldest first.
const MAX_INBOX_ITEMS: u32 = 50;

impl RunTool {
    pub fn definition(self) -> ToolDefinition {
        use RunTool::*;
        let text = |about: &str| json!({"type": "string", "minLength": 1, "description": about});
        let run = text("Its id, or the start of it.");
        let (description, properties, required): (_, Value, &[&str]) = match self {
            AgentsList => ("List the agents and workflows that can be run.", json!({}), &[]),
            RunStart => (
                "Hand work to a durable agent or workflow, and return at once. It goes on when you are gone. Come back with run_read.",
                json!({
                    "agent": text("The name of an agent or a workflow."),
                    "message": text("The task. For a workflow, its input as JSON."),
                    "request_id": text("The same id with the same input gives the same run. Give one, so that you can safely call again."),
                    "session": text("The id of an earlier run's session, to continue that conversation."),
                    "workspace": text("The absolute path of a folder for it to work in."),
                    "environments": {"type": "array", "items": {"type": "string"}, "description": "Stored sets of variables."},
                }),
                &["agent"],
            ),
            RunsList => (
                "List runs, newest first.",
                json!({
                    "state": {"type": "string", "enum": RunState::VARIANTS},
                    "session": text("Only those of the session with this id."),
                    "cursor": text("The `next_cursor` of the page before."),
                    "limit": {"type": "integer", "minimum": 1, "maximum": 100, "description": "Default 20."},
                }),
                &[],
            ),
            RunRead => {
                let mut properties = page_properties();
                properties["run"] = run;
                properties["wait_seconds"] = wait_property(LONGEST_CLIENT_WAIT);
                properties["until_ended"] =
                    json!({"type": "boolean", "description": "Go on waiting while it is paused or needs a person."});
                (
                    "Get a run's state and a page of its log, and with the last page its answer. With `wait_seconds` it first \
                     waits until the run has ended, is paused or needs a person. A message for you ends the wait too.",
                    properties,
                    &["run"],
                )
            }
            RunControl => (
                "Pause, resume, steer, cancel or terminate a run.",
                json!({
                    "run": run,
                    "command": {"type": "string", "enum": ["pause", "resume", "steer", "cancel", "terminate"]},
                    "message": text("To steer with."),
                }),
                &["run", "command"],
            ),
            ApprovalsList => (
                "List what waits for a person: approvals, reviews, questions and unknown outcomes. The user settles them \
                 with `abide inbox` or `abide console`.",
                json!({"cursor": {"type": "string", "description": "The `next_cursor` of the page before."}}),
                &[],
            ),
            ApprovalDecide => (
                "Decide an approval in the user's name. Do so only as the user has told you.",
                json!({
                    "approval": text("Its id."),
                    "decision": {"type": "string", "enum": ["approved", "rejected", "skipped"]},
                    "comment": text("For the agent."),
                }),
                &["approval", "decision"],
            ),
        };
        let reads = matches!(self, AgentsList | RunsList | RunRead | ApprovalsList);
        definition(&self.to_string(), description, properties, required, reads)
    }

    /// The arguments have already been checked against the tool's schema.
    pub async fn call(self, connection: &Connection, arguments: &Value) -> Result<Value, PeerError> {
        let org = connection.party.org.clone();
        let given = |key: &str| arguments[key].as_str().map(str::to_owned);
        let text = |key: &str| given(key).unwrap_or_default();
        let number = |key: &str| arguments[key].as_f64().map(|it| it as u32);
        match self {
            Self::AgentsList => agents(connection).await,
            Self::RunStart => start(connection, arguments, None).await,
            Self::RunRead => {
                connection
                    .exchange(wait_in(arguments).unwrap_or_default())
                    .ask(PeerRequest::of_tool("run_read", arguments)?)
                    .await?
            }
            Self::RunsList => {
                let state = given("state");
                let session = given("session");
                let cursor = given("cursor");
                let limit = number("limit").unwrap_or(20);
                let request = api::ListRunsRequest { org, state, session, cursor, limit, ..Default::default() };
                let summary = |run: api::Run| {
                    let Run { id, session, agent, state, reason, created_at, .. } =
                        run.try_into().map_err(unintelligible)?;
                    Ok(
                        json!({"id": id, "session": session, "agent": agent, "state": state, "reason": reason, "created_at": created_at}),
                    )
                };
                let page =
                    connection.api().await?.list_runs(request).await.map_err(abide_api::peer_error)?.into_inner();
                let runs = page.runs.into_iter().map(summary).collect::<Result<Value, PeerError>>()?;
                Ok(json!({"runs": runs, "next_cursor": page.next_cursor}))
            }
            Self::RunControl => {
                let request = api::ControlRunRequest {
                    org,
                    run: text("run"),
                    command: text("command"),
                    message: text("message"),
                };
                run_json(
                    connection.api().await?.control_run(request).await.map_err(abide_api::peer_error)?.into_inner().run,
                )
            }
            Self::ApprovalsList => {
                let request = api::ListInboxRequest {
                    org,
                    cursor: given("cursor"),
                    limit: MAX_INBOX_ITEMS,
                    ..Default::default()
                };
                let inbox =
                    connection.api().await?.list_inbox(request).await.map_err(abide_api::peer_error)?.into_inner();
                let total = inbox.total;
                let next_cursor = inbox.next_cursor.clone();
                let mut waiting = json!(Waiting::try_from(inbox).map_err(unintelligible)?);
                waiting["total"] = total.into();
                if let Some(cursor) = next_cursor {
                    waiting["next_cursor"] = cursor.into();
                }
                Ok(waiting)
            }
            Self::ApprovalDecide => {
                let approval = text("approval");
                let decision = text("decision");
                let comment = given("comment");
                let request = api::DecideRequest { org, approval, decision, comment, ..Default::default() };
                let decided = connection
                    .api()
                    .await?
                    .decide(request)
                    .await
                    .map_err(abide_api::peer_error)?
                    .into_inner()
                    .approval
                    .unwrap_or_default();
                let approval = Approval::try_from(decided).map_err(unintelligible)?;
                let decision = if approval.pending_progress().is_some() { None } else { Some(text("decision")) };
                Ok(json!({"decision": decision, "approval": approval}))
            }
        }
    }
}

/// Starts a run, for `run_start` and for `session_create`, which sets `kind`. Neither can ask for `--approve-all`.
pub async fn start(connection: &Connection, arguments: &Value, kind: Option<&str>) -> Result<Value, PeerError> {
    let given = |key: &str| arguments[key].as_str().map(str::to_owned);
    let mut api = connection.api().await?;
    let org = connection.party.org.clone();
    let agent = given("agent").unwrap_or_default();
    let declared =
        api::ListVariablesRequest { org: org.clone(), kind: "Agent".into(), name: agent.clone(), ..Default::default() };
    let names = list_all!(api.list_variables(declared).names).map_err(abide_api::peer_error)?;
    let ambient = connection.environment.ambient(names);
    let environments = serde_json::from_value(arguments["environments"].clone()).unwrap_or_default();
    let entry = |folder| api::WorkspaceEntry {
        origin: Some(api::workspace_entry::Origin::Folder(folder)),
        ..Default::default()
    };
    let request = api::StartRunRequest {
        org,
        name: agent,
        kind: kind.map(Into::into),
        message: given("message"),
        session: given("session"),
        session_name: given("name"),
        request_id: given("request_id"),
        values: Some(api::Values { environments, ambient, ..Default::default() }),
        workspace: given("workspace").map(entry).into_iter().collect(),
        ..Default::default()
    };
    let run = Run::try_from(
        api.start_run(request).await.map_err(abide_api::peer_error)?.into_inner().run.unwrap_or_default(),
    )
    .map_err(unintelligible)?;
    Ok(json!({"session": run.session, "run": run.id, "state": run.state}))
}

async fn agents(connection: &Connection) -> Result<Value, PeerError> {
    let api = connection.api().await?;
    let mut all = Vec::new();
    for kind in ["agent", "workflow"] {
        let org = connection.party.org.clone();
        let request = api::GetResourcesRequest { org, kind: kind.into(), ..Default::default() };
        for resource in list_all!(api.get_resources(request).resources).map_err(abide_api::peer_error)? {
            let document = resource.into_document().map_err(unintelligible)?;
            let about = document["spec"].get("description").unwrap_or(&document["spec"]["document"]["summary"]);
            all.push(json!({"name": document["metadata"]["slug"], "kind": kind, "description": about}));
        }
    }
    Ok(json!({"agents": all}))
}

fn run_json(run: Option<api::Run>) -> Result<Value, PeerError> {
    Ok(json!({"run": Run::try_from(run.unwrap_or_default()).map_err(unintelligible)?}))
}

fn unintelligible(value: UnknownApiValue) -> PeerError {
    PeerErrorCode::Refused.because(value.to_string())
}
