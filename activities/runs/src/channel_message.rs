//! Starts a run for a channel's message, in its sender's session. A sender's identity comes from here.

use abide_channel::{ChannelClient, IncomingMessage};
use abide_documents::Kind;
use abide_proto::{
    caller::Caller,
    channel::{Address, Provider},
};
use abide_rules::senders::Contact;
use abide_store::{Channel, InboundMessage, MAX_MESSAGE_AGE, RunLinks};
use jiff::Timestamp;

use crate::{
    Error, GivenValues, LimitOverrides, Result, Runs,
    prepare::{RunOptions, RunTarget},
};

impl Runs {
    /// An error means that the provider should deliver the message again. A repeated message starts no second run.
    pub async fn start_for_message(&self, channel: &Channel, message: IncomingMessage) -> Result<()> {
        // Repeats are known for only so long.
        if message.sent_at < Timestamp::now() - MAX_MESSAGE_AGE {
            tracing::warn!(channel = channel.slug, id = message.id, "a message of over 8 days ago starts no run");
            return Ok(());
        }
        let Channel { id, org, slug, spec, .. } = channel;
        let IncomingMessage { sender, contact, conversation, thread, topic, sent_at, text, files, .. } = message;
        if !spec.agent_ref.is_within(org) {
            return Err(Error::refused("the channel's agent is in another organisation"));
        }
        let environments = spec.environment_refs.iter().filter(|it| it.is_within(org)).map(|it| it.slug.clone());
        let mut attachments = Vec::new();
        if !files.is_empty() {
            let client = ChannelClient::new(spec.clone(), self.store.credentials(channel).await?);
            attachments = Box::pin(client.fetch_files(&files)).await;
        }
        let options = RunOptions {
            attachments,
            by: format!("the channel {slug}"),
            input: Some(if text.is_empty() { "[The message has no text.]".into() } else { text.into() }),
            model: spec.run_config.model_name.clone(),
            values: GivenValues { environments: environments.collect(), ..GivenValues::default() },
            unattended: !spec.wait_for_staff,
            answers_on: Some(slug.clone()),
            limits: LimitOverrides::of_channel(channel),
            ..RunOptions::default()
        };
        let target = RunTarget { kind: Some(Kind::Agent), name: &spec.agent_ref.slug, version: None };
        let new = self.prepare_by_name(org, target, options).await?;

        let (name, session, sent_from) = match &contact {
            Some(contact) => {
                let name = self.name_of_whatsapp_sender(channel, contact).await?.unwrap_or(sender);
                let session = channel.session_of(&name, &name);
                (name, session, contact.addresses.iter().map(String::from).collect())
            }
            None => (sender.clone(), channel.session_of(&sender, &topic), vec![sender]),
        };
        let session_metadata = Caller::claim(spec.provider().sender_kind(&name), &name);
        let arrival = InboundMessage {
            channel_id: id.clone(),
            id: message.id,
            sent_from,
            sent_at,
            answer_to: Address { channel: slug.clone(), recipient: conversation, thread },
            failure_message: spec.failure_message().into(),
            waiting_message: spec.waiting_message().map(Into::into),
            staff_names: self.staff_names_of_sender(channel, &name).await?,
        };
        let links = RunLinks {
            session: Some(session),
            session_metadata,
            arrival: Some(arrival.clone()),
            ..RunLinks::default()
        };
        match self.store.create_run(new, links).await {
            // WhatsApp brings a refused message again for days. Slack gives up within minutes, and switches off an app
            // whose webhooks mostly fail, which one sender could bring about.
            Err(abide_store::Error::Refused(why) | abide_store::Error::TooManyRuns(why))
                if spec.provider() == Provider::Slack =>
            {
                if !self.store.decline_message(channel, session, &arrival).await? {
                    return Err(abide_store::Error::Refused(why).into());
                }
                tracing::warn!(channel = slug, why, "a message was not taken, and its sender is told so");
                Ok(())
            }
            created => Ok(created.map(drop)?),
        }
    }

    /// A Slack user has the same id towards every app, so any of the organisation's channels may say who they are.
    async fn staff_names_of_sender(&self, channel: &Channel, sender: &str) -> Result<Vec<String>> {
        if channel.spec.provider() != Provider::Slack {
            return Ok(Vec::new());
        }
        let channels = self.store.channels(&channel.org).await?;
        Ok(channels.iter().filter_map(|other| other.spec.person_of_slack_user(sender)).map(Into::into).collect())
    }

    async fn name_of_whatsapp_sender(&self, channel: &Channel, contact: &Contact) -> Result<Option<String>> {
        let Some((name, has_number_of_another_sender)) = self.store.identify_sender(channel, contact).await? else {
            return Ok(None);
        };
        if has_number_of_another_sender {
            tracing::warn!(
                channel = channel.slug,
                number = contact.addresses.phone_number.as_deref(),
                user_id = contact.addresses.user_id.as_deref(),
                "a sender does not get what is stored under their number, since it may have changed its owner; if they are \
                 the same person, add them to `whatsapp.confirmed_numbers`"
            );
        }
        Ok(Some(name))
    }
}
