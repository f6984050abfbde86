//! `kind: AgentChannel`: where an agent talks with people.

use std::collections::BTreeMap;

use abide_dsl::ValidationError;
use abide_proto::{
    caller::Caller,
    channel::{Provider, is_phone_number},
    names::slugify,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{fields::is_default, reference::Reference};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ChannelSpec {
    pub agent_ref: Reference,
    #[serde(default, skip_serializing_if = "is_default")]
    pub description: String,
    /// Unless it is true, nothing comes in or goes out.
    #[serde(default)]
    pub enabled: bool,
    /// Gives the agent `send_channel_message`, and lets workflows send.
    #[serde(default, skip_serializing_if = "is_default")]
    pub proactive_messaging_enabled: bool,
    /// Numbers and Slack ids. In their runs the agent may write to anybody; in another sender's, only to that sender and to these.
    #[serde(default, skip_serializing_if = "is_default")]
    pub staff: Vec<String>,
    /// The provider's credentials, and the variables of the runs that messages start.
    #[serde(default, skip_serializing_if = "is_default")]
    pub environment_refs: Vec<Reference>,
    /// An Environment for the provider's credentials alone, which no run gets.
    #[serde(default, skip_serializing_if = "is_default")]
    pub app_ref: Option<Reference>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub run_config: ChannelRunConfig,
    /// What the sender is told when their run fails. Empty for nothing.
    #[serde(default, skip_serializing_if = "is_default")]
    pub failure_message: Option<String>,
    /// Lets a message's run wait for staff's approvals and answers. Otherwise the run is unattended.
    #[serde(default, skip_serializing_if = "is_default")]
    pub wait_for_staff: bool,
    /// What the sender is told while their run waits for staff. Empty for nothing.
    #[serde(default, skip_serializing_if = "is_default")]
    pub waiting_message: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub whatsapp: Option<WhatsAppSpec>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub slack: Option<SlackSpec>,
}

/// For the runs that messages start, in place of the agent's own settings.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ChannelRunConfig {
    #[serde(skip_serializing_if = "is_default")]
    pub model_name: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub max_cost_usd: Option<f64>,
    #[serde(skip_serializing_if = "is_default")]
    pub max_tool_rounds: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct WhatsAppSpec {
    pub phone_number_id: String,
    /// Of the WhatsApp Business Account, which has the templates. By default WhatsApp is asked for it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub business_account_id: Option<String>,
    /// Phone numbers, each with the user id of the person who owns its sessions, records and roles. For where abide cannot tell.
    #[serde(default, skip_serializing_if = "is_default")]
    pub confirmed_numbers: BTreeMap<String, String>,
    /// Of the Graph API, with its version.
    #[serde(default, skip_serializing_if = "is_default")]
    pub base_url: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SlackSpec {
    /// Of the Web API.
    #[serde(default, skip_serializing_if = "is_default")]
    pub base_url: Option<String>,
    /// Posts the calls that wait for approval, with buttons.
    #[serde(default, skip_serializing_if = "is_default")]
    pub approvals: Option<SlackApprovals>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SlackApprovals {
    /// Where they are posted: a conversation's id, or its `#name`. Everybody in it sees the calls' arguments.
    pub conversation: String,
    /// The agents and workflows whose runs are covered, with their children. By default the channel's agent; `"*"` for all.
    #[serde(default, skip_serializing_if = "is_default")]
    pub agents: Vec<String>,
    /// Slack's user ids, each with the person whose tokens say what their clicks may do.
    #[serde(default, skip_serializing_if = "is_default")]
    pub people: BTreeMap<String, String>,
}

impl SlackApprovals {
    fn check(&self) -> Vec<ValidationError> {
        let mut faults = Vec::new();
        if Provider::Slack.address(&self.conversation).as_ref() != Ok(&self.conversation) {
            let message = "give a Slack conversation's id, such as C024BE91L, or its `#name`";
            faults.push(ValidationError::new("/slack/approvals/conversation", message));
        }
        for (user, person) in &self.people {
            let is_user_id = user.starts_with(['U', 'W']) && Provider::Slack.address(user).as_ref() == Ok(user);
            if !is_user_id || person.trim().is_empty() {
                let message =
                    format!("`{user}: {person}` has to be a Slack user's id and a person, such as `U024BE7LH: ada`");
                faults.push(ValidationError::new("/slack/approvals/people", message));
            }
        }
        faults
    }
}

impl ChannelSpec {
    pub fn provider(&self) -> Provider {
        if self.whatsapp.is_some() { Provider::WhatsApp } else { Provider::Slack }
    }

    /// Whether this agent may begin a conversation on the channel. `None` stands for a workflow. Setup and each send
    /// both ask this.
    pub fn lets_send(&self, org: &str, agent: Option<&str>) -> bool {
        let is_its_own = |agent| self.agent_ref.is_within(org) && slugify(&self.agent_ref.slug) == agent;
        self.enabled && self.proactive_messaging_enabled && agent.is_none_or(is_its_own)
    }

    /// Whether a run may write to this address for its caller. A stranger must not be able to speak as the business.
    pub fn allows_recipient(&self, caller: &Caller, recipient: &str) -> bool {
        if caller.sender().is_none() || self.is_staff(self.provider(), recipient) {
            return true;
        }
        caller.identities().any(|(kind, sender)| {
            let Some(provider) = Provider::of_sender(kind) else { return false };
            let Ok(own) = provider.address(sender) else { return false };
            self.is_staff(provider, &own) || (provider == self.provider() && own == recipient)
        })
    }

    pub fn is_staff(&self, provider: Provider, address: &str) -> bool {
        self.staff.iter().any(|one| provider.address(one).is_ok_and(|one| one == address))
    }

    /// The number that `whatsapp.confirmed_numbers` gives to this user id.
    pub fn confirmed_number_of(&self, user_id: &str) -> Option<String> {
        let confirmed = &self.whatsapp.as_ref()?.confirmed_numbers;
        let (number, _) = confirmed.iter().find(|(_, owner)| owner.trim() == user_id)?;
        Provider::WhatsApp.address(number).ok()
    }

    pub fn failure_message(&self) -> &str {
        let default = "Sorry, something went wrong on our side, and I could not finish that.";
        self.failure_message.as_deref().unwrap_or(default)
    }

    /// Returns `None` if the channel's runs do not wait for staff, or their senders are not to be told.
    pub fn waiting_message(&self) -> Option<&str> {
        let default =
            "This needs a member of our staff. I have asked them, and will answer here once they have decided.";
        let message = self.waiting_message.as_deref().unwrap_or(default);
        if self.wait_for_staff && !message.trim().is_empty() { Some(message) } else { None }
    }

    pub fn slack_approvals(&self) -> Option<&SlackApprovals> {
        self.slack.as_ref()?.approvals.as_ref()
    }

    /// Returns where the channel posts the approvals of this root run's tree, if it does.
    pub fn conversation_for_approvals(&self, root_agent: &str) -> Option<&str> {
        let approvals = self.slack_approvals()?;
        let is_covered = match &approvals.agents[..] {
            [] => slugify(&self.agent_ref.slug) == root_agent,
            agents => agents.iter().any(|agent| agent == "*" || slugify(agent) == root_agent),
        };
        if self.enabled && is_covered { Some(&approvals.conversation) } else { None }
    }

    /// Returns the person that `slack.approvals.people` gives for a Slack user.
    pub fn person_of_slack_user(&self, slack_user: &str) -> Option<&str> {
        self.slack_approvals()?.people.get(slack_user).map(|person| person.trim())
    }

    /// Whether it gives a Slack user a person that the earlier version of the channel did not give them.
    pub fn names_other_people_than(&self, earlier: Option<&Self>) -> bool {
        let mut users = self.slack_approvals().into_iter().flat_map(|approvals| approvals.people.keys());
        users.any(|user| self.person_of_slack_user(user) != earlier.and_then(|it| it.person_of_slack_user(user)))
    }

    pub(super) fn check(&self) -> Vec<ValidationError> {
        let (at, base_url) = match (&self.whatsapp, &self.slack) {
            (Some(whatsapp), None) => ("/whatsapp", &whatsapp.base_url),
            (None, Some(slack)) => ("/slack", &slack.base_url),
            _ => {
                return vec![ValidationError::new(
                    "",
                    "a channel needs either `whatsapp: {phone_number_id: …}` or `slack: {}`",
                )];
            }
        };
        let mut faults = self.slack_approvals().map(SlackApprovals::check).unwrap_or_default();
        if self.waiting_message.is_some() && !self.wait_for_staff {
            let message = "no run of this channel waits for staff; add `wait_for_staff: true`";
            faults.push(ValidationError::new("/waiting_message", message));
        }
        let is_safe = |url: url::Url| {
            let is_local = matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]"));
            (url.scheme() == "https" || (url.scheme() == "http" && is_local))
                && url.query().or(url.fragment()).is_none()
        };
        if base_url.as_ref().is_some_and(|url| !url.parse().is_ok_and(is_safe)) {
            let message = "give an address like https://HOST/PATH; only localhost may do without TLS";
            faults.push(ValidationError::new(format!("{at}/base_url"), message));
        }
        if let Some(WhatsAppSpec { phone_number_id, business_account_id, confirmed_numbers, .. }) = &self.whatsapp {
            for (number, user_id) in confirmed_numbers {
                let has_number = Provider::WhatsApp.address(number).is_ok_and(|address| is_phone_number(&address));
                let has_user_id = Provider::WhatsApp.address(user_id).is_ok_and(|address| !is_phone_number(&address));
                let is_only_number = confirmed_numbers.values().filter(|other| *other == user_id).count() == 1;
                if !has_number || !has_user_id || !is_only_number {
                    let message = format!(
                        "`{number}: {user_id}` has to be a phone number and a user id that no other entry has, such as \
                         `\"+919800000001\": IN.1234`"
                    );
                    faults.push(ValidationError::new(format!("{at}/confirmed_numbers"), message));
                }
            }
            let ids =
                [("phone_number_id", Some(phone_number_id)), ("business_account_id", business_account_id.as_ref())];
            for (key, id) in ids {
                if id.is_some_and(|id| id.is_empty() || !id.bytes().all(|byte| byte.is_ascii_digit())) {
                    let message = "this is an id of digits from the app's WhatsApp settings, and not the phone number";
                    faults.push(ValidationError::new(format!("{at}/{key}"), message));
                }
            }
        }
        for (index, one) in self.staff.iter().enumerate() {
            if Provider::WhatsApp.address(one).or(Provider::Slack.address(one)).is_err() {
                let message = "give a phone number with its country code, a Slack id, or a Slack channel's `#name`";
                faults.push(ValidationError::new(format!("/staff/{index}"), message));
            }
        }
        if self.run_config.max_cost_usd.is_some_and(|dollars| dollars < 0.0) {
            faults.push(ValidationError::new("/run_config/max_cost_usd", "a budget cannot be below zero"));
        }
        faults
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn with_approvals(approvals: Value) -> ChannelSpec {
        let spec = json!({"agent_ref": {"slug": "clerk"}, "enabled": true, "slack": {"approvals": approvals}});
        serde_json::from_value(spec).unwrap()
    }

    #[test]
    fn a_channel_posts_the_approvals_of_its_own_agent_unless_it_lists_others() {
        let covered = |agents: Value| {
            let spec = with_approvals(json!({"conversation": "C1", "agents": agents}));
            ["clerk", "billing"].map(|agent| spec.conversation_for_approvals(agent).is_some())
        };
        assert_eq!(covered(json!([])), [true, false]);
        assert_eq!(covered(json!(["Billing"])), [false, true]);
        assert_eq!(covered(json!(["*"])), [true, true]);
        let switched_off = ChannelSpec { enabled: false, ..with_approvals(json!({"conversation": "C1"})) };
        assert_eq!(switched_off.conversation_for_approvals("clerk"), None);
    }

    #[test]
    fn only_a_new_or_changed_entry_names_other_people() {
        let with_people = |people: Value| with_approvals(json!({"conversation": "C1", "people": people}));
        let earlier = with_people(json!({"U1": "ada", "U2": "bob"}));
        let changes = [json!({"U1": "ada"}), json!({"U1": "bob"}), json!({"U3": "ada"})];
        assert_eq!(changes.map(|it| with_people(it).names_other_people_than(Some(&earlier))), [false, true, true]);
        assert!(earlier.names_other_people_than(None));
    }

    #[test]
    fn approvals_need_a_conversation_and_ids_of_users() {
        let faults = |approvals| with_approvals(approvals).check().len();
        assert_eq!(faults(json!({"conversation": "#refunds", "people": {"U1": "ada", "W2": "bob"}})), 0);
        assert_eq!(faults(json!({"conversation": "refunds", "people": {"ada": "U1", "C1": "bob", "U3": " "}})), 4);
    }
}
