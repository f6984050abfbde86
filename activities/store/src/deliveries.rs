//! A channel's queued messages: answers to a sender, and messages that a provider has deferred.
//!
//! These are sent without dispatch's `Ticket`. A ticket belongs to an open call of a live run, and these messages outlive
//! their call or their run. Each piece is still sent at most once, since the table `deliveries` follows the ledger's
//! transitions. `abide_rules::deliveries` has the other rules.

mod accepted;
mod alerts;

use std::time::Duration;

use abide_proto::{
    channel::{Address, Content, SendOutcome},
    event::EventKind,
    id::{DeliveryId, Digest, OperationId, RunId},
    message::{Part, text_of},
    run::RunState,
};
use abide_rules::{
    deliveries::{
        DeliveryWorkflowEnding, MessageOrigin, SendProgress, progress_without_workflow, reason_to_give_up, update_after,
    },
    ledger::{self, LedgerRow, State, Transition},
};
use sqlx::types::Text;
use uuid::Uuid;

use crate::{
    OutboxMessage, Result, Store,
    channels::ReplyTo,
    content::Packed,
    from_json, mint, sql,
    transaction::{LockedRun, Tx},
};

/// How soon to look again at a message that another attempt is sending, or that waits for an earlier one or its receipt.
const RECHECK_AFTER_MS: i64 = 500;

/// A message that has yet to be sent.
pub struct PendingMessage {
    pub id: DeliveryId,
    pub run: RunId,
    pub org: String,
    pub address: Address,
    pub is_answer: bool,
    pub content: Content,
    pub pieces_sent: usize,
    /// How often the provider has deferred it.
    pub refusals: u32,
    /// Why it is not to be sent any more.
    pub reason_to_give_up: Option<&'static str>,
    holder: String,
}

/// When a message is to be sent next.
pub enum NextSend {
    Now(Box<PendingMessage>),
    After(Duration),
    Over,
}

sql::row! {
    struct Row {
        seq: i64,
        run_id: Text<RunId>,
        org: String,
        channel: String,
        recipient: String,
        thread: Option<String>,
        is_answer: bool,
        content: Text<Digest>,
        pieces_sent: i64,
        refusals: i64,
        state: Text<State>,
        holder: String,
        lease_until: i64,
        created_at: i64,
        due_at: i64,
        now: i64,
    }
}

impl Row {
    async fn load(db: sql::QueryTarget<'_>, id: DeliveryId) -> Result<Option<Self>> {
        sql::query_as("SELECT * FROM deliveries, clock WHERE id = $1").bind(Text(id)).fetch_optional(db).await
    }

    fn ledger_row(&self) -> LedgerRow {
        LedgerRow {
            state: self.state.0,
            holder: self.holder.clone(),
            lease_until: self.lease_until,
            resends: Default::default(),
        }
    }
}

impl Store {
    /// The message takes the id of the operation that has tried it first. So it is queued once, and goes no further if that operation
    /// is found not to have happened.
    pub async fn queue_message(
        &self,
        (run, operation): (RunId, OperationId),
        to: &Address,
        content: &Content,
        reason: &str,
        wait: Duration,
    ) -> Result<()> {
        let id = operation.into();
        let (mut tx, run) = self.begin_on(run).await?;
        if Row::load(tx.db(), id).await?.is_none() {
            let content = tx.put(&Packed::inline(content)).await?;
            tx.queue(id, &run, to, false, &content, wait).await?;
            tx.report_queued(&run, &to.channel, &to.recipient, reason).await?;
        }
        tx.commit().await
    }

    /// Messages to one recipient go in their order. One whose sender has stopped renewing its lease ends here, as unknown.
    pub async fn next_send(&self, id: DeliveryId) -> Result<NextSend> {
        let Some(row) = Row::load((&self.db.read).into(), id).await? else { return Ok(NextSend::Over) };
        let after = |due: i64| Ok(NextSend::After(Duration::from_millis((due - row.now).max(RECHECK_AFTER_MS) as u64)));
        match row.state.0 {
            State::NotSent if row.due_at > row.now => return after(row.due_at),
            State::NotSent => {}
            State::Sending => {
                let (mut tx, run) = self.begin_on(row.run_id.0).await?;
                if !tx.expire_delivery(&run, id, &row).await? {
                    return after(0);
                }
                return tx.commit().await.map(|()| NextSend::Over);
            }
            _ => return Ok(NextSend::Over),
        }
        let ahead = "SELECT due_at FROM deliveries WHERE state IN ('not_sent', 'sending')
                     AND channel = $1 AND recipient = $2 AND seq < $3 AND org = $4 ORDER BY seq LIMIT 1";
        let ahead = sql::query_scalar(ahead).bind(&row.channel).bind(&row.recipient).bind(row.seq).bind(&row.org);
        if let Some(due) = ahead.fetch_optional(&self.db.read).await? {
            return after(due);
        }
        if self.awaits_receipt(&row.org, &row.channel, &row.recipient).await? {
            return after(0);
        }
        let content = if row.is_answer {
            Content::Text(text_of(&self.content::<Vec<Part>>(&row.content).await?))
        } else {
            self.content(&row.content).await?
        };
        let origin = if row.is_answer {
            MessageOrigin::Answer
        } else {
            let select = sql::query("SELECT 1 FROM operations WHERE id = $1 AND NOT happened").bind(Text(id));
            let is_resolved_as_not_sent = select.fetch_optional(&self.db.read).await?.is_some();
            MessageOrigin::Call { run_state: self.run(row.run_id.0).await?.state, is_resolved_as_not_sent }
        };
        let age = Duration::from_millis((row.now - row.created_at).max(0) as u64);
        Ok(NextSend::Now(Box::new(PendingMessage {
            id,
            run: row.run_id.0,
            org: row.org,
            address: Address { channel: row.channel, recipient: row.recipient, thread: row.thread },
            is_answer: row.is_answer,
            content,
            pieces_sent: row.pieces_sent as usize,
            refusals: row.refusals as u32,
            reason_to_give_up: reason_to_give_up(origin, age),
            holder: Uuid::new_v4().to_string(),
        })))
    }

