//! Lists schedules, and pauses, resumes or triggers one.

use abide_api::{ControlScheduleRequest, Convert, ListSchedulesRequest, ListSchedulesResponse, Page};
use abide_documents::{Kind, ScheduleSpec};
use abide_proto::{access::Permission, id::RunId, run::ScheduleStatus};
use abide_store::Resource;
use tonic::Status;

use super::{Api, Result, ScheduleState, resources::slug_of};

impl Api {
    pub(super) async fn list_schedules(&self, request: ListSchedulesRequest) -> Result<ListSchedulesResponse> {
        let page = Page::read("schedules", request.limit, request.cursor.as_deref())?;
        let mut all = self.store.resources(&request.org, Kind::Schedule).await?;
        all.extend(self.store.resources(&request.org, Kind::Workflow).await?);
        all.retain(|resource| resource.document.timetable().is_some());
        let (resources, next_cursor) =
            page.select(all, |resource| (resource.document.kind() == Kind::Workflow, slug_of(resource)));
        let mut timetables = Vec::new();
        for resource in resources {
            let Some(spec) = resource.document.timetable() else { continue };
            self.wait_until_synced(&resource).await?;
            let ScheduleState { paused, next_at } = self
                .temporal
                .schedule_state(&resource.id)
                .await
                .map_err(|cause| self.temporal_unreachable(&cause))?
                .unwrap_or_default();
            let (last_run, last_error) = self.store.last_of_schedule(&resource.id).await?;
            timetables.push(ScheduleStatus {
                name: resource.document.metadata.slug,
                when: when(&spec),
                target: spec.target.slug,
                paused,
                next_at,
                last_run,
                last_error,
            });
        }
        Ok(ListSchedulesResponse { schedules: timetables.into_api(), next_cursor })
    }

    /// Returns the run that a trigger has started.
    pub(super) async fn control_schedule(&self, request: ControlScheduleRequest) -> Result<Option<RunId>> {
        let store = &self.store;
        let org = request.org.as_str();
        let scheduled_workflow = store
            .find_resource(org, Kind::Workflow, &request.name)
            .await?
            .filter(|found| found.document.timetable().is_some());
        let resource = match store.resource(org, Kind::Schedule, &request.name).await {
            Err(error) => scheduled_workflow.ok_or(error)?,
            Ok(resource) => resource,
        };
        let paused = match request.command.as_str() {
            "pause" => true,
            "resume" => false,
            "trigger" => {
                let environment = resource.document.timetable().and_then(|schedule| schedule.environment);
                self.bearer.require_environments(environment.as_slice())?;
                return Ok(Some(self.runs.trigger_schedule(org, resource, &self.bearer.name).await?));
            }
            _ => return Err(Status::invalid_argument("the command must be pause, resume or trigger").into()),
        };
        self.bearer.require(Permission::ControlOthers, "pausing or resuming a schedule")?;
        self.wait_until_synced(&resource).await?;
        self.temporal
            .set_schedule_paused(&resource.id, paused, &self.bearer.name)
            .await
            .map_err(|cause| self.temporal_unreachable(&cause))?;
        Ok(None)
    }

    /// Returns once Temporal has heard of the resource's last change.
    async fn wait_until_synced(&self, resource: &Resource) -> Result<()> {
        for _ in 0..500 {
            if !self.store.is_unannounced(&resource.id).await? {
                return Ok(());
            }
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
        Err(self.temporal_unreachable(&Status::unavailable("it has not taken a change of the schedule yet")).into())
    }
}

fn when(spec: &ScheduleSpec) -> String {
    match (&spec.cron, &spec.every) {
        (Some(cron), _) => format!("{cron} {}", spec.timezone.as_deref().unwrap_or("UTC")),
        (None, every) => {
            let millis = every.as_ref().and_then(|every| abide_dsl::duration::millis(every).ok());
            format!("every {:#}", jiff::SignedDuration::from_millis(millis.unwrap_or_default()))
        }
    }
}
