//! Messages between peers. Each is verified when it is taken in, and again when it is handed over.

use abide_peers::{
    Envelope, MAX_MESSAGE_BYTES, PeerErrorCode, ReceivedMessage, check_name, check_text, signing::Signed,
};
use abide_proto::{event::EventKind, message::Part};
use abide_rules::peers::{ReplyChain, next_hop, require_deliverable, reused_id_error};
use serde_json::{Value, json};
use sqlx::types::Text;

use super::{is_present, public_key};
use crate::{
    Result, Store,
    content::Packed,
    from_json, sql, timestamp, to_json,
    transaction::{LockedRun, Tx},
};

/// The most messages that are handed over at once. Beyond the first, their size is limited too.
const BATCH: i64 = 20;
const BATCH_BYTES: usize = 24 << 10;
/// For this long, what a client sends counts as a reply to what it has read. For an agent it does until its run ends.
const CLIENT_MEMORY_MS: i64 = 10 * 60 * 1000;

impl Store {
    pub async fn unread_count(&self, org: &str, me: &str) -> Result<i64> {
        let select =
            sql::query_scalar("SELECT count(*) FROM envelopes WHERE org = $1 AND recipient = $2 AND read_at IS NULL");
        select.bind(org).bind(me).fetch_one(&self.db.read).await
    }

    /// Returns the oldest unread messages, or with `again` the latest that have been read.
    pub async fn mail(&self, org: &str, me: &str, again: bool) -> Result<Vec<ReceivedMessage>> {
        let select = "SELECT seq, id, sender, hops, sent_at, signed FROM envelopes
            WHERE org = $1 AND recipient = $2 AND signed IS NOT NULL AND ";
        let which = if again { "read_at IS NOT NULL ORDER BY seq DESC" } else { "read_at IS NULL ORDER BY seq" };
        let select = sql::query_as(select).bind(org).bind(me).push(which).push_bind(" LIMIT ", BATCH);
        let rows: Vec<(i64, String, String, i64, i64, String)> = select.fetch_all(&self.db.read).await?;
        let mut mail = Vec::new();
        let mut bytes = 0;
        for (seq, id, from, hops, sent_at, signed) in rows {
            bytes += signed.len();
            if bytes > BATCH_BYTES && !mail.is_empty() {
                break;
            }
            let key = public_key((&self.db.read).into(), org, &from).await?.unwrap_or_default();
            let is_authentic = |signed: &Signed<Envelope>| {
                let envelope = &signed.content;
                signed.is_by(&key)
                    && [&envelope.org, &envelope.id, &envelope.from, &envelope.to] == [org, &id, &from, me]
            };
            let text = from_json(signed).ok().filter(is_authentic).map(|signed| signed.content.text);
            mail.push(ReceivedMessage { seq, id, from, hops: hops as u32, sent_at: timestamp(sent_at), text });
        }
        mail.sort_by_key(|message| message.seq);
        Ok(mail)
    }
}