    /// Records durably that its next piece is about to be sent. False if another attempt has been first.
    pub async fn claim_message(&self, message: &PendingMessage) -> Result<bool> {
        let (mut tx, _) = self.begin_on(message.run).await?;
        let is_current = |row: Row| row.pieces_sent == message.pieces_sent as i64;
        let held = Row::load(tx.db(), message.id).await?.is_some_and(is_current)
            && tx.apply_delivery_transition(message.id, Transition::Claim(&message.holder)).await?;
        tx.commit().await.map(|()| held)
    }

    pub async fn renew_message(&self, message: &PendingMessage) -> Result<()> {
        let (mut tx, _) = self.begin_on(message.run).await?;
        tx.apply_delivery_transition(message.id, Transition::Renew(&message.holder)).await?;
        tx.commit().await
    }

    /// Stores what came of sending a piece. It is logged even if the sender has lost its lease.
    ///
    /// `accepted` has the provider's id of the piece, and the piece, if the provider can still report that it has failed.
    pub async fn release_message(
        &self,
        message: &PendingMessage,
        progress: &SendProgress,
        accepted: Option<(&str, &Content)>,
    ) -> Result<()> {
        let change = update_after(progress);
        let (mut tx, run) = self.begin_on(message.run).await?;
        if tx.apply_delivery_transition(message.id, Transition::Release(&message.holder, change.state)).await? {
            let update = "UPDATE deliveries SET pieces_sent = pieces_sent + $2, refusals = refusals + $3,
                          due_at = (SELECT now FROM clock) + $4 WHERE id = $1";
            let update = sql::query(update)
                .bind(Text(message.id))
                .bind(i64::from(change.added_pieces))
                .bind(i64::from(change.added_refusals));
            update.bind(change.wait.as_millis() as i64).execute(tx.db()).await?;
        }
        if let Some((provider_id, piece)) = accepted {
            tx.keep_accepted_piece(message, provider_id, piece).await?;
        }
        if let SendProgress::Deferred(why, _) = progress {
            tx.report_queued(&run, &message.address.channel, &message.address.recipient, why).await?;
        }
        if let Some((outcome, why)) = change.logged {
            tx.log(&run, event(&message.address.channel, &message.address.recipient, outcome, why), None).await?;
        }
        tx.commit().await
    }

    /// Returns the deliveries that Temporal has been told of, that wait for no other, and whose time has come.
    pub async fn deliveries_in_temporal(&self) -> Result<Vec<DeliveryId>> {
        let select = "SELECT id FROM deliveries d, clock WHERE state IN ('not_sent', 'sending') AND due_at < now
                      AND NOT EXISTS (SELECT 1 FROM outbox WHERE workflow_id = d.id)
                      AND NOT EXISTS (SELECT 1 FROM deliveries e WHERE e.state IN ('not_sent', 'sending') AND e.channel = d.channel
                                      AND e.recipient = d.recipient AND e.seq < d.seq AND e.org = d.org)
                      ORDER BY random() LIMIT 10";
        Ok(sql::query_scalar(select).fetch_all(&self.db.read).await?.into_iter().map(|Text(id)| id).collect())
    }

    /// Ends a delivery whose workflow is over, so that the next message to its recipient can go.
    pub async fn abandon_delivery(&self, id: DeliveryId, ending: DeliveryWorkflowEnding) -> Result<()> {
        let Some(row) = Row::load((&self.db.read).into(), id).await? else { return Ok(()) };
        let (mut tx, run) = self.begin_on(row.run_id.0).await?;
        let change = update_after(&progress_without_workflow(ending));
        if !tx.expire_delivery(&run, id, &row).await?
            && tx.end_unless_sending(id, change.state).await?
            && let Some((outcome, why)) = change.logged
        {
            tx.log(&run, event(&row.channel, &row.recipient, outcome, why), None).await?;
        }
        tx.commit().await
    }
}

