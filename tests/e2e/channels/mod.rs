//! Messages to and from people: WhatsApp, Slack and notifications.

mod approvals;
mod incoming;
mod notify;
mod outgoing;
