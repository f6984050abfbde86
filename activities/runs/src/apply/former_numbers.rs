//! Refuses to give a role, or a place in `staff`, to a WhatsApp number that its sender has left.
//!
//! A number belongs for good to its first sender. Whoever adds it later probably means its next owner, and would give
//! the access to the earlier one. An entry that is stored already keeps meaning the person for whom it was written.

use abide_documents::{Diagnostic, LocatedDocument, Severity, Spec};
use abide_proto::channel::{Provider, is_phone_number};
use abide_rules::senders::SenderDirectory;
use abide_store::Store;

use crate::Result;

/// An entry of `staff`, or a role binding, that names a phone number.
struct NumberEntry {
    pointer: String,
    number: String,
    /// It is None for an entry of `staff`.
    role: Option<String>,
}

/// Returns an error for each entry that this document adds, and that names a number which its sender has left.
pub(super) async fn added_former_numbers(
    store: &Store,
    org: &str,
    located: &LocatedDocument,
) -> Result<Vec<Diagnostic>> {
    let document = &located.document;
    let entries = number_entries(&document.spec);
    if entries.is_empty() {
        return Ok(Vec::new());
    }
    let stored = store.find_resource(org, document.kind(), &document.metadata.slug).await?;
    let stored_entries = stored.map(|resource| number_entries(&resource.document.spec)).unwrap_or_default();

    let mut errors = Vec::new();
    for entry in entries {
        if stored_entries.iter().any(|known| known.number == entry.number && known.role == entry.role) {
            continue;
        }
        let directory = store.sender_directory(org, &entry.number).await?;
        if directory.is_former(&entry.number) {
            errors.push(located.diagnose(Severity::Error, &entry.pointer, refusal(&directory, &entry.number)));
        }
    }
    Ok(errors)
}

fn number_entries(spec: &Spec) -> Vec<NumberEntry> {
    let mut entries = Vec::new();
    let mut add = |pointer: String, written: &str, role: Option<String>| {
        if let Ok(number) = Provider::WhatsApp.address(written)
            && is_phone_number(&number)
        {
            entries.push(NumberEntry { pointer, number, role });
        }
    };
    match spec {
        Spec::AgentChannel(channel) => {
            for (index, member) in channel.staff.iter().enumerate() {
                add(format!("/spec/staff/{index}"), member, None);
            }
        }
        Spec::Datastore(datastore) => {
            for (index, binding) in datastore.authorization.bindings.iter().enumerate() {
                if let Some(sender) = &binding.subject.channel_sender
                    && Provider::of_sender(&sender.sender_kind) == Some(Provider::WhatsApp)
                {
                    add(format!("/spec/authorization/bindings/{index}"), &sender.value, Some(binding.role.clone()));
                }
            }
        }
        _ => {}
    }
    entries
}

fn refusal(directory: &SenderDirectory, number: &str) -> String {
    let user_ids: Vec<&str> =
        directory.addresses.keys().map(String::as_str).filter(|address| !is_phone_number(address)).collect();
    let for_earlier_owner = if user_ids.is_empty() {
        directory.successor_of(number).unwrap_or("their present number").to_owned()
    } else {
        user_ids.join(" or ")
    };
    format!(
        "{number} names a sender who has left this number; for that person write {for_earlier_owner}, and for the \
         number's new owner write their user id, which the worker's log shows when they send a message"
    )
}
