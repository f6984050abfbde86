//! Keeps a message of unknown outcome from being sent again under another name of its recipient.
//!
//! The gate compares two calls as they are written. It cannot see that a number and a user id are one person.

use abide_proto::{
    channel::{Provider, is_phone_number},
    json::plain,
};
use abide_rules::{
    repeats::{RepeatRisk, UnknownOperation},
    senders::SenderDirectory,
};
use serde_json::Value;

/// Whether a message with these arguments may repeat the earlier one. `directory` has all addresses of its `recipient`.
pub(super) fn may_repeat(
    provider: Provider,
    directory: &SenderDirectory,
    recipient: &str,
    arguments: &Value,
    earlier: &UnknownOperation,
) -> bool {
    let Ok(earlier_recipient) = provider.address(&plain(&earlier.arguments["recipient"])) else { return false };
    let has_same_content =
        arguments["text"] == earlier.arguments["text"] && arguments["template"] == earlier.arguments["template"];
    if earlier_recipient == recipient || directory.addresses.contains_key(&earlier_recipient) {
        return has_same_content || earlier.doubt != RepeatRisk::TookEffect;
    }
    has_same_content && may_be_unknown_alias(provider, directory, recipient, &earlier_recipient)
}

/// Whether `other` is a kind of address that the recipient can have too, without abide knowing it.
fn may_be_unknown_alias(provider: Provider, directory: &SenderDirectory, recipient: &str, other: &str) -> bool {
    match provider {
        Provider::WhatsApp => {
            let is_of_same_kind = |address: &str| is_phone_number(address) == is_phone_number(other);
            !is_of_same_kind(recipient) && !directory.addresses.keys().any(|address| is_of_same_kind(address))
        }
        // A Slack channel has a name and an id. A user has an id, and so has the direct conversation with them.
        Provider::Slack => {
            let is_pair = |first: &str, second: &str| {
                (first.starts_with('#') && second.starts_with(['C', 'G']))
                    || (first.starts_with('D') && second.starts_with(['U', 'W']))
            };
            is_pair(recipient, other) || is_pair(other, recipient)
        }
    }
}

#[cfg(test)]
mod tests {
    use abide_proto::id::Digest;
    use abide_rules::senders::KnownAddress;
    use serde_json::json;

    use super::*;

    const NUMBER: &str = "+919800000001";

    fn message_to(recipient: &str, doubt: RepeatRisk) -> UnknownOperation {
        UnknownOperation {
            id: "00000000-0000-0000-0000-000000000000".parse().unwrap(),
            server: String::new(),
            destination: Digest::of_bytes(b""),
            arguments: json!({"recipient": recipient, "text": "At ten."}),
            doubt,
        }
    }

    #[test]
    fn every_address_of_a_sender_is_the_same_recipient() {
        let mut directory = SenderDirectory::default();
        for address in [NUMBER, "IN.old", "IN.1234"] {
            directory.addresses.insert(address.into(), KnownAddress::in_use_by(NUMBER, Default::default()));
        }
        let is_held = |earlier_recipient: &str, doubt: RepeatRisk, text: &str| {
            let earlier = message_to(earlier_recipient, doubt);
            may_repeat(Provider::WhatsApp, &directory, "IN.1234", &json!({"text": text}), &earlier)
        };
        for address in ["+91 98000 00001", "IN.old"] {
            assert!(is_held(address, RepeatRisk::Unresolved, "See you at ten."));
            assert!(is_held(address, RepeatRisk::TookEffect, "At ten."));
            assert!(!is_held(address, RepeatRisk::TookEffect, "Bring your card."));
        }
        assert!(!is_held("+919800000002", RepeatRisk::Unresolved, "At ten."));
        assert!(!is_held("IN.other", RepeatRisk::Unresolved, "At ten."));
    }

    #[test]
    fn the_same_text_is_held_where_two_addresses_may_be_one_recipient() {
        let is_held = |provider: Provider, earlier_recipient: &str, recipient: &str| {
            let earlier = message_to(earlier_recipient, RepeatRisk::Unresolved);
            may_repeat(provider, &SenderDirectory::default(), recipient, &json!({"text": "At ten."}), &earlier)
        };
        assert!(is_held(Provider::WhatsApp, NUMBER, "IN.1234"));
        assert!(!is_held(Provider::WhatsApp, NUMBER, "+919800000002"));
        assert!(is_held(Provider::Slack, "#general", "C1"));
        assert!(is_held(Provider::Slack, "U1", "D1"));
        assert!(!is_held(Provider::Slack, "U1", "U2"));
    }
}
