//! All that a peer can change. For an agent, the change and its call's result are one transaction, so it is made once.

use abide_peers::{
    BlockedNotice, Envelope, PeerErrorCode, ReceivedMessage, inbox, negotiation::NegotiationEntry, signing::Signed,
};
use abide_proto::{
    event::EventKind,
    id::{CallId, RunId, SessionId},
    message::Part,
    run::CallOutcome,
    tool::ToolResult,
};
use abide_rules::{
    lifecycle::control::{Requester, require_agent_may_resume},
    peers::{check_blockage, check_session_name, require_below_steering_limit},
};
use serde_json::{Value, json};
use sqlx::types::Text;

use crate::{
    Error, Result, Store,
    content::Packed,
    sql,
    sql::LockScope,
    to_json,
    transaction::{LockedRun, Tx},
};

/// The agent or MCP client that performs an action.
#[derive(Clone, Copy)]
pub struct PeerActor<'a> {
    pub org: &'a str,
    pub peer: &'a str,
    /// The name that logs show for the actor.
    pub by: &'a str,
    /// The tool call that asks for the action, if the actor is an agent.
    pub call: Option<CallId>,
}

pub enum PeerAction {
    Send(Signed<Envelope>),
    /// Marks the messages as read. This fails if one of them has been read since it was fetched.
    Read(Vec<ReceivedMessage>),
    Block(Option<BlockedNotice>),
    Append(Signed<NegotiationEntry>),
    Steer(RunId, String),
    Pause(RunId),
    Resume(RunId),
    Rename(SessionId, String),
}

impl Store {
    /// Performs the action, and returns its answer. That is null for a call that has its result already.
    pub async fn perform_peer_action(&self, actor: &PeerActor<'_>, action: PeerAction) -> Result<Value> {
        // It may lock two trees of runs, so it excludes the others that may.
        let mut tx = self.begin(LockScope::Organisation(actor.org)).await?;
        let Some(call) = actor.call else {
            let answer = tx.carry_out(actor, None, action).await?;
            return tx.commit().await.map(|()| answer);
        };
        let run = tx.lock(call.run).await?;
        if tx.call(call).await?.is_settled() {
            return Ok(Value::Null);
        }
        run.require_not_stopping()?;
        let answer = tx.carry_out(actor, Some(&run), action).await?;
        tx.settle_with(&run, call, &ToolResult::text(CallOutcome::Ok, answer.to_string())).await?;
        tx.commit().await.map(|()| answer)
    }
}

impl Tx<'_> {
    async fn carry_out(
        &mut self,
        actor: &PeerActor<'_>,
        agent_run: Option<&LockedRun>,
        action: PeerAction,
    ) -> Result<Value> {
        let PeerActor { org, peer, by, .. } = *actor;
        let requester = if agent_run.is_some() { Requester::Agent(by) } else { Requester::Person(by) };
        match action {
            PeerAction::Send(message) => self.send(org, peer, &message).await,
            PeerAction::Append(entry) => self.append_entry(org, peer, &entry).await,
            PeerAction::Read(messages) => {
                for message in &messages {
                    if !self.mark_read(message, agent_run).await? {
                        return Err(PeerErrorCode::Stale.because("another call has read these messages").into());
                    }
                }
                Ok(inbox(messages))
            }
            PeerAction::Block(blockage) => {
                if let Some(blockage) = &blockage {
                    check_blockage(blockage)?;
                }
                let update =
                    sql::query("UPDATE peers SET blockage = $3 WHERE org = $1 AND peer = $2").bind(org).bind(peer);
                update.bind(blockage.as_ref().map(to_json)).execute(self.db()).await?;
                Ok(json!({"blockage": blockage}))
            }
            PeerAction::Steer(run, text) => {
                let locked = self.lock(run).await?;
                if let Some(agent_run) = agent_run {
                    self.limit_steering(run, agent_run.id(), by).await?;
                    for person in self.requesters(agent_run.id()).await? {
                        self.guard_logins_from(&locked, &person).await?;
                        self.add_requester(run, &person).await?;
                    }
                } else {
                    // A client's address is `PERSON/NAME`.
                    let person = peer.rsplit_once('/').map_or(peer, |(person, _)| person);
                    self.guard_logins_from(&locked, person).await?;
                    self.add_requester(run, person).await?;
                }
                self.steer(&locked, &Packed::inline(&[Part::Text(text)]), by).await?;
                Ok(json!({"run": run, "steered": true}))
            }
            PeerAction::Pause(run) => {
                let locked = self.lock(run).await?;
                self.pause(&locked, requester).await?;
                Ok(json!({"run": run, "paused": true}))
            }
            PeerAction::Resume(run) => {
                let locked = self.lock(run).await?;
                if let Some(agent_run) = agent_run {
                    require_agent_may_resume(&locked.facts(), &agent_run.facts(), by).map_err(Error::Refused)?;
                }
                self.resume(&locked, requester).await?;
                Ok(json!({"run": run, "paused": false}))
            }
            PeerAction::Rename(session, name) => {
                self.rename(session, &name).await?;
                Ok(json!({"session": session, "name": name.trim()}))
            }
        }
    }

    /// Counts the agent's steering messages to the run, unless the run is its descendant, and enforces the limit.
    async fn limit_steering(&mut self, run: RunId, steerer: RunId, by: &str) -> Result<()> {
        let select = "SELECT count(*) FROM events WHERE run_id = $1 AND kind = $3
            AND NOT EXISTS (SELECT 1 FROM ancestors WHERE run_id = $1 AND ancestor_id = $2 AND $1 <> $2)";
        let select = sql::query_scalar::<i64>(select).bind(Text(run)).bind(Text(steerer));
        let times_steered = select.bind(to_json(&EventKind::Steered { by: by.into() })).fetch_one(self.db()).await?;
        Ok(require_below_steering_limit(times_steered)?)
    }

    pub(crate) async fn rename(&mut self, session: SessionId, name: &str) -> Result<()> {
        check_session_name(name)?;
        let update = sql::query("UPDATE sessions SET name = $2 WHERE id = $1").bind(Text(session)).bind(name.trim());
        update.execute(self.db()).await.map(drop)
    }
}
