//! Connects the activities to the use cases that start runs.

use std::time::Duration;

use abide_proto::failure::Code;
use abide_runs::{ParentRun, ScheduledStart};
use uuid::Uuid;

use crate::{Interruption, Result, Services, context::RunContext};

impl RunContext {
    pub(crate) fn as_parent(&self) -> ParentRun<'_> {
        ParentRun { id: self.run, org: &self.org, run_spec: &self.run_spec, variables: &self.variables }
    }
}

pub(crate) async fn on_schedule(services: &Services, schedule_id: Uuid, occasion: String) -> Result<()> {
    match services.runs.start_scheduled(schedule_id, occasion).await {
        Ok(ScheduledStart::Done) => Ok(()),
        Ok(ScheduledStart::LastRunIsLive) => {
            Err(Interruption::Retry { label: "LAST_RUN_IS_LIVE", after: Duration::from_secs(2) })
        }
        Err(abide_runs::Error::Store(error)) => Err(error.into()),
        Err(refusal) => Err(Code::ReferenceNotFound.because(refusal.to_string()).into()),
    }
}
