//! Who acts in a call, and whether a run is theirs to control or to speak for.

use abide_proto::{
    access::Permission,
    actor::{Actor, Staff},
    caller::Caller,
    id::RunId,
};
use tonic::Status;

use super::{Api, Result, bearer::Principal};

impl Api {
    pub(super) async fn actor(&self, org: &str) -> Result<Actor> {
        if let Some(token) = self.bearer.end_user() {
            return Ok(Actor::EndUser(token.person.clone()));
        }
        let name = self.bearer.name.clone();
        let other_names = self.store.other_names(org, &name).await?;
        Ok(Actor::Staff(Staff { name, other_names, groups: self.bearer.groups() }))
    }

    /// Whether the caller is a member of staff who may pause and cancel the run.
    pub(super) async fn may_control(&self, org: &str, run: RunId) -> Result<bool> {
        Ok(self.bearer.may(Permission::Run) && self.owns_or_controls_others(org, run).await?)
    }

    async fn owns_or_controls_others(&self, org: &str, run: RunId) -> Result<bool> {
        Ok(self.bearer.may(Permission::ControlOthers)
            || self.store.ownership(run).await?.belongs_to(&self.actor(org).await?))
    }

    /// `what` completes "… somebody else's run".
    pub(super) async fn require_control(&self, org: &str, run: RunId, what: &str) -> Result<()> {
        // The gate lets a run's token name only its own run.
        if matches!(self.bearer.principal, Principal::Run { .. }) || self.owns_or_controls_others(org, run).await? {
            return Ok(());
        }
        Ok(self.bearer.require(Permission::ControlOthers, &format!("{what} somebody else's run"))?)
    }

    /// MCP servers take a run for the person whose session it is, so acting in another's session needs a permission.
    pub(super) fn require_identity(&self, caller: &Caller, what: &str) -> Result<(), Status> {
        let is_caller = match self.bearer.end_user() {
            Some(token) => caller.end_user() == Some(&token.person),
            None => caller.is_person(&self.bearer.name),
        };
        if is_caller { Ok(()) } else { self.bearer.require(Permission::Channel, what) }
    }
}
