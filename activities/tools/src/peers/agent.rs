//! An agent's call of a tool of peers. It is signed with its session's key, which its model never has.

use abide_contract::CallProgress;
use abide_dispatch::{Call, admit};
use abide_peers::{
    Awaited, LONGEST_AGENT_WAIT, PeerError, PeerErrorCode, PeerIdentity, PeerRequest, PeerTool, PeerTransport,
};
use abide_proto::{run::CallOutcome, tool::ToolResult};
use abide_rules::plan::{PlannedTool, RunSpec};
use abide_store::{Error, PeerActor};
use parking_lot::Mutex;
use serde_json::{Value, json};
use strum::VariantArray;

use abide_activities::Interruption;
use abide_activities::Result;
use abide_activities::Services;
use abide_activities::context::RunContext;
use crate::peers::request_handler::PeerAccess;
use crate::peers::request_handler::PeerRequestHandler;

/// Of one run, at a time.
const MAX_SESSIONS: i64 = 16;

pub(crate) fn plan(pin: &RunSpec) -> Vec<PlannedTool> {
    let is_offered = |tool: &&PeerTool| pin.is_peer() && (tool.only_reads() || !pin.inputs.reads_only);
    let rules = &pin.agent.spec.tool_approval_overrides;
    let planned = |tool: &PeerTool| PlannedTool {
        overrides: rules.iter().filter(|rule| rule.tool_name == tool.to_string()).cloned().collect(),
        ..PlannedTool::new("", &Default::default(), tool.definition(LONGEST_AGENT_WAIT), &Default::default())
    };
    PeerTool::VARIANTS.iter().filter(is_offered).map(planned).collect()
}

pub(crate) async fn call(
    services: &Services,
    context: &RunContext,
    call: &Call,
    tool: PeerTool,
    planned: &PlannedTool,
) -> Result<CallProgress> {
    let store = &services.store;
    if let Some(held) = admit(store, &context.call_context(planned).await?, call).await? {
        return Ok(held);
    }
    // Before the answer is read, which would otherwise be from before the wait's end.
    let has_waited = store.peer_wait_has_ended(call.id).await?;
    let (address, patience) = (context.session.to_string(), tool.wait(&call.arguments, LONGEST_AGENT_WAIT));
    let by = format!("the agent {} in session {}", context.run_spec.agent.slug, &address[..8]);
    let doer = PeerActor { org: &context.org, peer: &address, by: &by, call: Some(call.id) };
    let line = Line {
        desk: PeerRequestHandler { services, actor: doer, reach: PeerAccess::Agent(context) },
        awaited: Mutex::default(),
    };
    let me = PeerIdentity {
        org: context.org.clone(),
        address: address.clone(),
        signer: Some(store.signer(context.session)),
    };
    let answer = match tool {
        PeerTool::SessionCreate => create(services, context, call).await,
        _ => abide_peers::call(&line, &me, (tool, &call.arguments), call.id.operation().to_string()).await,
    };
    let result = match (answer, line.awaited.into_inner().filter(|_| !has_waited && !patience.is_zero())) {
        (Ok(_), Some(awaited)) => {
            return Ok(CallProgress::Gated(store.begin_peer_wait(call.id, &awaited, patience).await?));
        }
        (Ok(answer), None) => ToolResult::text(CallOutcome::Ok, context.mask.json(&answer).to_string()),
        (Err(Setback::Rebuff(rebuff)), _) => ToolResult::text(CallOutcome::Error, rebuff.shown().to_string()),
        (Err(Setback::Interruption(interruption)), _) => return Err(interruption),
    };
    // A deed has settled it already, and the first result stands.
    store.settle(call.id, &result).await?;
    Ok(CallProgress::Settled)
}

enum Setback {
    Rebuff(PeerError),
    Interruption(Interruption),
}

impl From<PeerError> for Setback {
    fn from(rebuff: PeerError) -> Self {
        Self::Rebuff(rebuff)
    }
}

impl From<Error> for Setback {
    fn from(error: Error) -> Self {
        match error {
            Error::Peer(rebuff) => rebuff.into(),
            Error::NotFound(why) => PeerErrorCode::NotFound.because(why).into(),
            Error::Refused(why) => PeerErrorCode::Refused.because(why).into(),
            other => Self::Interruption(other.into()),
        }
    }
}

struct Line<'a> {
    desk: PeerRequestHandler<'a>,
    /// What the last answer has left to wait for.
    awaited: Mutex<Option<Awaited>>,
}

impl PeerTransport for Line<'_> {
    type Error = Setback;

    async fn ask(&self, ask: PeerRequest) -> Result<Result<Value, PeerError>, Setback> {
        match self.desk.answer(ask).await.map_err(Setback::from) {
            Ok((answer, awaited)) => {
                *self.awaited.lock() = awaited;
                Ok(Ok(answer))
            }
            Err(Setback::Rebuff(rebuff)) => Ok(Err(rebuff)),
            Err(other) => Err(other),
        }
    }
}

/// A child with its own agent's tools and workspace. `--approve-all` does not reach it, since a model has chosen it.
async fn create(services: &Services, context: &RunContext, call: &Call) -> Result<Value, Setback> {
    let (store, parent, key) = (&services.store, context.as_parent(), format!("{}/{:04}", call.id.step, call.id.index));
    let given = |name: &str| call.arguments[name].as_str().map(str::to_owned);
    let child = match store.child(context.run, &key).await? {
        Some(child) => child,
        None if store.live_children(context.run).await? >= MAX_SESSIONS => {
            return Err(PeerErrorCode::Refused
                .because(format!("{MAX_SESSIONS} sessions of yours are live; wait for one to end"))
                .into());
        }
        None => {
            let agent = given("agent").unwrap_or_default();
            let message = call.arguments["message"].clone();
            match services.runs.start_peer(parent, &context.caller, key, &agent, message, given("name")).await {
                Ok(child) => child,
                Err(abide_runs::Error::Store(error)) => return Err(error.into()),
                Err(refusal) => return Err(PeerErrorCode::Refused.because(refusal.to_string()).into()),
            }
        }
    };
    Ok(json!({"session": store.run(child).await?.session, "run": child}))
}
