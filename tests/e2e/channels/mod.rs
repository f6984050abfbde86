//! Messages to and from people: WhatsApp, Slack and notifications.

mod incoming;
mod notify;
mod outgoing;
