//! Keeps Slack's signing secret to administrators. Whoever knows it can sign a click in the name of any approver.
//!
//! Only an administrator sets it or says which one a channel uses, and no run is given it.

use abide_channel::SLACK_SIGNING_SECRET;
use abide_documents::{ChannelSpec, Document, EnvironmentSpec, EnvironmentValue, Kind, Spec};
use abide_store::{Channel, Store};

use crate::{Result, Runs};

pub(crate) const SECRET_NOT_HIDDEN: &str = "clicks count only if the Environment that the channel's `app_ref` names has SLACK_SIGNING_SECRET with `is_secret: true`";

impl Runs {
    /// Describes what in the document would let its author click as somebody else. Only an administrator may apply that.
    pub async fn change_of_trust_in_slack(&self, org: &str, document: &Document) -> Result<Option<String>> {
        let slug = &document.metadata.slug;
        match &document.spec {
            Spec::AgentChannel(channel) => {
                let stored = self.store.channel(org, slug).await?;
                let change = change_of_channel(channel, stored.as_ref().map(|stored| &stored.spec));
                Ok(change.map(|change| format!("{change} of `{slug}`")))
            }
            Spec::Environment(environment) => {
                let Some(given) = environment.data.get(SLACK_SIGNING_SECRET) else { return Ok(None) };
                let stored = stored_signing_secret(&self.store, org, slug).await?;
                if keeps_signing_secret(given, stored.as_ref()) {
                    return Ok(None);
                }
                Ok(Some(format!("setting {SLACK_SIGNING_SECRET} in `{slug}`")))
            }
            _ => Ok(None),
        }
    }
}

/// Whether the channel's webhooks are checked with a secret that only an administrator can have chosen, and nobody can read.
pub(crate) async fn has_hidden_signing_secret(store: &Store, Channel { org, spec, .. }: &Channel) -> Result<bool> {
    let Some(app) = spec.app_ref.as_ref().filter(|app| app.is_within(org)) else { return Ok(false) };
    Ok(stored_signing_secret(store, org, &app.slug).await?.is_some_and(|stored| stored.is_secret))
}

pub(crate) fn without_signing_secret(mut environment: EnvironmentSpec) -> EnvironmentSpec {
    environment.data.remove(SLACK_SIGNING_SECRET);
    environment
}

async fn stored_signing_secret(store: &Store, org: &str, environment: &str) -> Result<Option<EnvironmentValue>> {
    let Some(resource) = store.find_resource(org, Kind::Environment, environment).await? else { return Ok(None) };
    let Spec::Environment(mut environment) = store.reveal(&resource)?.spec else { return Ok(None) };
    Ok(environment.data.remove(SLACK_SIGNING_SECRET))
}

fn change_of_channel(channel: &ChannelSpec, stored: Option<&ChannelSpec>) -> Option<&'static str> {
    if channel.names_other_people_than(stored) {
        return Some("saying who is who in `slack.approvals.people`");
    }
    let has_people = channel.slack_approvals().is_some_and(|approvals| !approvals.people.is_empty());
    if has_people && stored.is_some_and(|stored| stored.app_ref != channel.app_ref) {
        return Some("changing the `app_ref`");
    }
    None
}

/// Anybody could read a value that was not secret, so marking it as secret counts as setting it.
fn keeps_signing_secret(given: &EnvironmentValue, stored: Option<&EnvironmentValue>) -> bool {
    given.value.is_none()
        || stored.is_some_and(|stored| stored.value == given.value && stored.is_secret == given.is_secret)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn only_the_stored_secret_can_be_applied_again() {
        let entry = |value: Option<&str>, is_secret| EnvironmentValue {
            value: value.map(Into::into),
            is_secret,
            ..Default::default()
        };
        let secret = entry(Some("a"), true);
        let plain = entry(Some("a"), false);
        assert!(
            keeps_signing_secret(&secret, Some(&secret)) && keeps_signing_secret(&entry(None, true), Some(&secret))
        );
        assert!(!keeps_signing_secret(&entry(Some("b"), true), Some(&secret)));
        assert!(!keeps_signing_secret(&secret, None) && !keeps_signing_secret(&secret, Some(&plain)));
    }

    #[test]
    fn a_channel_with_people_keeps_its_app() {
        let channel = |app: &str, people: Value| -> ChannelSpec {
            let slack = json!({"approvals": {"conversation": "C1", "people": people}});
            serde_json::from_value(json!({"agent_ref": {"slug": "a"}, "app_ref": {"slug": app}, "slack": slack}))
                .unwrap()
        };
        let stored = channel("ours", json!({"U1": "ada"}));
        assert_eq!(change_of_channel(&stored, Some(&stored)), None);
        assert_eq!(change_of_channel(&channel("other", json!({})), Some(&stored)), None);
        assert!(change_of_channel(&channel("other", json!({"U1": "ada"})), Some(&stored)).is_some());
    }
}
