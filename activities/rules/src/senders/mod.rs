//! Decides which person a WhatsApp message is from.
//!
//! A phone number can pass to another person, and a user id changes when its owner takes a new number. So a sender gets a
//! name with their first message and keeps it. Sessions, records and peers are stored under that name. The name is the sender's
//! phone number, unless they hide it or it already belongs to somebody else. Then it is their user id.
//!
//! Every number and user id belongs to one sender for good, even after that sender has stopped using it.

use std::collections::BTreeMap;

use abide_proto::channel::is_phone_number;
use jiff::{SignedDuration, Timestamp};

/// WhatsApp takes a number that was unused for this long, and then comes back on another device, as recycled.
const SHORTEST_TIME_TO_RECYCLE_A_NUMBER: SignedDuration = SignedDuration::from_hours(45 * 24);

/// What WhatsApp says about a person. It leaves out the number of a person who hides it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Addresses {
    pub user_id: Option<String>,
    pub phone_number: Option<String>,
}

/// A person who has written to a business account.
#[derive(Clone, Debug, PartialEq)]
pub struct Contact {
    /// The id of the WhatsApp Business Account. A person's user id can differ from one account to the next.
    pub account: String,
    pub addresses: Addresses,
    pub at: Timestamp,
}

/// WhatsApp's notice that a person has a new number or a new user id.
#[derive(Clone, Debug, PartialEq)]
pub struct AddressChange {
    pub previous: Addresses,
    pub current: Contact,
}

/// A phone number or a user id, and the sender that it belongs to.
#[derive(Clone, Debug, PartialEq)]
pub struct KnownAddress {
    pub sender: String,
    /// For a user id, the account that reported it.
    pub account: Option<String>,
    /// This is false once the sender is known to have stopped using the address.
    pub is_current: bool,
    /// When `is_current` was last known to be right. Webhooks can come late, twice and out of order.
    pub observed_at: Timestamp,
}

/// The known addresses of the senders that one webhook concerns.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SenderDirectory {
    pub addresses: BTreeMap<String, KnownAddress>,
}

impl Addresses {
    pub fn iter(&self) -> impl Iterator<Item = &str> {
        self.user_id.iter().chain(&self.phone_number).map(String::as_str)
    }

    /// Returns the user id if there is one, since no other person can come to have it.
    pub fn preferred(&self) -> Option<&str> {
        self.iter().next()
    }
}

impl KnownAddress {
    pub fn in_use_by(sender: &str, observed_at: Timestamp) -> Self {
        Self { sender: sender.into(), account: None, is_current: true, observed_at }
    }

    fn was_in_use_shortly_before(&self, at: Timestamp) -> bool {
        self.is_current && at.duration_since(self.observed_at) < SHORTEST_TIME_TO_RECYCLE_A_NUMBER
    }
}

impl SenderDirectory {
    /// Notes what the contact shows, and returns the sender's name. Returns `None` for a contact without an address.
    pub fn identify(&mut self, contact: &Contact) -> Option<String> {
        let phone_number = contact.addresses.phone_number.as_deref();
        let Some(user_id) = &contact.addresses.user_id else {
            return Some(self.identify_by_number(phone_number?, contact.at));
        };
        let sender = self.sender_of_user_id(user_id, contact);
        self.mark_current(user_id, &sender, contact);
        if let Some(phone_number) = phone_number {
            self.note_number_of_sender(phone_number, &sender, contact);
        }
        Some(sender)
    }

    /// Gives the new addresses to the sender who had the previous ones.
    pub fn follow(&mut self, change: &AddressChange) {
        let current = &change.current;
        let sender = self.sender_before(change).or_else(|| self.sender_after(change));
        if let Some(previous_number) = &change.previous.phone_number {
            self.mark_former(previous_number, current.at);
        }
        let Some(sender) = sender else { return };

        if let Some(previous_user_id) = &change.previous.user_id {
            self.mark_current(previous_user_id, &sender, current);
            self.mark_former(previous_user_id, current.at);
        }
        // A message from the new user id can arrive before the notice.
        if let Some(newcomer) = current.addresses.user_id.as_deref().and_then(|user_id| self.sender_of(user_id)) {
            self.merge(&newcomer, &sender);
        }
        for address in self.addresses_of(&sender) {
            let known = &self.addresses[&address];
            let is_replaced = is_phone_number(&address) || known.account.as_ref() == Some(&current.account);
            if is_replaced && known.observed_at <= current.at {
                self.mark_former(&address, current.at);
            }
        }
        for address in current.addresses.iter() {
            match self.sender_of(address) {
                Some(earlier_owner) if earlier_owner != sender => self.mark_former(address, current.at),
                _ => self.mark_current(address, &sender, current),
            }
        }
    }

    /// Takes the operator's word that this user id is the person whom this number belongs to.
    pub fn confirm(&mut self, phone_number: &str, user_id: &str, contact: &Contact) {
        if !self.addresses.contains_key(phone_number) {
            self.mark_current(phone_number, phone_number, contact);
        }
        let owner = self.addresses[phone_number].sender.clone();
        if let Some(newcomer) = self.sender_of(user_id) {
            self.merge(&newcomer, &owner);
        }
        self.mark_current(user_id, &owner, contact);
    }

