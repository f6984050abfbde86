//! All that a peer can change. For an agent, the change and its call's result are one transaction, so it is made once.

use abide_peers::{
    Blockage, Envelope, MAX_HOPS, PeerErrorCode, Received, check_name, check_text, inbox, negotiation::Entry,
    signing::Signed,
};
use abide_proto::{
    event::EventKind,
    id::{CallId, RunId, SessionId},
    message::Part,
    run::CallOutcome,
    tool::ToolResult,
};
use serde_json::{Value, json};
use sqlx::types::Text;

use crate::{
    Error, Result, Store,
    content::Packed,
    sql, to_json,
    transaction::{LockedRun, Tx},
};

const MAX_NAME_BYTES: usize = 80;
const MAX_BLOCKAGE_BYTES: usize = 2000;

#[derive(Clone, Copy)]
pub struct PeerActor<'a> {
    pub org: &'a str,
    pub peer: &'a str,
    /// As logs are to name it.
    pub by: &'a str,
    /// Set for an agent.
    pub call: Option<CallId>,
}

pub enum PeerAction {
    Send(Signed<Envelope>),
    /// It is stale if one of them has been read since.
    Read(Vec<Received>),
    Block(Option<Blockage>),
    Append(Signed<Entry>),
    Steer(RunId, String),
    Pause(RunId),
    Resume(RunId),
    Rename(SessionId, String),
}

impl Store {
    /// Gives the answer, which is null for a call that has its result already.
    pub async fn carry_out(&self, doer: &PeerActor<'_>, deed: PeerAction) -> Result<Value> {
        // It may lock two trees of runs, so it excludes the others that may.
        let mut tx = self.begin().await?;
        let Some(call) = doer.call else {
            let answer = tx.carry_out(doer, None, deed).await?;
            return tx.commit().await.map(|()| answer);
        };
        let run = tx.lock(call.run).await?;
        if tx.call(call).await?.is_settled() {
            return Ok(Value::Null);
        }
        run.may_go_on()?;
        let answer = tx.carry_out(doer, Some(&run), deed).await?;
        tx.settle_with(&run, call, &ToolResult::text(CallOutcome::Ok, answer.to_string())).await?;
        tx.commit().await.map(|()| answer)
    }
}

impl Tx<'_> {
    async fn carry_out(&mut self, doer: &PeerActor<'_>, own: Option<&LockedRun>, deed: PeerAction) -> Result<Value> {
        let PeerActor { org, peer, by, .. } = *doer;
        match deed {
            PeerAction::Send(message) => self.send(org, peer, &message).await,
            PeerAction::Append(entry) => self.append_entry(org, peer, &entry).await,
            PeerAction::Read(messages) => {
                for message in &messages {
                    if !self.mark_read(message, own).await? {
                        return Err(PeerErrorCode::Stale.because("another call has read these messages").into());
                    }
                }
                Ok(inbox(messages))
            }
            PeerAction::Block(blockage) => {
                if let Some(Blockage { scope, reason, needs }) = &blockage {
                    check_name("a scope", scope)?;
                    check_text("a reason", reason, MAX_BLOCKAGE_BYTES)?;
                    check_text("`needs`", needs, MAX_BLOCKAGE_BYTES)?;
                }
                let update =
                    sql::query("UPDATE peers SET blockage = $3 WHERE org = $1 AND peer = $2").bind(org).bind(peer);
                update.bind(blockage.as_ref().map(to_json)).execute(self.db()).await?;
                Ok(json!({"blockage": blockage}))
            }
            PeerAction::Steer(run, text) => {
                let locked = self.lock(run).await?;
                if let Some(own) = own {
                    self.limit_steering(run, own.id(), by).await?;
                }
                self.steer(&locked, &Packed::inline(&[Part::Text(text)]), by).await?;
                Ok(json!({"run": run, "steered": true}))
            }
            PeerAction::Pause(run) => {
                let locked = self.lock(run).await?;
                self.pause(&locked, by, own.is_none()).await.map(|()| json!({"run": run, "paused": true}))
            }
            PeerAction::Resume(run) => {
                let locked = self.lock(run).await?;
                // An agent lifts no pause but its own, and so not a person's. While one holds it, it makes no call.
                let only = own.map(|_| by);
                if own.is_some_and(|own| own.pause.is_some())
                    || (locked.pause.is_some() && only.is_some_and(|by| locked.paused_by.as_deref() != Some(by)))
                {
                    return Err(Error::Refused("you can resume only what you have paused, and not yourself".into()));
                }
                self.resume(&locked, by, only).await.map(|()| json!({"run": run, "paused": false}))
            }
            PeerAction::Rename(session, name) => {
                self.rename(session, &name).await.map(|()| json!({"session": session, "name": name.trim()}))
            }
        }
    }

    /// Two agents could otherwise answer each other for ever, by steers in the place of messages.
    async fn limit_steering(&mut self, run: RunId, steerer: RunId, by: &str) -> Result<()> {
        let select = "SELECT count(*) FROM events WHERE run_id = $1 AND kind = $3
            AND NOT EXISTS (SELECT 1 FROM ancestors WHERE run_id = $1 AND ancestor_id = $2 AND $1 <> $2)";
        let select = sql::query_scalar::<i64>(select).bind(Text(run)).bind(Text(steerer));
        if select.bind(to_json(&EventKind::Steered { by: by.into() })).fetch_one(self.db()).await? < MAX_HOPS.into() {
            return Ok(());
        }
        let why =
            format!("you have steered this run {MAX_HOPS} times, which is the limit for one that you have not started");
        Err(PeerErrorCode::HopLimit.because(why).into())
    }

    pub(crate) async fn rename(&mut self, session: SessionId, name: &str) -> Result<()> {
        check_text("a session's name", name, MAX_NAME_BYTES)?;
        if name.contains(|c: char| c == '/' || c.is_control()) {
            return Err(PeerErrorCode::InvalidArguments
                .because("a session's name is one line, without a slash")
                .into());
        }
        let update = sql::query("UPDATE sessions SET name = $2 WHERE id = $1").bind(Text(session)).bind(name.trim());
        update.execute(self.db()).await.map(drop)
    }
}
