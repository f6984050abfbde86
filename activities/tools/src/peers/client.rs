//! An MCP client that acts as a peer through the API.

use abide_proto::actor::Actor;

pub struct PeerClient {
    pub org: String,
    pub address: String,
    pub person: Actor,
    /// Whether it may also control the runs of other people.
    pub controls_others: bool,
    /// Whether it may also steer the runs that act for somebody else.
    pub steers_any: bool,
}