impl Tx<'_> {
    /// Queues the answer, at the end of a run that a channel's message has started.
    pub async fn answer_sender(&mut self, run: &LockedRun, state: RunState) -> Result<()> {
        let Some(ReplyTo { address, failure_message, .. }) = run.reply_to.as_ref().map(from_json).transpose()? else {
            return Ok(());
        };
        let content: Option<Text<Digest>> = match state {
            RunState::Completed => {
                sql::query_scalar("SELECT output FROM runs WHERE id = $1")
                    .bind(Text(run.id()))
                    .fetch_one(self.db())
                    .await?
            }
            RunState::Failed if !failure_message.trim().is_empty() => {
                Some(Text(self.put(&Packed::inline(&[Part::Text(failure_message)])).await?))
            }
            _ => None,
        };
        match content {
            Some(content) => self.queue(mint(), run, &address, true, &content, Duration::ZERO).await,
            None => Ok(()),
        }
    }

    /// Queues a text of abide's own, unless the same still waits to be sent. So a flood of messages queues only one.
    pub async fn queue_notice(&mut self, run: &LockedRun, to: &Address, text: &str) -> Result<()> {
        let content = self.put(&Packed::inline(&[Part::Text(text.to_owned())])).await?;
        let waiting = "SELECT 1 FROM deliveries
                       WHERE run_id = $1 AND channel = $2 AND recipient = $3 AND content = $4 AND state = 'not_sent'";
        let waiting = sql::query(waiting).bind(Text(run.id())).bind(&to.channel).bind(&to.recipient);
        if waiting.bind(Text(&content)).fetch_optional(self.db()).await?.is_some() {
            return Ok(());
        }
        self.queue(mint(), run, to, true, &content, Duration::ZERO).await
    }

    /// Queues a text of abide's own, unless the run has queued it before.
    pub async fn queue_notice_once(&mut self, run: &LockedRun, to: &Address, text: &str) -> Result<()> {
        let content = self.put(&Packed::inline(&[Part::Text(text.to_owned())])).await?;
        let earlier = sql::query("SELECT 1 FROM deliveries WHERE run_id = $1 AND content = $2 LIMIT 1");
        if earlier.bind(Text(run.id())).bind(Text(&content)).fetch_optional(self.db()).await?.is_some() {
            return Ok(());
        }
        self.queue(mint(), run, to, true, &content, Duration::ZERO).await
    }

    async fn queue(
        &mut self,
        id: DeliveryId,
        run: &LockedRun,
        to: &Address,
        is_answer: bool,
        content: &Digest,
        wait: Duration,
    ) -> Result<()> {
        sql::query(
            "INSERT INTO deliveries (id, run_id, org, channel, recipient, thread, is_answer, content, created_at, due_at)
             SELECT $1, $2, $3, $4, $5, $6, $7, $8, now, now + $9 FROM clock",
        )
        .bind(Text(id))
        .bind(Text(run.id()))
        .bind(&run.org)
        .bind(&to.channel)
        .bind(&to.recipient)
        .bind(&to.thread)
        .bind(is_answer)
        .bind(Text(content))
        .bind(wait.as_millis() as i64)
        .execute(self.db())
        .await?;
        self.enqueue(id, OutboxMessage::Deliver).await
    }

    /// Returns false unless the sender's lease has run out.
    async fn expire_delivery(&mut self, run: &LockedRun, id: DeliveryId, row: &Row) -> Result<bool> {
        let expired =
            !self.store.last_stall.is_recent() && self.apply_delivery_transition(id, Transition::Expire).await?;
        if expired {
            let why = Some("the worker that was sending it stopped".into());
            self.log(run, event(&row.channel, &row.recipient, SendOutcome::Unknown, why), None).await?;
        }
        Ok(expired)
    }

    /// Returns false if there is no such delivery, or it is being sent, or it has ended already.
    async fn end_unless_sending(&mut self, id: DeliveryId, state: State) -> Result<bool> {
        Ok(self.apply_delivery_transition(id, Transition::Claim("")).await?
            && self.apply_delivery_transition(id, Transition::Release("", state)).await?)
    }

    /// The caller holds the run's lock. Returns false if the ledger's rules do not allow the transition.
    async fn apply_delivery_transition(&mut self, id: DeliveryId, transition: Transition<'_>) -> Result<bool> {
        let row = Row::load(self.db(), id).await?;
        let Some(changed) = row.and_then(|row| ledger::apply(Some(&row.ledger_row()), transition, row.now)) else {
            return Ok(false);
        };
        let update = sql::query("UPDATE deliveries SET state = $2, holder = $3, lease_until = $4 WHERE id = $1");
        update
            .bind(Text(id))
            .bind(Text(changed.state))
            .bind(changed.holder)
            .bind(changed.lease_until)
            .execute(self.db())
            .await?;
        Ok(true)
    }
}

fn event(channel: &str, recipient: &str, outcome: SendOutcome, reason: Option<String>) -> EventKind {
    EventKind::Delivery { channel: channel.into(), recipient: recipient.into(), outcome, reason }
}
