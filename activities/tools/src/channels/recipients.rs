//! Keeps a message from the next owner of a WhatsApp number.

use abide_proto::{
    caller::Caller,
    channel::{Provider, is_phone_number},
};
use abide_store::{Channel, Result, Store};

/// Returns where a message to this recipient goes now. The inner error says why it can go nowhere.
///
/// A user id, a member of `staff` and the run's own sender each name a person, so the message follows that person. Any other
/// number that its owner has left could mean either owner.
pub(super) async fn current_address(
    store: &Store,
    channel: &Channel,
    caller: &Caller,
    recipient: &str,
) -> Result<Result<String, String>> {
    if channel.spec.provider() != Provider::WhatsApp {
        return Ok(Ok(recipient.into()));
    }
    let directory = store.sender_directory(&channel.org, recipient).await?;
    if !directory.is_former(recipient) || is_inherited_number(caller, recipient) {
        return Ok(Ok(recipient.into()));
    }
    let is_own_sender = caller.sender().is_some_and(|(_, name)| directory.addresses.contains_key(name));
    let names_a_person =
        !is_phone_number(recipient) || is_own_sender || channel.spec.is_staff(Provider::WhatsApp, recipient);
    Ok(match directory.successor_of(recipient) {
        Some(successor) if names_a_person => Ok(successor.into()),
        Some(successor) => Err(format!(
            "this number has changed its owner; write to {successor} for its earlier owner, or to the new owner's user id"
        )),
        None => Err("the recipient has left this number, and WhatsApp has not said where to reach them".into()),
    })
}

/// Whether this is the number of a sender who has no user id, and who has taken it over from another sender.
fn is_inherited_number(caller: &Caller, recipient: &str) -> bool {
    let number = caller.sender().and_then(|(_, name)| name.split_once('/'));
    number.is_some_and(|(number, _)| number == recipient)
}
