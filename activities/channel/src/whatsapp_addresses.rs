//! Reads a person's phone number and user id from WhatsApp's webhooks, and the notices that either has changed.

use abide_proto::channel::{Provider, is_phone_number};
use abide_rules::senders::{AddressChange, Addresses, Contact};
use jiff::Timestamp;
use serde_json::Value;

use crate::{items, text};

/// The sender of an entry of `messages`. `contacts` is the list beside it.
pub(crate) fn sender(account: &str, message: &Value, contacts: &Value) -> Option<Contact> {
    let mut addresses =
        Addresses { user_id: user_id(&message["from_user_id"]), phone_number: number(&message["from"]) };
    if addresses.user_id.is_none() && addresses.phone_number.is_some() {
        let listed = items(contacts).find(|contact| contact["wa_id"] == message["from"]);
        addresses.user_id = listed.and_then(|contact| user_id(&contact["user_id"]));
    }
    contact(account, addresses, message)
}

/// Reads the change in an entry of `messages` with the type `system`. Its `from` is the previous number.
pub(crate) fn change_in_system_message(account: &str, message: &Value) -> Option<AddressChange> {
    let system = &message["system"];
    if !matches!(text(&system["type"]), "user_changed_number" | "customer_changed_number" | "user_changed_user_id") {
        return None;
    }
    let current = Addresses {
        user_id: user_id(&system["user_id"]),
        phone_number: number(&system["wa_id"]).or_else(|| number(&system["new_wa_id"])),
    };
    let previous_user_id = [user_id(&system["previous_user_id"]), user_id(&message["from_user_id"])]
        .into_iter()
        .flatten()
        .find(|previous| Some(previous) != current.user_id.as_ref());
    let previous_number = number(&message["from"]).filter(|previous| Some(previous) != current.phone_number.as_ref());
    let previous = Addresses { user_id: previous_user_id, phone_number: previous_number };
    Some(AddressChange { previous, current: contact(account, current, message)? })
}

/// Reads the change in an entry of `user_id_update`.
pub(crate) fn change_in_user_id_update(account: &str, update: &Value) -> Option<AddressChange> {
    let previous = Addresses { user_id: user_id(&update["user_id"]["previous"]), phone_number: None };
    let current = Addresses { user_id: user_id(&update["user_id"]["current"]), phone_number: number(&update["wa_id"]) };
    Some(AddressChange { previous, current: contact(account, current, update)? })
}

/// The recipient of an entry of `statuses`.
pub(crate) fn recipient(status: &Value) -> Option<String> {
    user_id(&status["recipient_user_id"]).or_else(|| number(&status["recipient_id"]))
}

fn contact(account: &str, addresses: Addresses, entry: &Value) -> Option<Contact> {
    addresses.preferred()?;
    let seconds = entry["timestamp"].as_i64().or_else(|| text(&entry["timestamp"]).parse().ok())?;
    Some(Contact { account: account.into(), addresses, at: Timestamp::from_second(seconds).ok()? })
}

fn number(value: &Value) -> Option<String> {
    Provider::WhatsApp.address(text(value)).ok().filter(|address| is_phone_number(address))
}

fn user_id(value: &Value) -> Option<String> {
    Provider::WhatsApp.address(text(value)).ok().filter(|address| !is_phone_number(address))
}
