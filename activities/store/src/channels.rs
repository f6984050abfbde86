//! Channels, their credentials, and the messages that they have brought.

mod senders;

use std::time::Duration;

use abide_documents::{ChannelSpec, Kind, Spec};
use abide_proto::{
    channel::Address,
    id::{RunId, SessionId},
    names::slugify,
    placeholders::Values,
    run::RunState,
};
use abide_rules::lifecycle::admission::require_room_for_message;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sqlx::types::Text;
use uuid::Uuid;

use crate::{
    Error, Resource, Result, Store, from_json, sql,
    sql::LockScope,
    to_json,
    transaction::{LockedRun, Tx},
};

/// WhatsApp takes free text for this long after a person's last message.
const REPLY_WINDOW: Duration = Duration::from_secs(24 * 3600);
const WINDOW_MS: i64 = REPLY_WINDOW.as_millis() as i64;
/// An older message starts no run, since it could be a repeat that is no longer known. WhatsApp redelivers for 7 days.
pub const MAX_MESSAGE_AGE: Duration = Duration::from_secs(8 * 24 * 3600);
const BUSY_NOTICE: &str = "I am still busy with earlier messages, so this message was not taken, nor any that you sent \
                           right after it. Please send them again later.";

/// An applied `AgentChannel` document.
pub struct Channel {
    pub id: String,
    pub version: u32,
    pub org: String,
    pub slug: String,
    pub spec: ChannelSpec,
}

/// A message that a person has sent through a channel.
#[derive(Clone)]
pub struct InboundMessage {
    pub channel_id: String,
    /// The provider's id for the message.
    pub id: String,
    /// The addresses that it has come from. WhatsApp can give both a user id and a phone number.
    pub sent_from: Vec<String>,
    pub sent_at: Timestamp,
    pub answer_to: Address,
    pub failure_message: String,
    pub waiting_message: Option<String>,
    /// The members of staff whom the sender is known to be. They count as the run's requesters.
    pub staff_names: Vec<String>,
}

/// Where a run's answer goes, and what is sent instead if the run fails.
#[derive(Serialize, Deserialize)]
pub(crate) struct ReplyTo {
    pub address: Address,
    pub failure_message: String,
    /// What is sent while the run waits for staff.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub waiting_message: Option<String>,
}

impl InboundMessage {
    pub(crate) fn reply_to(&self) -> String {
        to_json(&ReplyTo {
            address: self.answer_to.clone(),
            failure_message: self.failure_message.clone(),
            waiting_message: self.waiting_message.clone(),
        })
    }
}

impl Channel {
    fn of(Resource { id, version, document, .. }: Resource) -> Self {
        let Spec::AgentChannel(spec) = document.spec else { unreachable!("it was found by its kind") };
        Self { id, version, org: document.metadata.org.unwrap_or_default(), slug: document.metadata.slug, spec: *spec }
    }

    /// Each conversation, and each thread among others, has its own session. So what somebody has said in private is not used in public.
    pub fn session_of(&self, sender: &str, topic: &str) -> SessionId {
        let whose = serde_json::json!([self.id, slugify(&self.spec.agent_ref.slug), sender, topic]).to_string();
        Uuid::new_v5(&Uuid::NAMESPACE_OID, whose.as_bytes()).into()
    }
}

impl Store {
    pub async fn channels(&self, org: &str) -> Result<Vec<Channel>> {
        Ok(self.resources(org, Kind::AgentChannel).await?.into_iter().map(Channel::of).collect())
    }

    pub async fn channel(&self, org: &str, name: &str) -> Result<Option<Channel>> {
        Ok(self.find_resource(org, Kind::AgentChannel, name).await?.map(Channel::of))
    }

    pub async fn channel_by_id(&self, id: &str) -> Result<Option<Channel>> {
        let Ok(id) = id.parse() else { return Ok(None) };
        Ok(self.resource_by_id(id).await?.map(Channel::of))
    }

    /// Returns the current values of the channel's environments, so that a new token applies at once.
    pub async fn credentials(&self, Channel { org, spec, .. }: &Channel) -> Result<Values> {
        let mut values = Values::new();
        for reference in spec.environment_refs.iter().chain(&spec.app_ref).filter(|it| it.is_within(org)) {
            if let Some(resource) = self.find_resource(org, Kind::Environment, &reference.slug).await?
                && let Spec::Environment(environment) = self.reveal(&resource)?.spec
            {
                values.extend(environment.data.into_iter().filter_map(|(key, entry)| Some((key, entry.value?))));
            }
        }
        Ok(values)
    }

    /// Tells the sender that their message has started no run, and remembers it, so that a repeat starts none either.
    ///
    /// The notice belongs to the run that keeps the agent busy. Returns false, and does nothing, if there is no such run.
    pub async fn decline_message(
        &self,
        channel: &Channel,
        session: SessionId,
        arrival: &InboundMessage,
    ) -> Result<bool> {
        let mut tx = self.begin(LockScope::Organisation(&channel.org)).await?;
        if tx.run_of_arrival(arrival).await?.is_some() {
            return Ok(true);
        }
        let Some(run) = tx.run_that_keeps_busy(channel, session).await? else { return Ok(false) };
        let locked = tx.lock(run).await?;
        tx.remember_arrival(arrival, run).await?;
        tx.queue_notice(&locked, &arrival.answer_to, BUSY_NOTICE).await?;
        tx.commit().await?;
        Ok(true)
    }

