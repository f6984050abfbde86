//! A channel's message starts an unattended run, in its sender's session. This is where a sender's identity comes from.

use abide_activities::Order;
use abide_channel::{Line, Message};
use abide_documents::{Diagnostic, Kind, Located, Severity, Spec, WorkspaceSpec};
use abide_proto::{
    caller::Caller,
    channel::{Address, Provider},
};
use abide_rules::senders::Contact;
use abide_store::{Arrival, Channel, Error, NewRun, WINDOW};
use jiff::Timestamp;
use tonic::Status;

use super::{Api, Result};

impl Api {
    /// The error says why it starts no run for now. A message that has come before starts none either.
    pub async fn hear(&self, channel: &Channel, message: Message) -> Result<(), String> {
        // Repeats are known for only so long, and WhatsApp would take no answer.
        if message.sent_at < Timestamp::now() - WINDOW {
            tracing::warn!(channel = channel.slug, id = message.id, "a message of over 24 hours ago starts no run");
            return Ok(());
        }
        self.start_for(channel, message).await.map_err(|refusal| Status::from(refusal).message().into())
    }

    async fn start_for(&self, channel: &Channel, message: Message) -> Result<()> {
        let Channel { id, org, slug, spec, .. } = channel;
        let Message { sender, contact, conversation, thread, sent_at, text, .. } = message;
        if !spec.agent_ref.is_within(org) {
            return Err(Status::failed_precondition("the channel's agent is in another organisation").into());
        }
        let environments = spec.environment_refs.iter().filter(|it| it.is_within(org)).map(|it| it.slug.clone());
        let order = Order {
            org: org.clone(),
            kind: Some(Kind::Agent),
            name: spec.agent_ref.slug.clone(),
            input: Some(if text.is_empty() { "[The message has no text.]".into() } else { text.into() }),
            model: spec.run_config.model_name.clone(),
            environments: environments.collect(),
            by: format!("the channel {slug}"),
            ..Order::default()
        };
        let mut new = self.new_run(order).await?;
        (new.pin.unattended, new.pin.answers_on) = (true, Some(slug.clone()));
        spec.run_config.limit(&mut new.pin.agent.spec.execution_config);

        let (name, session, sent_from) = match &contact {
            Some(contact) => {
                let name = self.name_of_whatsapp_sender(channel, contact).await?.unwrap_or(sender);
                let session = channel.session_of(&name, &name);
                (name, session, contact.addresses.iter().map(String::from).collect())
            }
            None => (sender.clone(), channel.session_of(&sender, &conversation), vec![sender]),
        };
        let session_metadata = Caller::claim(spec.provider().sender_kind(&name), &name);
        let arrival = Arrival {
            channel_id: id.clone(),
            id: message.id,
            sent_from,
            sent_at,
            answer_to: Address { channel: slug.clone(), recipient: conversation, thread },
            failure_message: spec.failure_message().into(),
        };
        let new = NewRun { session: Some(session), session_metadata, arrival: Some(arrival.clone()), ..new };
        match self.store.create_run(new).await {
            // WhatsApp brings a refused message again for days. Slack gives up within minutes, and switches off an app
            // whose webhooks mostly fail, which one sender could bring about.
            Err(Error::Refused(why)) if spec.provider() == Provider::Slack => {
                if !self.store.decline_message(channel, session, &arrival).await? {
                    return Err(Error::Refused(why).into());
                }
                tracing::warn!(channel = slug, why, "a message was not taken, and its sender is told so");
                Ok(())
            }
            created => Ok(created.map(drop)?),
        }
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

    /// What keeps a channel that has just been applied from working.
    pub(super) async fn channel_warnings(&self, org: &str, located: &Located) -> Result<Vec<Diagnostic>> {
        let Spec::AgentChannel(_) = located.document.spec else { return Ok(Vec::new()) };
        let Some(channel) = self.store.channel(org, &located.document.metadata.slug).await? else {
            return Ok(Vec::new());
        };
        let warning = |at, message| located.diagnose(Severity::Warning, at, message);
        if !channel.spec.enabled {
            return Ok(vec![warning("/spec/enabled", "this channel is off; add `enabled: true` to use it".into())]);
        }
        let lacks = Line::new(channel.spec.clone(), self.store.credentials(&channel).await?).lacks().join(", ");
        let lacking =
            format!("this channel needs {lacks}, in an Environment that `app_ref` or `environment_refs` names");
        let deaf = "no message reaches this channel until config.toml has `webhooks_listen`";
        let agent = self.store.find_resource(org, Kind::Agent, &channel.spec.agent_ref.slug).await?;
        let hindrance = agent.and_then(|agent| match agent.document.spec {
            Spec::Agent(agent) => hindrance(&agent.workspace?),
            _ => None,
        });
        let warnings = [
            hindrance.map(|why| warning("/spec/agent_ref", why.into())),
            (!lacks.is_empty()).then(|| warning("/spec/environment_refs", lacking)),
            self.webhooks_address.is_none().then(|| warning("/spec/enabled", deaf.into())),
        ];
        Ok(warnings.into_iter().flatten().collect())
    }
}

/// What an agent's workspace would do to a conversation.
fn hindrance(workspace: &WorkspaceSpec) -> Option<&'static str> {
    match () {
        () if workspace.entries.iter().any(|entry| entry.path.is_some()) => Some(
            "this agent works in a local folder, which all senders would share, and only one at a time; give it a repository",
        ),
        () if workspace.reviews() => Some(
            "when this agent changes a file, its answer waits until somebody has reviewed that; set `workspace.review: false`",
        ),
        () => None,
    }
}
