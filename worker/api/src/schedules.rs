//! Schedules: how they stand, and what a person can do to one.

use abide_activities::Order;
use abide_api::ControlScheduleRequest;
use abide_documents::{Kind, ScheduleSpec};
use abide_proto::{id::RunId, run::Timetable};
use abide_store::{NewRun, Resource};
use tonic::Status;

use super::{Api, Result};

impl Api {
    pub(super) async fn timetables(&self, org: &str) -> Result<Vec<Timetable>> {
        let mut timetables = Vec::new();
        for resource in self
            .store
            .resources(org, Kind::Schedule)
            .await?
            .into_iter()
            .chain(self.store.resources(org, Kind::Workflow).await?)
        {
            let Some(spec) = resource.document.timetable() else { continue };
            self.announced(&resource).await?;
            let (paused, next_at) = self
                .temporal
                .schedule_state(&resource.id)
                .await
                .map_err(|cause| self.unreachable(&cause))?
                .unwrap_or_default();
            let ((last_run, trouble), name) =
                (self.store.last_of_schedule(&resource.id).await?, resource.document.metadata.slug);
            timetables.push(Timetable {
                name,
                when: when(&spec),
                target: spec.target.slug,
                paused,
                next_at,
                last_run,
                trouble,
            });
        }
        Ok(timetables)
    }

    /// Gives the run that a trigger starts, whatever the schedule's `overlap`.
    pub(super) async fn steer_schedule(&self, request: ControlScheduleRequest) -> Result<Option<RunId>> {
        let (store, org) = (&self.store, request.org.as_str());
        let own = store
            .find_resource(org, Kind::Workflow, &request.name)
            .await?
            .filter(|found| found.document.timetable().is_some());
        let resource = match store.resource(org, Kind::Schedule, &request.name).await {
            Err(error) => own.ok_or(error)?,
            Ok(resource) => resource,
        };
        let paused = match request.command.as_str() {
            "pause" => true,
            "resume" => false,
            "trigger" => {
                let spec = resource.document.timetable().expect("it was found by that");
                let new = self
                    .new_run(Order { by: self.bearer.name.clone(), ..Order::of_schedule(org, &request.name, spec) })
                    .await?;
                return Ok(Some(store.create_run(NewRun { schedule: Some(resource.id), ..new }).await?));
            }
            _ => return Err(Status::invalid_argument("the command must be pause, resume or trigger").into()),
        };
        self.announced(&resource).await?;
        self.temporal
            .pause_schedule(&resource.id, paused, &self.bearer.name)
            .await
            .map_err(|cause| self.unreachable(&cause))?;
        Ok(None)
    }

    /// Returns once Temporal has heard of the resource's last change.
    async fn announced(&self, resource: &Resource) -> Result<()> {
        for _ in 0..500 {
            if !self.store.is_unannounced(&resource.id).await? {
                return Ok(());
            }
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
        Err(self.unreachable(&Status::unavailable("it has not taken a change of the schedule yet")).into())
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