    pub fn sender_of(&self, address: &str) -> Option<String> {
        self.addresses.get(address).map(|known| known.sender.clone())
    }

    pub fn is_former(&self, address: &str) -> bool {
        self.addresses.get(address).is_some_and(|known| !known.is_current)
    }

    /// Returns where the owner of a former address can be reached now.
    pub fn successor_of(&self, former_address: &str) -> Option<&str> {
        let former = self.addresses.get(former_address)?;
        let current = self.addresses.iter().filter(|(_, known)| known.sender == former.sender && known.is_current);
        let best = current.max_by_key(|(address, known)| {
            (!is_phone_number(address), known.account == former.account, known.observed_at)
        });
        best.map(|(address, _)| address.as_str())
    }

    /// Returns the sender's addresses, including those that they have stopped using.
    fn addresses_of(&self, sender: &str) -> Vec<String> {
        let own = self.addresses.iter().filter(|(_, known)| known.sender == sender);
        own.map(|(address, _)| address.clone()).collect()
    }

    fn identify_by_number(&mut self, phone_number: &str, at: Timestamp) -> String {
        let first_owner = KnownAddress::in_use_by(phone_number, at);
        let known = self.addresses.entry(phone_number.into()).or_insert(first_owner);
        if known.is_current {
            known.observed_at = known.observed_at.max(at);
            return known.sender.clone();
        }
        // Its owner has left it, and there is no user id to name the next one by.
        format!("{phone_number}/{}", known.observed_at.as_second())
    }

    fn sender_of_user_id(&self, user_id: &str, contact: &Contact) -> String {
        if let Some(sender) = self.sender_of(user_id) {
            return sender;
        }
        let Some(phone_number) = &contact.addresses.phone_number else { return user_id.into() };
        match self.addresses.get(phone_number) {
            None => phone_number.clone(),
            Some(known) if self.is_same_person(known, contact) => known.sender.clone(),
            Some(_) => user_id.into(),
        }
    }

    /// Whether a user id that is new on a number is that number's owner. It is not if the owner has another user id in the
    /// same account, or has been silent for long enough that the number can have been recycled.
    fn is_same_person(&self, number: &KnownAddress, contact: &Contact) -> bool {
        number.was_in_use_shortly_before(contact.at) && !self.has_user_id_in(&number.sender, &contact.account)
    }

    fn has_user_id_in(&self, sender: &str, account: &str) -> bool {
        self.addresses.values().any(|known| known.sender == sender && known.account.as_deref() == Some(account))
    }

    fn note_number_of_sender(&mut self, phone_number: &str, sender: &str, contact: &Contact) {
        match self.addresses.get(phone_number).cloned() {
            Some(known) if known.sender != sender && self.is_same_person(&known, contact) => {
                self.merge(&known.sender, sender);
                self.mark_current(phone_number, sender, contact);
            }
            Some(known) if known.sender != sender => {
                if self.has_user_id_in(&known.sender, &contact.account) {
                    self.mark_former(phone_number, contact.at);
                }
            }
            _ => self.mark_current(phone_number, sender, contact),
        }
    }

    fn sender_before(&mut self, change: &AddressChange) -> Option<String> {
        let before = Contact { addresses: change.previous.clone(), ..change.current.clone() };
        match (&change.previous.user_id, &change.previous.phone_number) {
            (Some(user_id), None) => self.sender_of(user_id),
            (Some(_), Some(_)) => self.identify(&before),
            (None, Some(phone_number)) => match self.addresses.get(phone_number) {
                Some(known) if !known.was_in_use_shortly_before(before.at) => None,
                _ => self.identify(&before),
            },
            (None, None) => None,
        }
    }

    /// Finds the sender of a notice whose previous addresses name nobody.
    fn sender_after(&self, change: &AddressChange) -> Option<String> {
        let user_id = change.current.addresses.user_id.as_ref()?;
        Some(self.sender_of(user_id).unwrap_or_else(|| user_id.clone()))
    }

    fn mark_current(&mut self, address: &str, sender: &str, contact: &Contact) {
        let known = self.addresses.entry(address.into()).or_insert(KnownAddress::in_use_by(sender, contact.at));
        if !is_phone_number(address) {
            known.account = Some(contact.account.clone());
        }
        if known.observed_at <= contact.at {
            known.is_current = true;
            known.observed_at = contact.at;
        }
    }

    /// This holds even if the news is old. The owner's next message from the address makes it current again.
    fn mark_former(&mut self, address: &str, at: Timestamp) {
        if let Some(known) = self.addresses.get_mut(address) {
            known.is_current = false;
            known.observed_at = known.observed_at.max(at);
        }
    }

    fn merge(&mut self, from: &str, into: &str) {
        for known in self.addresses.values_mut().filter(|known| known.sender == from) {
            known.sender = into.into();
        }
    }
}

#[cfg(test)]
mod tests;
