//! Prepares a person's recovery of a run. The store decides what the run takes from it.

use abide_api::RecoverRunRequest;
use abide_documents::{ApprovalMode, Kind, run_inputs::RunInputs};
use abide_proto::{
    access::Permission,
    id::{RunId, SessionId},
};
use abide_rules::plan::RunSpec;
use abide_store::Recovery;
use tonic::Status;

use super::{Api, Result};

impl Api {
    pub(super) async fn recover(&self, request: RecoverRunRequest) -> Result<RunId> {
        let store = &self.store;
        let org = request.org.as_str();
        let run = store.run(store.find_run(org, &request.run).await?).await?;
        if let Some(parent) = run.parent {
            let message = format!("this run is part of run {parent}; recover that one, and it goes on too");
            return Err(Status::failed_precondition(message).into());
        }
        self.require_identity(&store.caller(run.session).await?, "recovering somebody else's run")?;
        let earlier = store.pin(run.id).await?;
        if earlier.approve_all {
            self.bearer.require(Permission::Approve, "recovering a run that has --approve-all")?;
        }

        let mut values = request.values.unwrap_or_default();
        values.environments = store.run_value_origins(run.id, &earlier).await?.environments_with(&values.environments);
        let kind = if earlier.workflow.is_some() { Kind::Workflow } else { Kind::Agent };
        let resource = store.resource(org, kind, &earlier.agent.slug).await?;
        let setting = self.setting_to_recover(run.session, &earlier).await?;
        let (mut pin, variables) = self.pin(org, &resource, model_of_caller(&earlier), values, setting).await?;

        pin.approve_all = earlier.approve_all;
        pin.unattended = is_unattended_by_caller(&earlier) || is_unattended_by_document(&pin);
        pin.answers_on = earlier.answers_on;
        if let Some(name) = &pin.answers_on
            && let Some(channel) = store.channel(org, name).await?
        {
            channel.spec.run_config.limit(&mut pin.agent.spec.execution_config);
        }
        let notify = self.targets(&pin, &variables)?;
        store.recover(run.id, Recovery { pin, variables, notify, by: self.bearer.name.clone() }).await?;
        Ok(run.id)
    }

    /// A repository that the agent's document named, and that could never be cloned, may have been corrected there.
    async fn setting_to_recover(&self, session: SessionId, earlier: &RunSpec) -> Result<RunInputs> {
        let mut setting = earlier.setting.clone();
        let is_from_document = self.own_entries(&earlier.agent).is_ok_and(|own| own == setting.entries);
        if is_from_document && self.store.latest_snapshot(session).await?.is_none() {
            setting.entries = None;
        }
        Ok(setting)
    }
}

/// None if the run took its document's model.
fn model_of_caller(pin: &RunSpec) -> Option<String> {
    if pin.model.as_deref() == pin.agent.spec.chosen_model() { None } else { pin.model.clone() }
}

fn is_unattended_by_document(pin: &RunSpec) -> bool {
    pin.agent.spec.execution_config.approval_mode == ApprovalMode::Unattended
}

/// Whether `--unattended` or a channel made the run unattended, which a change of its document does not undo.
fn is_unattended_by_caller(pin: &RunSpec) -> bool {
    pin.answers_on.is_some() || (pin.unattended && !is_unattended_by_document(pin))
}
