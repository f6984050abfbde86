//! Requests of the API that need what the activities have, such as the model client. Temporal takes no part in them.

pub(crate) mod agent_test;
pub(crate) mod peers;