    /// Whether this person has written within the last 24 hours.
    pub async fn has_heard_from(&self, channel: &Channel, sender: &str) -> Result<bool> {
        let select =
            "SELECT 1 FROM arrivals, clock WHERE channel_id = $1 AND sender = $2 AND sent_at > now - $3 LIMIT 1";
        let select = sql::query(select).bind(&channel.id).bind(sender).bind(WINDOW_MS);
        Ok(select.fetch_optional(&self.db.read).await?.is_some())
    }
}

impl Tx<'_> {
    /// Notes that the message starts this run. If it has come before, this returns the run that it started then.
    pub async fn receive(&mut self, arrival: &InboundMessage, run: RunId, session: SessionId) -> Result<Option<RunId>> {
        if let Some(earlier) = self.run_of_arrival(arrival).await? {
            return Ok(Some(earlier));
        }
        let queued = sql::query_scalar::<i64>("SELECT count(*) FROM runs WHERE session_id = $1 AND ended_at IS NULL");
        let live_runs = queued.bind(Text(session)).fetch_one(self.db()).await?;
        require_room_for_message(live_runs).map_err(Error::Refused)?;
        self.remember_arrival(arrival, run).await?;
        if live_runs > 0 {
            self.tell_sender_of_earlier_wait(arrival, session).await?;
        }
        Ok(None)
    }

    /// Tells the sender that their run waits for staff. A run that waits again does not repeat it.
    pub async fn tell_sender_of_wait(&mut self, run: &LockedRun) -> Result<()> {
        let reply_to: Option<ReplyTo> = run.reply_to.as_ref().map(from_json).transpose()?;
        let Some(ReplyTo { address, waiting_message: Some(text), .. }) = reply_to else { return Ok(()) };
        self.queue_notice_once(run, &address, &text).await
    }

    /// A message takes its turn after a run that waits for staff, so its sender would otherwise hear nothing.
    async fn tell_sender_of_earlier_wait(&mut self, arrival: &InboundMessage, session: SessionId) -> Result<()> {
        let Some(text) = &arrival.waiting_message else { return Ok(()) };
        let select =
            sql::query_scalar::<Text<RunId>>("SELECT id FROM runs WHERE session_id = $1 AND state || '' = 'waiting'");
        let Some(Text(run)) = select.bind(Text(session)).fetch_optional(self.db()).await? else { return Ok(()) };
        let run = self.lock(run).await?;
        if run.state() == RunState::Waiting {
            self.queue_notice(&run, &arrival.answer_to, text).await?;
        }
        Ok(())
    }

    async fn run_of_arrival(&mut self, arrival: &InboundMessage) -> Result<Option<RunId>> {
        let select =
            sql::query_scalar::<Text<RunId>>("SELECT started FROM arrivals WHERE channel_id = $1 AND id IN ($2, $3)");
        let erased_id = self.store.erased_key(&arrival.channel_id, &arrival.id);
        let known =
            select.bind(&arrival.channel_id).bind(&arrival.id).bind(Text(erased_id)).fetch_optional(self.db()).await?;
        Ok(known.map(|Text(run)| run))
    }

    /// Finds the session's newest live run, or else a run that holds a local folder, preferably one of this agent.
    async fn run_that_keeps_busy(&mut self, channel: &Channel, session: SessionId) -> Result<Option<RunId>> {
        let select = "SELECT id FROM runs WHERE session_id = $1 AND ended_at IS NULL ORDER BY turn DESC LIMIT 1";
        let select = sql::query_scalar::<Text<RunId>>(select).bind(Text(session));
        if let Some(Text(run)) = select.fetch_optional(self.db()).await? {
            return Ok(Some(run));
        }
        let select = "SELECT r.id FROM folder_claims c JOIN runs r ON r.id = c.run_id WHERE r.org = $1
                      ORDER BY CASE WHEN r.agent = $2 THEN 0 ELSE 1 END, r.created_at LIMIT 1";
        let agent = slugify(&channel.spec.agent_ref.slug);
        let select = sql::query_scalar::<Text<RunId>>(select).bind(&channel.org).bind(agent);
        Ok(select.fetch_optional(self.db()).await?.map(|Text(run)| run))
    }

    async fn remember_arrival(&mut self, arrival: &InboundMessage, run: RunId) -> Result<()> {
        let InboundMessage { channel_id, id, sent_from, sent_at, .. } = arrival;
        // A message is forgotten a day after a repeat of it would be too old to start a run.
        let forget = sql::query("DELETE FROM arrivals WHERE sent_at < (SELECT now FROM clock) - $1");
        forget.bind(MAX_MESSAGE_AGE.as_millis() as i64 + WINDOW_MS).execute(self.db()).await?;
        for (index, address) in sent_from.iter().enumerate() {
            let id = if index == 0 { id.clone() } else { format!("{id} {index}") };
            let insert = sql::query("INSERT INTO arrivals VALUES ($1, $2, $3, $4, $5)").bind(channel_id).bind(id);
            insert.bind(address).bind(sent_at.as_millisecond()).bind(Text(run)).execute(self.db()).await?;
        }
        Ok(())
    }
}
