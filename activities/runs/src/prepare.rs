//! Prepares the runs that a workflow or a schedule asks for, by the rules that hold for a person's.

use abide_activities::{Launcher, Order};
use abide_api as api;
use abide_documents::{ApprovalMode, Spec, run_inputs::EntrySource};
use abide_store::{NewRun, Resource};
use tonic::{Code, Status};

use super::{Api, Refusal, Result, start::MAX_INPUT_BYTES};

#[tonic::async_trait]
impl Launcher for Api {
    async fn prepare(&self, order: Order) -> abide_store::Result<Result<NewRun, String>> {
        match self.new_run(order).await {
            Ok(new) => Ok(Ok(new)),
            Err(Refusal::Store(abide_store::Error::NotFound(why) | abide_store::Error::Refused(why))) => Ok(Err(why)),
            Err(Refusal::Store(error)) => Err(error),
            Err(Refusal::Status(status)) => Ok(Err(status.message().into())),
        }
    }
}

impl Api {
    pub(super) async fn new_run(&self, order: Order) -> Result<NewRun> {
        let Order { org, kind, name, version, input, model, environments, values, mut setting, by } = order;
        let mut resource = self.runnable(&org, kind, &name).await?;
        if let Some(version) = version {
            self.turn_back(&mut resource, &version).await?;
        }
        for entry in setting.entries.iter_mut().flatten() {
            if let EntrySource::Folder(folder) = &entry.origin {
                entry.origin = self.folder(folder)?;
            }
        }
        setting.machine.clone_from(&self.grounds.machine);
        let values = api::Values { environments, explicit: values, ..Default::default() };
        let (mut pin, variables) = self.pin_with_any_keys(&org, &resource, model, values, setting).await?;
        pin.unattended = pin.agent.spec.execution_config.approval_mode == ApprovalMode::Unattended;
        let (message, notify) = (self.message(&pin, &variables, input), self.targets(&pin, &variables)?);
        if message.len() > MAX_INPUT_BYTES {
            return Err(Status::invalid_argument("a run's message or input may have 4 MiB").into());
        }
        Ok(NewRun {
            notify,
            variables,
            traceparent: abide_telemetry::traceparent(),
            ..NewRun::plain(&org, pin, &message, &by)
        })
    }

    /// To the newest that was applied with this `document.version`.
    async fn turn_back(&self, resource: &mut Resource, version: &str) -> Result<()> {
        let mut documents = self.store.versions(resource).await?.into_iter();
        let found = documents
            .find(|old| matches!(&old.spec, Spec::Workflow(workflow) if workflow.document["version"] == version));
        let missing =
            format!("no version {version} of the workflow `{}` has been applied", resource.document.metadata.slug);
        resource.document = found.ok_or(Status::new(Code::NotFound, missing))?;
        Ok(())
    }
}