impl Tx<'_> {
    pub(super) async fn send(&mut self, org: &str, me: &str, signed: &Signed<Envelope>) -> Result<Value> {
        let Envelope { id, to, in_reply_to, text, .. } = &signed.content;
        let key = public_key(self.db(), org, me).await?.unwrap_or_default();
        if signed.content.from != me || signed.content.org != org || !signed.is_by(&key) {
            return Err(PeerErrorCode::BadSignature
                .because(format!("the message is not from {me}, and signed with its key"))
                .into());
        }
        check_name("a message's id", id)?;
        check_text("a message", text, MAX_MESSAGE_BYTES)?;
        let earlier = sql::query_scalar("SELECT signed FROM envelopes WHERE org = $1 AND sender = $2 AND id = $3");
        let earlier: Option<Option<String>> = earlier.bind(org).bind(me).bind(id).fetch_optional(self.db()).await?;
        if let Some(earlier) = earlier {
            return Err(reused_id_error(id, &to_json(signed), earlier.as_deref()).into());
        }
        let select = concat!(
            "SELECT ",
            is_present!(),
            ", (SELECT count(*) FROM envelopes WHERE org = $1 AND recipient = $2 AND read_at IS NULL)
             FROM peers p WHERE org = $1 AND peer = $2"
        );
        let Some::<(bool, i64)>((present, unread)) =
            sql::query_as(select).bind(org).bind(to).fetch_optional(self.db()).await?
        else {
            return Err(PeerErrorCode::NotFound.because(format!("no peer has the address `{to}`")).into());
        };
        require_deliverable(me, to, unread)?;
        let hops = next_hop(self.reply_chain(org, me, to, in_reply_to.as_deref()).await?)?;
        let insert = "INSERT INTO envelopes (org, sender, id, recipient, signed, hops, sent_at)
            VALUES ($1, $2, $3, $4, $5, $6, (SELECT now FROM clock))";
        sql::query(insert)
            .bind(org)
            .bind(me)
            .bind(id)
            .bind(to)
            .bind(to_json(signed))
            .bind(hops)
            .execute(self.db())
            .await?;
        Ok(json!({"id": id, "to": to, "hops": hops, "recipient_is_present": present}))
    }

    /// Reads the hop counts of the messages that a new one replies to.
    async fn reply_chain(&mut self, org: &str, me: &str, to: &str, in_reply_to: Option<&str>) -> Result<ReplyChain> {
        let select = "SELECT
            (SELECT hops FROM envelopes WHERE org = $1 AND recipient = $2 AND sender = $3 AND read_at >= COALESCE(
                (SELECT MIN(created_at) FROM runs WHERE session_id = $2 AND ended_at IS NULL), (SELECT now FROM clock) - $5
             ) ORDER BY seq DESC LIMIT 1),
            (SELECT MAX(hops) FROM envelopes WHERE org = $1 AND recipient = $2 AND id = $4)";
        let select = sql::query_as(select).bind(org).bind(me).bind(to).bind(in_reply_to).bind(CLIENT_MEMORY_MS);
        let (hops_of_last_read, hops_of_in_reply_to) = select.fetch_one(self.db()).await?;
        Ok(ReplyChain { hops_of_last_read, has_in_reply_to: in_reply_to.is_some(), hops_of_in_reply_to })
    }

    /// Returns false if the message has been read before. If an agent reads it, it is added to that run's log.
    pub(crate) async fn mark_read(&mut self, message: &ReceivedMessage, run: Option<&LockedRun>) -> Result<bool> {
        let update =
            sql::query("UPDATE envelopes SET read_at = (SELECT now FROM clock) WHERE seq = $1 AND read_at IS NULL");
        let is_new = update.bind(message.seq).execute(self.db()).await?.rows_affected() == 1;
        if !is_new {
            return Ok(false);
        }
        let Some(run) = run else { return Ok(true) };
        let ReceivedMessage { id, from, hops, text, .. } = message.clone();
        match text {
            Some(text) => {
                let text = self.put(&Packed::inline(&[Part::Text(text)])).await?;
                self.guard_logins_from_peer(run, &from).await?;
                self.add_requesters_of_peer(run.id(), &from).await?;
                self.log(run, EventKind::PeerMessage { from, id, hops }, Some(&text)).await?;
            }
            None => {
                let message = format!("the message `{id}` in the name of {from} is dropped: its signature is false");
                self.log(run, EventKind::Warning { message }, None).await?;
            }
        }
        Ok(true)
    }

    pub(crate) async fn has_mail(&mut self, run: &LockedRun) -> Result<bool> {
        let select =
            sql::query("SELECT 1 FROM envelopes WHERE org = $1 AND recipient = $2 AND read_at IS NULL LIMIT 1");
        Ok(select.bind(&run.org).bind(Text(run.session())).fetch_optional(self.db()).await?.is_some())
    }
}
